package spool

import (
	"bytes"
	"context"
	"fmt"
	"time"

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

// CutDamage removes all from the damage on, so that it can be received again. The log must have no writer.
func (l *FeedLog) CutDamage(d Damage) error {
	pos := cursor{from: d.From}
	keys := pebble.KeyRange{Start: l.db.wholeTablesFrom(pos.key()), End: successor(cursor{from: protocol.MaxLSN}.key())}
	t, err := l.tables.create()
	if err != nil {
		return err
	}
	defer t.abandon()
	if bytes.Compare(keys.Start, pos.key()) < 0 {
		err = l.db.copyKeys(t, keys.Start, pos.key(), func(iter *pebble.Iterator) bool {
			b, _ := decodeBlock(iter)
			return b.end >= d.From
		})
	}
	if err == nil { // This keeps the log's place until the next block overwrites it.
		err = t.writer.Set(pos.key(), block{cursor: pos, end: d.From, received: time.Now()}.appendValue(nil))
	}
	if err == nil {
		err = l.tables.replace(keys, t)
	}
	if err != nil {
		return fmt.Errorf("cut a feed's log at %s: %w", d.From, err)
	}
	l.stale = false
	l.publish(func(v *FeedView) { v.Start, v.End, v.recent = min(v.Start, d.From), d.From, nil })
	l.health.record(span{d.From, protocol.MaxLSN}, nil)
	return nil
}

// extentBeforeDamage finds the extent of a log whose first or last block cannot be read. If that
// is the last, its end is not known, and the log ends where it began.
func (l *FeedLog) extentBeforeDamage() (first cursor, last block, err error) {
	tables := l.db.tables()
	if len(tables) == 0 {
		return first, last, damaged("%s", missingCause)
	}
	first, _ = decodeCursor(l.db.wholeTablesFrom(tables[0].last))
	for _, table := range tables {
		if end, _ := decodeCursor(table.last); end.from != protocol.MaxLSN { // That is the end of a cut.
			last.cursor = end
		}
	}
	for _, lower := range [][]byte{last.key(), successor(last.key())} {
		err = l.db.scan(lower, nil, func(iter *pebble.Iterator) (err error) {
			if iter.Last() {
				last, err = decodeBlock(iter)
			}
			return err
		})
		if !unreadable(err) {
			break
		}
	}
	return first, last, err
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
