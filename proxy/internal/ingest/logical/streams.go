// Package logical streams each feed from its upstream slot into its log.
//
// Nothing is acknowledged before it is durable, nor past the margin, the failover guard or a mirror. Before
// every stream the server must show that it continues the feed. A lost upstream slot is never made again:
// the feed fails, and keeps its log.
package logical

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

// Claims are what the slots ask of a feed.
type Claims interface {
	FeedSummary(id feedback.FeedID) feedback.Summary
	// Promised returns how far the ledger lets a feed be acknowledged.
	Promised(id feedback.FeedID, pace feedback.SlotPace) protocol.LSN
	AwaitedOn(id feedback.FeedID, standbys protocol.StandbyNames) protocol.LSN
}

// Forks is told when a feed follows a promotion.
type Forks interface {
	// CutFeed is called between a cut of a feed's log, which may be zero, and the first item of its new history.
	CutFeed(ctx context.Context, id feedback.FeedID, cut feedback.Cut) error
	// TakeBack does the same for the slots of a share that began past the cut, which then go on from an earlier one.
	TakeBack(ctx context.Context, from, to feedback.ShareRef, cut feedback.Cut) error
	// EndsIn reports whether any slot goes on from a feed, or would if it were restored.
	EndsIn(id feedback.FeedID) bool
}

// Mirror is the relay's view of its mirror.
type Mirror interface {
	// FeedCeiling returns how far a feed may be acknowledged, and Moved is closed once that may be further.
	FeedCeiling(feed catalog.Feed) protocol.LSN
	Moved() <-chan struct{}
	// Check fails if the server shows that the mirror has replaced this relay.
	Check(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error
}

// Options are the settings and collaborators of Streams.
type Options struct {
	Config  config.Upstream
	Cluster *cluster.Cluster
	Dialer  *upstream.Dialer
	WAL     *wal.Log
	Room    *ingest.Room
	Feeds   *feeds.Set
	Claims  Claims
	Forks   Forks
	Guard   *guard.Guard
	Mirror  Mirror
	Archive Archive
	// Evacuate is called only if there is an archive.
	Evacuate Evacuator
	// Awaited reports whether commits on the upstream may be waiting for a logical consumer.
	Awaited func() bool
	Log     *zap.Logger
}

// Streams runs a stream for each feed that is receiving. It is safe for concurrent use.
type Streams struct {
	options Options
	checker physical.Checker
	// surveying has the feeds whose looks at the upstream's catalog are under way. Those of one feed take turns.
	surveying notify.Locks[feedback.FeedID]
	settled   settledCommits
	// cutting is held while logs are traced to a fork or cut there, since a trace reads other feeds' logs.
	cutting sync.Mutex
	// lifetime bounds the streams.
	lifetime context.Context
	end      context.CancelFunc

	mu sync.Mutex
	// stops has a function for each running stream, which ends it and waits for that.
	stops map[*feeds.Feed]func()
}

// New returns streams that have not been started.
func New(options Options) *Streams {
	s := &Streams{
		options: options, checker: physical.NewChecker(options.Dialer.Name(), options.WAL), stops: map[*feeds.Feed]func(){},
	}
	s.lifetime, s.end = context.WithCancel(context.Background())
	return s
}

// StartAll starts the stream of every feed that is receiving. It comes before any job runs.
func (s *Streams) StartAll() {
	for _, f := range s.options.Feeds.Receiving() {
		s.Start(f)
	}
}

// Close ends all streams and waits for them. No stream starts afterwards.
func (s *Streams) Close() {
	s.mu.Lock()
	s.end()
	stops := slices.Collect(maps.Values(s.stops))
	s.mu.Unlock()
	for _, stop := range stops {
		stop()
	}
}

// Start begins the stream of a feed that has none. The caller has the feed pinned or locked.
func (s *Streams) Start(f *feeds.Feed) { s.start(f, false) }

// Between ends a feed's stream, calls a function while the log has no writer, and begins the next stream at once.
// The caller has the feed locked.
func (s *Streams) Between(f *feeds.Feed, do func() error) error {
	s.Stop(f)
	defer s.start(f, true)
	f.Update(func(status *feeds.Status) {
		status.State, status.CaughtUp, status.Regrouped = feedback.StreamConnecting, false, time.Now()
	})
	return do()
}

func (s *Streams) start(f *feeds.Feed, restarted bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.Err() != nil {
		return
	}
	ctx, cancel := context.WithCancel(s.lifetime)
	var running sync.WaitGroup
	source := s.source(f)
	source.restarted = restarted
	running.Go(func() { source.run(ctx) })
	s.stops[f] = func() {
		cancel()
		running.Wait()
	}
}

// Stop ends a feed's stream, if it has one, and waits for that. The caller has the feed locked.
func (s *Streams) Stop(f *feeds.Feed) {
	s.mu.Lock()
	stop := s.stops[f]
	s.mu.Unlock()
	if stop == nil {
		return
	}
	stop()
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.stops, f)
}

// Verify makes sure that a server's slot for a feed, and so any copy of that slot, continues the feed's log.
func (s *Streams) Verify(
	ctx context.Context, f *feeds.Feed, conn *upstream.Conn,
) (upstream.Identity, upstream.LogicalSlot, error) {
	return s.source(f).verify(ctx, conn)
}

// Survey records what a feed's stream does not tell: the state of its publications, and its slot's restart_lsn.
func (s *Streams) Survey(ctx context.Context, f *feeds.Feed, conn *upstream.Conn) error {
	return s.source(f).survey(ctx, conn)
}

// CompleteKey fixes the settings that a feed's key leaves open, at the values that its stream gets from the
// relay's role. Only a key from format 1, or from a salvage, leaves any open.
func (s *Streams) CompleteKey(ctx context.Context, f *feeds.Feed) error {
	return s.source(f).completeKey(ctx)
}

// Place has an upstream relay prepare the slot of a feed that has no stream yet. See upstream.Placement.
func (s *Streams) Place(ctx context.Context, f *feeds.Feed, wanted []protocol.LSN) (protocol.LSN, error) {
	conn, err := s.source(f).dial(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	if err := s.options.Cluster.Verify(conn); err != nil {
		return 0, err
	}
	return conn.Place(ctx, f.Slot, optionsFor(f.Key(), protocol.StreamingOff), wanted)
}

// source is the upstream's side of one feed.
type source struct {
	Options
	feed      *feeds.Feed
	checker   physical.Checker
	surveying *notify.Locks[feedback.FeedID]
	settled   *settledCommits
	cutting   *sync.Mutex
	log       *zap.Logger
	// restarted says that the walsender of an earlier stream may still have the upstream slot.
	restarted bool
	// lastPause is how long it last took to advance the slot between two streams.
	lastPause time.Duration
	// stagingFailed says that the next connection is to ask for whole transactions.
	stagingFailed bool
	// spell is how long the feed last went on with those.
	spell feedback.WholeSpell
	// spoilsAt is the position of the last item after which the feed had to reconnect. See spoiledBy.
	spoilsAt protocol.LSN
}

func (s *Streams) source(f *feeds.Feed) *source {
	return &source{
		Options: s.options, feed: f, checker: s.checker, surveying: &s.surveying, settled: &s.settled, cutting: &s.cutting,
		log: s.options.Log.With(f.Field()),
	}
}
