package feedlog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Log stores a feed's items: whole transactions, in commit order and without a gap. One goroutine at a time may use a
// Writer. Everything else is safe for concurrent use.
type Log struct {
	dir         *Dir
	id          feedback.FeedID
	db          *store.Database
	tables      *store.TableMaker
	health      *store.Health
	archive     *archive.Reader
	definitions *definitionStore
	long        longItems
	stages      stages
	// bufferSize bounds a writer's batch, and the recent blocks of a view.
	bufferSize int
	// endUnknown says that the last block cannot be read, or is part of a half-written item that cannot be removed.
	endUnknown atomic.Bool
	// unfinished says that a writer left a half-written item, which the next one must remove first.
	unfinished atomic.Bool

	// noteMu orders the writers of the file that notes the damage, and protects noted, which is that file's content.
	noteMu sync.Mutex
	noted  string

	// viewMu orders the writers of view. It is never held during I/O.
	viewMu sync.Mutex
	view   atomic.Pointer[View]
}

// View is a feed's log at one moment. It is immutable and pins no files.
type View struct {
	// The log has every item whose position is in [Start, End).
	Start, End protocol.LSN
	// Cached is where the spool's part begins. What lies before it is read from the archive. Start <= Cached <= End.
	Cached protocol.LSN
	// Cuts counts the times that the log was cut back since it was opened.
	Cuts uint64
	cold feedback.Spans
	// Events is the number that the next event of a streamed transaction is going to have.
	Events EventID
	// recent are the last blocks, if they were small and whole.
	recent  []block
	changed chan struct{}
}

// Changed returns a channel that is closed once there is a newer view.
func (v *View) Changed() <-chan struct{} { return v.changed }

// Pinned returns how many bytes of recent blocks the view keeps in memory.
func (v *View) Pinned() int { return contentSize(v.recent) }

// Bare returns a view of the same items that keeps no blocks in memory.
func (v *View) Bare() *View {
	bare := *v
	bare.recent = nil
	return &bare
}

// BufferSize returns how many bytes a writer commits at once. A stream into the log needs no larger buffer.
func (l *Log) BufferSize() int { return l.bufferSize }

// recover finds the extent of a log that was just opened, and discards a half-written item at its end. An empty log
// starts and ends at begin.
func (l *Log) recover(begin protocol.LSN) error {
	first, firstErr := l.firstBlock()
	last, lastErr := l.lastBlock()
	view := &View{
		Start:   cmp.Or(first.from, begin),
		Cached:  cmp.Or(first.from, begin),
		End:     cmp.Or(max(last.from, last.end), begin),
		changed: make(chan struct{}),
	}
	l.view.Store(view)
	if err := cmp.Or(firstErr, lastErr); err != nil || last.from == 0 || last.end != 0 || l.db.ReadOnly {
		return err
	}
	l.db.Volume.BeginRecovery()
	defer l.db.Volume.EndRecovery()
	err := l.discardFrom(view.End)
	if damage.Unreadable(err) { // The unfinished item shares a table with damage.
		l.db.Suspect, view.End, err = true, view.End+1, nil
		l.endUnknown.Store(true)
	}
	return err
}

// discardFrom removes the half-written item at the log's end.
func (l *Log) discardFrom(pos protocol.LSN) error {
	defer l.long.keep(0, pos) // Until its parts are gone, they must be known as the open item's.
	var before block
	err := l.db.Scan(nil, cursor{from: pos}.key(), func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			before, err = decodeBlock(iter)
		}
		return err
	})
	if err == nil && before.end != pos { // The item has overwritten the block that kept the log's place.
		return l.replaceFrom(cursor{from: pos}.key(), placeholder(pos), nil)
	}
	item := pebble.KeyRange{Start: cursor{from: pos}.key(), End: cursor{from: protocol.MaxLSN}.key()}
	if err := l.db.Excise(context.Background(), item); err != nil {
		return err
	}
	return l.db.Flush() // Until the flush, the excision may be in Pebble's log alone.
}

// keepUnfinished notes that a writer could not discard its half-written item. Nothing may be written over that item:
// its later parts would stay, and be taken for parts of the next item.
func (l *Log) keepUnfinished(cause error) {
	if !damage.Unreadable(cause) {
		l.unfinished.Store(true)
		return
	}
	// The log now is as the next start would find it, and needs the same repair.
	l.endUnknown.Store(true)
	l.publish(func(v *View) { v.End++ })
	l.health.Suspect(store.Everything)
}

// View returns the log's present state.
func (l *Log) View() *View { return l.view.Load() }

// publish replaces the view with a changed copy, and wakes the readers that wait for a newer view.
func (l *Log) publish(change func(*View)) {
	l.viewMu.Lock()
	defer l.viewMu.Unlock()
	old := l.view.Load()
	next := *old
	next.changed = make(chan struct{})
	change(&next)
	next.Start = next.cold.ReachBack(next.Cached)
	l.view.Store(&next)
	close(old.changed)
}

