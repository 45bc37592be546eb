package feedback

import "github.com/walrelay/walrelay/protocol"

// ArchiveSlot is a look at the upstream slot that keeps what the archive lacks of one log.
//
// Without that slot, the log's own upstream slot is not acknowledged past the archive. With it, acknowledgements go on
// as if there were no archive, so no commit waits for the store, and max_slot_wal_keep_size costs no consumer anything.
type ArchiveSlot struct {
	// Wanted says that acknowledgements are not to wait for the archive. Covering says that they do not, as yet.
	Wanted, Covering bool
	// Exists and Usable describe the slot, and Position is where it stands.
	Exists, Usable bool
	Position       protocol.LSN
	// Archived is how far the archive has the log, or zero if that is not known.
	Archived protocol.LSN
	// Acknowledged is how far the log's own upstream slot may have moved.
	Acknowledged protocol.LSN
}

// ArchiveSlotAction is the next thing to do about an ArchiveSlot.
type ArchiveSlotAction string

const (
	// ArchiveSlotRest means that nothing is to be done.
	ArchiveSlotRest ArchiveSlotAction = "rest"
	// ArchiveSlotCreate makes the slot, no later than the log's own.
	ArchiveSlotCreate ArchiveSlotAction = "create"
	// ArchiveSlotCover lets acknowledgements pass the archive.
	ArchiveSlotCover ArchiveSlotAction = "cover"
	// ArchiveSlotUncover has them wait for it again.
	ArchiveSlotUncover ArchiveSlotAction = "uncover"
	// ArchiveSlotMove moves the slot to Archived.
	ArchiveSlotMove ArchiveSlotAction = "move"
	// ArchiveSlotDrop drops the slot.
	ArchiveSlotDrop ArchiveSlotAction = "drop"
)

// Next returns the next step.
func (s ArchiveSlot) Next() ArchiveSlotAction {
	switch {
	case s.Exists && !s.Usable:
		return ArchiveSlotDrop
	case !s.Exists && s.Wanted:
		return ArchiveSlotCreate
	case s.Wanted && !s.Covering:
		return ArchiveSlotCover
	case s.Covering && !s.Wanted:
		return ArchiveSlotUncover
	case s.Exists && !s.Wanted && s.Acknowledged <= s.Archived:
		return ArchiveSlotDrop
	case s.Exists && s.Archived > s.Position:
		return ArchiveSlotMove
	}
	return ArchiveSlotRest
}
