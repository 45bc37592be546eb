package feeds

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// awaitInterval is how often Await looks whether a feed that does not grow has stopped.
const awaitInterval = 50 * time.Millisecond

// Feed is one spooled logical stream. It is safe for concurrent use.
type Feed struct {
	ID feedback.FeedID
	// Slot is the name of its upstream slot, by which operators know the feed.
	Slot protocol.SlotName
	// ClaimsChanged has a value whenever what may be acknowledged on the feed's stream may have changed.
	ClaimsChanged notify.Signal
	// Proof says when the upstream was known to have the feed's history.
	Proof Proof
	// Inquiries are the consumers' requests for the primary's status.
	Inquiries Inquiries

	set *Set
	use useLock
	// itemRoom is nil until retention has first looked at the feed.
	itemRoom atomic.Pointer[feedback.ItemRoom]

	// logMu keeps the log open for those who have no slot on it.
	logMu sync.RWMutex
	log   atomic.Pointer[feedlog.Log]
	// recordMu orders writes of the record.
	recordMu sync.Mutex
	record   atomic.Pointer[catalog.Feed]
	// deleted says that the catalog no longer has the record, which no write may bring back. It is under recordMu.
	deleted bool

	mu     sync.Mutex
	status Status
	// history is nil until somebody asks for it.
	history       context.Context
	cancelHistory context.CancelFunc
}

// Status is a snapshot of a feed's stream.
type Status struct {
	// State is connecting, streaming or paused, and Since is when that began.
	State feedback.StreamState
	Since time.Time
	// Regrouped is when it last ended a connection, or was made, for the sake of sharing. It is zero after a failure.
	Regrouped time.Time
	// Problem says why it is not streaming.
	Problem *protocol.Error
	// Failure is an error that another attempt will meet again. It stays until one does not.
	Failure *protocol.Error
	// Warning is the upstream's last one on this stream.
	Warning string
	// Acknowledged is how far the upstream slot may have moved.
	Acknowledged protocol.LSN
	// Unmoved says why the upstream slot cannot be moved while the stream abstains.
	Unmoved *protocol.Error
	// Waits says that the feed is parked, or about to be, and has no room.
	Waits bool
	// Burdened says that its slots' backlogs take much of the spool.
	Burdened bool
	// Attended says that one of its slots has a consumer.
	Attended bool
	// CaughtUp says that its stream is near the upstream's present.
	CaughtUp bool
	// Spent says that it has been found without slots, and due to be retired. That can take as long as the archive or the
	// mirror is away.
	Spent bool
}

func newFeed(s *Set, record catalog.Feed) *Feed {
	f := &Feed{
		ID: record.ID, Slot: s.options.SlotName(record.ID), ClaimsChanged: notify.NewSignal(), set: s,
		status: Status{State: feedback.StreamConnecting, Since: time.Now(), Waits: record.Parked},
	}
	if record.Salvage != nil {
		f.status.Failure = record.Salvage.Problem
	}
	if record.Diverged != nil {
		f.status.Failure = record.Diverged.Problem
	}
	f.record.Store(&record)
	return f
}

// Record returns what the catalog has of the feed.
func (f *Feed) Record() catalog.Feed { return *f.record.Load() }

// Key returns what the feed asks of the upstream now. A slot goes by the key of its Share.
func (f *Feed) Key() catalog.FeedKey { return f.record.Load().Key }

// EditShares durably changes the feed's shares. One may begin or end only while the log has no writer.
func (f *Feed) EditShares(edit func(*catalog.Sharing)) error {
	defer f.set.reshared.Fire()
	return f.Store(func(r *catalog.Feed) { r.EditShares(edit) })
}

// Boundary returns a position at or before pos from which PostgreSQL sends every item that the feed has at or after
// pos. An opaque plugin's item lies at the last byte of its commit record, and PostgreSQL leaves it out from the second
// byte on. The same holds for a ROLLBACK PREPARED. So a position that may lie within a record goes back to the end of
// an item. The caller keeps the log open.
func (f *Feed) Boundary(pos protocol.LSN) protocol.LSN {
	if pos == 0 || !f.Key().Plugin.Opaque() && f.Key().TwoPhaseAt == 0 {
		return pos
	}
	return f.Log().Floor(pos)
}

// Store durably changes the feed's record, apart from its phase.
func (f *Feed) Store(change func(*catalog.Feed)) error { return f.Step("", change) }

