// Package retention trims the spool, and keeps it within its size limit. The decisions are feedback.SpoolUsage's.
//
// It never trims what a slot or a stream needs, or would need after a crash. Near the limit it gives up
// spool.retain. At the limit it says that there is no room, which pauses the streams from the upstream, or else
// evicts slots. It plans under the slot table's lock, and reads and trims the logs outside it.
package retention

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/wal"
)

const (
	// The spool is looked at every busyInterval while it grows or is full. Otherwise idleInterval is enough. A
	// stream that has spent the logs' allowance ends the wait.
	busyInterval = 100 * time.Millisecond
	idleInterval = time.Second
	// feedTrimInterval spaces out routine trims of feeds. Each one flushes a memtable.
	feedTrimInterval = 5 * time.Second
)

// Options are a Keeper's collaborators.
type Options struct {
	Spool  *spool.Spool
	Feeds  *feeds.Set
	Claims slots.Claims
	// WALRoom and FeedsRoom are told whether those logs may grow.
	WALRoom, FeedsRoom *ingest.Room
	// Assess is given the logs at the beginning of each pass, so that laggards are parked before the spool is full.
	Assess func(feedback.SpoolUsage) feedback.CrowdPlan
	// Archive may be nil.
	Archive Archive
	Log     *zap.Logger
}

// Keeper is safe for concurrent use.
type Keeper struct {
	options Options
	config  atomic.Pointer[config.Config]
	maxSize atomic.Uint64
	// trimmedUntil is nil until the size limit has cut into spool.retain.
	trimmedUntil atomic.Pointer[time.Time]

	// mu guards the rest, and lets one trim run at a time.
	mu sync.Mutex
	// floors has where the archive was last told to begin each log.
	floors map[feedback.FeedID]protocol.LSN
	// measured has each feed's view.Cuts at the last measurement, and under zero the WAL's timeline. A plan does not hold
	// for a log that has been cut back since.
	measured map[feedback.FeedID]uint64
	// budget has the logs' part of maxSize, or of what the volume can give if that is less. byVolume says that it does
	// not come from spool.max_size.
	budget   feedback.DiskBudget
	byVolume bool
	// exempted is the bytes of the large items that lay outside the limit when the logs were last measured.
	exempted uint64
	// walExpired is a segment boundary before which all WAL is older than spool.retain.
	walExpired protocol.LSN
	// crowd is what Assess has last returned.
	crowd feedback.CrowdPlan
	// last is the plan that was last carried out.
	last feedback.RetentionPlan
	// feedsTrimmed is the time of the feeds' last routine trim.
	// feedsFilled is when they became full, or the time of the last eviction since.
	feedsTrimmed, feedsFilled time.Time
}

// New returns a keeper that has had its first look at the volume.
func New(settings *config.Config, options Options) (*Keeper, error) {
	k := &Keeper{options: options, measured: map[feedback.FeedID]uint64{}}
	k.Apply(settings)
	return k, k.measureLimit()
}

// Apply changes the settings from the next pass on.
func (k *Keeper) Apply(settings *config.Config) { k.config.Store(settings) }

// MaxSize returns the limit in force.
func (k *Keeper) MaxSize() uint64 { return k.maxSize.Load() }

// TrimmedUntil returns when the newest data arrived that the size limit has trimmed in spite of spool.retain. It is
// zero if that has not happened since the relay started.
func (k *Keeper) TrimmedUntil() time.Time {
	if until := k.trimmedUntil.Load(); until != nil {
		return *until
	}
	return time.Time{}
}

// noteTrim notes that a log is about to be trimmed. Its arguments say when the last of what is trimmed arrived.
func (k *Keeper) noteTrim(received time.Time, err error) {
	if err != nil {
		return // Damage is reported by itself.
	}
	received = clock.Past(received)
	if time.Since(received) < k.config.Load().Reach() && received.After(k.TrimmedUntil()) {
		k.trimmedUntil.Store(&received)
	}
}

// Size returns the bytes that the data directory takes.
func (k *Keeper) Size() uint64 {
	return k.options.Spool.WAL().Size() + k.options.Feeds.Size() + k.options.Spool.Overhead()
}

// Run trims until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	o := k.options
	failing, lastFeedsSize := false, uint64(0)
	allowance := o.Spool.Allowance()
	defer allowance.Lift()
	for ctx.Err() == nil {
		view := o.Spool.WAL().View()
		err := errors.Join(k.measureLimit(), k.pass(ctx))
		if err != nil && !failing && ctx.Err() == nil {
			o.Log.Error("could not trim the spool", zap.Error(err))
		}
		feedsSize := o.Feeds.Size()
		allowance.Grant(k.budget.Allowance(o.Spool.WAL().Size() + feedsSize - min(feedsSize, k.exempted)))
		busy := o.WALRoom.Full() != nil || o.FeedsRoom.Full() != nil || feedsSize != lastFeedsSize
		failing, lastFeedsSize = err != nil, feedsSize
		awaitPass(ctx, busy, view.Changed(), allowance.Spent())
	}
}

