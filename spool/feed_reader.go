package spool

import (
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

// FeedReader reads a log's entries in order. It holds no file between calls, and is
// not safe for concurrent use.
type FeedReader struct {
	log *FeedLog
	// at has the entries that are unread, ahead the blocks after it, and next the key after those.
	at    block
	ahead []block
	next  cursor
	// blocks and buf are storage for ahead.
	blocks []block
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

// Fork returns a second reader at the same place. It is valid until this one is used again.
func (r *FeedReader) Fork() *FeedReader {
	return &FeedReader{log: r.log, at: r.at, ahead: r.ahead, next: r.next}
}

// Reached returns the position before which all was read, once Next has found nothing.
func (r *FeedReader) Reached() protocol.LSN { return r.next.from }

// Next returns the view's next entry, if it has one. The data is valid until the next call.
func (r *FeedReader) Next(view *FeedView) (e Entry, found bool, err error) {
	if found, err := r.load(view); !found {
		return Entry{}, false, err
	}
	e, r.at.entries, err = decodeEntry(r.at.entries)
	return e, err == nil, err
}

// Beginning is the start of an item.
type Beginning struct {
	// Second may be zero, or the next item's, if First is a whole item.
	First, Second Entry
	// Received is when the item's last byte was spooled.
	Received time.Time
	// Bound is at or past its end.
	Bound protocol.LSN
}

// Peek returns the beginning of the view's next item, and leaves it unread. The reader must be between items.
// It fails if the item has no end.
func (r *FeedReader) Peek(view *FeedView) (b Beginning, found bool, err error) {
	if found, err := r.load(view); !found {
		return b, false, err
	}
	first, rest, err := decodeEntry(r.at.entries)
	second, _, _ := decodeEntry(rest) // Next reports any damage.
	last := r.at
	if last.end == 0 && err == nil {
		last, err = r.log.lastPart(r.at.from)
	}
	return Beginning{First: first, Second: second, Received: last.received, Bound: last.end}, err == nil, err
}

// Leap passes over the item that Peek has found, unread, if that has blocks of its own.
func (r *FeedReader) Leap() (leapt bool, err error) {
	if r.at.end != 0 {
		return false, nil
	}
	last, err := r.log.lastPart(r.at.from)
	if err == nil {
		r.at, r.ahead, r.next = block{}, nil, last.next()
	}
	return err == nil, err
}

// load sees to it that there is an unread entry, if the view has one.
func (r *FeedReader) load(view *FeedView) (found bool, err error) {
	for len(r.at.entries) == 0 {
		switch {
		case len(r.ahead) > 0:
			r.at, r.ahead = r.ahead[0], r.ahead[1:]
		case r.next.from >= view.End:
			return false, nil
		default:
			if err := r.fill(view); err != nil {
				return false, fmt.Errorf("read a feed at %s: %w", r.next.from, r.log.health.observe(r.next.from, err))
			}
		}
	}
	return true, nil
}

func (r *FeedReader) fill(view *FeedView) error {
	for _, b := range view.recent {
		if b.cursor == r.next {
			r.at, r.next = b, b.next()
			return nil
		}
	}
	before := r.next
	r.blocks, r.buf = r.blocks[:0], r.buf[:0]
	err := r.log.db.scan(r.next.key(), cursor{from: view.End}.key(), func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid && len(r.buf) < 2*blockSize; valid = iter.Next() {
			b, err := decodeBlock(iter)
			if err != nil || b.cursor != r.next {
				return err
			}
			if r.next = b.next(); len(b.entries) > 0 {
				r.buf = append(r.buf, b.entries...)
				b.entries = r.buf[len(r.buf)-len(b.entries):]
				r.blocks = append(r.blocks, b)
			}
		}
		return nil
	})
	if r.ahead = r.blocks; err == nil && r.next == before {
		return ErrMissing
	}
	return err
}
