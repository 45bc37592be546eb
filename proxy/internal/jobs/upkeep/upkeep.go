// Package upkeep takes feeds through their lives: it creates them, merges two with the same key, and retires
// and deletes one that no slot needs. The decisions are feedback.FeedLife's and feedback.Merge's. A feed that is kept
// only for a dropped slot is given up early if it is in somebody's way.
//
// Each step is stored before the next, so a crash leaves only what the next pass clears up.
// A job locks its own feed, and no feed waits for another's.
package upkeep

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// failurePause is how long a feed is left alone after a step has failed.
	failurePause = 5 * time.Second
	// restPause is how long it is left alone after any other run.
	restPause = 100 * time.Millisecond
)

// Mirror is the relay's view of its mirror.
type Mirror interface {
	// AwaitFeed returns once the mirror has a feed's items before a position.
	AwaitFeed(ctx context.Context, feed catalog.Feed, end protocol.LSN) error
}

// Keeper merges and retires feeds. It is safe for concurrent use.
type Keeper struct {
	Ack     feedback.AckMode
	Slots   *slots.Table
	Claims  slots.Claims
	Moves   slots.Moves
	Feeds   *feeds.Set
	Streams *logical.Streams
	Control *cluster.Control
	Mirror  Mirror
	Log     *zap.Logger

	// tending has the feeds that Run has a job for, or whose job is pausing.
	tending notify.Locks[feedback.FeedID]
	// hurry fires while somebody waits for a feed to leave.
	hurry notify.Broadcast
}

// Run tends the slots' routes and the feeds until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	var pacer notify.Pacer
	for ctx.Err() == nil {
		edited, hurry, busy := k.Slots.Edited(), k.hurry.Next(), false
		k.pruneRoutes()
		for _, feed := range k.Feeds.List() {
			if k.life(feed).Next() == "" && k.survivorFor(feed) == nil {
				continue
			}
			busy = true
			done := k.tending.TryLock(feed.ID)
			if done != nil {
				running.Go(func() {
					defer done()
					notify.Pause(ctx, k.tend(ctx, feed), nil)
				})
			}
		}
		pacer.Wait(ctx, busy, edited, hurry)
	}
}

// pruneRoutes shortens the routes that consumers have outgrown. A slot that a job has is left for the next pass.
func (k *Keeper) pruneRoutes() {
	for _, name := range k.Moves.Outgrown() {
		unlock := k.Slots.TryLock(name)
		if unlock == nil {
			continue
		}
		err := k.Moves.Prune(name)
		unlock()
		if err != nil {
			k.Log.Error("could not store a slot's route", slots.Field(name), zap.Error(err))
		}
	}
}

// tend merges a feed into another, or retires it, as far as can be done now. It returns how long to leave the feed
// alone.
func (k *Keeper) tend(ctx context.Context, feed *feeds.Feed) time.Duration {
	survivor := k.caughtUpSurvivor(ctx, feed)
	unlock := feed.TryLock()
	if unlock == nil {
		return restPause
	}
	defer unlock()
	var err error
	if survivor != nil {
		err = k.merge(ctx, feed, survivor)
	}
	if err == nil {
		err = k.retire(ctx, feed)
	}
	if err != nil {
		k.Log.Debug("could not tend a feed", feed.Field(), zap.Error(err)) // The feed shows its own problem.
		return failurePause
	}
	return restPause
}

// Linger keeps the feeds of a name's dropped slots for as long as those are remembered.
func Linger(table *slots.Table, set *feeds.Set, name protocol.SlotName) (err error) {
	for _, s := range table.Dropped() {
		if s.Name == name {
			err = errors.Join(err, lingerFor(table, set, s))
		}
	}
	return err
}

// LingerAll is Linger for every dropped slot. It comes at the start, since a crash may have followed a drop.
func LingerAll(table *slots.Table, set *feeds.Set) (err error) {
	for _, s := range table.Dropped() {
		err = errors.Join(err, lingerFor(table, set, s))
	}
	return err
}

func lingerFor(table *slots.Table, set *feeds.Set, s catalog.DroppedSlot) error {
	if s.Logical == nil {
		return nil
	}
	feed := set.Get(s.Logical.Feed)
	if feed == nil {
		return nil
	}
	kept, until := feed.Record().KeepUntil, table.ForgetAt(s)
	// A deadline from the catalog is set again as well, so that it goes by the monotonic clock.
	if !kept.Before(until) && clock.Steady(kept) {
		return nil
	}
	return feed.KeepUntil(until.Add(max(0, kept.Sub(until))))
}
