package feedlog

import (
	"bytes"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Cut removes the items at or after pos in one write, for Start <= pos, and makes that the
// log's end. No item may reach across pos. The log must have no writer.
func (l *Log) Cut(pos protocol.LSN) error {
	if pos >= l.View().End {
		return nil
	}
	kept, err := placeholder(pos), error(nil)
	if pos >= l.View().Cached {
		kept, err = l.blockBefore(pos)
	}
	if err == nil {
		err = l.replaceFrom(kept.key(), kept, nil)
	}
	if err != nil {
		return fmt.Errorf("cut a feed's log at %s: %w", pos, err)
	}
	l.publish(func(v *View) { v.Cached, v.End, v.recent, v.Cuts = min(v.Cached, pos), pos, nil, v.Cuts+1 })
	return nil
}

// replaceFrom replaces all keys from first on with the keys that fill adds, if it is not nil, and then the block last.
// The change goes into the MANIFEST: a deletion in Pebble's log could be lost to damage, and bring the old blocks back.
func (l *Log) replaceFrom(first []byte, last block, fill func(*store.Table) error) error {
	t, err := l.tables.Create()
	if err != nil {
		return err
	}
	defer t.Abandon()
	if fill != nil {
		err = fill(t)
	}
	if err == nil {
		err = t.Writer.Set(last.key(), last.appendValue(nil))
	}
	if err != nil {
		return err
	}
	return l.tables.Replace(pebble.KeyRange{Start: first, End: store.Successor(cursor{from: protocol.MaxLSN}.key())}, t)
}

// blockBefore returns the block that contains pos, shortened so that it ends at pos. If the block also begins at pos,
// the result is empty, and only keeps the log's place until the next block overwrites it.
func (l *Log) blockBefore(pos protocol.LSN) (kept block, err error) {
	err = l.withBlockAt(pos, func(b block) error {
		kept, kept.content = b, nil
		for rest := b; b.whole() && len(rest.content) > 0; {
			item, _, err := rest.takeItem(l.describer())
			if err != nil {
				return err
			}
			if item.Position >= pos {
				break
			}
			kept.content = b.content[:len(b.content)-len(rest.content)]
		}
		kept.content = bytes.Clone(kept.content)
		return nil
	})
	kept.part, kept.end = 0, pos
	return kept, err
}

// SkipTo gives up all that the spool has of the log, and has it go on at pos. The archive must have everything before
// that, and the log must have no writer.
func (l *Log) SkipTo(pos protocol.LSN) error {
	before := l.View().Cached
	// Readers turn to the archive first, and only then lose the blocks.
	l.publish(func(v *View) { v.Cached = min(pos, v.End) })
	if err := l.replaceFrom(cursor{}.key(), placeholder(pos), nil); err != nil {
		l.publish(func(v *View) { v.Cached = before })
		return fmt.Errorf("have a feed's log go on at %s: %w", pos, err)
	}
	l.endUnknown.Store(false)
	l.unfinished.Store(false)
	l.publish(func(v *View) { v.Cached, v.End, v.recent, v.Cuts = pos, pos, nil, v.Cuts+1 })
	l.health.Record(store.Everything, nil)
	return l.noteDamage()
}
