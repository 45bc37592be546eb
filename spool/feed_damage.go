package spool

import (
	"bytes"
	"context"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

func (l *FeedLog) extent() span {
	view := l.View()
	return span{view.Start, view.End}
}

// inspect is as the WAL log's. Damage begins and ends between items.
func (l *FeedLog) inspect(ctx context.Context, s span, progress func(protocol.LSN)) error {
	view := l.View()
	if s = (span{max(s.from, view.Start), min(s.to, view.End)}); s.from >= s.to {
		return nil
	}
	want := cursor{from: view.Start}
	if first, valid := decodeCursor(l.db.tableStart(cursor{from: s.from, part: 1}.key())); valid && first.from > want.from {
		want.from = first.from
	}
	// A read fails some blocks before the damage.
	for _, table := range l.db.tables() {
		if last, _ := decodeCursor(table.last); last.from >= s.to {
			s.to = min(last.from+1, view.End)
			break
		}
	}
	in := &inspection{next: want.from, until: s.to, progress: progress}
	s.from = want.from
	err := in.walk(ctx, l.db, want.key(), cursor{from: view.End}.key(), view.End, func(iter *pebble.Iterator) error {
		b, err := decodeBlock(iter)
		switch {
		case err != nil:
			return err
		case b.cursor != want && b.part > 0:
			return nil // It is the rest of an item that has lost a part.
		case b.cursor != want:
			in.resume(b.from)
		}
		want, in.skipped = b.next(), Damage{}
		in.next = want.from
		return checkEntries(b.entries)
	})
	for i := range in.found {
		in.found[i].Feed = l.id
	}
	if err == nil {
		l.health.record(span{s.from, in.next}, in.found)
	}
	return err
}

func checkEntries(entries []byte) (err error) {
	for len(entries) > 0 && err == nil {
		_, entries, err = decodeEntry(entries)
	}
	return err
}

// CutDamage removes all from the damage on, and has the log end at resume, which lies within the
// damage or at its beginning. The log must have no writer.
func (l *FeedLog) CutDamage(d Damage, resume protocol.LSN) error {
	from := cursor{from: d.From}.key()
	first := l.db.wholeTablesFrom(from)
	err := l.replaceFrom(first, placeholder(resume), func(t *table) error {
		if bytes.Equal(first, from) {
			return nil
		}
		return l.db.copyKeys(t, first, from, func(iter *pebble.Iterator) bool {
			b, _ := decodeBlock(iter)
			return b.end >= d.From
		})
	})
	if err != nil {
		return fmt.Errorf("cut a feed's log at %s: %w", d.From, err)
	}
	l.endUnknown.Store(false)
	l.publish(func(v *FeedView) { v.End, v.recent = resume, nil })
	l.health.record(span{d.From, protocol.MaxLSN}, nil)
	l.health.suspect(span{d.From, resume})
	return nil
}

// firstBlock returns the key of the first block, even if that cannot be read.
func (l *FeedLog) firstBlock() (first cursor, err error) {
	err = l.db.scan(nil, nil, func(iter *pebble.Iterator) error {
		if iter.First() {
			first, _ = decodeCursor(iter.Key())
		}
		return nil
	})
	if tables := l.db.tables(); unreadable(err) && len(tables) > 0 {
		l.db.suspect = true
		first, _ = decodeCursor(l.db.wholeTablesFrom(tables[0].last))
		return first, nil
	}
	return first, err
}

// lastBlock returns the last block, without its entries. If that cannot be read, it is taken to be as short as can be.
func (l *FeedLog) lastBlock() (last block, err error) {
	readLast := func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			last, err = decodeBlock(iter)
			last.entries = nil
			l.endUnknown.Store(false)
		}
		return err
	}
	err = l.db.scan(nil, nil, readLast)
	if tables := l.db.tables(); unreadable(err) && len(tables) > 0 {
		key := tables[len(tables)-1].last
		last.cursor, _ = decodeCursor(key)
		l.db.suspect, last.end = true, last.from+1
		// It may have been another table that failed, and newer blocks may be in a memtable.
		if err = l.db.scan(key, nil, readLast); unreadable(err) {
			l.endUnknown.Store(true)
			err = l.db.scan(successor(key), nil, readLast)
		}
	}
	return last, err
}

// CheckEnd fails if nothing can be appended.
func (l *FeedLog) CheckEnd() error {
	if l.endUnknown.Load() {
		return damaged("the end of a feed cannot be read")
	}
	return nil
}

// Expect says that the log should reach back to pos. Its start is its first key, so a beginning that was lost does not show by itself.
func (l *FeedLog) Expect(pos protocol.LSN) {
	if l.db.suspect && pos < l.View().Start {
		l.publish(func(v *FeedView) { v.Start = pos })
		l.health.suspect(everything)
	}
}

// pastDamage returns the first position from pos on that is not known to be unreadable.
func (l *FeedLog) pastDamage(pos protocol.LSN) protocol.LSN {
	for _, d := range l.health.within(l.extent()) {
		if d.From <= pos && pos < d.To {
			pos = d.To
		}
	}
	return pos
}
