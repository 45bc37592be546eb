package slots

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Guard is the failover guard, which keeps the history that the relay last followed.
type Guard interface {
	// History is nil before first contact.
	History() protocol.History
	// Follow durably moves to the history of a server that was promoted, and had that slot.
	Follow(history protocol.History, promoted protocol.SlotName) error
}

// Forks is the view of the table that takes the slots through the upstream's promotions.
type Forks struct {
	table *Table
	guard Guard
}

// NewForks returns that view of a table.
func NewForks(t *Table, guard Guard) Forks { return Forks{table: t, guard: guard} }

// CutBack durably moves physical positions past a fork back to it.
func (f Forks) CutBack(fork protocol.LSN) error {
	t := f.table
	return t.update(func(tx *Tx) error {
		for _, d := range tx.Where(func(s catalog.Slot) bool { return s.Logical == nil }) {
			if d.Flushed > fork && !d.Mirror {
				tx.Log(zap.WarnLevel, "a consumer has WAL past the fork, and may not be able to follow the new timeline",
					Field(d.Name), zap.Stringer("flushed", d.Flushed), zap.Stringer("fork", fork))
				d.PastFork = fork
			}
			d.Flushed, d.Replayed = min(d.Flushed, fork), min(d.Replayed, fork)
			d.Parking.Until = min(d.Parking.Until, fork)
		}
		for _, s := range tx.Dropped() {
			if s.Logical == nil && s.Flushed > fork {
				s.Flushed, s.Replayed = fork, min(s.Replayed, fork)
				tx.PutDropped(s)
			}
		}
		tx.then(func() {
			t.options.Follower.CutBack(fork)
			for l := range t.leases {
				if !l.logical {
					l.claim.Flushed, l.claim.Replayed = min(l.claim.Flushed, fork), min(l.claim.Replayed, fork)
				}
			}
		})
		return nil
	})
}

// Track takes in the upstream's history, and reports whether that is another than before. Then a server
// was promoted, and the slot that it had, if one is named, claims nothing until it is used again.
func (f Forks) Track(history protocol.History, promoted protocol.SlotName) (changed bool, err error) {
	before := f.guard.History()
	if slices.Equal(before, history) {
		return false, nil
	}
	if before == nil {
		return false, f.guard.Follow(history, "")
	}
	err = f.table.update(func(tx *Tx) error {
		d := tx.Slot(promoted)
		if d.Phase == feedback.SlotAbsent || d.Phase.Tombstone() || d.Logical != nil {
			return nil
		}
		tx.Log(zap.InfoLevel, "a slot's standby was promoted, so the slot holds nothing until it is used again",
			Field(promoted))
		if l := d.entry.lease; l != nil {
			l.end(tx, ErrForked)
		}
		d.Promoted, d.PastFork = true, 0
		d.forgetClaims()
		return nil
	})
	if err != nil {
		return false, err
	}
	return true, f.guard.Follow(history, promoted)
}

