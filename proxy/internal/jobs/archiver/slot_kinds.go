package archiver

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// walSlot is the physical slot that keeps the WAL which the archive lacks.
type walSlot struct {
	conn *upstream.Conn
	name protocol.SlotName
	// known is where the slot was last put, for a server that does not tell. start is where a new one is put.
	known, start protocol.LSN
	// present is where a slot is put that replaces one which the upstream has invalidated.
	present protocol.LSN
}

func (s *walSlot) inspect(ctx context.Context, look *feedback.ArchiveSlot) error {
	info, err := s.conn.InspectSlot(ctx, s.name)
	if info.Logical {
		return cluster.NameTaken(s.name)
	}
	look.Exists, look.Usable, look.Position = info.Exists, info.Position != 0 || info.Hidden, info.Position
	if info.Hidden {
		look.Position = s.known
	}
	if !look.Usable || !s.conn.CanReadSlots() || s.conn.MajorVersion() < 18 {
		return err
	}
	// PostgreSQL 18 keeps the position of a slot that was idle for too long. A visit also begins that time anew.
	err = s.conn.VisitSlot(s.name, nil)
	if protocol.CodeOf(err) == protocol.ObjectNotInPrerequisiteState {
		look.Usable, err = false, nil
	}
	return err
}

func (s *walSlot) create(ctx context.Context) error {
	if err := s.conn.CreateSlot(s.name); err != nil {
		return err
	}
	return s.move(ctx, s.start)
}

func (s *walSlot) move(_ context.Context, to protocol.LSN) error {
	s.known = to
	return s.conn.MoveSlot(s.name, to)
}

func (s *walSlot) drop() error {
	s.start = s.present
	return s.conn.DropSlot(s.name)
}

// feedSlot is the copy of a feed's upstream slot from which the upstream can decode what the archive lacks.
type feedSlot struct {
	conn     *upstream.Conn
	name, of protocol.SlotName
}

func (s feedSlot) inspect(_ context.Context, look *feedback.ArchiveSlot) error {
	slot, err := s.conn.InspectLogicalSlot(s.name)
	look.Exists, look.Usable, look.Position = slot.Exists, slot.Usable, slot.Confirmed
	return err
}

func (s feedSlot) create(context.Context) error { return s.conn.CopyLogicalSlot(s.of, s.name) }

func (s feedSlot) move(ctx context.Context, to protocol.LSN) error {
	_, err := s.conn.AdvanceLogicalSlot(ctx, s.name, to)
	return err
}

func (s feedSlot) drop() error { return s.conn.DropSlot(s.name) }
