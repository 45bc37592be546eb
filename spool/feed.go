package spool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// FeedLog is a feed's items: whole transactions, in commit order and without a gap.
// One goroutine at a time may use a FeedWriter. Everything else is safe for concurrent use.
type FeedLog struct {
	spool       *Spool
	id          feedback.FeedID
	db          *database
	tables      *tableMaker
	health      *health
	definitions *definitionStore
	// endUnknown says that the last block cannot be read, or is part of a half-written item that cannot be removed.
	endUnknown atomic.Bool
	// unfinished says that a writer left a half-written item, which the next one must remove first.
	unfinished atomic.Bool

	// noteMu orders the writers of the file that notes the damage, and guards noted, which is that file's content.
	noteMu sync.Mutex
	noted  string

	// viewMu orders the writers of view. It is never held during I/O.
	viewMu sync.Mutex
	view   atomic.Pointer[FeedView]
}

// FeedView is a feed's log at one moment. It is immutable and pins no files.
type FeedView struct {
	// The log has every item whose position is in [Start, End).
	Start, End protocol.LSN
	// recent are the last blocks, if they were small and whole.
	recent  []block
	changed chan struct{}
}

// Changed is closed once there is a newer view.
func (v *FeedView) Changed() <-chan struct{} { return v.changed }

func (s *Spool) feedPath(id feedback.FeedID) string {
	return s.fs.PathJoin(s.dir, feedsDir, fmt.Sprint(id))
}

// CreateFeedLog makes an empty log that begins at feed.Begin.
func (s *Spool) CreateFeedLog(feed Feed) (*FeedLog, error) { return s.openFeedLog(feed, true) }

// OpenFeedLog opens a log, and discards any item that was half written.
func (s *Spool) OpenFeedLog(feed Feed) (*FeedLog, error) { return s.openFeedLog(feed, false) }

func (s *Spool) openFeedLog(feed Feed, fresh bool) (*FeedLog, error) {
	// Each has its own cache, which cannot grow to make room for more memtables.
	cache := pebble.NewCache(feedCacheSize)
	defer cache.Unref()
	env := s.environment(cache, fresh)
	options := env.logOptions(feedMemTableSize)
	options.MaxOpenFiles = feedOpenFiles
	db, err := env.openDatabase(s.feedPath(feed.ID), options, true)
	if err != nil {
		return nil, fmt.Errorf("open the log of feed %d: %w", feed.ID, err)
	}
	l := &FeedLog{spool: s, id: feed.ID, db: db, tables: newTableMaker(env, db, options, fmt.Sprint(feed.ID)), health: &health{alarm: s.alarm}}
	l.definitions, err = openDefinitions(env, s.feedPath(feed.ID))
	if err == nil {
		err = l.recover(feed.Begin)
	}
	if err == nil {
		err = l.recallDamage()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("read the log of feed %d: %w", feed.ID, err), db.abandon())
	}
	s.feedsMu.Lock()
	s.feeds[feed.ID] = l
	s.feedsMu.Unlock()
	if db.suspect {
		l.health.suspect(everything)
	}
	return l, nil
}

func (l *FeedLog) recover(begin protocol.LSN) error {
	first, firstErr := l.firstBlock()
	last, lastErr := l.lastBlock()
	view := &FeedView{Start: cmp.Or(first.from, begin), End: cmp.Or(max(last.from, last.end), begin), changed: make(chan struct{})}
	l.view.Store(view)
	if err := cmp.Or(firstErr, lastErr); err != nil || last.from == 0 || last.end != 0 || l.db.readOnly {
		return err
	}
	l.db.volume.opening.Add(1)
	defer l.db.volume.opening.Add(-1)
	err := l.discardFrom(view.End)
	if unreadable(err) { // The unfinished item shares a table with damage.
		l.db.suspect, view.End, err = true, view.End+1, nil
		l.endUnknown.Store(true)
	}
	return err
}

// discardFrom removes the half-written item at the log's end.
func (l *FeedLog) discardFrom(pos protocol.LSN) error {
	var before block
	err := l.db.scan(nil, cursor{from: pos}.key(), func(iter *pebble.Iterator) (err error) {
		if iter.Last() {
			before, err = decodeBlock(iter)
		}
		return err
	})
	if err == nil && before.end != pos { // The item has overwritten the block that kept the log's place.
		return l.replaceFrom(cursor{from: pos}.key(), placeholder(pos), nil)
	}
	if err := l.db.Excise(context.Background(), pebble.KeyRange{Start: cursor{from: pos}.key(), End: cursor{from: protocol.MaxLSN}.key()}); err != nil {
		return err
	}
	return l.db.Flush() // Until then the excision may be in Pebble's log alone.
}

// keepUnfinished notes that a writer could not discard its half-written item. Nothing may be written over that:
// its later parts would stay, and be taken for those of the next item.
func (l *FeedLog) keepUnfinished(cause error) {
	if !unreadable(cause) {
		l.unfinished.Store(true)
		return
	}
	// The log now is as the next start would find it, and the mend is the same.
	l.endUnknown.Store(true)
	l.publish(func(v *FeedView) { v.End++ })
	l.health.suspect(everything)
}

// DeleteFeed removes a feed's record and its log, which must be closed.
func (s *Spool) DeleteFeed(id feedback.FeedID) error {
	if err := s.catalog.remove(feedKey(id)); err != nil {
		return err
	}
	return s.RemoveFeedLog(id)
}

