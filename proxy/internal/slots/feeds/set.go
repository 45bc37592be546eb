// Package feeds is the table of feeds: for each its record, its log, and how its stream is doing.
// It is the only writer of feeds in the catalog, and has no network.
//
// Package logical fills the logs. The jobs create, merge and retire feeds. A job that puts a slot on a feed
// keeps the feed as it is with a Pins, and one that ends or cuts a feed has it to itself with Feed.Lock.
package feeds

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	maxFeeds = feedback.MaxFeeds
	// maxSetAside is how many feeds can be set aside. One promotion can leave one for every feed.
	maxSetAside = maxFeeds
)

// Options are a Set's collaborators.
type Options struct {
	Spool   *spool.Spool
	Commits commit.Path
	// SlotName returns the name of a feed's upstream slot.
	SlotName func(feedback.FeedID) protocol.SlotName
	// Admit, if set, can refuse a new feed. It gets the numbers that there would be with that feed: of all feeds, and
	// of those that are not set aside. The latter is zero if the new feed is to be set aside.
	Admit func(all, serving int) error
}

// Set is all feeds. It is safe for concurrent use.
type Set struct {
	options         Options
	grown, reshared notify.Broadcast
	// addMu is held from the choice of a new feed's number until its record is stored.
	addMu sync.Mutex

	mu        sync.Mutex
	feeds     map[feedback.FeedID]*Feed
	observers []func(feedback.FeedID)
}

// Open loads the feeds and opens their logs.
func Open(options Options) (*Set, error) {
	records, err := options.Spool.Catalog().Feeds()
	if err != nil {
		return nil, err
	}
	s := &Set{options: options, feeds: map[feedback.FeedID]*Feed{}}
	for _, record := range records {
		f := newFeed(s, record)
		s.feeds[f.ID] = f
		if record.Begin == 0 {
			continue
		}
		log, err := options.Spool.FeedLogs().Open(record)
		if err != nil {
			return nil, errors.Join(err, s.Close())
		}
		f.log.Store(log)
	}
	return s, nil
}

// Close closes the logs. Nothing else may be using the set.
func (s *Set) Close() (err error) {
	for _, f := range s.List() {
		if log := f.Log(); log != nil {
			err = errors.Join(err, log.Close())
		}
	}
	return err
}

// Observe has a function called whenever a feed gets or loses its Failure, or has a new history.
func (s *Set) Observe(changed func(feedback.FeedID)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.observers = append(s.observers, changed)
}

func (s *Set) tellObservers(id feedback.FeedID) {
	s.mu.Lock()
	observers := s.observers
	s.mu.Unlock()
	for _, changed := range observers {
		changed(id)
	}
}

// Get returns a feed, or nil.
func (s *Set) Get(id feedback.FeedID) *Feed {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.feeds[id]
}

// List returns every feed, by number.
func (s *Set) List() []*Feed {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Values(s.feeds), func(a, b *Feed) int { return cmp.Compare(a.ID, b.ID) })
}

// Count returns how many feeds there are.
func (s *Set) Count() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.feeds)
}

// Serving returns how many feeds there are that were not set aside.
func (s *Set) Serving() int { return s.Count() - len(s.inPhase(feedback.FeedSetAside)) }

func (s *Set) inPhase(phase feedback.FeedPhase) []*Feed {
	return slices.DeleteFunc(s.List(), func(f *Feed) bool { return f.Record().Phase != phase })
}

// Receiving returns the feeds that have an upstream slot and mean to keep it.
func (s *Set) Receiving() []*Feed { return s.inPhase(feedback.FeedReceiving) }

// Reshared is closed once any feed's shares have changed.
func (s *Set) Reshared() <-chan struct{} { return s.reshared.Next() }

// Grown is closed once any feed has more.
func (s *Set) Grown() <-chan struct{} { return s.grown.Next() }

