package slots

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Backlogs is the view of the table that keeps one slot's backlog from costing another slot anything.
type Backlogs struct{ table *Table }

// NewBacklogs returns that view of a table.
func NewBacklogs(t *Table) Backlogs { return Backlogs{table: t} }

// QuotaOf returns the quota that is in force for a slot.
func (t *Table) QuotaOf(s catalog.Slot) feedback.Quota {
	return s.Quota.Over(t.config.Load().QuotaFor(s.Name))
}

// oldestLocked returns the position from which a slot's consumer may yet be sent something.
// A consumer can confirm more than it has been sent.
func (e *entry) oldestLocked() protocol.LSN {
	if l := e.lease; l != nil && !l.ended {
		return older(e.Flushed, l.position())
	}
	return e.Flushed
}

// List returns what each slot needs of each log, in no order.
func (b Backlogs) List() (all []feedback.Backlog) {
	t := b.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, e := range t.slots {
		backlog := feedback.Backlog{
			Slot: name, Span: feedback.Span{From: e.oldestLocked(), To: protocol.MaxLSN},
			Quota: t.QuotaOf(e.Slot), Streaming: e.lease != nil,
		}
		switch {
		case backlog.From == 0 || e.Phase.Tombstone():
		case e.Logical == nil:
			backlog.Kept = t.keptFor(e.Parking, backlog.From)
			all = append(all, backlog)
		case e.Fed():
			all = append(all, onRoutes(backlog, e.Logical)...)
		}
	}
	return all
}

// keptFor returns what the WAL log keeps for a consumer at a position. It is zero unless the slot is parked.
func (t *Table) keptFor(parking feedback.Parking, pos protocol.LSN) feedback.Span {
	if !parking.Set() || pos == 0 {
		return feedback.Span{}
	}
	return parking.Kept(pos, t.options.WAL.View().SegmentSize())
}

// onRoutes divides a logical slot's backlog among the feeds of its routes.
func onRoutes(whole feedback.Backlog, s *catalog.Subscription) (parts []feedback.Backlog) {
	for i, route := range s.Routes() {
		for pos := whole.From; pos != protocol.MaxLSN; pos = route.At(pos).Until {
			leg, part := route.At(pos), whole
			part.Log, part.Span, part.Spare = leg.Feed, feedback.Span{From: pos, To: leg.Until}, i > 0
			part.Share = leg.Share
			parts = append(parts, part)
		}
	}
	return parts
}

// Parked returns the records of the physical slots that are parked.
func (b Backlogs) Parked() (parked []catalog.Slot) {
	b.table.mu.Lock()
	defer b.table.mu.Unlock()
	for _, e := range b.table.slots {
		if e.Parking.Set() {
			parked = append(parked, e.Slot)
		}
	}
	return parked
}

// Repark changes a physical slot's parking, if that is still as the caller has seen it. It reports whether it was.
func (b Backlogs) Repark(ctx context.Context, seen catalog.Slot, next feedback.Parking) (done bool, err error) {
	err = b.table.Update(ctx, commit.Local, func(tx *Tx) error {
		d := tx.Slot(seen.Name)
		done = d.Logical == nil && d.Flushed != 0 && d.Parking == seen.Parking
		if done {
			d.Parking = next
		}
		return nil
	})
	return done && err == nil, err
}

// Unpark has the spool keep all of a parked slot's WAL again, if the spool has that.
func (b Backlogs) Unpark(ctx context.Context, name protocol.SlotName) error {
	return b.table.Update(ctx, commit.Local, func(tx *Tx) error {
		if d := tx.Slot(name); d.Parking.Set() && d.entry.oldestLocked() >= tx.Start(0) {
			d.Parking = feedback.Parking{}
			tx.Log(zap.InfoLevel, "a parked slot fits into the spool again", Field(name))
		}
		return nil
	})
}

// HandOn has some slots whose routes end in a feed go on from another with the same shares. Each stays on the old feed,
// which must be locked, up to where the other starts. A slot is left as it is if that would leave a gap.
func (b Backlogs) HandOn(ctx context.Context, names []protocol.SlotName, old, next feedback.FeedID) error {
	return b.table.Update(ctx, commit.Local, func(tx *Tx) error {
		start := tx.Start(next)
		for _, name := range names {
			d := tx.Slot(name)
			pos := d.entry.oldestLocked()
			for _, to := range b.table.options.Feeds.Get(next).Shares() {
				from := b.table.options.Feeds.Get(old).Share(to.Ref().Share)
				if _, end := from.Range(); goesOnFrom(d.Slot, from.Ref(), end) && start <= max(end, pos) {
					d.Reroute(func(s *catalog.Subscription) { s.HandOn(pos, from.Ref(), to.Ref(), start) })
				}
			}
		}
		return nil
	})
}

// Position returns the oldest position among some slots that need a feed, or zero.
func (b Backlogs) Position(names []protocol.SlotName, id feedback.FeedID) (oldest protocol.LSN) {
	t := b.table
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, name := range names {
		if e := t.slots[name]; e != nil && e.Fed() {
			oldest = older(oldest, e.Logical.Needs(id, e.oldestLocked()))
		}
	}
	return oldest
}
