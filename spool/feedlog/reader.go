package feedlog

import (
	"context"
	"errors"
	"fmt"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Reader reads a log's items in order. It keeps no file open between calls, and is not safe for concurrent use.
type Reader struct {
	log *Log
	// at is the block that is being read, with its unread content. ahead has the blocks that were fetched after it,
	// and next is the key of the first block that has not been fetched.
	at    block
	ahead []block
	next  cursor
	// content is all of at's content, read or not.
	content []byte
	// released is set if Release has dropped at's content before all of it was read. next is then at's key.
	released *place
	// blocks and buf are storage for ahead.
	blocks []block
	buf    []byte

	// open says that item's header has been read, and its last entry has not.
	open bool
	item Item
	// entries are the open item's unread entries in the present block. The item's last entry lies in part lastPart.
	entries  []byte
	lastPart uint32
	// unread is how many bytes at the beginning of entries are the rest of a message, which Unread has put back.
	unread int
	// definition is storage for the last entry that Next returned.
	definition Definition

	wait archive.Waiter
	// entered is where the blocks of the last large item begin that the reader has gone back to. That can lie before the
	// log's start.
	entered protocol.LSN
}

// Reader returns a reader that begins with a whole item, no later than the first item
// at or after pos.
func (l *Log) Reader(pos protocol.LSN) (*Reader, error) {
	view := l.View()
	r := &Reader{log: l, next: cursor{from: view.End}}
	var err error
	if pos >= view.Cached && pos < view.End {
		var b block
		b, err = l.blockAt(pos)
		r.next.from = b.from
	}
	if now := l.View(); pos < now.Start {
		err = damage.ErrMissing
	} else if pos < now.Cached {
		r.next.from, err = pos, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read a feed at %s: %w", pos, err)
	}
	return r, nil
}

// Fork returns a second reader at the same place. It is valid until the original is used again.
func (r *Reader) Fork() *Reader {
	fork := *r
	fork.blocks, fork.buf = nil, nil
	return &fork
}

// Reached returns the position before which every item has been read, once Peek has found nothing.
func (r *Reader) Reached() protocol.LSN { return r.next.from }

// Peek returns the header of the item that the next entry belongs to, if the view has one, and leaves
// that entry unread. It fails on a large item that has no end, or that is known to be damaged.
func (r *Reader) Peek(view *View) (item Item, found bool, err error) {
	if r.open {
		return r.item, true, nil
	}
	if err := r.restore(view); err != nil {
		return Item{}, false, err
	}
	if found, err := r.load(view); !found {
		return Item{}, false, err
	}
	if r.at.whole() {
		r.item, r.entries, err = r.at.takeItem(r.log.describer())
		r.lastPart = 0
	} else {
		r.item, r.lastPart, err = r.log.largeItem(r.at, r.wait)
	}
	if err != nil {
		return Item{}, false, r.failure(r.at.from, err)
	}
	r.open = true
	return r.item, true, nil
}

// ItemSize returns about how many bytes the item has that Peek has found. None of it may have been read.
func (r *Reader) ItemSize() int {
	if r.at.whole() && r.released == nil {
		return len(r.entries)
	}
	return int(r.lastPart+1) * blockSize
}

// Next returns the view's next entry, if it has one. The entry is valid until the next call.
func (r *Reader) Next(view *View) (e Entry, found bool, err error) {
	if !r.open {
		if _, found, err := r.Peek(view); !found {
			return Entry{}, false, err
		}
	}
	if err := r.restore(view); err != nil {
		return Entry{}, false, err
	}
	if len(r.entries) == 0 {
		if found, err := r.load(view); !found {
			return Entry{}, false, err
		}
		r.entries, err = r.at.takeEntries(r.log.describer())
		if err != nil {
			return Entry{}, false, r.failure(r.at.from, err)
		}
	}
	var rest []byte
	if r.unread > 0 {
		e.Data, rest, r.unread = r.entries[:r.unread], r.entries[r.unread:], 0
	} else if e, rest, err = decodeEntry(r.entries, &r.definition); err != nil {
		return Entry{}, false, r.failure(r.at.from, err)
	}
	r.entries = rest
	if d := e.Definition; d != nil {
		d.item, d.block, d.cold = r.item.Position, r.at.cursor, r.at.cold
	}
	if len(rest) == 0 && r.at.part == r.lastPart {
		r.open, e.End = false, r.item.End
	}
	return e, true, nil
}

// Unread puts back the last n bytes of the message or the piece that Next has just returned. They are the next piece.
func (r *Reader) Unread(n int) {
	r.entries, r.unread, r.open = r.entriesOf(len(r.at.content), len(r.entries)+n), n, true
}

// entriesOf returns that many bytes of entries, which end where that much of the block's content is left.
func (r *Reader) entriesOf(contentLeft, entriesLeft int) []byte {
	end := len(r.content) - contentLeft
	return r.content[end-entriesLeft : end]
}

// Skip passes over what is unread of the item that Peek has found, without reading it.
func (r *Reader) Skip() {
	if r.open && !r.at.whole() {
		r.at, r.ahead, r.next, r.released = block{}, nil, cursor{from: r.item.End}, nil
	}
	if r.released != nil {
		r.released = &place{size: r.released.size, contentLeft: r.released.contentLeft}
	}
	r.open, r.entries, r.unread = false, nil, 0
}

// find passes over items until one fits, and leaves that item unread. If ctx ends, it returns the cause.
func (r *Reader) find(ctx context.Context, view *View, fits func(Item) bool) (Item, bool, error) {
	for ctx.Err() == nil {
		item, found, err := r.Peek(view)
		if !found || fits(item) {
			return item, found, err
		}
		r.Skip()
	}
	return Item{}, false, context.Cause(ctx)
}

// FirstItem returns the position of the first item at or after pos that has changes, or MaxLSN if there is none.
func (l *Log) FirstItem(ctx context.Context, pos protocol.LSN) (protocol.LSN, error) {
	view := l.View()
	reader, err := l.Reader(pos)
	if err != nil {
		return protocol.MaxLSN, err
	}
	item, found, err := reader.find(ctx, view, func(item Item) bool { return item.Position >= pos && !item.Empty })
	if !found {
		return protocol.MaxLSN, err
	}
	return item.Position, nil
}

// failure wraps the error of a read at pos. If the error may mean damage, it also has the log inspected there.
func (r *Reader) failure(pos protocol.LSN, err error) error {
	if pos >= r.log.View().Cached {
		err = r.log.health.Observe(pos, err)
	}
	return fmt.Errorf("read a feed at %s: %w", pos, err)
}

// largeItem returns the header of the item whose first part is given, and the number of the last part that has
// entries. The header lies in the last part, so an item that was only half written has none and cannot be begun.
func (l *Log) largeItem(first block, wait archive.Waiter) (item Item, lastPart uint32, err error) {
	if d, known := l.health.At(first.from); known && !first.cold && first.from >= l.View().Cached {
		return item, 0, store.Damagef("%s", d.Cause).WithHint("%s", store.RefetchHint)
	}
	err = l.withLastPart(first, wait, func(last block) (err error) {
		lastPart = last.part
		switch {
		case last.from != first.from:
			return damage.ErrMissing
		case last.end == 0:
			return store.Damagef("the transaction after %s in a feed's log has no end", first.from)
		case first.format1:
			item, lastPart, err = largeFormat1Item(first, last, l.describer())
		default:
			item, _, err = last.takeItem(l.describer())
		}
		return err
	})
	return item, lastPart, err
}

// withLastPart calls use with the last part of a large item, from where its first part came, or else from the archive.
func (l *Log) withLastPart(first block, wait archive.Waiter, use func(block) error) error {
	if !first.cold {
		err := l.withBlockAt(first.from, use)
		if view := l.View(); err == nil || first.from >= view.Cached || first.from < view.Start {
			return err
		}
		if err := l.checkSameParts(first, wait); err != nil {
			return err
		}
	}
	last, _, err := l.lastColdPart(first.from, wait)
	if err != nil {
		return err
	}
	return use(last)
}

// load moves on to the next block that has unread content, and reports whether the view has such a block.
func (r *Reader) load(view *View) (found bool, err error) {
	for len(r.at.content) == 0 {
		switch {
		case len(r.ahead) > 0:
			r.at, r.content, r.ahead = r.ahead[0], r.ahead[0].content, r.ahead[1:]
		case r.next.from >= view.End:
			return false, nil
		default:
			if err := r.fill(view); err != nil {
				return false, r.failure(r.next.from, err)
			}
		}
	}
	return true, nil
}

// fill fetches the next blocks, from memory if they are recent and otherwise from the database or the archive.
func (r *Reader) fill(view *View) error {
	if r.readsCold() {
		return r.fillCold(view)
	}
	for _, b := range view.recent {
		if b.cursor == r.next {
			r.at, r.content, r.next = b, b.content, b.next()
			return nil
		}
	}
	err := r.fillCached(view)
	if errors.Is(err, damage.ErrMissing) && r.readsCold() { // The log was trimmed just now.
		return r.fillCold(view)
	}
	return err
}

// fillCached fetches the next blocks from the database.
func (r *Reader) fillCached(view *View) error {
	before := r.next
	r.blocks, r.buf = r.blocks[:0], r.buf[:0]
	err := r.log.db.Scan(r.next.key(), cursor{from: view.End}.key(), func(iter *pebble.Iterator) error {
		for valid := iter.First(); valid && len(r.buf) < 2*blockSize; valid = iter.Next() {
			b, err := decodeBlock(iter)
			if err != nil || b.cursor != r.next {
				return err
			}
			r.next = b.next()
			if len(b.content) > 0 {
				r.buf = append(r.buf, b.content...)
				b.content = r.buf[len(r.buf)-len(b.content):]
				r.blocks = append(r.blocks, b)
			}
		}
		return nil
	})
	r.ahead = r.blocks
	if err == nil && r.next == before {
		return damage.ErrMissing
	}
	return err
}