// awaitPass returns when the next pass is due, or ctx ends.
func awaitPass(ctx context.Context, busy bool, walGrew, spent <-chan struct{}) {
	soonest := time.Now().Add(busyInterval)
	if !busy {
		select {
		case <-spent:
			return
		case <-walGrew:
		case <-time.After(idleInterval):
		case <-ctx.Done():
		}
	}
	notify.Pause(ctx, time.Until(soonest), spent)
}

// pass trims the spool to what it may retain. Only if consumers hold more than that does the limit itself matter.
func (k *Keeper) pass(ctx context.Context) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	routine := time.Since(k.feedsTrimmed) >= feedTrimInterval
	if routine {
		k.feedsTrimmed = time.Now()
	}
	retainable := feedback.SpoolUsage{Limit: k.budget.Retainable()}
	shedErr := k.shed()
	usage, _ := k.measure(feedback.SpoolUsage{Limit: k.budget.Limit}, false) // The rounds report a failure.
	k.crowd = k.options.Assess(usage)
	plan, err := k.trimInRounds(ctx, retainable, routine)
	err = errors.Join(shedErr, err)
	if plan.Crowded() {
		err = errors.Join(err, k.options.Claims.StoreProgress())
		_, trimErr := k.trimInRounds(ctx, retainable, false)
		err = errors.Join(err, trimErr)
	} else if !k.last.WALFull && !k.last.FeedsFull {
		return errors.Join(err, k.enforce(feedback.RetentionPlan{}))
	}
	atLimit := feedback.SpoolUsage{
		Limit: k.budget.Limit, Residue: k.last.Residue,
		WALFull: k.last.WALFull, FeedsFull: k.last.FeedsFull, FeedsFullFor: time.Since(k.feedsFilled),
	}
	plan, trimErr := k.trimInRounds(ctx, atLimit, false)
	if plan.Crowded() && k.hasArchive() { // No consumer is to wait for the archive.
		atLimit.Pressed, err = true, errors.Join(err, trimErr)
		plan, trimErr = k.trimInRounds(ctx, atLimit, false)
	}
	return errors.Join(err, trimErr, k.enforce(plan))
}

// shed keeps Pebble's log files within a lean budget.
func (k *Keeper) shed() error {
	if !k.budget.Lean() {
		return nil
	}
	err := k.options.Spool.WAL().Shed(k.budget.WALFiles())
	for _, feed := range k.options.Feeds.List() {
		err = errors.Join(err, feed.WithLog(func(log *feedlog.Log) error { return log.Shed(k.budget.FeedFiles()) }))
	}
	return err
}

// trimInRounds makes plans and trims by them, until one needs no further round. It returns that one. terms is a usage
// without the logs.
func (k *Keeper) trimInRounds(
	ctx context.Context, terms feedback.SpoolUsage, routine bool,
) (_ feedback.RetentionPlan, err error) {
	for {
		// A log whose age cannot be read is not trimmed by age, but the size limit still holds.
		usage, ageErr := k.measure(terms, routine)
		plan, trimErr := k.trim(ctx, usage.Without(k.crowd.Frozen))
		err = errors.Join(err, ageErr, trimErr)
		if plan.Again == feedback.NoSacrifice {
			return plan, err
		}
		terms.Sacrificed = plan.Again
	}
}

// measure adds the logs to a usage, without the slots' needs. Only a routine pass reads how old the feeds are.
func (k *Keeper) measure(usage feedback.SpoolUsage, routine bool) (_ feedback.SpoolUsage, err error) {
	settings, walLog := k.config.Load().Spool, k.options.Spool.WAL()
	usage.WAL.Size = walLog.Size()
	clear(k.measured)
	if view := walLog.View(); view.Started() {
		err = k.advanceExpired(view)
		usage.SegmentSize, k.measured[0] = view.SegmentSize(), uint64(view.History().Tip())
		usage.WAL.Start, usage.WAL.End, usage.WAL.Expired = view.Cached(), view.End(), k.walExpired
		usage.WALRemnants, usage.WALReach = view.CachedRemnants(), view.Start()
		if k.hasArchive() {
			usage.WAL.Tier = new(k.tierOf(0, k.options.Archive.ArchivedWAL(view), routine))
		}
	}
	for _, feed := range k.options.Feeds.List() {
		err = errors.Join(err, feed.WithLog(func(log *feedlog.Log) (err error) {
			view := log.View()
			record := feed.Record()
			measured := feedback.FeedUsage{ID: feed.ID, Lingers: record.Lingers() || feed.Status().Spent}
			measured.Start, measured.End, k.measured[feed.ID] = view.Cached, view.End, view.Cuts
			if routine {
				measured.Expired, err = log.CachedBefore(clock.Ago(settings.Retain))
			}
			if k.hasArchive() {
				measured.Tier = new(k.tierOf(feed.ID, k.options.Archive.ArchivedFeed(record, log), routine))
			}
			var largeErr error
			measured.Size, measured.Large, largeErr = log.Measure(view, k.budget.Oversize())
			usage.Feeds = append(usage.Feeds, measured)
			return errors.Join(err, largeErr)
		}))
	}
	return k.exempt(usage), err
}

