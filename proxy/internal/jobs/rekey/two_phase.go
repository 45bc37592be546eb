package rekey

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// beginTwoPhase is for a change that makes the slot two-phase. That takes a new feed, which begins no earlier than the
// consumer starts, or the consumer would miss PREPAREs. Until there it gets whole transactions.
func (c *change) beginTwoPhase() {
	c.beginsTwoPhase, c.key.TwoPhaseAt = true, max(c.slot.Flushed, slices.Min(c.wanted))
	// A skip goes by its transaction's position, which must not become that of the PREPARE.
	if info, _ := c.Slots.Find(c.slot.Name); info.SkipsAhead() {
		_, end := c.old.Range()
		c.key.TwoPhaseAt = max(c.key.TwoPhaseAt, end)
	}
}

// keepPrepares has the legs that are served whole from two-phase feeds keep the PREPAREs of their commits.
func (c *change) keepPrepares(ctx context.Context, route feedback.Route) error {
	from := c.slot.Flushed
	for i, leg := range route.Legs {
		feed := c.Feeds.Get(leg.Feed)
		if feed.Key().TwoPhaseAt != 0 && (c.beginsTwoPhase || leg.TwoPhaseOn(c.key.TwoPhaseAt) == 0) {
			var err error
			if route.Legs[i].From, err = queue.OldestPrepare(ctx, feed.Log(), from, leg.Until); err != nil {
				return err
			}
		}
		from = leg.Until
	}
	return nil
}
