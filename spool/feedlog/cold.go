package feedlog

import (
	"bytes"
	"fmt"
	"math"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
)

// The archive may have got a stretch from another relay's log, whose blocks begin elsewhere. So a block from the
// archive is cut down to the positions that are wanted of it, and a reader changes over within a large item only once
// it has seen that both have the same parts.

// errOtherParts ends a reader that cannot go on with its large item. Another reader begins the item anew.
var errOtherParts error = protocol.Errorf(protocol.CannotConnectNow,
	"the transaction has moved to the archive while it was being read")

// setCold has the log read a stretch from the archive, as far as that leads up to the spool's part.
func (l *Log) setCold(spans feedback.Spans) { l.publish(func(v *View) { v.cold = spans }) }

// WaitWith has the reader call wait whenever the archive's store has yet to answer.
func (r *Reader) WaitWith(wait archive.Waiter) { r.wait = wait }

// coldBlock returns the archive's last block that does not come after a key. It may reach past the entry's end, which
// is returned too.
func (l *Log) coldBlock(key archive.Key, wait archive.Waiter) (_ block, end protocol.LSN, _ error) {
	stored, err := l.archive.Frame(l.id, key, wait)
	if err != nil {
		return block{}, 0, err
	}
	decoded, _, err := decodeFrame(stored, nil, nil)
	if err != nil {
		return block{}, 0, err
	}
	i := decoded.find(key)
	if i < 0 {
		return block{}, 0, stored.Damaged()
	}
	return decoded.blocks[i], stored.Entry.To.LSN, nil
}

// lastColdPart returns the last part of the large item whose blocks begin at from, and where its entry ends.
func (l *Log) lastColdPart(from protocol.LSN, wait archive.Waiter) (block, protocol.LSN, error) {
	return l.coldBlock(archive.Key{LSN: from, Part: math.MaxUint32}, wait)
}

// checkSameParts fails unless the archive has a part of a large item as the spool had it.
func (l *Log) checkSameParts(part block, wait archive.Waiter) error {
	archived, _, err := l.coldBlock(part.archiveKey(), wait)
	if err == nil && (archived.cursor != part.cursor || archived.received.UnixMicro() != part.received.UnixMicro()) {
		return errOtherParts
	}
	return err
}

// readsCold reports whether the reader's next block is to come from the archive.
func (r *Reader) readsCold() bool {
	now := r.log.View()
	has := r.next.from >= now.Start || r.next.from == r.entered || r.next.part > 0 && now.Start < now.Cached
	return has && (r.next.from < now.Cached || r.next.part > 0 && r.at.cold)
}

// fillCold fetches the next blocks from the archive.
func (r *Reader) fillCold(view *View) error {
	if r.next.part > 0 && !r.at.cold {
		if err := r.log.checkSameParts(r.at, r.wait); err != nil {
			return err
		}
	}
	stored, err := r.log.archive.Frame(r.log.id, r.next.archiveKey(), r.wait)
	if err != nil {
		return err
	}
	limit := min(view.End, r.log.View().Cached)
	if r.at.cold {
		r.log.archive.Prefetch(r.log.id, stored, limit)
	}
	decoded, buf, err := decodeFrame(stored, r.blocks[:0], r.buf)
	if err != nil {
		return err
	}
	r.blocks, r.buf = decoded.blocks, buf
	i := decoded.find(r.next.archiveKey())
	if i < 0 {
		return stored.Damaged()
	}
	if first := r.blocks[i]; !first.whole() && r.next.part == 0 {
		if moved, err := r.enterColdItem(first, limit); moved || err != nil {
			return err
		}
	}
	if end := stored.Entry.To; end.Part == 0 {
		limit = min(limit, end.LSN)
	}
	return r.takeCold(r.blocks[i:], limit)
}

// enterColdItem is for a reader between two items that has found a part of a large one. It moves the reader to the
// item's first part, or past its positions if the item lies at or after limit.
func (r *Reader) enterColdItem(found block, limit protocol.LSN) (moved bool, err error) {
	last, end, err := r.log.lastColdPart(found.from, r.wait)
	limit = min(limit, end)
	switch {
	case err != nil:
		return false, err
	case last.end > limit && limit > r.next.from:
		r.next = cursor{from: limit}
	case last.end > limit:
		return false, damage.ErrMissing
	case found.cursor == r.next:
		return false, nil
	default:
		r.next, r.entered = cursor{from: found.from}, found.from
	}
	return true, nil
}

// takeCold has the reader go on with some blocks from the archive, of which the first has its place. It stops at
// limit, and before the next large item.
func (r *Reader) takeCold(blocks []block, limit protocol.LSN) (err error) {
	ahead, next := blocks[:0], r.next
	for i, b := range blocks {
		if next.part == 0 && (next.from >= limit || i > 0 && !b.whole()) {
			break
		}
		if b.whole() {
			b, err = b.within(next.from, limit, r.log.describer())
		}
		if err != nil || b.cursor != next {
			break
		}
		next = b.next()
		if len(b.content) > 0 {
			ahead = append(ahead, b)
		}
	}
	if err == nil && next == r.next {
		err = damage.ErrMissing
	}
	if err == nil {
		r.ahead, r.next = ahead, next
	}
	return err
}

// coldDefinition reads a definition from the frame that has the block which refers to it.
func (l *Log) coldDefinition(d Definition, wait archive.Waiter) ([]byte, error) {
	stored, err := l.archive.Frame(l.id, d.block.archiveKey(), wait)
	if err != nil {
		return nil, err
	}
	decoded, _, err := decodeFrame(stored, nil, nil)
	if err != nil {
		return nil, err
	}
	content, found := decoded.definitions[d.place]
	if !found {
		return nil, errOtherParts
	}
	return bytes.Clone(content), nil
}

// glance returns a block without content that covers a position in the archive. Unless its piece is in memory, that
// stands for the whole piece, or for many, and has a time by which the position had been received.
func (l *Log) glance(pos protocol.LSN, patient bool) (block, error) {
	key := archive.Key{LSN: pos, Part: math.MaxUint32}
	g, err := l.archive.Glance(l.id, key, patient)
	if err != nil {
		return block{}, fmt.Errorf("read a feed at %s: %w", pos, err)
	}
	found := block{cursor: cursor{from: g.Entry.From.LSN}, end: g.Entry.To.LSN, received: g.Received(pos)}
	if g.Frame != nil {
		decoded, _, _ := decodeFrame(*g.Frame, nil, nil) // A reader reports the damage.
		if i := decoded.find(key); i >= 0 {
			found = decoded.blocks[i]
		}
	}
	found.content = nil
	return found, nil
}

// coldReceivedBefore is ReceivedBefore for the archive's part of a view. It may return a position that is some minutes
// early.
func (l *Log) coldReceivedBefore(view *View, limit time.Time) protocol.LSN {
	low := min(max(view.Start, l.archive.ReceivedBefore(l.id, limit, true)), view.Cached)
	g, err := l.archive.Glance(l.id, archive.Key{LSN: low, Part: math.MaxUint32}, false)
	if err != nil || g.Frame == nil {
		return low
	}
	inMemory := func(pos protocol.LSN) (block, error) { return l.glance(pos, false) }
	pos, _ := l.bisect(low, min(g.Entry.To.LSN, view.Cached), limit, inMemory) // It gives what it knows.
	return min(pos, view.Cached)
}
