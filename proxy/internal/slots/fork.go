package slots

import (
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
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

// betweenTimelines reports whether a cut may still come for a slot. A spare route counts, since the consumer may have
// transactions from its feed. So does a leg whose feed has gone ahead, since that has other transactions past the fork.
func betweenTimelines(set *feeds.Set, s catalog.Slot) bool {
	present := set.Get(s.Logical.Feed).Record()
	for _, route := range s.Logical.Routes() {
		feed := set.Get(route.Feed)
		record := feed.Record()
		ahead := func(leg feedback.Leg) bool {
			earlier := set.Get(leg.Feed)
			return earlier != nil &&
				(earlier.Healthy() && earlier.Record().Cut.At != 0 || earlier.Record().History.Tip() > record.History.Tip())
		}
		behind := record.History.Tip() < present.History.Tip() || slices.ContainsFunc(route.Legs, ahead)
		if record.Cut.At != 0 || feed.Healthy() && behind {
			return true
		}
	}
	return false
}

// stranded returns the failure of a route's feed if that could not follow a promotion, and a leg before it has. The
// route then has the transactions of two timelines.
func stranded(set *feeds.Set, route feedback.Route) *protocol.Error {
	last := set.Get(route.Feed)
	history := last.Record().History
	for _, leg := range route.Legs {
		if earlier := set.Get(leg.Feed); earlier != nil {
			if theirs := earlier.Record().History; theirs.Tip() > history.Tip() && theirs.Fork(history) < leg.Until {
				return last.Status().Failure
			}
		}
	}
	return nil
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
	if failure := stranded(set, s.Logical.Route); failure != nil {
		return 0, s.Logical.Fork, failure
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
