package spool

import (
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

// FeedReader reads a log's entries in order. It holds no file between calls, and is
// not safe for concurrent use.
type FeedReader struct {
	log *FeedLog
	// next is the key of the block after those in unread.
	next   cursor
	unread []byte
	buf    []byte
}

// Reader returns a reader that begins with a whole item, no later than the first one
// at or after pos.
func (l *FeedLog) Reader(pos protocol.LSN) (*FeedReader, error) {
	view := l.View()
	r := &FeedReader{log: l, next: cursor{from: view.End}}
	var err error
	if pos < view.Start {
		err = ErrMissing
	} else if pos < view.End {
		var b block
		b, err = l.blockAt(pos)
		r.next.from = b.from
	}
	if err != nil {
		return nil, fmt.Errorf("read a feed at %s: %w", pos, err)
	}
	return r, nil
}

// Reached returns the position before which all was read, once Next has found nothing.
func (r *FeedReader) Reached() protocol.LSN { return r.next.from }

// Next returns the view's next entry, if it has one. The data is valid until the next call.
func (r *FeedReader) Next(view *FeedView) (e Entry, found bool, err error) {
	for len(r.unread) == 0 {
		if r.next.from >= view.End {
			return Entry{}, false, nil
		}
		if err := r.fill(view); err != nil {
			return Entry{}, false, fmt.Errorf("read a feed at %s: %w", r.next.from, err)
		}
	}
	e, r.unread, err = decodeEntry(r.unread)
	return e, err == nil, err
}

// Peek returns the second entry of an item, right after Next has returned the first.
func (r *FeedReader) Peek() Entry {
	e, _, _ := decodeEntry(r.unread) // Next reports any damage.
	return e
}

func (r *FeedReader) fill(view *FeedView) error {
	for _, b := range view.recent {
		if b.cursor == r.next {
			r.unread, r.next = b.entries, b.next()
			return nil
		}
	}
	before := r.next
	r.buf = r.buf[:0]
	err := scan(r.log.db, r.next.key(), cursor{from: view.End}.key(), func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid; valid = iter.Next() {
			b, err := decodeBlock(iter)
			if err != nil || b.cursor != r.next {
				return err
			}
			if r.buf, r.next = append(r.buf, b.entries...), b.next(); len(r.buf) >= 2*blockSize {
				break
			}
		}
		return nil
	})
	if r.unread = r.buf; err == nil && r.next == before {
		return ErrMissing
	}
	return err
}
