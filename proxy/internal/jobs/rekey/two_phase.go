package rekey

import (
	"cmp"
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// beginTwoPhase is for a change that makes the slot two-phase. That takes a new feed, which begins no earlier than the
// consumer starts, or the consumer would miss PREPAREs. Until there it gets whole transactions.
func (c *change) beginTwoPhase() {
	start := cmp.Or(slices.Min(c.wanted), c.slot.Logical.Restored)
	c.beginsTwoPhase, c.key.TwoPhaseAt = true, max(c.slot.Flushed, start)
	// A skip goes by its transaction's position, which must not become that of the PREPARE.
	if info, _ := c.Slots.Find(c.slot.Name); info.SkipsAhead() {
		_, end := c.old.Range()
		c.key.TwoPhaseAt = max(c.key.TwoPhaseAt, end)
	}
}

// checkOlderPrepared returns a refusal if a two-phase feed from pos would decode a late PREPARE that is older than
// one of the new publications. Before PostgreSQL 18 that fails for good, whereas a direct slot sends just the commit.
func (c *change) checkOlderPrepared(ctx context.Context, pos protocol.LSN) (refusal, err error) {
	if c.key.TwoPhaseAt == 0 || c.old.Key().TwoPhaseAt == 0 || c.conn.MajorVersion() >= 18 || c.decodesAnywhere() {
		return nil, nil
	}
	late, complete, err := present.PreparedBefore(ctx, c.conn, c.old.Feed, catchUpPatience, pos, pos)
	// A feed that has failed or is parked gets no further before this change.
	if err == nil && !complete && c.old.Healthy() && !c.old.Record().Parked {
		return nil, protocol.Errorf(protocol.CannotConnectNow,
			"the two-phase slot cannot change its publications until its feed has caught up")
	}
	if err != nil || len(late) == 0 {
		return nil, err
	}
	today, err := c.conn.Publications(c.key.Publications)
	for name, publication := range today {
		older := func(xid protocol.XID) bool { return publication.Altered.Widen(xid) < publication.Altered }
		if i := slices.IndexFunc(late, older); i >= 0 && !slices.Contains(c.old.Key().Publications, name) {
			return protocol.Errorf(protocol.CannotConnectNow,
				"the slot cannot change to the publication %q until the older prepared transaction %d has ended",
				name, late[i]), nil
		}
	}
	return nil, err
}

// keepPrepares has a leg on a two-phase feed keep the PREPAREs of its commits, if it is served whole or without the
// transactions of other origins.
func (c *change) keepPrepares(ctx context.Context, route feedback.Route) error {
	from := c.slot.Flushed
	for i, leg := range route.Legs {
		feed := c.Feeds.Get(leg.Feed)
		whole := c.beginsTwoPhase || leg.TwoPhaseOn(c.key.TwoPhaseAt) == 0
		if feed.Key().TwoPhaseAt != 0 && (whole || c.key.NoOrigin && !feed.Key().NoOrigin) {
			var err error
			if route.Legs[i].From, err = queue.OldestPrepare(ctx, feed.Log(), from, leg.Until); err != nil {
				return err
			}
		}
		from = leg.Until
	}
	return nil
}
