// Package retention trims the spool, and keeps it within its size limit.
//
// It never trims what a slot or a stream needs, or would need after a crash. At the limit it
// gives up spool.retain first. Then it says that there is no room, which pauses the streams from
// the upstream, or else has package slots evict. A quarter of the limit is kept for WAL, and one for feeds.
package retention

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
)

const (
	// The spool is looked at every busyInterval while it grows or is full, so it can
	// pass its limit by what arrives in that time. Otherwise idleInterval is enough.
	busyInterval = 100 * time.Millisecond
	idleInterval = time.Second
)

// Keeper is safe for concurrent use.
type Keeper struct {
	config atomic.Pointer[config.Spool]
	spool  *spool.Spool
	slots  *slots.Registry
	feeds  *feeds.Set
	log    *zap.Logger

	// WAL and Feeds say whether each may grow.
	WAL, Feeds Room

	maxSize atomic.Uint64
	// limit is maxSize, or less if the volume cannot give that much.
	limit uint64
	// expired is a segment boundary before which all is older than spool.retain. Only passes use it, and limit.
	expired                   protocol.LSN
	feedsTrimmed, feedsFilled time.Time
}

// New returns a keeper that has had its first look at the spool.
func New(settings config.Spool, s *spool.Spool, registry *slots.Registry, log *zap.Logger) (*Keeper, error) {
	k := &Keeper{spool: s, slots: registry, feeds: registry.Feeds, log: log, WAL: Room{Spool: s}, Feeds: Room{Spool: s}}
	k.Apply(settings)
	return k, k.measureLimit()
}

// Apply changes the settings from the next pass on.
func (k *Keeper) Apply(settings config.Spool) { k.config.Store(&settings) }

// MaxSize returns the limit in force.
func (k *Keeper) MaxSize() uint64 { return k.maxSize.Load() }

// Size returns the bytes that count towards the limit.
func (k *Keeper) Size() uint64 { return k.spool.WAL().Size() + k.feeds.Size() }

// Run trims until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	for failing, feedsSize := false, uint64(0); ; {
		view := k.spool.WAL().View()
		err := errors.Join(k.measureLimit(), k.passWAL(), k.passFeeds())
		if err != nil && !failing {
			k.log.Error("could not trim the spool", zap.Error(err))
		}
		failing = err != nil
		size := k.feeds.Size()
		busy := k.WAL.Full() != nil || k.Feeds.Full() != nil || size != feedsSize
		feedsSize = size
		soonest := time.Now().Add(busyInterval)
		if !busy {
			notify.Pause(ctx, idleInterval, view.Changed())
		}
		if !notify.Pause(ctx, time.Until(soonest), nil) {
			return
		}
	}
}

func (k *Keeper) passWAL() error {
	wal := k.spool.WAL()
	view := wal.View()
	if !view.Started() {
		return nil
	}
	err := k.advanceExpired(view) // Without that, the size limit still holds.
	state := feedback.Retention{
		SegmentSize: view.SegmentSize(), Start: view.Start(), End: view.End(),
		Expired: k.expired, Size: wal.Size(), MaxSize: k.WAL.limit(max(k.limit-min(k.limit, k.feeds.Size()), k.walReserve())),
	}
	var plan feedback.TrimPlan
	err = errors.Join(err, k.slots.WhileTrimming(func(needed, restorable protocol.LSN) error {
		if state.Needed = needed; restorable != 0 {
			// A restarted standby can ask for the segment before its slot's.
			state.Expired = min(state.Expired, restorable-min(restorable, protocol.LSN(state.SegmentSize)))
		}
		plan = state.Plan()
		return wal.Trim(plan.Start)
	}))
	if plan.Full && k.config.Load().WhenFull == config.Evict {
		return errors.Join(err, k.slots.Store(), k.slots.Evict(view.SegmentSize().Next(state.Needed)))
	}
	k.WAL.full.Store(plan.Full)
	return err
}

func (k *Keeper) measureLimit() error {
	free, err := k.spool.FreeSpace()
	if err != nil {
		return err
	}
	most, configured := free+k.Size(), k.config.Load().MaxSize
	k.maxSize.Store(cmp.Or(configured, most/5*4))
	// Short of all that it can give, so that spool.retain gives way before the receivers have to stop.
	k.limit = min(k.MaxSize(), most/10*9)
	k.WAL.byVolume.Store(k.limit != configured)
	k.Feeds.byVolume.Store(k.limit != configured)
	return nil
}

func (k *Keeper) advanceExpired(view *spool.View) error {
	size := view.SegmentSize()
	k.expired = min(max(k.expired, view.Start()), size.Floor(view.End())) // A fork moves the end back.
	damage := k.spool.Damage()
	for next := size.Next(k.expired); next <= view.End(); next = size.Next(next) {
		if slices.ContainsFunc(damage, func(d spool.Damage) bool { return d.Feed == 0 && d.From < next && next <= d.To }) {
			continue // It expires with the segment after it.
		}
		received, err := view.ReceivedAt(next - 1)
		if err != nil || time.Since(clock.Past(received)) < k.config.Load().Retain {
			return err
		}
		k.expired = next
	}
	return nil
}
