// Package retention trims the spool, and keeps it within its size limit.
package retention

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots"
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
	// expired is a segment boundary before which all is older than spool.retain. Only passes use it.
	expired                   protocol.LSN
	feedsTrimmed, feedsFilled time.Time
}

// New returns a keeper that has had its first look at the spool.
func New(settings config.Spool, s *spool.Spool, registry *slots.Registry, log *zap.Logger) (*Keeper, error) {
	k := &Keeper{spool: s, slots: registry, feeds: registry.Feeds, log: log}
	k.Apply(settings)
	return k, k.measureLimit()
}

// Apply changes the settings from the next pass on.
func (k *Keeper) Apply(settings config.Spool) { k.config.Store(&settings) }

// MaxSize returns the limit in force.
func (k *Keeper) MaxSize() uint64 { return k.maxSize.Load() }

// Size returns the bytes that count towards the limit.
func (k *Keeper) Size() uint64 { return k.spool.WAL().Size() + k.feeds.Size() }

// Room says whether a part of the spool may grow.
type Room struct{ full atomic.Bool }

// Full reports whether consumers hold it at its limit.
func (r *Room) Full() bool { return r.full.Load() }

// Wait returns once it is not full, or ctx ends.
func (r *Room) Wait(ctx context.Context) {
	for r.Full() && ctx.Err() == nil {
		pause(ctx, busyInterval, nil)
	}
}

// limit lowers a limit while it is reached, or the relay would reconnect for every segment.
func (r *Room) limit(bytes uint64) uint64 {
	if r.Full() {
		return bytes - bytes/10
	}
	return bytes
}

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
		busy := k.WAL.Full() || k.Feeds.Full() || size != feedsSize
		feedsSize = size
		if !pause(ctx, busyInterval, nil) || !busy && !pause(ctx, idleInterval-busyInterval, view.Changed()) {
			return
		}
	}
}

// pause waits for the time or for wake, and reports whether ctx goes on.
func pause(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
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
		Expired: k.expired, Size: wal.Size(), MaxSize: k.WAL.limit(max(k.MaxSize()-min(k.MaxSize(), k.feeds.Size()), k.walReserve())),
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
	limit := k.config.Load().MaxSize
	if limit == 0 {
		free, err := k.spool.FreeSpace()
		if err != nil {
			return err
		}
		limit = (free + k.Size()) / 5 * 4
	}
	k.maxSize.Store(limit)
	return nil
}

func (k *Keeper) advanceExpired(view *spool.View) error {
	size := view.SegmentSize()
	k.expired = min(max(k.expired, view.Start()), size.Floor(view.End())) // A fork moves the end back.
	for next := size.Next(k.expired); next <= view.End(); next = size.Next(next) {
		received, err := view.ReceivedAt(next - 1)
		if err != nil || time.Since(received) < k.config.Load().Retain {
			return err
		}
		k.expired = next
	}
	return nil
}