// RemoveFeedLog removes a log, if there is one, which must be closed. It leaves the record.
func (s *Spool) RemoveFeedLog(id feedback.FeedID) error {
	// It goes in one step, or a crash would leave the record with a log that cannot be opened.
	path, gone := s.feedPath(id), s.fs.PathJoin(s.dir, incomingDir, fmt.Sprint("removed-", id))
	if s.fs.Rename(path, gone) != nil { // There is none, or it lies on another volume.
		return s.fs.RemoveAll(path)
	}
	if err := syncDir(s.fs, s.fs.PathDir(path)); err != nil {
		return err
	}
	return s.fs.RemoveAll(gone)
}

// removeStrayFeeds finishes what a crash left of DeleteFeed.
func (s *Spool) removeStrayFeeds() error {
	names, err := s.fs.List(s.fs.PathJoin(s.dir, feedsDir))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	feeds, feedsErr := s.catalog.Feeds()
	next, nextErr := s.catalog.NextFeedID()
	if err := errors.Join(err, feedsErr, nextErr); err != nil {
		return err
	}
	// Only numbers that the catalog gave out: any other log is one that it has lost.
	for id := feedback.FeedID(1); id < next; id++ {
		if slices.Contains(names, fmt.Sprint(id)) && !slices.ContainsFunc(feeds, func(f Feed) bool { return f.ID == id }) {
			err = errors.Join(err, s.fs.RemoveAll(s.feedPath(id)))
		}
	}
	return err
}

// View returns the log's present state.
func (l *FeedLog) View() *FeedView { return l.view.Load() }

func (l *FeedLog) publish(change func(*FeedView)) {
	l.viewMu.Lock()
	defer l.viewMu.Unlock()
	old := l.view.Load()
	next := *old
	next.changed = make(chan struct{})
	change(&next)
	l.view.Store(&next)
	close(old.changed)
}

// withBlockAt calls use with the last block of the stretch that holds pos. Its content is valid during the call.
func (l *FeedLog) withBlockAt(pos protocol.LSN, use func(block) error) error {
	return l.db.scan(nil, cursor{from: pos + 1}.key(), func(iter *pebble.Iterator) error {
		if !iter.Last() {
			return ErrMissing
		}
		b, err := decodeBlock(iter)
		if err != nil {
			return err
		}
		return use(b)
	})
}

// blockAt returns the last block of the stretch that holds pos, without its content.
func (l *FeedLog) blockAt(pos protocol.LSN) (found block, err error) {
	err = l.withBlockAt(pos, func(b block) error {
		found, found.content = b, nil
		return nil
	})
	return found, l.health.observe(pos, err)
}

// Trim removes the blocks before the one that holds pos, and never the last one. Only
// one goroutine may call it.
func (l *FeedLog) Trim(pos protocol.LSN) error {
	view := l.View()
	if pos <= view.Start || view.End == view.Start {
		return nil
	}
	first, err := l.blockAt(min(pos, view.End-1))
	if err == nil && first.from > view.Start {
		l.publish(func(v *FeedView) { v.Start = first.from })
		err = l.db.trim(cursor{}.key(), cursor{from: view.Start}.key(), cursor{from: first.from}.key())
		if err == nil {
			err = l.definitions.trim(first.from, func() error { return l.db.LogData(nil, pebble.Sync) })
		}
	}
	if err != nil {
		return fmt.Errorf("trim a feed's log: %w", err)
	}
	return nil
}

// Floor returns a position no later than pos, and near it, at which a block ends. It is zero if there is none.
func (l *FeedLog) Floor(pos protocol.LSN) protocol.LSN {
	view := l.View()
	if pos >= view.End {
		return view.End
	}
	for _, b := range view.recent {
		if b.from <= pos && pos < b.end {
			return b.from
		}
	}
	b, _ := l.blockAt(pos)
	return b.from
}

// ReceivedAt returns when the position arrived, for Start <= pos < End.
func (l *FeedLog) ReceivedAt(pos protocol.LSN) (time.Time, error) {
	b, err := l.blockAt(pos)
	return b.received, err
}

// ReceivedBefore returns the position up to which the log arrived before that time.
func (l *FeedLog) ReceivedBefore(limit time.Time) (protocol.LSN, error) {
	view := l.View()
	low, high := view.Start, view.End
	for low < high {
		middle := low + (high-low)/2
		if l.pastDamage(middle) >= high {
			high = middle
			continue
		}
		b, err := l.blockAt(l.pastDamage(middle))
		switch {
		case err != nil || b.end <= low:
			return low, cmp.Or(err, ErrMissing)
		case b.received.Before(limit):
			low = b.end
		default:
			high = b.from
		}
	}
	return low, nil
}

// Size returns the bytes on disk.
func (l *FeedLog) Size() uint64 { return l.db.size() + l.definitions.size() }

// Close releases the log. Only readers may still be using it, and they get ErrMissing.
func (l *FeedLog) Close() error {
	l.spool.feedsMu.Lock()
	delete(l.spool.feeds, l.id)
	l.spool.feedsMu.Unlock()
	return l.db.close()
}

// Pin durably keeps an empty log's place, which otherwise goes by its feed's Begin when it is opened.
func (l *FeedLog) Pin() error {
	batch := l.db.NewBatch()
	err := placeholder(l.View().End).addTo(batch)
	if err == nil {
		err = batch.Commit(pebble.Sync)
	}
	return errors.Join(err, batch.Close())
}
