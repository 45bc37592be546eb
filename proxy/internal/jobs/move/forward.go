package move

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool/catalog"
)

// ForwardLogical calls forward, which tunnels a stream to a logical slot on the upstream, unless that slot is meant
// to be held back. A released slot moves while it is tunnelled, which must not pass for its consumer having left.
func (m *Mover) ForwardLogical(
	ctx context.Context, client *slots.Client, name protocol.SlotName, database string, forward func() error,
) error {
	if m.Names.Owns(name) {
		return slots.OwnSlot(name)
	}
	defer m.Slots.LeaseTunnel(client, name, true).Close()
	if m.Moves.HeldBack(name) && !name.TableSync() {
		return m.refuseForward(ctx, name, database)
	}
	tombstone := m.Slots.Record(name)
	if tombstone.Logical == nil || !tombstone.Phase.Allows(feedback.SlotForward) {
		return forward()
	}
	// Each of the two steps fails if the tombstone is gone, and then has nothing left to do.
	_ = m.step(ctx, name, feedback.SlotForward, feedback.Namesake{})
	err := forward()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookTimeout)
	defer cancel()
	if position := m.settledPosition(ctx, tombstone); position != 0 {
		_ = m.step(ctx, name, feedback.SlotSettle, feedback.Namesake{Position: position})
	}
	return err
}

// refuseForward returns the error for a slot that is meant to be held back, and that no feed can serve.
func (m *Mover) refuseForward(ctx context.Context, name protocol.SlotName, database string) error {
	conn, err := m.Control.Logical(ctx, catalog.FeedKey{Database: database})
	if err != nil {
		return slots.Unchecked(name, err)
	}
	defer conn.Close()
	slot, err := conn.InspectLogicalSlot(name)
	switch {
	case err != nil:
		return slots.Unchecked(name, err)
	case !slot.Exists:
		return slots.Missing(name)
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"replication slot %q has a delay, a pause, a stop point or a hold rule, but the relay cannot serve it from a feed",
		name).
		WithDetail("That takes a permanent pgoutput slot without two-phase, valid options, publications that exist, " +
			"a free slot on the upstream, and upstream.take_over.").
		WithHint("Remove the cause. Or lift all of those, and the stream is forwarded as it comes.")
}

// settledPosition returns where a namesake stands once its walsender is gone, or zero.
func (m *Mover) settledPosition(ctx context.Context, tombstone catalog.Slot) protocol.LSN {
	conn, err := m.namesakesOf(tombstone).dial(ctx, tombstone)
	if err != nil {
		return 0
	}
	defer conn.Close()
	deadline := time.Now().Add(lookTimeout / 4)
	for {
		namesake, err := conn.InspectLogicalSlot(tombstone.Name)
		// If it stays active, the consumer has gone there directly.
		if err != nil || !namesake.Active || time.Now().After(deadline) {
			return namesake.Confirmed
		}
		notify.Pause(ctx, 10*time.Millisecond, nil)
	}
}
