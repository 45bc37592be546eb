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
		err := in.walk(ctx, w.db, b.bound(in.next), b.bound(end), end, func(iter *pebble.Iterator) error {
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
	}
	w.health.record(span{s.from, in.next}, in.found)
	return nil
}

// Refill replaces a damaged stretch, all or nothing. fetch returns some of the WAL from a position on.
func (w *WAL) Refill(ctx context.Context, d Damage, fetch func(pos protocol.LSN) ([]byte, error)) error {
	view := w.View()
	b, _ := view.layout.branchAt(d.From)
	keys := pebble.KeyRange{Start: w.db.wholeTablesFrom(b.bound(d.From)), End: slices.MaxFunc([][]byte{b.bound(d.To), d.past}, bytes.Compare)}
	// Retention goes by the time, so it should be no later than that of what follows.
	received, _ := view.ReceivedAt(min(d.To, view.End()-1))
	r := refill{maker: w.tables, branch: b, size: view.SegmentSize(), received: cmp.Or(received, time.Now()), pos: d.From}
	defer r.abandon()
	err := r.openTable()
	if err == nil && bytes.Compare(keys.Start, b.bound(d.From)) < 0 {
		err = w.db.copyKeys(r.tables[0], keys.Start, b.bound(d.From), func(iter *pebble.Iterator) bool {
			c, _ := decodeChunk(iter.Key(), iter.Value())
			return c.end() >= d.From && bytes.Compare(iter.Key(), b.bound(0)) > 0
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
	branch   branch
	size     protocol.SegmentSize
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
		err = cmp.Or(r.tables[len(r.tables)-1].finish(), r.openTable())
	}
	for len(data) > 0 && err == nil {
		n := chunkLen(r.size, r.pos, len(data))
		err = r.tables[len(r.tables)-1].writer.Set(r.branch.appendKey(nil, r.pos, r.received), data[:n])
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
