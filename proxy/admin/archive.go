package admin

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Archive is the state of the relay's archive.
type Archive struct {
	URL       string `json:"url"`
	SizeBytes uint64 `json:"size_bytes"`
	// RestoreTime is the moment that walrelay restore would go back to. EndLSN is where the WAL ended then.
	RestoreTime time.Time    `json:"restore_time,omitzero"`
	EndLSN      protocol.LSN `json:"end_lsn,omitzero"`
	// WholeFromLSN is set if the archive lacks WAL before it that the upstream no longer has.
	WholeFromLSN protocol.LSN `json:"whole_from_lsn,omitzero"`
	// BehindSince is when the relay was first seen to have more than that. It is left out if the archive has everything.
	BehindSince time.Time `json:"behind_since,omitzero"`
	// Requests counts those to the store since the relay started.
	Requests uint64 `json:"requests"`
	// Problem says why the archive cannot be written or read.
	Problem *protocol.Error `json:"problem,omitempty"`
	// Damage lists the parts whose objects were found missing or changed.
	Damage []Damage      `json:"damage,omitempty"`
	Slots  []ArchiveSlot `json:"slots,omitempty"`
}

// ArchiveSlot is an upstream slot that keeps what the archive lacks.
type ArchiveSlot struct {
	Name protocol.SlotName `json:"name"`
	LSN  protocol.LSN      `json:"lsn,omitzero"`
	// Lost says that the upstream has dropped or invalidated it, and that the archive has not caught up since.
	Lost bool `json:"lost,omitzero"`
	// Problem says why it cannot be made. Acknowledgements wait for the archive meanwhile.
	Problem *protocol.Error `json:"problem,omitempty"`
}

// Restored is the outcome of walrelay restore.
type Restored struct {
	Name protocol.SlotName `json:"name"`
	// Time is the moment that the directory is from. The upstream has what came after it.
	Time   time.Time    `json:"time"`
	EndLSN protocol.LSN `json:"end_lsn,omitzero"`
	Slots  int          `json:"slots"`
	Feeds  int          `json:"feeds"`
	// Warnings say what could not be read from the archive.
	Warnings []string `json:"warnings,omitempty"`
}
