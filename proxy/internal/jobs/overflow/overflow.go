// Package overflow lets only the laggards wait when the slots' backlogs do not fit into the spool.
//
// It parks a laggard: the spool keeps what it has for that slot, and the upstream keeps the rest on a slot of the
// laggard's own, as it would without a relay. For a logical slot that is the upstream slot of its feed, which the other
// slots leave. The decisions are feedback.Crowd's. A crash at any step leaves at most a feed without slots, or a
// recorded upstream slot that no parked slot has, and both are cleared up.
package overflow

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/wal"
)

// failurePause is how long a log is left alone after a step has failed.
const failurePause = 2 * time.Second

// Options are a Keeper's collaborators.
type Options struct {
	Catalog  *catalog.Catalog
	Commits  commit.Path
	WAL      *wal.Log
	Slots    *slots.Table
	Backlogs slots.Backlogs
	Feeds    *feeds.Set
	Streams  *logical.Streams
	Creator  *upkeep.Creator
	Guard    *guard.Guard
	Dialer   *upstream.Dialer
	Cluster  *cluster.Cluster
	Control  *cluster.Control
	// ArchivedSizeOf returns the bytes that a span of a log takes in the archive.
	ArchivedSizeOf func(feedback.FeedID, feedback.Span) uint64
	Log            *zap.Logger
}

// Keeper is safe for concurrent use.
type Keeper struct {
	Options
	// plan is the latest one. assessed has a value whenever there is a newer one.
	plan     atomic.Pointer[feedback.CrowdPlan]
	assessed notify.Signal
	// busy has the logs that Run has a job for, or whose job is pausing.
	busy notify.Locks[feedback.FeedID]
	// parker belongs to the job of the WAL log.
	parker *parker

	mu        sync.Mutex
	obstacles map[feedback.FeedID]Obstacle
}

// Obstacle says why some slots have to wait for a laggard.
type Obstacle struct {
	// Slots are, for the WAL log, the laggards that cannot be parked. For a feed they are those that cannot leave it.
	Slots []protocol.SlotName
	Cause *protocol.Error
}

// New returns a keeper that is not running yet.
func New(options Options) (*Keeper, error) {
	k := &Keeper{Options: options, assessed: notify.NewSignal(), obstacles: map[feedback.FeedID]Obstacle{}}
	k.plan.Store(&feedback.CrowdPlan{})
	var err error
	k.parker, err = newParker(options)
	return k, err
}

// Reload has physical slots parked again, if that had stopped because something dropped an upstream slot.
func (k *Keeper) Reload() { k.parker.distrust.Store(nil) }

// WALRoom returns how large a further backlog of WAL may be.
func (k *Keeper) WALRoom() uint64 { return k.plan.Load().WALRoom }

// Assess plans for the backlogs in the logs that usage describes, and returns the plan.
// Feeds pause and resume at once, and Run does the rest. It is for one goroutine.
func (k *Keeper) Assess(usage feedback.SpoolUsage) feedback.CrowdPlan {
	crowd := feedback.Crowd{
		Limit: usage.Limit, WALStart: usage.WALReach, Backlogs: k.Backlogs.List(),
		Feeds: map[feedback.FeedID]feedback.FeedFlow{}, Waited: k.plan.Load().Waits,
		SizeOf:         func(id feedback.FeedID, span feedback.Span) uint64 { return k.unarchivedSize(usage, id, span) },
		ArchivedSizeOf: k.ArchivedSizeOf,
	}
	all := k.Feeds.List()
	for _, feed := range all {
		if record, status := feed.Record(), feed.Status(); record.Salvage == nil || !record.Salvage.Running {
			crowd.Feeds[feed.ID] = feedback.FeedFlow{
				Ended: !feed.Healthy(), Parked: record.Parked, CaughtUp: status.CaughtUp,
			}
		}
	}
	plan := crowd.Plan()
	attended := map[feedback.FeedID]bool{}
	for _, b := range crowd.Backlogs {
		attended[b.Log] = attended[b.Log] || b.Streaming
	}
	for _, feed := range all {
		feed.Update(func(s *feeds.Status) {
			s.Waits, s.Burdened, s.Attended = plan.Waits[feed.ID], plan.Burdened[feed.ID], attended[feed.ID]
		})
	}
	k.plan.Store(&plan)
	k.assessed.Raise()
	return plan
}

