package feeds

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool"
)

// Feed is one spooled pgoutput stream. It is safe for concurrent use.
type Feed struct {
	ID feedback.FeedID
	// Slot is its upstream slot.
	Slot protocol.SlotName

	set    *Set
	logger *zap.Logger
	// claimsChanged has a value whenever the feed's claims may have changed.
	claimsChanged notify.Signal
	// stop ends the stream and waits for that. Only those who change the set use it.
	stop func()

	// votes says that commits on the upstream may wait for the feed's acknowledgements.
	votes atomic.Bool
	// surveyMu orders the looks of the census.
	surveyMu sync.Mutex

	// logMu keeps the log open for those who hold no slot on it.
	logMu sync.RWMutex
	log   atomic.Pointer[spool.FeedLog]
	// recordMu orders writes of the record.
	recordMu sync.Mutex
	record   atomic.Pointer[spool.Feed]

	proof proof

	mu     sync.Mutex
	status Status
	// history is nil until somebody asks for it.
	history       context.Context
	cancelHistory context.CancelFunc
}

// Status is a snapshot of a feed's stream.
type Status struct {
	// State is connecting, streaming or paused.
	State physical.State
	Since time.Time
	// Problem says why it is not streaming.
	Problem *protocol.Error
	// Failure is an error that another attempt will meet again. It stays until one does not.
	Failure *protocol.Error
	// Warning is the upstream's last one on this stream.
	Warning string
	// Acknowledged is how far the upstream slot may have moved.
	Acknowledged protocol.LSN
}

func (s *Set) add(record spool.Feed) *Feed {
	f := &Feed{
		ID: record.ID, Slot: s.Dialer.FeedSlot(record.ID), set: s, stop: func() {},
		claimsChanged: notify.NewSignal(), status: Status{State: physical.Connecting, Since: time.Now()},
	}
	f.logger = s.Log.With(zap.String("feed", string(f.Slot)))
	if record.Salvage != nil {
		f.status.Failure = record.Salvage.Problem
	}
	if record.Diverged != nil {
		f.status.Failure = record.Diverged.Problem
	}
	f.record.Store(&record)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.feeds[f.ID] = f
	return f
}

// Record returns what the catalog has.
func (f *Feed) Record() spool.Feed { return *f.record.Load() }

// Key returns what shapes the feed's content. It changes only by CompleteKey.
func (f *Feed) Key() spool.FeedKey { return f.record.Load().Key }

// Serves reports whether the feed has what a stream with that key asks for.
func (f *Feed) Serves(key spool.FeedKey) bool {
	record := f.record.Load()
	return record.Key.Equal(key) || record.PartialKey != nil && record.PartialKey.Equal(key)
}

func (f *Feed) store(change func(*spool.Feed)) error {
	f.recordMu.Lock()
	defer f.recordMu.Unlock()
	record := f.Record()
	change(&record)
	if err := f.set.Spool.Catalog().PutFeed(record); err != nil {
		return err
	}
	f.record.Store(&record)
	return nil
}

// KeepUntil durably sets how long the feed lives on without slots.
func (f *Feed) KeepUntil(t time.Time) error {
	return f.store(func(record *spool.Feed) { record.KeepUntil = t })
}

// Log returns the log, or nil if there is none. It stays open while a slot or a stream
// uses the feed. Others may only take its View, or use WithLog.
func (f *Feed) Log() *spool.FeedLog { return f.log.Load() }

// WithLog calls use, if there is a log, and keeps that open meanwhile.
func (f *Feed) WithLog(use func(*spool.FeedLog) error) error {
	f.logMu.RLock()
	defer f.logMu.RUnlock()
	if log := f.Log(); log != nil {
		return use(log)
	}
	return nil
}

// Range returns the positions that the log covers, or zeros.
func (f *Feed) Range() (start, end protocol.LSN) {
	if log := f.Log(); log != nil {
		view := log.View()
		return view.Start, view.End
	}
	return 0, 0
}

// Size returns the log's bytes on disk.
func (f *Feed) Size() (size uint64) {
	_ = f.WithLog(func(log *spool.FeedLog) error { size = log.Size(); return nil })
	return size
}

// Status returns the stream's present state.
func (f *Feed) Status() Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.status
}

func (f *Feed) update(change func(*Status)) {
	f.mu.Lock()
	before := f.status
	change(&f.status)
	if f.status.State != before.State {
		f.status.Since = time.Now()
	}
	failureChanged := f.status.Failure != before.Failure
	f.mu.Unlock()
	if failureChanged {
		f.set.Claims.FeedChanged(f.ID)
	}
}

// History returns a context that ends when the feed has a new history, or is deleted.
func (f *Feed) History() context.Context {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.history == nil {
		f.history, f.cancelHistory = context.WithCancel(context.Background())
	}
	return f.history
}

func (f *Feed) endHistory() {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.history != nil {
		f.cancelHistory()
		f.history = nil
	}
}

// Healthy reports whether the feed is receiving, or expects to again.
func (f *Feed) Healthy() bool {
	return f.Record().Phase == spool.FeedReceiving && f.Status().Failure == nil
}

// Cover returns what the feed can offer a slot now.
func (f *Feed) Cover() feedback.Cover {
	start, _ := f.Range()
	status := f.Status()
	return feedback.Cover{Start: start, Acknowledged: status.Acknowledged, Verified: f.Healthy() && status.State == physical.Streaming}
}

// ClaimsChanged has the feed report its slots' positions again.
func (f *Feed) ClaimsChanged() { f.claimsChanged.Raise() }

// Await returns once the log reaches pos, the feed stops growing, or ctx ends.
func (f *Feed) Await(ctx context.Context, pos protocol.LSN) {
	log := f.Log()
	if log == nil {
		return
	}
	for view := log.View(); view.End < pos && f.Healthy() && f.Status().State != physical.Paused; view = log.View() {
		if !notify.Pause(ctx, idleDelay, view.Changed()) {
			return
		}
	}
}
