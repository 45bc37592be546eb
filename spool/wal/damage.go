package wal

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Checker returns what package spool needs to look for damage in the log.
func (w *Log) Checker() store.Checker {
	stretches := func() []store.Span { return w.View().stretches() }
	return store.Checker{DB: w.db, Health: w.health, Stretches: stretches, Size: w.Size, Inspect: w.inspect}
}

// inspect reads at least what the log has of the given span, and records the damage that it finds.
func (w *Log) inspect(ctx context.Context, s store.Span, progress func(protocol.LSN)) error {
	view := w.View()
	for _, stretch := range view.stretches() {
		if err := w.inspectStretch(ctx, view, stretch, s, progress); err != nil {
			return err
		}
	}
	return nil
}

// inspectStretch is inspect within one remnant, or within the log proper. It reads from the beginning of a table on.
func (w *Log) inspectStretch(
	ctx context.Context, view *View, stretch, s store.Span, progress func(protocol.LSN),
) error {
	// A read can fail as much as one message before the damage.
	s = store.Span{From: max(s.From, stretch.From), To: min(min(s.To, stretch.To)+protocol.MaxWALPayload, stretch.To)}
	if s.From >= s.To {
		return nil
	}
	b, _ := view.layout.branchAt(s.From)
	in := &store.Inspection{Next: max(b.From, stretch.From), Until: s.To, Progress: progress}
	if key := w.db.TableStart(b.bound(s.From + 1)); bytes.Compare(key, b.bound(in.Next)) > 0 {
		first, _ := decodeChunk(key, nil)
		in.Next = max(in.Next, first.start)
	}
	s.From = in.Next
	for in.Next < in.Until {
		b, end := view.layout.branchAt(in.Next)
		end = min(end, stretch.To)
		lower := b.bound(in.Next)
		// A damaged table may reach in from the branch before.
		if last := in.Last(); bytes.Compare(last.NextKey, lower) > 0 {
			lower, in.Skipped = last.NextKey, last
		}
		err := in.Walk(ctx, w.db, lower, b.bound(end), end, func(iter *pebble.Iterator) error {
			c, err := decodeChunk(iter.Key(), iter.Value())
			if c.start > in.Next {
				in.Resume(c.start)
			} else if in.Skipped.NextKey != nil { // The damaged chunk was written again, and still is in the way.
				in.Resume(c.end())
			}
			in.Next, in.Skipped = max(in.Next, min(c.end(), end)), damage.Range{}
			return err
		})
		if err != nil {
			return err
		}
		next, _ := view.layout.branchAt(end)
		if end < stretch.To && bytes.Compare(in.Last().NextKey, next.bound(end)) > 0 {
			in.Until = max(in.Until, end+1)
		}
	}
	w.health.Record(store.Span{From: s.From, To: in.Next}, in.Found)
	return nil
}

// Refill replaces a damaged range with WAL that is fetched again, all or nothing. fetch returns some of the WAL from a
// position on.
func (w *Log) Refill(ctx context.Context, d damage.Range, fetch func(pos protocol.LSN) ([]byte, error)) error {
	view := w.View()
	stretch := view.stretchAt(d.From)
	before, _ := view.layout.branchAt(d.From - 1)
	first, _ := view.layout.branchAt(d.From)
	last, _ := view.layout.branchAt(d.To - 1)
	keys := pebble.KeyRange{
		Start: w.db.WholeTablesFrom(first.bound(d.From)),
		End:   slices.MaxFunc([][]byte{last.bound(d.To), d.NextKey}, bytes.Compare),
	}
	// Retention goes by the time, so the new chunks must not be younger than the WAL that follows them.
	received, _ := view.ReceivedAt(min(d.To, stretch.To-1))
	r := refill{maker: w.tables, layout: view.layout, received: cmp.Or(received, time.Now()), pos: d.From}
	defer r.abandon()
	err := r.openTable()
	if err == nil && d.From > stretch.From && bytes.Compare(keys.Start, before.bound(d.From)) < 0 {
		err = w.db.CopyKeys(r.tables[0], keys.Start, before.bound(d.From), func(iter *pebble.Iterator) bool {
			c, _ := decodeChunk(iter.Key(), iter.Value())
			return c.end() >= d.From && bytes.Compare(iter.Key(), before.bound(0)) > 0
		})
	}
	if err == nil {
		err = r.fill(d.To, fetch)
	}
	if err != nil {
		return err
	}
	w.layoutMu.Lock()
	err = w.tables.Replace(keys, r.tables...)
	w.layoutMu.Unlock()
	if err != nil {
		return fmt.Errorf("replace the damaged WAL: %w", err)
	}
	return w.inspect(ctx, store.Span{From: d.From, To: d.To}, nil)
}

// refill collects fetched WAL in tables, which then replace the damaged ones.
type refill struct {
	maker    *store.TableMaker
	layout   *layout
	received time.Time
	tables   []*store.Table
	// The last table is full once pos reaches tableEnd.
	pos, tableEnd protocol.LSN
}

func (r *refill) openTable() error {
	t, err := r.maker.Create()
	if err == nil {
		r.tables, r.tableEnd = append(r.tables, t), r.pos+maxTableSize
	}
	return err
}

// fill fetches and adds the WAL up to end.
func (r *refill) fill(end protocol.LSN, fetch func(pos protocol.LSN) ([]byte, error)) error {
	for r.pos < end {
		data, err := fetch(r.pos)
		if err != nil {
			return err
		}
		if err := r.add(data[:min(uint64(len(data)), end.Since(r.pos))]); err != nil {
			return err
		}
	}
	return nil
}

// add appends WAL at r.pos, and begins another table if the last one is full.
func (r *refill) add(data []byte) (err error) {
	if len(data) == 0 {
		return errors.New("no WAL was fetched")
	}
	if r.pos >= r.tableEnd {
		err = r.tables[len(r.tables)-1].Finish()
		if err == nil {
			err = r.openTable()
		}
	}
	for len(data) > 0 && err == nil {
		b, end := r.layout.branchAt(r.pos)
		n := chunkLen(r.layout.SegmentSize, r.pos, int(min(uint64(len(data)), end.Since(r.pos))))
		err = r.tables[len(r.tables)-1].Writer.Set(b.appendKey(nil, r.pos, r.received), data[:n])
		r.pos, data = r.pos+protocol.LSN(n), data[n:]
	}
	return err
}

func (r *refill) abandon() {
	for _, t := range r.tables {
		t.Abandon()
	}
}

// endBeforeDamage finds the end of a log whose last chunk cannot be read, and so has no known length.
// That chunk is given up: the log ends where it began.
func (v *View) endBeforeDamage(b branch) (protocol.LSN, error) {
	tables := v.log.db.Tables()
	if len(tables) == 0 || bytes.Compare(tables[len(tables)-1].Last, b.bound(b.From)) < 0 {
		return b.From, nil
	}
	last := tables[len(tables)-1].Last
	c, err := decodeChunk(last, nil)
	if err != nil {
		return 0, err
	}
	// Newer chunks may be in a memtable.
	err = v.log.db.Scan(store.Successor(last), nil, func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			c, err = decodeChunk(iter.Key(), iter.Value())
		}
		return err
	})
	return c.end(), err
}
