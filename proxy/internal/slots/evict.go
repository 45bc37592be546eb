package slots

import (
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// evictionCause completes "to keep ..." in the log.
type evictionCause string

const (
	spoolLimit evictionCause = "the spool within its size limit"
	ownLimit   evictionCause = "its backlog within its share of the spool"
)

// EvictBefore evicts the physical slots, and ends the streams, that need WAL before pos and may be evicted.
func (c Claims) EvictBefore(pos protocol.LSN) error {
	t := c.table
	// The write also stores all progress. So a slot whose stored position alone was behind lets go, and stays.
	return t.update(func(tx *Tx) error {
		behind := func(s catalog.Slot) bool {
			return s.Logical == nil && s.Flushed != 0 && s.Flushed < pos && !s.Parking.Set() && t.QuotaOf(s).Evicts()
		}
		for _, l := range tx.streams() {
			claim := l.walClaimLocked()
			if behind(claim) && (l.slot == nil || !behind(l.slot.Slot)) {
				evictStream(tx, l, spoolLimit)
			}
		}
		for _, d := range tx.Where(behind) {
			evict(d, spoolLimit)
		}
		return nil
	})
}

// EvictFromFeed evicts the slot that needs the oldest part of a feed, among those that may be evicted.
// One that has a route without that feed keeps only that route instead.
func (c Claims) EvictFromFeed(id feedback.FeedID) error {
	t := c.table
	if err := t.Store(); err != nil { // Nobody is to be evicted for progress that is only not stored yet.
		return err
	}
	return t.update(func(tx *Tx) error {
		var oldest feedback.Oldest[protocol.LSN]
		for name, e := range t.slots {
			if !t.QuotaOf(e.Slot).Evicts() {
				continue
			}
			for _, record := range e.versions() {
				oldest.Lower(record.Needs(id), string(name))
			}
		}
		if oldest.Value != 0 {
			evictFrom(tx.Slot(protocol.SlotName(oldest.Holder)), id, spoolLimit)
		}
		return nil
	})
}

// Evict evicts a slot that has outgrown its quota, unless it may no longer be evicted. A slot whose other key was only
// looked at goes back to the route before.
func (b Backlogs) Evict(name protocol.SlotName) error {
	return b.table.update(func(tx *Tx) error {
		d := tx.Slot(name)
		if d.entry.oldestLocked() == 0 || d.Phase.Tombstone() || !b.table.QuotaOf(d.Slot).Evicts() {
			return nil
		}
		var last feedback.FeedID
		if d.Logical != nil {
			last = d.Logical.Feed
		}
		evictFrom(d, last, ownLimit)
		return nil
	})
}

// evictFrom frees a log of a slot. A slot that has a route without that log keeps only that route.
func evictFrom(d *Draft, id feedback.FeedID, cause evictionCause) {
	if route, found := routeWithout(d, id); found {
		d.Reroute(func(next *catalog.Subscription) { next.Route, next.Spares = route, nil })
	} else {
		evict(d, cause)
	}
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

// evict ends a slot's stream, and invalidates the slot. One that is being taken over only lets go of the spool, since
// its original has all that the consumer needs.
func evict(d *Draft, cause evictionCause) {
	if l := d.entry.lease; l != nil && !l.ended {
		evictStream(d.tx, l, cause)
	}
	d.forgetCopier()
	switch {
	case d.Phase != feedback.SlotTakingOver:
		d.tx.Log(zap.WarnLevel, "invalidating the slot, to keep "+string(cause),
			Field(d.Name), zap.Stringer("flushed", d.Flushed))
		d.Invalidated = true
		d.forgetClaims()
	case d.Logical == nil:
		d.Namesake, d.Flushed, d.Parking = d.Move().ExpectedNamesake(), 0, feedback.Parking{}
	default:
		d.Namesake = feedback.Namesake{}
		_ = d.Step(feedback.SlotEvict) // This phase allows it.
	}
}

func evictStream(tx *Tx, l *Lease, cause evictionCause) {
	tx.Log(zap.WarnLevel, "ending a stream that is far behind, to keep "+string(cause),
		zap.Stringer("consumer", l.client))
	l.end(tx, protocol.Fatalf(protocol.AdminShutdown,
		"terminating connection because the spool has reached its size limit").
		WithDetail("This consumer is the furthest behind, or past its slot's max_size."))
}
