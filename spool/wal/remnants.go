package wal

import (
	"fmt"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Remnants returns what the log still has from before its start.
func (v *View) Remnants() feedback.Spans { return v.remnants }

// CachedRemnants returns what the spool has from before Cached.
func (v *View) CachedRemnants() feedback.Spans { return v.layout.Remnants }

// CachedSpans returns all that the spool has.
func (v *View) CachedSpans() feedback.Spans { return feedback.Union(v.stretches()...) }

// Has reports whether the byte at pos can be read, from the spool or from the archive.
func (v *View) Has(pos protocol.LSN) bool { return v.HasCached(pos) || v.cold.spans.Has(pos) }

// HasCached reports whether the spool has the byte at pos, in a remnant or in the log proper.
func (v *View) HasCached(pos protocol.LSN) bool {
	s := v.stretchAt(pos)
	return s.From <= pos && pos < s.To
}

// stretches returns the remnants, and then the log proper.
func (v *View) stretches() []feedback.Span {
	return append(slices.Clone(v.layout.Remnants), feedback.Span{From: v.Cached(), To: v.end})
}

// stretchAt returns the first remnant that ends after pos, or else the log proper.
func (v *View) stretchAt(pos protocol.LSN) feedback.Span {
	if remnant, found := v.layout.Remnants.Next(pos); found {
		return remnant
	}
	return feedback.Span{From: v.Cached(), To: v.end}
}

// Trim moves the start of the spool's part to the segment of pos, but not past the segment with the log's last byte.
// Of the WAL before that start, only what lies within keep stays, as remnants. Each span of keep must begin at a
// segment boundary, and end at a page boundary.
func (w *Log) Trim(pos protocol.LSN, keep ...feedback.Span) error {
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	view := w.View()
	next := *view.layout
	if view.End() > view.Cached() {
		next.Start = max(view.Cached(), next.SegmentSize.Floor(min(pos, view.End()-1)))
	}
	before := feedback.Span{To: next.Start}
	had := view.CachedSpans().Within(before)
	next.Remnants = had.Within(keep...)
	if next.Start == view.Cached() && slices.Equal(next.Remnants, view.CachedRemnants()) {
		return nil
	}
	first, _ := next.branchAt(next.oldest())
	next.Branches = next.Branches[slices.Index(next.Branches, catalog.Branch(first)):]
	if err := w.store(&next); err != nil {
		return err
	}
	// Every gap is cleared, since a crash may have cut an earlier trim short.
	for _, gap := range next.Remnants.Gaps(before) {
		lowest, from := branch{}.bound(0), gap.To
		if gap.From != 0 {
			remnants, _ := view.layout.branchAt(gap.From - 1)
			lowest = remnants.bound(gap.From)
		}
		if going := had.Within(gap); len(going) > 0 {
			from = going[0].From
		}
		if err := w.db.Trim(lowest, view.layout.bound(from), view.layout.bound(gap.To)); err != nil {
			return fmt.Errorf("trim WAL log: %w", err)
		}
	}
	return nil
}

// store makes a layout durable, and then puts it in force. The caller has layoutMu.
func (w *Log) store(next *layout) error {
	if err := w.catalog.PutWALLayout(catalog.WALLayout(*next), nil); err != nil {
		return err
	}
	w.publish(func(v *View) { v.setLayout(next) })
	return nil
}

// Fetch returns some of the WAL from a position on.
type Fetch func(pos protocol.LSN) ([]byte, error)

// AddRemnant fetches a span that the log lacks, and that lies before its start. It adds all of the span or nothing.
func (w *Log) AddRemnant(span feedback.Span, fetch Fetch) error {
	return w.addOlder(span, time.Now(), fetch, func(next *layout) {
		next.Remnants = feedback.Union(append(slices.Clone(next.Remnants), span)...)
	})
}

// Prepend fetches a span of whole segments that ends at the log's start, and has the log start with it. That WAL counts
// as received with what follows it. If the log has been trimmed meanwhile, its start stays.
func (w *Log) Prepend(span feedback.Span, fetch Fetch) error {
	received, err := w.View().ReceivedAt(span.To)
	if err != nil { // The log is empty, or its damage is reported by itself.
		received = time.Now()
	}
	return w.addOlder(span, received, fetch, func(next *layout) {
		if span.To == next.Start {
			next.Start, next.Remnants = span.From, next.Remnants.Within(feedback.Span{To: span.From})
			return
		}
		if span.To == w.View().Start() { // The archive has what lies between.
			next.Remnants = feedback.Union(append(slices.Clone(next.Remnants), span)...)
		}
	})
}

// addOlder stores a span from before the log's start, and then the layout as enter leaves it.
func (w *Log) addOlder(span feedback.Span, received time.Time, fetch Fetch, enter func(next *layout)) error {
	r := refill{maker: w.tables, layout: w.View().layout.reachingBackTo(span.From), received: received, pos: span.From}
	defer r.abandon()
	err := r.openTable()
	if err == nil {
		err = r.fill(span.To, fetch)
	}
	if err != nil {
		return err
	}
	w.layoutMu.Lock()
	defer w.layoutMu.Unlock()
	next := w.View().layout.reachingBackTo(span.From)
	if span.To > next.Start || !slices.Equal(next.Branches, r.layout.Branches) {
		return fmt.Errorf("the WAL log has changed while the WAL from %s to %s was fetched", span.From, span.To)
	}
	last, _ := next.branchAt(span.To - 1)
	keys := pebble.KeyRange{Start: next.bound(span.From), End: last.bound(span.To)}
	if err := w.tables.Replace(keys, r.tables...); err != nil {
		return fmt.Errorf("add older WAL to the log: %w", err)
	}
	enter(next)
	return w.store(next)
}

// SizeOf returns about how many bytes a span of the log takes on disk. The newest few megabytes may not count yet.
func (w *Log) SizeOf(span feedback.Span) uint64 {
	view := w.View()
	if !view.Started() || span.From >= span.To {
		return 0
	}
	return w.db.SizeOf(view.layout.bound(span.From), view.layout.bound(span.To))
}
