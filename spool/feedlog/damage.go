package feedlog

import (
	"bytes"
	"cmp"
	"context"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Checker returns what package spool needs to look for damage in the log.
func (l *Log) Checker() store.Checker {
	return store.Checker{
		DB: l.db, Health: l.health, Size: l.Size, Inspect: l.inspect,
		Stretches:  func() []store.Span { return []store.Span{l.extent()} },
		FileFaults: l.definitions.faults,
	}
}

func (l *Log) extent() store.Span {
	view := l.View()
	return store.Span{From: view.Cached, To: view.End}
}

// inspect reads at least the given span, from the beginning of a table on, and records the damage that it finds. Damage
// begins and ends between items.
func (l *Log) inspect(ctx context.Context, s store.Span, progress func(protocol.LSN)) error {
	view := l.View()
	s = store.Span{From: max(s.From, view.Cached), To: min(s.To, view.End)}
	if s.From >= s.To {
		return nil
	}
	want := cursor{from: view.Cached}
	first, valid := decodeCursor(l.db.TableStart(cursor{from: s.From, part: 1}.key()))
	if valid && first.from > want.from {
		want.from = first.from
	}
	// A read can fail some blocks before the damage, so the span is extended to the end of a table.
	for _, table := range l.db.Tables() {
		if last, _ := decodeCursor(table.Last); last.from >= s.To {
			s.To = min(last.from+1, view.End)
			break
		}
	}
	in := &store.Inspection{Next: want.from, Until: s.To, Progress: progress}
	s.From = want.from
	check := l.definitions.newCheck()
	err := in.Walk(ctx, l.db, want.key(), cursor{from: view.End}.key(), view.End, func(iter *pebble.Iterator) error {
		b, err := decodeBlock(iter)
		if err != nil || b.cursor != want && b.part > 0 {
			return err // Without an error, the block is the rest of an item that has lost a part.
		}
		switch err := checkBlock(b, l.describer(), check); {
		case damage.Unreadable(err):
			// The table itself is sound, so the damage reaches only to the next block that passes.
			want, in.Skipped.Cause = cursor{from: in.Next}, cmp.Or(in.Skipped.Cause, store.CauseOf(err))
			return nil
		case err != nil:
			return err
		case b.cursor != want:
			in.Resume(b.from)
		}
		want, in.Skipped = b.next(), damage.Range{}
		in.Next = want.from
		return nil
	})
	for i := range in.Found {
		in.Found[i].Feed = l.id
	}
	if err == nil {
		l.health.Record(store.Span{From: s.From, To: in.Next}, in.Found)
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
			e, entries, err = decodeEntry(entries, &d)
			if e.Definition != nil {
				err = check(d.place)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// CutDamage removes everything from the damage on, so that it can be fetched again. The log then ends at resume, which
// lies within the damage or at its beginning. The damage before resume stays as a hole. The log must have no writer.
func (l *Log) CutDamage(d damage.Range, resume protocol.LSN) error {
	from := cursor{from: d.From}.key()
	first := l.db.WholeTablesFrom(from)
	// Nothing in the log shows a hole until it is read, so the note of it must be durable first.
	err := l.noteDamage()
	if err == nil {
		err = l.replaceFrom(first, placeholder(resume), func(t *store.Table) error {
			switch {
			case d.From <= l.View().Cached && d.From < resume:
				// The log's start is its first key, and would otherwise move past the hole at the next start.
				return t.Writer.Set(from, placeholder(d.From).appendValue(nil))
			case bytes.Equal(first, from):
				return nil
			}
			return l.db.CopyKeys(t, first, from, func(iter *pebble.Iterator) bool {
				b, _ := decodeBlock(iter)
				return b.end >= d.From
			})
		})
	}
	if err != nil {
		return fmt.Errorf("cut a feed's log at %s: %w", d.From, err)
	}
	l.endUnknown.Store(false)
	l.publish(func(v *View) { v.End, v.recent, v.Cuts = resume, nil, v.Cuts+1 })
	var hole []damage.Range
	if d.From < resume {
		hole = []damage.Range{{Feed: l.id, From: d.From, To: resume, Cause: store.MissingCause}}
	}
	l.health.Record(store.Span{From: d.From, To: protocol.MaxLSN}, hole)
	return l.noteDamage()
}

// firstBlock returns the key of the first block, even if that cannot be read.
func (l *Log) firstBlock() (first cursor, err error) {
	err = l.db.Scan(nil, nil, func(iter *pebble.Iterator) error {
		if iter.First() {
			first, _ = decodeCursor(iter.Key())
		}
		return nil
	})
	if tables := l.db.Tables(); damage.Unreadable(err) && len(tables) > 0 {
		l.db.Suspect = true
		first, _ = decodeCursor(l.db.WholeTablesFrom(tables[0].Last))
		return first, nil
	}
	return first, err
}

// lastBlock returns the last block, without its content. A block that cannot be read is taken to cover only its first
// position.
func (l *Log) lastBlock() (last block, err error) {
	readLast := func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			last, err = decodeBlock(iter)
			last.content = nil
			l.endUnknown.Store(false)
		}
		return err
	}
	err = l.db.Scan(nil, nil, readLast)
	if tables := l.db.Tables(); damage.Unreadable(err) && len(tables) > 0 {
		key := tables[len(tables)-1].Last
		last.cursor, _ = decodeCursor(key)
		l.db.Suspect, last.end = true, last.from+1
		// It may have been another table that failed, and newer blocks may be in a memtable.
		err = l.db.Scan(key, nil, readLast)
		if damage.Unreadable(err) {
			l.endUnknown.Store(true)
			err = l.db.Scan(store.Successor(key), nil, readLast)
		}
	}
	return last, err
}

// CheckEnd fails if damage hides the log's end, so that nothing can be appended.
func (l *Log) CheckEnd() error {
	if l.endUnknown.Load() {
		return store.Damagef("the end of a feed cannot be read")
	}
	return nil
}

// Expect tells the log that it should reach back to pos. If it does not, and files may have been missing when it was
// opened, it is inspected from there. A lost beginning does not show by itself, because the log's start is its first
// key.
func (l *Log) Expect(pos protocol.LSN) {
	if view := l.View(); l.db.Suspect && pos < view.Start {
		pos = min(feedback.Tier{Archived: view.cold}.Beyond(pos), view.Cached)
		l.publish(func(v *View) { v.Cached = pos })
		l.health.Suspect(store.Everything)
	}
}

// pastDamage returns the first position from pos on that is not known to be unreadable.
func (l *Log) pastDamage(pos protocol.LSN) protocol.LSN {
	for _, d := range l.health.Within(l.extent()) {
		if d.From <= pos && pos < d.To {
			pos = d.To
		}
	}
	return pos
}
