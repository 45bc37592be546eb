package slots

import (
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// EvictBefore invalidates the physical slots, and ends the streams, that need WAL before pos.
func (c Claims) EvictBefore(pos protocol.LSN) error {
	behind := func(s catalog.Slot) bool { return s.Logical == nil && s.Flushed != 0 && s.Flushed < pos }
	// The write also stores all progress. So a slot whose stored position alone was behind lets go, and stays.
	return c.table.update(func(tx *Tx) error {
		for _, l := range tx.streams() {
			if needed := l.walNeededLocked(); needed != 0 && needed < pos || l.slot != nil && behind(l.slot.Slot) {
				evictStream(tx, l)
			}
		}
		for _, d := range tx.Where(behind) {
			if d.Phase == feedback.SlotTakingOver {
				d.Namesake, d.Flushed = d.Move().ExpectedNamesake(), 0 // Its original still holds the WAL.
			} else {
				invalidate(d)
			}
		}
		return nil
	})
}

// EvictFromFeed invalidates the slot that needs the oldest part of a feed.
// One that has a route without that feed keeps only that route instead.
func (c Claims) EvictFromFeed(id feedback.FeedID) error {
	if err := c.table.Store(); err != nil { // Nobody is to be evicted for progress that is only not stored yet.
		return err
	}
	return c.table.update(func(tx *Tx) error {
		var oldest feedback.Oldest[protocol.LSN]
		for name, e := range c.table.slots {
			for _, record := range e.versions() {
				oldest.Lower(record.Needs(id), string(name))
			}
		}
		if oldest.Value == 0 {
			return nil
		}
		d := tx.Slot(protocol.SlotName(oldest.Holder))
		if route, found := routeWithout(d, id); found {
			d.Reroute(func(next *catalog.Subscription) { next.Route, next.Spares = route, nil })
			return nil
		}
		if l := d.entry.lease; l != nil {
			evictStream(tx, l)
		}
		d.forgetCopier()
		if d.Phase.Allows(feedback.SlotEvict) {
			d.Namesake = feedback.Namesake{}
			return d.Step(feedback.SlotEvict)
		}
		invalidate(d)
		return nil
	})
}

// routeWithout finds a route of a slot with spares that does without a feed: the present one, or the one before a look.
func routeWithout(d *Draft, id feedback.FeedID) (route feedback.Route, found bool) {
	if !d.Fed() || len(d.Logical.Spares) == 0 {
		return route, false
	}
	routes := []feedback.Route{d.Logical.Route}
	for _, spare := range d.Logical.Spares {
		if d.entry.lease == nil && d.Flushed <= spare.Left {
			routes = append(routes, spare.Route)
		}
	}
	i := slices.IndexFunc(routes, func(route feedback.Route) bool { return route.Needs(id, d.Flushed) == 0 })
	if i < 0 {
		return route, false
	}
	return routes[i], true
}

func evictStream(tx *Tx, l *Lease) {
	tx.Log(zap.WarnLevel, "ending the stream that is furthest behind, to keep the spool within its size limit",
		zap.Stringer("consumer", l.client))
	l.end(tx, protocol.Fatalf(protocol.AdminShutdown,
		"terminating connection because the spool has reached its size limit").
		WithDetail("This consumer is the furthest behind."))
}

func invalidate(d *Draft) {
	d.tx.Log(zap.WarnLevel, "invalidating the slot that is furthest behind, to keep the spool within its size limit",
		Field(d.Name), zap.Stringer("flushed", d.Flushed))
	d.Invalidated = true
	d.forgetClaims()
}
