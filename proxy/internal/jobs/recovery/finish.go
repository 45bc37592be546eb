package recovery

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/ledger"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// The pause between two rounds doubles from minPause to maxPause.
const minPause, maxPause = 100 * time.Millisecond, 5 * time.Second

// Finisher does the part of a recovery that takes a running relay. It is safe for concurrent use.
type Finisher struct {
	Slots   *slots.Table
	Mover   *move.Mover
	Ledger  *ledger.Keeper
	Dialer  *upstream.Dialer
	Cluster *cluster.Cluster
	Control *cluster.Control
	Log     *zap.Logger
}

// Leftovers returns the lost relay's upstream slots that are yet to be dropped.
func (f *Finisher) Leftovers() (names []protocol.SlotName) {
	for _, id := range f.Ledger.Record().Leftovers {
		names = append(names, f.Dialer.FeedSlot(id))
	}
	return names
}

// Run gives each recovered slot a feed, and drops each leftover once no slot needs it. It returns when there is no
// leftover, or ctx ends.
func (f *Finisher) Run(ctx context.Context) {
	for pause := minPause; len(f.Leftovers()) > 0 && ctx.Err() == nil; pause = min(2*pause, maxPause) {
		progressed := f.Cluster.Progressed()
		if f.Cluster.Reached() {
			if err := f.round(ctx); err != nil && ctx.Err() == nil {
				f.Log.Debug("a recovery is held up", zap.Error(err)) // The status has the slots that wait.
			}
		}
		notify.Pause(ctx, pause, progressed)
	}
}

// round takes the slots that are furthest behind first, so that the others can join their feeds. It drops leftovers in
// between, since the upstream may have only one slot free.
func (f *Finisher) round(ctx context.Context) error {
	waiting := f.waiting()
	slices.SortStableFunc(waiting, func(a, b slots.Info) int { return cmp.Compare(a.Recovery.Floor, b.Recovery.Floor) })
	err := f.dropUnneeded(ctx)
	for _, info := range waiting {
		unlock, lockErr := f.Slots.Lock(ctx, info.Name)
		if lockErr != nil {
			return lockErr
		}
		err = errors.Join(err, f.Mover.FeedRecovered(ctx, info.Name, nil))
		unlock()
		err = errors.Join(err, f.dropUnneeded(ctx))
	}
	return err
}

func (f *Finisher) waiting() []slots.Info {
	return slices.DeleteFunc(f.Slots.List(), func(info slots.Info) bool { return !info.AwaitsFeed() })
}

// dropUnneeded drops the leftovers that keep no slot's changes any more. The mirror, the archive and the ledger first
// learn of the feeds that do.
func (f *Finisher) dropUnneeded(ctx context.Context) error {
	waiting := f.waiting()
	var needed, unneeded []feedback.FeedID
	for _, id := range f.Ledger.Record().Leftovers {
		if slices.ContainsFunc(waiting, func(info slots.Info) bool { return info.Recovery.Seed == id }) {
			needed = append(needed, id)
		} else {
			unneeded = append(unneeded, id)
		}
	}
	if len(unneeded) == 0 {
		return nil
	}
	if err := f.Slots.Update(ctx, commit.Secured, slots.NoChange); err != nil {
		return err
	}
	f.Ledger.Await(ctx)
	dial := f.Control.Physical
	if !f.Cluster.Physical() {
		dial = func(ctx context.Context) (*cluster.Conn, error) { return f.Control.Logical(ctx, catalog.FeedKey{}) }
	}
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, id := range unneeded {
		if err := conn.DropSlot(f.Dialer.FeedSlot(id)); err != nil {
			return err
		}
		f.Log.Info("dropped a slot that the lost relay had left", slots.Field(f.Dialer.FeedSlot(id)))
	}
	return f.Ledger.Store(func(record *catalog.Ledger) { record.Leftovers = needed })
}
