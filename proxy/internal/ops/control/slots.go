package control

import (
	"cmp"
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// slotNamed describes a slot after a command. It may have been dropped since.
func (s *Server) slotNamed(name protocol.SlotName) admin.Slot {
	info := s.Slots.Describe(name)
	if info.Phase == feedback.SlotDropping {
		info = slots.Info{}
	}
	info.Name = name
	return s.slot(info)
}

// change runs a command on a slot, and describes the slot afterwards. The slot's note says so if the mirror lacks the
// change.
func (s *Server) change(
	ctx context.Context, name protocol.SlotName, run func(context.Context) error,
) (admin.Slot, error) {
	ctx, receipt := commit.WithReceipt(ctx)
	if err := run(ctx); err != nil {
		return admin.Slot{}, err
	}
	s.Ledger.Await(ctx)
	slot := s.slotNamed(name)
	slot.Note = cmp.Or(receipt.Warning(), slot.Note)
	return slot, nil
}

func (s *Server) createSlot(ctx context.Context, c command[admin.NewSlot]) (admin.Slot, error) {
	if (c.args.Database == "") != (len(c.args.Publications) == 0) {
		return admin.Slot{}, protocol.Errorf(protocol.InvalidParameterValue,
			"a logical slot needs both a database and a publication")
	}
	return s.change(ctx, c.name, func(ctx context.Context) error {
		return s.Placer.CreateAt(ctx, c.actor, c.name, c.args)
	})
}

// dropSlot describes the slot as it was before the drop. The command's argument says whether to purge.
func (s *Server) dropSlot(ctx context.Context, c command[bool]) (admin.Slot, error) {
	info, _ := s.Slots.Find(c.name)
	info.Name, info.Phase = c.name, cmp.Or(info.Phase, feedback.SlotReleased)
	slot := s.slot(info)
	ctx, receipt := commit.WithReceipt(ctx)
	err := s.Mover.Drop(ctx, slots.Dropper{Actor: c.actor, Purge: c.args}, protocol.DropSlot{Name: c.name})
	if errors.Is(err, slots.ErrNotHere) && c.args {
		slot.State, err = admin.Dropped, s.Placer.Purge(ctx, c.actor, c.name)
	}
	if errors.Is(err, slots.ErrNotHere) {
		err = slots.NotInRelay(c.name).WithHint("Drop a slot of the upstream's with pg_drop_replication_slot.")
	}
	s.Ledger.Await(ctx)
	slot.Note = receipt.Warning()
	return slot, err
}

func (s *Server) restoreSlot(ctx context.Context, c command[protocol.LSN]) (admin.Slot, error) {
	return s.change(ctx, c.name, func(ctx context.Context) error { return s.Placer.Restore(ctx, c.actor, c.name, c.args) })
}

func (s *Server) rewindSlot(ctx context.Context, c command[admin.Point]) (admin.Slot, error) {
	if c.args == (admin.Point{}) {
		return admin.Slot{}, protocol.Errorf(protocol.InvalidParameterValue, "a rewind needs an LSN or a time")
	}
	if err := s.BeforeChange(ctx); err != nil {
		return admin.Slot{}, err
	}
	return s.change(ctx, c.name, func(ctx context.Context) error { return s.Placer.Rewind(ctx, c.actor, c.name, c.args) })
}

func (s *Server) adoptSlot(ctx context.Context, c command[admin.Adoption]) (admin.Slot, error) {
	return s.change(ctx, c.name, func(ctx context.Context) error { return s.Mover.Adopt(ctx, c.actor, c.name, c.args) })
}

func (s *Server) releaseSlot(ctx context.Context, c command[adminsock.None]) (admin.Slot, error) {
	return s.change(ctx, c.name, func(ctx context.Context) error { return s.Mover.Release(ctx, c.name) })
}

func (s *Server) droppedSlots() []admin.Slot {
	list := []admin.Slot{}
	for _, dropped := range s.Slots.Dropped() {
		slot := s.slot(slots.Info{Slot: dropped.Slot})
		slot.State, slot.DroppedAt, slot.KeptUntil = admin.Dropped, dropped.DroppedAt, s.Slots.ForgetAt(dropped)
		list = append(list, slot)
	}
	return list
}