// Step durably takes the feed to the phase that an event leads to. The event may be empty, and change nil.
// No step waits for the mirror: the jobs do that before they touch the feed's upstream slot.
func (f *Feed) Step(event feedback.FeedEvent, change func(*catalog.Feed)) error {
	return f.set.options.Commits.Do(context.Background(), commit.Local, func() (err error) {
		f.recordMu.Lock()
		defer f.recordMu.Unlock()
		if f.deleted {
			return errDeleted
		}
		record := f.Record()
		if event != "" {
			if record.Phase, err = phaseAfter(record.Phase, event); err != nil {
				return err
			}
		}
		if change != nil {
			change(&record)
		}
		if err := f.set.options.Spool.Catalog().PutFeed(record); err != nil {
			return err
		}
		f.record.Store(&record)
		return nil
	})
}

var errDeleted = errors.New("the feed has been deleted")

func (f *Feed) deleteRecord() error {
	return f.set.options.Commits.Do(context.Background(), commit.Local, func() error {
		f.recordMu.Lock()
		defer f.recordMu.Unlock()
		err := f.set.options.Spool.Catalog().DeleteFeed(f.ID)
		f.deleted = err == nil
		return err
	})
}

// KeepUntil durably sets how long the feed lives on without slots.
func (f *Feed) KeepUntil(t time.Time) error {
	return f.Store(func(record *catalog.Feed) { record.KeepUntil = t })
}

// CreateLog gives a new feed an empty log. The log counts once the record has its Begin.
func (f *Feed) CreateLog(begin protocol.LSN) error {
	record := f.Record()
	record.Begin = begin
	log, err := f.set.options.Spool.FeedLogs().Create(record)
	if err == nil {
		f.log.Store(log)
	}
	return err
}

// Log returns the log, or nil if there is none. It stays open while a slot, a stream or
// a pin uses the feed. Others may only take its View, or use WithLog.
func (f *Feed) Log() *feedlog.Log { return f.log.Load() }

// WithLog calls use, if there is a log, and keeps the log open meanwhile.
func (f *Feed) WithLog(use func(*feedlog.Log) error) error {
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
	_ = f.WithLog(func(log *feedlog.Log) error {
		size = log.Size()
		return nil
	})
	return size
}

// SetItemRoom is for retention, to say how the item that the feed is receiving fits.
func (f *Feed) SetItemRoom(room feedback.ItemRoom) { f.itemRoom.Store(&room) }

// ItemRoom returns what SetItemRoom was last given.
func (f *Feed) ItemRoom() feedback.ItemRoom {
	if room := f.itemRoom.Load(); room != nil {
		return *room
	}
	return feedback.ItemRoom{}
}

// Grew tells those who wait on Set.Grown that the log has more.
func (f *Feed) Grew() { f.set.grown.Fire() }

// Status returns the stream's present state.
func (f *Feed) Status() Status {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.status
}

// Update changes the status, and returns it as it was before. change runs under a lock, and must not block.
func (f *Feed) Update(change func(*Status)) (before Status) {
	f.mu.Lock()
	before = f.status
	change(&f.status)
	if f.status.State != before.State {
		f.status.Since = time.Now()
	}
	failureChanged := f.status.Failure != before.Failure
	f.mu.Unlock()
	if failureChanged {
		f.set.tellObservers(f.ID)
	}
	return before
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

// EndHistory says that positions in the log may mean other items from now on.
func (f *Feed) EndHistory() {
	f.mu.Lock()
	if f.history != nil {
		f.cancelHistory()
		f.history = nil
	}
	f.mu.Unlock()
	f.set.tellObservers(f.ID)
}

// Healthy reports whether the feed is receiving, or expects to again.
func (f *Feed) Healthy() bool {
	return f.record.Load().Phase == feedback.FeedReceiving && f.Status().Failure == nil
}

// Waits reports whether the feed's slots leave it no room.
func (f *Feed) Waits() bool { return f.Status().Waits }

// Cover returns what the feed can offer a slot now.
func (f *Feed) Cover() feedback.Cover {
	start, _ := f.Range()
	status := f.Status()
	return feedback.Cover{
		Start: start, Acknowledged: status.Acknowledged, Verified: f.Healthy() && status.State == feedback.StreamRunning,
	}
}

// Await returns once the log reaches pos, the feed stops growing, or ctx ends.
func (f *Feed) Await(ctx context.Context, pos protocol.LSN) {
	log := f.Log()
	for log != nil && f.Healthy() && f.Status().State != feedback.StreamPaused {
		view := log.View()
		if view.End >= pos || !notify.Pause(ctx, awaitInterval, view.Changed()) {
			return
		}
	}
}

// Reaches is Await for at most some time, and reports whether the log has reached pos.
func (f *Feed) Reaches(ctx context.Context, pos protocol.LSN, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	f.Await(ctx, pos)
	_, end := f.Range()
	return end >= pos
}

// Field names the feed in the log.
func (f *Feed) Field() zap.Field { return zap.String("feed", string(f.Slot)) }
