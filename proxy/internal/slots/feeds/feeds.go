// Package feeds keeps the relay's feeds: for each an upstream slot, a stream from it,
// and a log. It is the only writer of feeds in the catalog, and of their logs.
//
// Nothing is acknowledged before it is durable, nor past the failover guard or a mirror. A lost
// upstream slot is never made again: the feed fails, and keeps its log.
//
// Which feeds are needed is for package slots to decide. It calls the methods that
// change the set one at a time.
package feeds

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Claims are the slots that are served from feeds.
type Claims interface {
	FeedSummary(id feedback.FeedID) feedback.Summary
	// FeedNeeded returns the oldest position that a slot needs, or MaxLSN. Dropped slots that can be restored count too.
	FeedNeeded(id feedback.FeedID) protocol.LSN
	// FeedChanged is called when a feed gets or loses its Failure, or has a new history.
	FeedChanged(id feedback.FeedID)
	// WhileMoving lets a feed change the set.
	WhileMoving(ctx context.Context, change func() error) error
	// CutFeed is called between a cut of a feed's log, which may be zero, and the first item of its new history.
	CutFeed(ctx context.Context, id feedback.FeedID, cut feedback.Cut) error
}

// Options are a Set's settings and collaborators.
type Options struct {
	Config config.Upstream
	Dialer *upstream.Dialer
	Spool  *spool.Spool
	Guard  *guard.Guard
	Pair   *pair.Pair
	Log    *zap.Logger
}

// Set is all feeds. It is safe for concurrent use.
type Set struct {
	Options
	// These must be set before Start. Each of them needs the set.
	Claims   Claims
	Room     physical.Room
	Receiver *physical.Receiver

	// lifetime bounds the streams.
	lifetime context.Context
	grown    notify.Broadcast

	mu    sync.Mutex
	feeds map[feedback.FeedID]*Feed
}

// Open loads the feeds and opens their logs.
func Open(options Options) (*Set, error) {
	records, err := options.Spool.Catalog().Feeds()
	if err != nil {
		return nil, err
	}
	s := &Set{Options: options, feeds: map[feedback.FeedID]*Feed{}}
	for _, record := range records {
		f := s.add(record)
		if record.Begin == 0 {
			continue
		}
		log, err := options.Spool.OpenFeedLog(record)
		if err != nil {
			return nil, errors.Join(err, s.Close())
		}
		f.log.Store(log)
	}
	return s, nil
}

// Start begins the streams, which end with ctx, as those of later feeds will.
func (s *Set) Start(ctx context.Context) {
	s.lifetime = ctx
	for _, f := range s.List() {
		if f.Record().Phase == spool.FeedReceiving {
			f.start()
		}
	}
}

// Close ends the streams and closes the logs. Nothing else may be using the set.
func (s *Set) Close() (err error) {
	for _, f := range s.List() {
		f.stop()
		if log := f.Log(); log != nil {
			err = errors.Join(err, log.Close())
		}
	}
	return err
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

// Receiving returns the feeds that have an upstream slot and mean to keep it.
func (s *Set) Receiving() []*Feed {
	return slices.DeleteFunc(s.List(), func(f *Feed) bool { return f.Record().Phase != spool.FeedReceiving })
}

// Grown is closed once any feed has more.
func (s *Set) Grown() <-chan struct{} { return s.grown.Next() }

// Healthy returns the feeds with that key that are receiving and have not failed.
func (s *Set) Healthy(key spool.FeedKey) []*Feed {
	return slices.DeleteFunc(s.List(), func(f *Feed) bool { return !f.Serves(key) || !f.Healthy() })
}

// Size returns the bytes of all logs on disk.
func (s *Set) Size() (total uint64) {
	for _, f := range s.List() {
		total += f.Size()
	}
	return total
}

// ControlDialer returns a dialer for commands about a key: in its database, and in the
// encoding of its publications' names.
func (s *Set) ControlDialer(key spool.FeedKey) *upstream.Dialer {
	settings := maps.Clone(key.Settings)
	maps.DeleteFunc(settings, func(name, _ string) bool { return name != "client_encoding" })
	return s.Dialer.To(upstream.Target{Mode: upstream.Logical, Database: key.Database, Settings: settings})
}
