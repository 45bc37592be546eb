package spool

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

// Cut removes the items at or after pos in one write, for Start <= pos, and makes that the
// log's end. No item may reach across pos. The log must have no writer.
func (l *FeedLog) Cut(pos protocol.LSN) error {
	if pos >= l.View().End {
		return nil
	}
	kept, err := l.blockBefore(pos)
	if err == nil {
		err = l.replaceFrom(kept.key(), kept, nil)
	}
	if err != nil {
		return fmt.Errorf("cut a feed's log at %s: %w", pos, err)
	}
	l.publish(func(v *FeedView) { v.End, v.recent = pos, nil })
	return nil
}

// replaceFrom puts what fill adds, and then one block, in the place of all keys from first on. That goes
// into the MANIFEST: a deletion in Pebble's log could be lost to damage, and bring the old blocks back.
func (l *FeedLog) replaceFrom(first []byte, last block, fill func(*table) error) error {
	t, err := l.tables.create()
	if err != nil {
		return err
	}
	defer t.abandon()
	if fill != nil {
		err = fill(t)
	}
	if err == nil {
		err = t.writer.Set(last.key(), last.appendValue(nil))
	}
	if err != nil {
		return err
	}
	return l.tables.replace(pebble.KeyRange{Start: first, End: successor(cursor{from: protocol.MaxLSN}.key())}, t)
}

// blockBefore returns the block that holds pos as it would be if it ended there. If it begins
// there too, it only keeps the log's place until the next block overwrites it.
func (l *FeedLog) blockBefore(pos protocol.LSN) (kept block, err error) {
	err = l.db.scan(nil, cursor{from: pos + 1}.key(), func(iter *pebble.Iterator) (err error) {
		if !iter.Last() {
			return ErrMissing
		}
		if kept, err = decodeBlock(iter); err != nil || kept.part > 0 {
			kept.entries = nil
			return err
		}
		for rest := kept.entries; len(rest) > 0; {
			entry, after, err := decodeEntry(rest)
			if err != nil {
				return err
			}
			if m, err := protocol.ParseOutput(entry.Data); err == nil && entry.Size != 0 && m.Position >= pos {
				kept.entries = kept.entries[:len(kept.entries)-len(rest)]
				break
			}
			rest = after
		}
		kept.entries = bytes.Clone(kept.entries)
		return nil
	})
	kept.part, kept.end = 0, pos
	return kept, err
}

// FirstItem returns the position of the first item at or after pos that has changes, or MaxLSN.
func (l *FeedLog) FirstItem(pos protocol.LSN) (first protocol.LSN, err error) {
	first = protocol.MaxLSN
	err = l.eachEntry(pos, func(item Beginning, _ Entry, m protocol.Output) (bool, error) {
		if m.Position != 0 && (m.Kind != protocol.OutBegin || len(item.Second.Data) == 0 || item.Second.Data[0] != byte(protocol.OutCommit)) {
			first = m.Position
		}
		return first == protocol.MaxLSN, nil
	})
	return first, err
}

// CopyTo appends the items from another log's end on to that, with the times at which they were received.
func (l *FeedLog) CopyTo(other *FeedLog) error {
	w := other.Writer()
	var end protocol.LSN
	missing := 0
	err := l.eachEntry(w.End(), func(item Beginning, entry Entry, m protocol.Output) (bool, error) {
		if m.Position != 0 {
			w.Stamp(item.Received)
		}
		if entry.Size != 0 {
			end, missing = m.End, entry.Size
		}
		w.add(entry)
		if missing -= len(entry.Data); missing > 0 || end == 0 {
			return true, w.err
		}
		return true, w.Finish(end)
	})
	return errors.Join(err, w.Close())
}

// eachEntry visits the entries of the items from pos on, for as long as visit says. The
// message is zero for a further piece of one, and the beginning's data is valid only with the first entry.
func (l *FeedLog) eachEntry(pos protocol.LSN, visit func(Beginning, Entry, protocol.Output) (more bool, err error)) error {
	view := l.View()
	reader, err := l.Reader(pos)
	var (
		item         Beginning
		open, wanted bool
		end          protocol.LSN
		missing      int
	)
	for more := true; more && err == nil; {
		if !open {
			if item, open, err = reader.Peek(view); !open {
				break
			}
		}
		var (
			entry Entry
			m     protocol.Output
		)
		if entry, more, err = reader.Next(view); more && entry.Size != 0 {
			m, err = protocol.ParseOutput(entry.Data)
			end, missing, wanted = m.End, entry.Size, m.Position >= pos || m.Position == 0 && wanted
		}
		missing -= len(entry.Data)
		if open = missing > 0 || end == 0; more && wanted && err == nil {
			more, err = visit(item, entry, m)
		}
	}
	return err
}

// Pin durably keeps an empty log's place, which otherwise goes by its feed's Begin when it is opened.
func (l *FeedLog) Pin() error {
	pos, batch := l.View().End, l.db.NewBatch()
	err := block{cursor: cursor{from: pos}, end: pos, received: time.Now()}.addTo(batch)
	if err == nil {
		err = batch.Commit(pebble.Sync)
	}
	return errors.Join(err, batch.Close())
}
