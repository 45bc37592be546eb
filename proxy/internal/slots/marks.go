package slots

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// A mark is the record of a slot that the relay does not serve: one that was created on the
// upstream and has not streamed yet, one that was released, or a dropped one whose twin is left.

// CheckNewName says whether a logical slot of that name may be created on the upstream.
func (r *Registry) CheckNewName(name protocol.SlotName) error {
	if r.Dialer.Owns(name) {
		return duplicate(name).WithDetail(ownSlotDetail)
	}
	if record, found := r.record(name); found && (!record.Phase.Mark() || record.Phase == spool.SlotDropping) {
		return duplicate(name)
	}
	return nil
}

// NoteCreated records that a permanent logical slot was created on the upstream, so that
// it is listed until it is taken over.
func (r *Registry) NoteCreated(name protocol.SlotName, database string) error {
	if err := r.forgetMark(name); err != nil || name.TableSync() {
		return err
	}
	s := &slot{
		Slot: spool.Slot{
			Name: name, Phase: spool.SlotUpstream, Logical: &spool.Subscription{Database: database, Gate: spool.NewGateID()},
			InactiveSince: time.Now(),
		},
		retryAt: time.Now().Add(markRetry),
	}
	return r.change(func() error {
		_ = r.addLocked(s) // At the limit it goes unlisted.
		return nil
	})
}

// checkCreated forgets a slot that was created on the upstream, if it is gone there.
func (r *Registry) checkCreated(ctx context.Context, record spool.Slot) {
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: record.Logical.Database})
	gone := protocol.CodeOf(err) == protocol.InvalidCatalogName
	if err == nil {
		defer conn.Close()
		slot, err := conn.InspectLogicalSlot(record.Name)
		gone = err == nil && !slot.Exists
	}
	if gone {
		_ = r.forgetMark(record.Name) // The next look tries again.
	}
}

// forgetMark removes the mark of a slot that is on the upstream, if there is one.
func (r *Registry) forgetMark(name protocol.SlotName) error {
	err := r.remove(name, func(s *slot) error {
		if s.Phase != spool.SlotReleased && s.Phase != spool.SlotUpstream {
			return ErrNotHere
		}
		return nil
	})
	if errors.Is(err, ErrNotHere) {
		return nil
	}
	return err
}
