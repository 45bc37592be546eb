package spool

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
)

func (w *WAL) extent() span {
	view := w.View()
	return span{view.Start(), view.End()}
}

// inspect reads at least the given stretch, from the beginning of a table on, and records what it finds.
func (w *WAL) inspect(ctx context.Context, s span, progress func(protocol.LSN)) error {
	view := w.View()
	// A read fails as early as a message before the damage.
	s = span{max(s.from, view.Start()), min(min(s.to, view.End())+protocol.MaxWALPayload, view.End())}
	if s.from >= s.to {
		return nil
	}
	b, _ := view.layout.branchAt(s.from)
	in := &inspection{next: max(b.From, view.Start()), until: s.to, progress: progress}
	if key := w.db.tableStart(b.bound(s.from + 1)); bytes.Compare(key, b.bound(in.next)) > 0 {
		first, _ := decodeChunk(key, nil)
		in.next = max(in.next, first.start)
	}
	for s.from = in.next; in.next < in.until; {
		b, end := view.layout.branchAt(in.next)
		end = min(end, view.End())
		lower := b.bound(in.next)
		if last := in.last(); bytes.Compare(last.past, lower) > 0 { // A damaged table reaches in from the branch before.
			lower, in.skipped = last.past, last
		}
		err := in.walk(ctx, w.db, lower, b.bound(end), end, func(iter *pebble.Iterator) error {
			c, err := decodeChunk(iter.Key(), iter.Value())
			if c.start > in.next {
				in.resume(c.start)
			} else if in.skipped.past != nil { // The damaged chunk was written again, and still is in the way.
				in.resume(c.end())
			}
			in.next, in.skipped = max(in.next, min(c.end(), end)), Damage{}
			return err
		})
		if err != nil {
			return err
		}
		if next, _ := view.layout.branchAt(end); end < view.End() && bytes.Compare(in.last().past, next.bound(end)) > 0 {
			in.until = max(in.until, end+1)
		}
	}
	w.health.record(span{s.from, in.next}, in.found)
	return nil
}

// Refill replaces a damaged stretch, all or nothing. fetch returns some of the WAL from a position on.
func (w *WAL) Refill(ctx context.Context, d Damage, fetch func(pos protocol.LSN) ([]byte, error)) error {
	view := w.View()
	before, _ := view.layout.branchAt(d.From - 1)
	first, _ := view.layout.branchAt(d.From)
	last, _ := view.layout.branchAt(d.To - 1)
	keys := pebble.KeyRange{Start: w.db.wholeTablesFrom(first.bound(d.From)), End: slices.MaxFunc([][]byte{last.bound(d.To), d.past}, bytes.Compare)}
	// Retention goes by the time, so it should be no later than that of what follows.
	received, _ := view.ReceivedAt(min(d.To, view.End()-1))
	r := refill{maker: w.tables, layout: view.layout, received: cmp.Or(received, time.Now()), pos: d.From}
	defer r.abandon()
	err := r.openTable()
	if err == nil && d.From > view.Start() && bytes.Compare(keys.Start, before.bound(d.From)) < 0 {
		err = w.db.copyKeys(r.tables[0], keys.Start, before.bound(d.From), func(iter *pebble.Iterator) bool {
			c, _ := decodeChunk(iter.Key(), iter.Value())
			return c.end() >= d.From && bytes.Compare(iter.Key(), before.bound(0)) > 0
		})
	}
	for err == nil && r.pos < d.To {
		var data []byte
		if data, err = fetch(r.pos); err == nil {
			err = r.add(data[:min(uint64(len(data)), d.To.Since(r.pos))])
		}
	}
	if err != nil {
		return err
	}
	w.layoutMu.Lock()
	err = w.tables.replace(keys, r.tables...)
	w.layoutMu.Unlock()
	if err != nil {
		return fmt.Errorf("replace the damaged WAL: %w", err)
	}
	return w.inspect(ctx, span{d.From, d.To}, nil)
}

// refill collects chunks in tables.
type refill struct {
	maker    *tableMaker
	layout   *layout
	received time.Time
	tables   []*table
	// The last table is full once pos reaches tableEnd.
	pos, tableEnd protocol.LSN
}

func (r *refill) openTable() error {
	t, err := r.maker.create()
	if err == nil {
		r.tables, r.tableEnd = append(r.tables, t), r.pos+maxTableSize
	}
	return err
}

func (r *refill) add(data []byte) (err error) {
	if len(data) == 0 {
		return errors.New("no WAL was fetched")
	}
	if r.pos >= r.tableEnd {
		if err = r.tables[len(r.tables)-1].finish(); err == nil {
			err = r.openTable()
		}
	}
	for len(data) > 0 && err == nil {
		b, end := r.layout.branchAt(r.pos)
		n := chunkLen(r.layout.SegmentSize, r.pos, int(min(uint64(len(data)), end.Since(r.pos))))
		err = r.tables[len(r.tables)-1].writer.Set(b.appendKey(nil, r.pos, r.received), data[:n])
		r.pos, data = r.pos+protocol.LSN(n), data[n:]
	}
	return err
}

func (r *refill) abandon() {
	for _, t := range r.tables {
		t.abandon()
	}
}

// endBeforeDamage finds the end of a log whose last chunk cannot be read, and so has no known length.
// That chunk is given up: the log ends where it began.
func (v *View) endBeforeDamage(b branch) (protocol.LSN, error) {
	tables := v.db.tables()
	if len(tables) == 0 || bytes.Compare(tables[len(tables)-1].last, b.bound(b.From)) < 0 {
		return b.From, nil
	}
	last := tables[len(tables)-1].last
	c, err := decodeChunk(last, nil)
	if err != nil {
		return 0, err
	}
	// Newer chunks may be in a memtable.
	err = v.db.scan(successor(last), nil, func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			c, err = decodeChunk(iter.Key(), iter.Value())
		}
		return err
	})
	return c.end(), err
}