// Size returns the bytes of all logs on disk.
func (s *Set) Size() (total uint64) {
	for _, f := range s.List() {
		total += f.Size()
	}
	return total
}

// CheckRoom fails if the relay has no room for another feed.
func (s *Set) CheckRoom() error {
	serving := s.Serving()
	if serving >= maxFeeds {
		return protocol.Errorf(protocol.ConfigurationLimitExceeded, "the relay has its limit of %d feeds", maxFeeds)
	}
	return s.admit(serving + 1)
}

func (s *Set) admit(serving int) error {
	if s.options.Admit == nil {
		return nil
	}
	return s.options.Admit(s.Count()+1, serving)
}

// CheckRoomAside fails if no further feed can be set aside. None is deleted to make
// room, since each may be the only copy of its commits.
func (s *Set) CheckRoomAside() error {
	if len(s.inPhase(feedback.FeedSetAside)) < maxSetAside {
		return s.admit(0)
	}
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"the feed cannot follow the new timeline, since the relay has its limit of %d feeds that were set aside",
		maxSetAside).WithHint("Read one with walrelay queue list, and remove it with walrelay feed drop.")
}

// Addition is a feed that is to be added to the set.
type Addition struct {
	// Record needs no number and no phase, and must have no Begin.
	Record catalog.Feed
	// Event is FeedCreate or FeedImport.
	Event feedback.FeedEvent
	Wait  commit.Wait
	// Aside exempts a feed that is going to be set aside from the limit on feeds.
	Aside bool
	// CheckName, if set, can refuse the name of the feed's upstream slot.
	CheckName func(protocol.SlotName) error
}

// Add records a new feed, which has no log yet. It is pinned from the start, so that it is not retired for want of
// slots. Whatever a failure or a crash leaves is a feed without slots, which is retired like any other.
func (s *Set) Add(ctx context.Context, pins *Pins, a Addition) (f *Feed, err error) {
	err = s.options.Commits.Do(ctx, a.Wait, func() (err error) {
		s.addMu.Lock()
		defer s.addMu.Unlock()
		if err := s.CheckRoom(); err != nil && !a.Aside {
			return err
		}
		record, cat := a.Record, s.options.Spool.Catalog()
		if record.Phase, err = phaseAfter(feedback.FeedAbsent, a.Event); err != nil {
			return err
		}
		if record.ID, err = cat.NextFeedID(); err != nil {
			return err
		}
		if a.CheckName != nil {
			if err := a.CheckName(s.options.SlotName(record.ID)); err != nil {
				return err
			}
		}
		if err := cat.AddFeed(record); err != nil {
			return err
		}
		f = newFeed(s, record)
		pins.TryAdd(f) // Nobody else knows the feed yet.
		s.mu.Lock()
		defer s.mu.Unlock()
		s.feeds[f.ID] = f
		return nil
	})
	return f, err
}

// Delete removes a feed that has no upstream slot, and that no slot or stream uses.
// The event is FeedDelete or FeedAbandon.
func (s *Set) Delete(f *Feed, event feedback.FeedEvent) (err error) {
	if _, err := phaseAfter(f.Record().Phase, event); err != nil {
		return err
	}
	if err := f.deleteRecord(); err != nil {
		return err
	}
	s.mu.Lock()
	delete(s.feeds, f.ID)
	s.mu.Unlock()
	f.EndHistory()
	f.logMu.Lock()
	defer f.logMu.Unlock()
	if log := f.log.Swap(nil); log != nil {
		err = log.Close()
	}
	return errors.Join(err, s.options.Spool.FeedLogs().Remove(f.ID))
}

func phaseAfter(phase feedback.FeedPhase, event feedback.FeedEvent) (feedback.FeedPhase, error) {
	next, possible := phase.After(event)
	if !possible {
		return phase, protocol.Errorf(protocol.InternalError, "a feed in the phase %q cannot %s", phase, event)
	}
	return next, nil
}