// unarchivedSize is sizeOf for those parts of a span that the archive lacks.
func (k *Keeper) unarchivedSize(usage feedback.SpoolUsage, id feedback.FeedID, span feedback.Span) (size uint64) {
	tier := usage.TierOf(id)
	if tier == nil {
		return k.sizeOf(usage, id, span)
	}
	for _, part := range tier.Archived.Gaps(span) {
		size += k.sizeOf(usage, id, part)
	}
	return size
}

// sizeOf measures a span of a log, as far as usage has that log. A large item that lies outside the limit does not
// count, nor does a feed's open one.
func (k *Keeper) sizeOf(usage feedback.SpoolUsage, id feedback.FeedID, span feedback.Span) (size uint64) {
	if id == 0 {
		return k.WAL.SizeOf(span)
	}
	feed, i := k.Feeds.Get(id), slices.IndexFunc(usage.Feeds, func(f feedback.FeedUsage) bool { return f.ID == id })
	if feed == nil || i < 0 {
		return 0
	}
	span.To = min(span.To, usage.Feeds[i].End)
	_ = feed.WithLog(func(log *feedlog.Log) error {
		size = log.SizeOf(span)
		return nil
	})
	if large := usage.Feeds[i].Large; span.From < large.FinishedEnd && large.FinishedEnd <= span.To {
		size -= min(size, large.Finished)
	}
	return size
}

// Run carries out the plans until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	start := func(id feedback.FeedID, waiting []protocol.SlotName, job func() error) {
		done := k.busy.TryLock(id)
		if done == nil {
			return
		}
		running.Go(func() {
			defer done()
			err := job()
			if ctx.Err() == nil {
				k.note(id, waiting, err)
			}
			if err != nil {
				notify.Pause(ctx, failurePause, nil)
			}
		})
	}
	for {
		select {
		case <-k.assessed:
		case <-ctx.Done():
			return
		}
		plan := k.plan.Load()
		k.forgetObstacles(plan)
		for _, name := range plan.Evict {
			if err := k.Backlogs.Evict(name); err != nil {
				k.Log.Error("could not evict a slot", slots.Field(name), zap.Error(err))
			}
		}
		start(0, plan.Park, func() error { return k.parker.pass(ctx, plan) })
		for id, movers := range plan.Splits {
			start(id, movers, func() error { return k.split(ctx, id, movers) })
		}
		for id, movers := range plan.Departures {
			start(id, nil, func() error { return k.depart(ctx, id, movers) })
		}
		for _, id := range plan.UnparkFeeds {
			start(id, nil, func() error { return k.unpark(id) })
		}
	}
}

// note takes in the outcome of a log's job, for which some slots were waiting.
func (k *Keeper) note(id feedback.FeedID, waiting []protocol.SlotName, err error) {
	if err != nil {
		k.Log.Debug("could not tend the backlogs of a log", zap.Uint32("log", uint32(id)), zap.Error(err))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.obstacles, id)
	if err != nil && len(waiting) > 0 {
		k.obstacles[id] = Obstacle{Slots: waiting, Cause: protocol.Describe(err)}
	}
}

// forgetObstacles drops those of the feeds that nobody has to leave any more.
func (k *Keeper) forgetObstacles(plan *feedback.CrowdPlan) {
	k.mu.Lock()
	defer k.mu.Unlock()
	maps.DeleteFunc(k.obstacles, func(id feedback.FeedID, _ Obstacle) bool { return id != 0 && len(plan.Splits[id]) == 0 })
}

// Obstacle returns what the last attempt on a log has met, or the zero value. The WAL log's number is zero.
func (k *Keeper) Obstacle(id feedback.FeedID) Obstacle {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.obstacles[id]
}
