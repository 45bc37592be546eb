package slots

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// An ordinary connection has a lease while it gets or peeks at a slot's changes. That makes the slot active, but the
// connection is no walsender: it has no vote, and says nothing about the slot's usual consumer.

// Ordinary reports whether the client has an ordinary connection, and not one for replication.
func (c *Client) Ordinary() bool { return c.Backend != 0 }

// Reader returns the name by which the relay tells this client's program from others that read a slot in SQL. It is the
// same for all the connections of a pool.
func (c *Client) Reader() string { return c.Role + " " + c.ApplicationName }

// BeginCall returns where the rows of a get or a peek start.
//
// A peek may be anyone's. So it does not answer for the slot's consumer, which has yet to show where it stands after a
// fork or a rewind. A consumer that only peeks and advances has shown that once the slot has passed the fork.
func (l *Lease) BeginCall(ctx context.Context, get bool) (start protocol.LSN, err error) {
	t := l.table
	t.mu.Lock()
	s := l.slot.Slot
	_, _, refusal := judgeStart(t.options.Feeds, s, 0, false)
	t.mu.Unlock()
	switch fork := s.Logical.Fork; {
	case get, fork.Set() && s.Flushed > fork.At:
		start, _, err = l.Begin(ctx, 0)
		return start, err
	case refusal != nil:
		return 0, refusal
	case s.Unproven():
		return 0, refuseUnproven(s)
	}
	start = max(s.Logical.Restored, s.Flushed)
	l.Sent(start)
	return start, l.gate.Begin(start)
}

// Confirm moves the slot past the rows that a get has returned. Like a stream's report, it is stored within a second.
func (l *Lease) Confirm(got feedback.ChangesOutcome) {
	l.Sent(got.Reached)
	// Only a claim to more is stored at once, and so can fail.
	_ = l.progress(func(claim *feedback.Claim) { claim.Flushed = max(claim.Flushed, got.Reached) })
	l.gate.Amend(func(d feedback.Delivery) feedback.Delivery { return d.Got(got) })
}

// FeedPaused reports whether the last feed of the slot's route has stopped for want of room.
func (l *Lease) FeedPaused() bool {
	t := l.table
	t.mu.Lock()
	defer t.mu.Unlock()
	return l.slot.Fed() && t.options.Feeds.Get(l.slot.Logical.Feed).Status().State == feedback.StreamPaused
}

// Renew returns a new lease in place of one that began at pos and was closed. It fails unless that is the same slot
// still, at the same position of the same timeline.
func (l *Lease) Renew(ctx context.Context, name protocol.SlotName, pos protocol.LSN) (*Lease, error) {
	renewed, err := l.table.LeaseLogical(ctx, l.client, name, l.key)
	if errors.Is(err, ErrNotHere) {
		return nil, Missing(name)
	}
	if err != nil {
		return nil, err
	}
	start, _, err := renewed.Begin(ctx, 0)
	if err == nil && (start != pos || renewed.gate != l.gate || renewed.timeline != l.timeline) {
		err = protocol.Errorf(protocol.ObjectInUse, "replication slot %q has moved since its changes were read", name).
			WithHint("Run the query again, and fetch from its cursor at once.")
	}
	if err != nil {
		renewed.Close()
		return nil, err
	}
	return renewed, nil
}

// checkNotWithheld refuses to advance a slot past changes that the client's last get or peek was not shown.
func checkNotWithheld(client *Client, d *Draft, to protocol.LSN) error {
	delivery, _ := d.Gate().Progress()
	limit := delivery.Cutoffs.AdvanceLimit(client.Reader(), d.Flushed)
	if to <= limit {
		return nil
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"cannot advance replication slot %q past %s", d.Name, limit).
		WithDetail("The last get or peek ended there, because the relay kept the rest of its changes back.").
		WithHint("Advance it to the last LSN that the call returned, or get its changes.")
}
