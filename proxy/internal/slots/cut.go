package slots

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// CutFeed durably moves a feed's slots back to a cut, and notes the fork in each. Their streams end first, and so do
// those with a leg on the feed past the cut. If the cut is zero, only two kinds of stream end: a relay's, so that it
// learns of the new timeline, and one whose spare route may yet be cut.
func (f Forks) CutFeed(ctx context.Context, id feedback.FeedID, cut feedback.Cut) error {
	stay := func(last feedback.ShareRef) (feedback.ShareRef, protocol.LSN) {
		return last, cmp.Or(f.table.options.Feeds.Share(last).Entry().Lost, cut.Lost)
	}
	return f.apply(ctx, cutting{Cut: cut, feed: id, onward: stay})
}

// TakeBack is CutFeed for a share that began past the cut. Its slots go on from an earlier share with the same key,
// whose feed the caller has locked. They stay if that no longer has what follows the cut.
func (f Forks) TakeBack(ctx context.Context, from, to feedback.ShareRef, cut feedback.Cut) error {
	c := cutting{
		Cut: cut, feed: from.Feed, only: &from.Share,
		onward: func(feedback.ShareRef) (feedback.ShareRef, protocol.LSN) { return to, cut.Lost },
		void: func(tx *Tx) bool {
			return tx.StartOf(to) > cut.At && f.table.options.Feeds.Share(to).Entry().End() > cut.At
		},
	}
	// The gates are cut before the slots leave. Afterwards nothing would repeat that if a crash came between.
	first := c
	first.inPlace = true
	if err := f.apply(ctx, first); err != nil {
		return err
	}
	return f.apply(ctx, c)
}

// EndsIn reports whether any slot goes on from a feed, or would if it were restored.
func (f Forks) EndsIn(id feedback.FeedID) bool {
	t, c := f.table, cutting{feed: id}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.slots {
		if c.hits(e.Slot) {
			return true
		}
	}
	return slices.ContainsFunc(t.droppedLocked(), func(s catalog.DroppedSlot) bool { return c.hits(s.Slot) })
}

// cutting is a cut of the routes that end in a feed, or in only one of its shares.
type cutting struct {
	feedback.Cut
	feed feedback.FeedID
	only *feedback.ShareID
	// onward returns, for the share that a route ends in, the one that it is to end in, and its first lost item.
	onward func(feedback.ShareRef) (feedback.ShareRef, protocol.LSN)
	// void, if it is set, reports whether nothing is to be done.
	void func(*Tx) bool
	// inPlace says that the slots note the fork and have their gates cut, but keep their routes and positions.
	inPlace bool
}

func (c cutting) cuts(route feedback.Route) bool {
	return route.Feed == c.feed && (c.only == nil || route.Share == *c.only)
}

func (c cutting) hits(s catalog.Slot) bool {
	return s.Fed() && slices.ContainsFunc(s.Logical.Routes(), c.cuts)
}

// crosses reports whether a slot has a leg on the feed that reaches past the cut.
func (c cutting) crosses(s catalog.Slot) bool {
	return c.At != 0 && s.Fed() && slices.ContainsFunc(s.Logical.Legs, func(leg feedback.Leg) bool {
		return leg.Feed == c.feed && leg.Until > c.At
	})
}

func (f Forks) apply(ctx context.Context, c cutting) error {
	for {
		var (
			idle     <-chan struct{}
			cutGates []*gates.Gate
		)
		err := f.table.update(func(tx *Tx) error {
			if c.void != nil && c.void(tx) {
				return nil
			}
			for _, d := range tx.Where(func(s catalog.Slot) bool { return c.hits(s) || c.crosses(s) }) {
				if l := d.entry.lease; l != nil && (c.At != 0 || l.client.IsRelay || len(d.Logical.Spares) > 0) {
					idle = d.entry.idle.Next()
					tx.then(func() { l.client.Terminate(ErrForked) })
				}
			}
			if idle == nil && c.At != 0 {
				cutGates = c.cutSlots(tx)
			}
			return nil
		})
		for _, gate := range cutGates {
			if err == nil {
				err = gate.CutBack(c.At)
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

// cutSlots cuts back the slots, and the dropped ones. It returns their gates.
func (c cutting) cutSlots(tx *Tx) (cutGates []*gates.Gate) {
	for _, d := range tx.Where(c.hits) {
		cutGates = append(cutGates, c.cutSlot(tx, &d.Slot))
	}
	for _, s := range tx.Dropped() {
		if c.hits(s.Slot) {
			cutGates = append(cutGates, c.cutSlot(tx, &s.Slot))
			tx.PutDropped(s)
		}
	}
	return cutGates
}

func (c cutting) cutSlot(tx *Tx, s *catalog.Slot) *gates.Gate {
	gate, next, cut := tx.table.gateOf(*s), *s.Logical, c.Cut
	cut.Lost = protocol.MaxLSN
	next.ChangeRoutes(func(route feedback.Route) feedback.Route {
		if !c.cuts(route) {
			return route
		}
		last, lost := c.onward(route.Last())
		cut.Lost, route.Feed, route.Share = min(cut.Lost, lost), last.Feed, last.Share
		return route.CutBack(cut.At)
	})
	delivery, _ := gate.Progress()
	next.Fork = next.Fork.With(cut, delivery.Applied(max(s.Flushed, s.Replayed)), delivery.Offered)
	if next.Fork.Diverged() && !s.Logical.Fork.Diverged() {
		tx.Log(zap.ErrorLevel, "a consumer has transactions that the new primary lacks, and is refused",
			Field(s.Name), zap.Stringer("fork", cut.At))
		tx.Audit(audit.Relay.Entry(s.Name, audit.Diverge, "its consumer has transactions past the fork at %s", cut.At))
	}
	if c.inPlace {
		s.Logical = new(*s.Logical)
		s.Logical.Fork = next.Fork
		return gate
	}
	next.Restored = min(next.Restored, cut.At)
	s.Logical, s.Flushed, s.Replayed = &next, min(s.Flushed, cut.At), min(s.Replayed, cut.At)
	return gate
}