// CutFeed durably moves a feed's slots back to a cut, and notes the fork in each. Their streams end first.
// If the cut is zero, only two kinds of stream end: a relay's, so that it learns of the new timeline, and
// one whose spare route may yet be cut.
func (f Forks) CutFeed(ctx context.Context, id feedback.FeedID, cut feedback.Cut) error {
	for {
		var (
			idle     <-chan struct{}
			cutGates []*gates.Gate
		)
		err := f.table.update(func(tx *Tx) error {
			drafts := tx.Where(func(s catalog.Slot) bool { return s.Fed() && s.Logical.EndsIn(id) })
			for _, d := range drafts {
				if l := d.entry.lease; l != nil && (cut.At != 0 || l.client.IsRelay || len(d.Logical.Spares) > 0) {
					idle = d.entry.idle.Next()
					tx.then(func() { l.client.Terminate(ErrForked) })
				}
			}
			if idle == nil && cut.At != 0 {
				cutGates = cutSlots(tx, drafts, id, cut)
			}
			return nil
		})
		for _, gate := range cutGates {
			if err == nil {
				err = gate.CutBack(cut.At)
			}
		}
		if idle == nil || err != nil {
			return err
		}
		select {
		case <-idle:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// cutSlots cuts back the slots of a feed, and its dropped ones. It returns their gates.
func cutSlots(tx *Tx, drafts []*Draft, id feedback.FeedID, cut feedback.Cut) (cutGates []*gates.Gate) {
	for _, d := range drafts {
		cutGates = append(cutGates, cutSlot(tx, &d.Slot, id, cut))
	}
	for _, s := range tx.Dropped() {
		if s.Logical != nil && s.Logical.Feed == id {
			cutGates = append(cutGates, cutSlot(tx, &s.Slot, id, cut))
			tx.PutDropped(s)
		}
	}
	return cutGates
}

func cutSlot(tx *Tx, s *catalog.Slot, id feedback.FeedID, cut feedback.Cut) *gates.Gate {
	gate, next := tx.table.gateOf(*s), *s.Logical
	lost := protocol.MaxLSN
	next.ChangeRoutes(func(route feedback.Route) feedback.Route {
		if route.Feed != id {
			return route
		}
		lost = min(lost, cmp.Or(tx.table.options.Feeds.Share(route.Last()).Entry().Lost, cut.Lost))
		return route.CutBack(cut.At)
	})
	cut.Lost = lost
	delivery, _ := gate.Progress()
	next.Fork = next.Fork.With(cut, delivery.Applied(max(s.Flushed, s.Replayed)), delivery.Offered)
	if next.Fork.Diverged() && !s.Logical.Fork.Diverged() {
		tx.Log(zap.ErrorLevel, "a consumer has transactions that the new primary lacks, and is refused",
			Field(s.Name), zap.Stringer("fork", cut.At))
		tx.Audit(audit.Relay.Entry(s.Name, audit.Diverge, "its consumer has transactions past the fork at %s", cut.At))
	}
	next.Restored = min(next.Restored, cut.At)
	s.Logical, s.Flushed, s.Replayed = &next, min(s.Flushed, cut.At), min(s.Replayed, cut.At)
	return gate
}

// betweenTimelines reports whether a cut may still come for a slot. A spare route
// counts, since the consumer may have transactions from its feed.
func betweenTimelines(set *feeds.Set, s catalog.Slot) bool {
	present := set.Get(s.Logical.Feed).Record()
	return slices.ContainsFunc(s.Logical.Routes(), func(route feedback.Route) bool {
		feed := set.Get(route.Feed)
		return feed.Record().Cut.At != 0 || feed.Healthy() && feed.Record().History.Tip() < present.History.Tip()
	})
}

// resume judges the position that a stream asks for by the fork that its slot has noted, and returns where it starts.
func resume(d *Draft, asked protocol.LSN, byRelay bool) (protocol.LSN, error) {
	start, fork, err := judgeStart(d.tx.table.options.Feeds, d.Slot, asked, byRelay)
	if d.Fed() && fork != d.Logical.Fork {
		d.Reroute(func(next *catalog.Subscription) { next.Fork = fork })
	}
	return start, err
}

// judgeStart is resume, and returns the slot's next note of a fork in place of storing it.
func judgeStart(
	set *feeds.Set, s catalog.Slot, asked protocol.LSN, byRelay bool,
) (start protocol.LSN, fork feedback.Fork, err error) {
	if !s.Fed() {
		return 0, fork, Invalidated(s.Name)
	}
	if betweenTimelines(set, s) {
		return 0, s.Logical.Fork, protocol.Errorf(protocol.CannotConnectNow, "the slot's feed is moving to a new timeline")
	}
	start, fork = s.Logical.Fork.Resume(asked, byRelay)
	if fork.Cleared && s.Flushed >= fork.End {
		fork = feedback.Fork{}
	}
	if fork.Refused {
		return 0, fork, Diverged(s.Name, fork)
	}
	return start, fork, nil
}
