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

// Confirm moves the slot past the rows that a get has returned. Like a stream's report, it is stored within a second.
func (l *Lease) Confirm(pos protocol.LSN) {
	l.Sent(pos)
	// Only a claim to more is stored at once, and so can fail.
	_ = l.progress(func(claim *feedback.Claim) { claim.Flushed = max(claim.Flushed, pos) })
	l.gate.Amend(func(d feedback.Delivery) feedback.Delivery { return d.Got(pos) })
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

// checkNotWithheld refuses to advance a slot past changes that its last peek was not shown.
func checkNotWithheld(d *Draft, to protocol.LSN) error {
	delivery, _ := d.Gate().Progress()
	if delivery.Withheld == 0 || to <= max(delivery.Withheld, d.Flushed) {
		return nil
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"cannot advance replication slot %q past %s", d.Name, delivery.Withheld).
		WithDetail("The last peek at its changes ended there, because the relay kept the rest back.").
		WithHint("Advance it to the last LSN that the peek returned, or get its changes.")
}
