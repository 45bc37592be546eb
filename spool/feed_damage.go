package spool

import (
	"bytes"
	"cmp"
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
	check := l.definitions.newCheck()
	err := in.walk(ctx, l.db, want.key(), cursor{from: view.End}.key(), view.End, func(iter *pebble.Iterator) error {
		b, err := decodeBlock(iter)
		if err != nil || b.cursor != want && b.part > 0 {
			return err // Without an error, it is the rest of an item that has lost a part.
		}
		switch err := checkBlock(b, l.describer(), check); {
		case unreadable(err):
			// The table itself is sound, so the damage reaches only to the next block that passes.
			want, in.skipped.Cause = cursor{from: in.next}, cmp.Or(in.skipped.Cause, causeOf(err))
			return nil
		case err != nil:
			return err
		case b.cursor != want:
			in.resume(b.from)
		}
		want, in.skipped = b.next(), Damage{}
		in.next = want.from
		return nil
	})
	for i := range in.found {
		in.found[i].Feed = l.id
	}
	if err == nil {
		l.health.record(span{s.from, in.next}, in.found)
		err = l.noteDamage()
	}
	return err
}

// checkBlock decodes all of a block, and checks the definitions that it refers to.
func checkBlock(b block, describe protocol.ItemDescriber, check func(definitionPlace) error) error {
	var d Definition
	for len(b.content) > 0 {
		entries, err := b.takeEntries(describe)
		for len(entries) > 0 && err == nil {
			var e Entry
			if e, entries, err = decodeEntry(entries, &d); e.Definition != nil {
				err = check(d.place)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// CutDamage removes all from the damage on, and has the log end at resume, which lies within the
// damage or at its beginning. What lies before resume stays as a hole. The log must have no writer.
func (l *FeedLog) CutDamage(d Damage, resume protocol.LSN) error {
	from := cursor{from: d.From}.key()
	first := l.db.wholeTablesFrom(from)
	// Nothing in the log shows a hole until it is read, so the note of it must be durable first.
	err := l.noteDamage()
	if err == nil {
		err = l.replaceFrom(first, placeholder(resume), func(t *table) error {
			switch {
			case d.From <= l.View().Start && d.From < resume:
				// The log's start is its first key, and would otherwise move past the hole at the next start.
				return t.writer.Set(from, placeholder(d.From).appendValue(nil))
			case bytes.Equal(first, from):
				return nil
			}
			return l.db.copyKeys(t, first, from, func(iter *pebble.Iterator) bool {
				b, _ := decodeBlock(iter)
				return b.end >= d.From
			})
		})
	}
	if err != nil {
		return fmt.Errorf("cut a feed's log at %s: %w", d.From, err)
	}
	l.endUnknown.Store(false)
	l.publish(func(v *FeedView) { v.End, v.recent = resume, nil })
	var hole []Damage
	if d.From < resume {
		hole = []Damage{{Feed: l.id, From: d.From, To: resume, Cause: missingCause}}
	}
	l.health.record(span{d.From, protocol.MaxLSN}, hole)
	return l.noteDamage()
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

// lastBlock returns the last block, without its content. If that cannot be read, it is taken to be as short as can be.
func (l *FeedLog) lastBlock() (last block, err error) {
	readLast := func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			last, err = decodeBlock(iter)
			last.content = nil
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
