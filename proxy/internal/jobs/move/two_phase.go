package move

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// preparedPatience is how long a takeover waits for prepared transactions to end.
	preparedPatience = time.Second
	// feedPatience is how long a release waits for the slot's feed to reach the upstream's present.
	feedPatience = 5 * time.Second
)

// NoteCreatedTwoPhase records since when a slot is two-phase that a client has just created so on the upstream. That is
// its position. If this fails, the slot is taken over like one that was created directly.
func (m *Mover) NoteCreatedTwoPhase(ctx context.Context, name protocol.SlotName, database string) {
	tombstone := m.Slots.Record(name)
	conn, err := m.Control.Logical(ctx, catalog.FeedKey{Database: database})
	if err != nil {
		return
	}
	defer conn.Close()
	if slot, err := conn.InspectLogicalSlot(name); err == nil && slot.TwoPhase && tombstone.Logical != nil {
		m.logFailure(m.Moves.NoteTwoPhase(tombstone, slot.Confirmed))
	}
}

// twoPhaseSince returns since when a two-phase original is so. If the relay cannot tell which PREPAREs its consumer has
// had, the error is a slots.StaysError.
func twoPhaseSince(
	ctx context.Context, conn *upstream.Conn, original upstream.LogicalSlot, tombstone catalog.Slot,
) (since protocol.LSN, err error) {
	facts := feedback.TwoPhaseOriginal{Confirmed: original.Confirmed, Since: original.TwoPhaseAt}
	if tombstone.Phase == feedback.SlotUpstream && tombstone.Logical != nil {
		facts.Since = cmp.Or(facts.Since, tombstone.Logical.TwoPhaseAt)
	}
	if stay := tombstone.Stay; stay != nil && stay.Reason == feedback.StayPrepared {
		facts.Settled = stay.Until
	}
	if facts.Since == 0 && facts.Settled == 0 {
		if facts.Settled, err = awaitPreparedEnded(ctx, conn); err != nil {
			return 0, err
		}
	}
	since, until := facts.TakeOver()
	if since == 0 {
		return 0, slots.StaysError{Stay: feedback.Stay{Reason: feedback.StayPrepared, Until: until}}
	}
	return since, nil
}

// awaitPreparedEnded returns a position by which the transactions that are prepared now have ended. That is zero if
// they do not end within a moment.
func awaitPreparedEnded(ctx context.Context, conn *upstream.Conn) (protocol.LSN, error) {
	awaited, end, err := conn.PreparedTransactions(ctx)
	if errors.Is(err, upstream.ErrPreparedHidden) {
		return 0, nil
	}
	for began := time.Now(); err == nil && len(awaited) > 0; {
		if time.Since(began) > preparedPatience || !notify.Pause(ctx, preparedPatience/20, nil) {
			return 0, context.Cause(ctx)
		}
		var still []protocol.XID
		still, end, err = conn.PreparedTransactions(ctx)
		awaited = slices.DeleteFunc(awaited, func(xid protocol.XID) bool { return !slices.Contains(still, xid) })
	}
	return end, err
}

// alignTwoPhase makes a namesake two-phase if its slot is, or the reverse. It fails for as long as the namesake would
// send a PREPARE late that the consumer has had.
func (l logicalNamesakes) alignTwoPhase(ctx context.Context, conn *upstream.Conn, record catalog.Slot) error {
	namesake, err := conn.InspectLogicalSlot(record.Name)
	since := record.Logical.TwoPhaseSince()
	switch on := record.Logical.TwoPhaseAt != 0; {
	case err != nil, since == 0 && on == namesake.TwoPhase:
		return err
	case since == 0:
		return conn.AlterTwoPhase(record.Name, on)
	case record.Flushed < since:
		return protocol.Errorf(protocol.ObjectInUse, "waiting for the consumer to reach %s, where two-phase begins", since)
	case !namesake.TwoPhase:
		if namesake.TwoPhaseAt, err = conn.AdvanceLogicalSlot(ctx, record.Name, since); err != nil {
			return err
		}
		if err := conn.BeginTwoPhase(ctx, record.Name); err != nil {
			return err
		}
	}
	if at := cmp.Or(namesake.TwoPhaseAt, namesake.Confirmed); at > since {
		return l.checkNonePreparedBefore(ctx, conn, record, at)
	}
	return nil
}

// checkNonePreparedBefore fails unless the consumer has had the commit of every transaction that was prepared before a
// position.
func (l logicalNamesakes) checkNonePreparedBefore(
	ctx context.Context, conn *upstream.Conn, record catalog.Slot, at protocol.LSN,
) error {
	var pins feeds.Pins
	defer pins.Release()
	record, err := l.Slots.PinFeeds(ctx, &pins, record.Name)
	if err != nil {
		return err
	}
	if !record.Fed() {
		return slots.Invalidated(record.Name)
	}
	feed := l.Feeds.Get(record.Logical.Feed)
	awaited, complete, err := present.PreparedBefore(ctx, conn, feed, feedPatience, at, record.Flushed)
	switch {
	case err != nil:
		return err
	case !complete:
		return protocol.Errorf(protocol.ObjectInUse, "waiting for the feed to catch up")
	case len(awaited) > 0:
		return protocol.Errorf(protocol.ObjectInUse,
			"waiting for the prepared transaction %d to end, and for the consumer to have that", awaited[0])
	}
	return nil
}