// exempt takes the large items out of a usage, and tells each feed whether the item that it is receiving fits.
func (k *Keeper) exempt(usage feedback.SpoolUsage) feedback.SpoolUsage {
	counted, rooms := k.budget.Exempt(usage, k.last.WALFull)
	k.exempted = usage.FeedsSize() - counted.FeedsSize()
	for id, room := range rooms {
		if feed := k.options.Feeds.Get(id); feed != nil {
			feed.SetItemRoom(room)
		}
	}
	return counted
}

// trim completes the usage with the slots' needs, makes the plan, and trims the logs by it.
func (k *Keeper) trim(ctx context.Context, usage feedback.SpoolUsage) (plan feedback.RetentionPlan, err error) {
	var tiers feedback.TierPlan
	endTrim := k.options.Claims.BeginTrim(func(needs slots.Needs) map[feedback.FeedID]protocol.LSN {
		usage.WAL.Need = needs[0]
		for i, feed := range usage.Feeds {
			usage.Feeds[i].Need = needs[feed.ID]
		}
		plan = usage.Plan()
		tiers = usage.PlanTiers(plan.Starts)
		return tiers.Reaches
	})
	defer endTrim()
	k.alignWithBlocks(plan.Starts, tiers.Cold)
	if err := k.recordCold(tiers); err != nil {
		return plan, err
	}
	// An archive gets from the upstream what the spool gives up of the WAL.
	if start := plan.Starts[0]; start > usage.WAL.Expired && !k.hasArchive() {
		k.noteTrim(k.options.Spool.WAL().View().ReceivedAt(start - 1))
	}
	// Its remnants can shrink while its start stays.
	if usage.SegmentSize != 0 && uint64(k.options.Spool.WAL().View().History().Tip()) == k.measured[0] {
		err = k.options.Spool.WAL().Trim(plan.Starts[0], tiers.WALKept...)
	}
	for id, start := range plan.Starts {
		if feed := k.options.Feeds.Get(id); feed != nil {
			err = errors.Join(err, feed.WithLog(func(log *feedlog.Log) error {
				if log.View().Cuts != k.measured[id] {
					return nil
				}
				early := func(f feedback.FeedUsage) bool { return f.ID == id && f.Unretained != 0 }
				pressed := plan.Again == feedback.FeedsSacrificed || plan.FeedsFull || slices.ContainsFunc(usage.Feeds, early)
				if pressed && !tiers.Cold[id].Has(start-1) {
					k.noteTrim(log.ReceivedAt(start - 1))
				}
				return feed.Trim(ctx, log, start)
			}))
		}
	}
	return plan, err
}

// enforce pauses or resumes the streams, and evicts slots, as a pass's last plan says.
func (k *Keeper) enforce(plan feedback.RetentionPlan) (err error) {
	if plan.FeedsFull && !k.last.FeedsFull || plan.EvictFrom != 0 {
		k.feedsFilled = time.Now()
	}
	if plan.Residue > k.last.Residue {
		k.options.Log.Warn("the feeds go on past their share of the size limit, since no consumer is behind "+
			"and their last transactions alone fill it", zap.Uint64("bytes", plan.Residue))
	}
	k.last = plan
	k.options.WALRoom.Set(plan.WALFull || k.crowd.Waits[0], k.byVolume)
	k.options.FeedsRoom.Set(plan.FeedsFull, k.byVolume)
	if plan.EvictBefore != 0 {
		err = k.options.Claims.EvictBefore(plan.EvictBefore)
	}
	if plan.EvictFrom != 0 {
		err = errors.Join(err, k.options.Claims.EvictFromFeed(plan.EvictFrom))
	}
	return err
}

func (k *Keeper) measureLimit() error {
	store, configured := k.options.Spool, k.config.Load().Spool.MaxSize
	store.SetMaxSize(configured)
	free, err := store.FreeSpace()
	if err != nil {
		return err
	}
	most := free + k.Size()
	k.maxSize.Store(cmp.Or(configured, most/5*4))
	// Short of all that the volume can give, so that spool.retain gives way before the streams have to stop.
	limit := min(k.MaxSize(), most/10*9)
	k.byVolume = limit != configured
	k.budget = feedback.NewDiskBudget(limit, store.Overhead(), most, k.options.Feeds.Count())
	store.SetLean(k.budget.Lean())
	return nil
}

// advanceExpired moves walExpired past the segments that have become older than spool.retain.
func (k *Keeper) advanceExpired(view *wal.View) error {
	size := view.SegmentSize()
	k.walExpired = min(max(k.walExpired, view.Cached()), size.Floor(view.End())) // A fork moves the end back.
	damaged := k.options.Spool.Damage()
	for next := size.Next(k.walExpired); next <= view.End(); next = size.Next(next) {
		if slices.ContainsFunc(damaged, func(d damage.Range) bool { return d.Feed == 0 && d.From < next && next <= d.To }) {
			continue // It expires with the segment after it.
		}
		received, err := view.ReceivedAt(next - 1)
		if err != nil || time.Since(clock.Past(received)) < k.config.Load().Spool.Retain {
			return err
		}
		k.walExpired = next
	}
	return nil
}
