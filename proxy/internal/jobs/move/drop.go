package move

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
)

// Drop removes a slot, and its namesake if nothing else uses that.
// For a slot that the relay does not have it returns slots.ErrNotHere.
func (m *Mover) Drop(ctx context.Context, by slots.Dropper, command protocol.DropSlot) error {
	if m.Names.Owns(command.Name) {
		return slots.OwnSlot(command.Name)
	}
	for {
		err := m.tryDrop(ctx, by, command.Name)
		inUse, is := errors.AsType[slots.InUseError](err)
		if !is || !command.Wait {
			return err
		}
		select {
		case <-inUse.Idle:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (m *Mover) tryDrop(ctx context.Context, by slots.Dropper, name protocol.SlotName) error {
	unlock, err := m.Slots.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	// The slot's feed must not be retired before it has been told to linger.
	var pins feeds.Pins
	defer pins.Release()
	if _, err := m.Slots.PinFeeds(ctx, &pins, name); err != nil {
		return err
	}
	wait := commit.Mirrored
	if m.Slots.Describe(name).Temporary {
		wait = commit.Local
	}
	var before feedback.SlotPhase
	err = m.Slots.Update(ctx, wait, func(tx *slots.Tx) error {
		d := tx.Slot(name)
		before = d.Phase
		switch {
		case before == feedback.SlotDropping:
			return slots.Missing(name)
		case before == feedback.SlotAbsent, before == feedback.SlotUpstream && by.Client == nil:
			return slots.ErrNotHere
		}
		return d.Drop(by)
	})
	switch {
	case err != nil:
		return err
	// To a client a tombstone is no slot. An operator drops the tombstone of a release.
	case before.Tombstone() && by.Client != nil:
		return slots.ErrNotHere
	}
	if err := upkeep.Linger(m.Slots, m.Feeds, name); err != nil {
		return err
	}
	if m.Slots.Record(name).Phase == feedback.SlotDropping {
		ctx, cancel := context.WithTimeout(ctx, lookTimeout)
		defer cancel()
		_ = m.advance(ctx, name, nil) // Run tries again.
	}
	return nil
}