// withBlockAt calls use with the block that covers pos, or with the last part if a large item covers pos. The block's
// content is valid during the call.
func (l *Log) withBlockAt(pos protocol.LSN, use func(block) error) error {
	return l.db.Scan(nil, cursor{from: pos + 1}.key(), func(iter *pebble.Iterator) error {
		if !iter.Last() {
			return damage.ErrMissing
		}
		b, err := decodeBlock(iter)
		if err != nil {
			return err
		}
		return use(b)
	})
}

// blockAt returns the block that withBlockAt finds, without its content.
func (l *Log) blockAt(pos protocol.LSN) (found block, err error) {
	err = l.withBlockAt(pos, func(b block) error {
		found, found.content = b, nil
		return nil
	})
	return found, l.health.Observe(pos, err)
}

// Trim removes the spool's blocks before the one that contains pos, and never the last one. Only
// one goroutine may call it.
func (l *Log) Trim(pos protocol.LSN) error {
	view := l.View()
	if pos <= view.Cached || view.End == view.Cached {
		return nil
	}
	first, err := l.blockAt(min(pos, view.End-1))
	if err == nil && first.from > view.Cached {
		l.publish(func(v *View) { v.Cached = first.from })
		err = l.db.Trim(cursor{}.key(), cursor{from: view.Cached}.key(), cursor{from: first.from}.key())
		if err == nil {
			err = l.definitions.trim(first.from, func() error { return l.db.LogData(nil, pebble.Sync) })
		}
	}
	if err != nil {
		return fmt.Errorf("trim a feed's log: %w", err)
	}
	return nil
}

// Floor returns the last position at or before pos at which one block ends and the next begins, or zero if there is
// none. In the archive it may return an earlier such position, since it never waits for the store.
func (l *Log) Floor(pos protocol.LSN) protocol.LSN {
	view := l.View()
	if pos >= view.End {
		return view.End
	}
	for _, b := range view.recent {
		if b.from <= pos && pos < b.end {
			return b.from
		}
	}
	b, _ := l.headAt(pos, false)
	return b.from
}

// headAt is blockAt for a position in the spool, and glance for one in the archive.
func (l *Log) headAt(pos protocol.LSN, patient bool) (b block, err error) {
	if pos >= l.View().Cached {
		b, err = l.blockAt(pos)
	}
	switch now := l.View(); {
	case pos < now.Start:
		return block{}, damage.ErrMissing
	case pos < now.Cached:
		return l.glance(pos, patient)
	}
	return b, err
}

// ReceivedAt returns when the position arrived, for Start <= pos < End. In the archive that can be some minutes late.
func (l *Log) ReceivedAt(pos protocol.LSN) (time.Time, error) {
	b, err := l.headAt(pos, true)
	return b.received, err
}

// ReceivedBefore returns the position up to which the log was received before limit.
func (l *Log) ReceivedBefore(limit time.Time) (protocol.LSN, error) {
	pos, err := l.CachedBefore(limit)
	if view := l.View(); pos <= view.Cached && view.Start < view.Cached {
		return l.coldReceivedBefore(view, limit), nil
	}
	return pos, err
}

// CachedBefore is ReceivedBefore within the spool's part.
func (l *Log) CachedBefore(limit time.Time) (protocol.LSN, error) {
	view := l.View()
	return l.bisect(view.Cached, view.End, limit, l.blockAt)
}

// bisect returns the position from low to high up to which the blocks that blockAt returns were received before limit.
func (l *Log) bisect(
	low, high protocol.LSN, limit time.Time, blockAt func(protocol.LSN) (block, error),
) (protocol.LSN, error) {
	for low < high {
		middle := low + (high-low)/2
		if l.pastDamage(middle) >= high {
			high = middle
			continue
		}
		b, err := blockAt(l.pastDamage(middle))
		switch {
		case err != nil || b.end <= low:
			return low, cmp.Or(err, damage.ErrMissing)
		case b.received.Before(limit):
			low = b.end
		default:
			high = b.from
		}
	}
	return low, nil
}

// Size returns the log's bytes on disk, with its definitions and its streamed transactions.
func (l *Log) Size() uint64 { return l.db.Size() + l.definitions.size() + l.Staged() }

// Shed frees Pebble's log files if they take more than allowed bytes. Their content stays, in a table.
func (l *Log) Shed(allowed uint64) error { return l.db.Shed(allowed) }

// SizeOf returns about how many bytes the items in a span take on disk. The newest few megabytes may not count yet.
// Nor does an item that began before the span: some consumers confirm a position within the last one that they have.
func (l *Log) SizeOf(span feedback.Span) uint64 {
	if span.From >= span.To {
		return 0
	}
	return l.db.SizeOf(cursor{from: span.From}.key(), cursor{from: span.To - 1, part: math.MaxUint32}.key())
}

// Close releases the log. Only readers may still be using it, and they get damage.ErrMissing.
func (l *Log) Close() error {
	l.dir.forget(l.id)
	return l.db.FlushAndClose()
}

// Pin durably records where an empty log ends. Without that, an empty log is opened at its feed's Begin.
func (l *Log) Pin() error {
	batch := l.db.NewBatch()
	err := placeholder(l.View().End).addTo(batch)
	if err == nil {
		err = batch.Commit(pebble.Sync)
	}
	return errors.Join(err, batch.Close())
}
