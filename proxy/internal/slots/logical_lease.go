package slots

import (
	"cmp"
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/catalog"
)

// LeaseLogical gives a slot to a stream that asks for a key. The slot's feed may still have another.
// For a slot that the upstream may have it returns ErrNotHere.
func (t *Table) LeaseLogical(
	ctx context.Context, client *Client, name protocol.SlotName, key catalog.FeedKey,
) (*Lease, error) {
	if err := t.confirm(ctx, name); err != nil {
		return nil, err
	}
	l := t.newLease(client)
	l.logical, l.key, l.rerouted = true, key, notify.NewSignal()
	err := t.update(func(tx *Tx) error {
		d := tx.Slot(name)
		switch {
		case d.Phase == feedback.SlotAbsent || d.Phase.Tombstone():
			return ErrNotHere
		case d.entry.user(client) != nil:
			return d.CheckIdle(client)
		case d.Logical == nil:
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"cannot use physical replication slot for logical decoding")
		case d.Logical.Database != key.Database:
			return OtherDatabase(name)
		case d.Logical.Plugin != key.Plugin: // Another slot had the name when the stream's options were read.
			return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"replication slot %q has the output plugin %s", name, d.Logical.Plugin)
		}
		tx.then(func() {
			t.leases[l], l.gate = struct{}{}, d.Gate()
			if !client.Ordinary() {
				d.entry.host = client.Host
			}
		})
		return l.acquire(d)
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// confirm returns once the mirror has a slot's last change of key. A mirror that missed the
// change would make it again after a promotion, when a table copy may have begun.
func (t *Table) confirm(ctx context.Context, name protocol.SlotName) error {
	t.mu.Lock()
	unconfirmed := t.slots[name] != nil && t.slots[name].unconfirmed != nil
	t.mu.Unlock()
	if !unconfirmed {
		return nil
	}
	return t.Update(ctx, commit.Confirmed, func(tx *Tx) error {
		if e := tx.Slot(name).entry; e.unconfirmed != nil {
			tx.then(func() { e.unconfirmed = tx })
		}
		return nil
	})
}

// PassLegs is for a lease whose stream has not begun. It advances the slot past the legs that have another key,
// gives up its spare routes, and returns its position. The caller has the slot locked.
func (l *Lease) PassLegs(ctx context.Context) (pos protocol.LSN, err error) {
	err = l.table.Update(ctx, commit.Mirrored, func(tx *Tx) error {
		d := tx.Slot(l.slot.Name)
		if !d.Fed() {
			return Invalidated(d.Name)
		}
		if err := refuseUnproven(d.Slot); err != nil {
			return err
		}
		pos = d.Flushed
		for _, leg := range d.Logical.Legs {
			share := l.table.options.Feeds.Share(leg.Ref())
			if share.Record().Salvage != nil || !share.Key().Equal(keyOf(l.table, d.Slot)) {
				pos = max(pos, leg.Until)
			}
		}
		if err := admitAdvance(l.client, d, pos); err != nil {
			return err
		}
		d.Flushed, d.Replayed = pos, 0
		d.Reroute(func(next *catalog.Subscription) { next.Route, next.Spares = next.From(pos), nil })
		return nil
	})
	return pos, err
}

// Begin returns where a logical stream starts that asks for pos. onProbation says that the consumer's
// first report is not trusted until feedback.ProbationTime has passed, when it should be asked for another.
func (l *Lease) Begin(ctx context.Context, pos protocol.LSN) (start protocol.LSN, onProbation bool, err error) {
	t := l.table
	t.mu.Lock()
	name, wait := l.slot.Name, commit.Local
	// After a promotion of the mirror, its positions on the new timeline would be taken for the old one's.
	if l.slot.Logical.Fork.Set() {
		wait = commit.Mirrored
	}
	t.mu.Unlock()

	if revived := l.gate.State().Revived; pos != 0 && pos < revived {
		return 0, false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q was begun anew at %s for another subscriber than this one, which is at %s", name, revived, pos).
			WithHint("If this is the right one, disable the other's subscription, and run walrelay resync for this one.")
	}
	var refusal error
	err = t.Update(ctx, wait, func(tx *Tx) error {
		d := tx.Slot(name)
		refusal = checkRecovered(d, pos)
		if refusal == nil {
			start, refusal = resume(d, pos, l.client.IsRelay)
		}
		if refusal != nil {
			return nil //nolint:nilerr // The slot's record notes the refusal, so that is stored all the same.
		}
		start = max(cmp.Or(start, d.Logical.Restored), d.Flushed)
		onProbation = start > d.Flushed
		d.Replayed = min(d.Replayed, start) // A consumer that crashed has lost what it had not flushed.
		endRewind(d, start)
		endRecovery(d, start)
		history := t.options.Feeds.Get(d.Logical.Feed).Record().History
		tx.then(func() {
			if len(history) > 0 {
				l.timeline = history.Tip()
			}
			l.probation, l.begun = feedback.Probation{Slot: d.Flushed, Start: start}, tx.now()
			l.Sent(start)
		})
		return nil
	})
	if failure := cmp.Or(err, refusal); failure != nil {
		return 0, false, failure
	}
	if !l.client.Ordinary() {
		l.gate.Amend(feedback.Delivery.Streamed)
	}
	return start, onProbation, l.gate.Begin(start)
}

// endRewind notes that a slot which may have been rewound streams again, from start.
func endRewind(d *Draft, start protocol.LSN) {
	rewound := d.Logical.Rewound
	if rewound == 0 {
		return
	}
	d.Reroute(func(next *catalog.Subscription) { next.Rewound = 0 })
	if start > max(rewound, d.Flushed) {
		d.tx.Log(zap.WarnLevel, "a rewound slot's consumer starts from a later position of its own; "+
			"rewind again, and set a subscriber's origin back too",
			Field(d.Name), zap.Stringer("rewound_to", rewound), zap.Stringer("lsn", start))
	}
}

func (l *Lease) reportLogicalLocked(claim *feedback.Claim, status protocol.StandbyStatus) {
	if l.slot != nil && l.slot.Logical.Fork.Set() { // The consumer may still name a position of the old timeline.
		fork, sent := l.slot.Logical.Fork, l.position()
		status.Write = min(fork.Trust(status.Write), sent)
		status.Flush, status.Apply = min(fork.Trust(status.Flush), sent), min(fork.Trust(status.Apply), sent)
	}
	l.status, claim.Replayed = status, status.Apply
	delivery, _ := l.gate.Progress()
	l.probation.First, l.probation.StreamingFor = delivery.First, l.lastReply.Sub(l.begun)
	if l.probation.Trusts(status.Flush) {
		claim.Flushed = max(claim.Flushed, status.Flush)
	}
}

// Gate returns the gate of this stream's slot, or nil for a physical stream.
func (l *Lease) Gate() *gates.Gate { return l.gate }

// Rerouted has a value whenever Source may have changed since it was last received from.
func (l *Lease) Rerouted() <-chan struct{} { return l.rerouted }

// Source returns what a logical stream reads at pos. Its log stays open until the next call, or Close.
func (l *Lease) Source(pos protocol.LSN) (*queue.Source, error) {
	t := l.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if !l.slot.Fed() {
		return nil, Invalidated(l.slot.Name)
	}
	leg := l.slot.Logical.At(pos)
	l.reading = leg.Feed
	return sourceOn(t.options.Feeds, l.slot.Slot, leg, l.key)
}

// Inquiries returns those of the feed that brings the slot's newest changes.
func (l *Lease) Inquiries() (*feeds.Inquiries, error) {
	t := l.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if !l.slot.Fed() {
		return nil, Invalidated(l.slot.Name)
	}
	return &t.options.Feeds.Get(l.slot.Logical.Feed).Inquiries, nil
}

// sourceOn returns what a slot's consumer that wants a key reads on a leg. One from before the slot's route can be
// deleted at any time.
func sourceOn(set *feeds.Set, s catalog.Slot, leg feedback.Leg, wants catalog.FeedKey) (*queue.Source, error) {
	share := set.Share(leg.Ref())
	if share == nil {
		return nil, errFeedEnded
	}
	wants.TwoPhaseAt = s.Logical.TwoPhaseAt
	source := share.Source(leg, wants, s.Logical.Copied)
	if source.Log == nil {
		return nil, errFeedEnded
	}
	source.Failure = set.Share(s.Logical.Last()).Failure()
	return source, nil
}
