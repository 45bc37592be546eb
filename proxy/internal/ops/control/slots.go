package control

import (
	"cmp"
	"context"
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool"
)

// slotNamed describes a slot after a command. It may have been dropped since.
func (s *Server) slotNamed(name protocol.SlotName) admin.Slot {
	info, _ := s.Slots.FindListed(name)
	info.Name = name
	return s.slot(info)
}

// changed ends a command on a slot, once the mirror has its result.
func (s *Server) changed(ctx context.Context, name protocol.SlotName, err error) (admin.Slot, error) {
	if err != nil {
		return admin.Slot{}, err
	}
	slot := s.slotNamed(name)
	slot.Note = cmp.Or(s.Slots.AwaitMirror(ctx), slot.Note)
	return slot, nil
}

func (s *Server) createSlot(ctx context.Context, c command[admin.NewSlot]) (admin.Slot, error) {
	if (c.args.Database == "") != (len(c.args.Publications) == 0) {
		return admin.Slot{}, protocol.Errorf(protocol.InvalidParameterValue, "a logical slot needs both a database and a publication")
	}
	err := s.Slots.CreateAt(ctx, c.actor, c.name, c.args)
	return s.changed(ctx, c.name, err)
}

// dropSlot's argument says whether to purge.
func (s *Server) dropSlot(ctx context.Context, c command[bool]) (admin.Slot, error) {
	info, _ := s.Slots.Find(c.name)
	info.Name, info.Phase = c.name, cmp.Or(info.Phase, spool.SlotReleased)
	slot := s.slot(info)
	err := s.Slots.DropAsOperator(ctx, c.actor, c.name, c.args)
	if err == nil {
		slot.Note = s.Slots.AwaitMirror(ctx)
	}
	if !errors.Is(err, slots.ErrNotHere) {
		return slot, err
	}
	if c.args {
		if found, err := s.Slots.Forget(c.actor, c.name); found || err != nil {
			slot.State = admin.Dropped
			return slot, err
		}
	}
	return slot, slots.NotInRelay(c.name).WithHint("Drop a slot of the upstream's with pg_drop_replication_slot.")
}

func (s *Server) restoreSlot(ctx context.Context, c command[protocol.LSN]) (admin.Slot, error) {
	err := s.Slots.Restore(ctx, c.actor, c.name, c.args)
	return s.changed(ctx, c.name, err)
}

func (s *Server) rewindSlot(ctx context.Context, c command[admin.Point]) (admin.Slot, error) {
	if c.args == (admin.Point{}) {
		return admin.Slot{}, protocol.Errorf(protocol.InvalidParameterValue, "a rewind needs an LSN or a time")
	}
	err := s.Slots.Rewind(ctx, c.actor, c.name, c.args)
	return s.changed(ctx, c.name, err)
}

func (s *Server) releaseSlot(ctx context.Context, c command[adminsock.None]) (admin.Slot, error) {
	info, err := s.Slots.Release(ctx, c.name)
	if err == nil && info.Phase == spool.SlotReleased {
		info.Note = s.Slots.AwaitMirror(ctx)
	}
	return s.slot(info), err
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
