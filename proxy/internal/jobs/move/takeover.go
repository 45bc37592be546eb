package move

import (
	"cmp"
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

// TakeOverPhysical records the upstream's slot in the relay, for a stream that asks for it. The
// original stays as it is, and holds the WAL that the consumer needs from before the spool's start.
func (m *Mover) TakeOverPhysical(ctx context.Context, start protocol.StartPhysical) error {
	name := start.Slot
	unlock, err := m.Slots.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	record := m.Slots.Record(name)
	if record.Phase != feedback.SlotAbsent && !record.Phase.Allows(feedback.SlotForget) {
		return nil
	}
	released := record.Phase == feedback.SlotReleased && record.Logical == nil
	conn, err := m.Control.Physical(ctx)
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && released:
		return nil
	case err != nil:
		return slots.Unchecked(name, err)
	}
	defer conn.Close()
	seen, err := physicalNamesakes{}.look(ctx, conn.Conn, name)
	switch {
	case err != nil:
		return err
	case released && record.Move().StaysUpstream(seen):
		return nil
	case !seen.Exists:
		return m.forgetMissing(ctx, record, name)
	}
	// This fails as it would for the consumer. So a logical slot keeps its tombstone, and with that its gate.
	if err := conn.VisitSlot(name, nil); err != nil {
		return err
	}

	original := feedback.Namesake{Position: seen.Position}
	if seen.Inexact {
		original = feedback.Namesake{Inexact: true}
	}
	return m.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		taken := catalog.Slot{Name: name, Flushed: cmp.Or(original.Position, start.Start), Namesake: original}
		tx.Log(zap.InfoLevel, "taking over a slot from the upstream", slots.Field(name), zap.Stringer("lsn", taken.Flushed))
		_, err := tx.Add(taken, feedback.SlotTakeOver)
		return err
	})
}

// forgetMissing removes the tombstone, if any, of a slot that the upstream no longer has. It returns the consumer's
// error.
func (m *Mover) forgetMissing(ctx context.Context, record catalog.Slot, name protocol.SlotName) error {
	if record.Phase != feedback.SlotAbsent {
		if err := m.step(ctx, name, feedback.SlotForget, feedback.Namesake{}); err != nil {
			return err
		}
	}
	return slots.Missing(name)
}
