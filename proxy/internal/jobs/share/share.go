// Package share has the slots of a database go on from one feed, whatever their keys, and gives a key a feed of its own
// again when that is in doubt.
//
// A key begins on a feed of its own. Another feed then opens a share for it, and the slots are handed over. A share
// ends only at its log's end, and holds the upstream slot there until its slots have a feed to go on from. Each step is
// stored before the next, and a crash leaves at most a share or a feed without slots, which is cleared up.
package share

import (
	"context"
	"maps"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// Keeper is safe for concurrent use.
type Keeper struct {
	// Enabled is upstream.share, and Physical is upstream.physical.
	Enabled, Physical bool
	Slots             slots.Shares
	Feeds             *feeds.Set
	Streams           *logical.Streams
	Creator           *upkeep.Creator
	Cluster           *cluster.Cluster
	Control           *cluster.Control
	Guard             *guard.Guard
	Log               *zap.Logger

	// splitting has the feeds whose ended shares are being given feeds of their own.
	splitting notify.Locks[feedback.FeedID]

	mu sync.Mutex
	// apart says why shares are not on another feed, and stuck why ended ones have no feed to go on from.
	apart map[feedback.ShareRef]feedback.Apart
	stuck map[feedback.ShareRef]*protocol.Error
	// splits are by the text of a key.
	splits map[string]feedback.Splits
}

// Run shares and splits until ctx ends.
func (k *Keeper) Run(ctx context.Context) {
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() { (&gatherer{Keeper: k}).run(ctx) })
	var pacer notify.Pacer
	for ctx.Err() == nil {
		reshared, busy := k.Feeds.Reshared(), false
		for _, feed := range k.Feeds.List() {
			if record := feed.Record(); record.HeldAt() == 0 {
				continue
			}
			busy = true
			if done := k.splitting.TryLock(feed.ID); done != nil {
				running.Go(func() {
					defer done()
					k.splitAll(ctx, feed)
				})
			}
		}
		pacer.Wait(ctx, busy, reshared, nil)
	}
}

// Apart says why a share is not on another feed of its database. It is zero if there is no other to join, or if the
// share is about to.
func (k *Keeper) Apart(share feedback.ShareRef) feedback.Apart {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.apart[share]
}

// Stuck says why the slots of a share that has ended have no feed to go on from, or returns nil.
func (k *Keeper) Stuck(share feedback.ShareRef) *protocol.Error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.stuck[share]
}

// noteStuck takes in the outcome of a split, and reports whether that is a new failure.
func (k *Keeper) noteStuck(share feedback.ShareRef, failure error) (news bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	before := k.stuck[share]
	delete(k.stuck, share)
	if failure == nil {
		return false
	}
	if k.stuck == nil {
		k.stuck = map[feedback.ShareRef]*protocol.Error{}
	}
	k.stuck[share] = protocol.Describe(failure)
	return before == nil || before.Message != failure.Error()
}

func (k *Keeper) noteSplit(share *feeds.Share) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now, key := time.Now(), share.Key().String()
	if k.splits == nil {
		k.splits = map[string]feedback.Splits{}
	}
	maps.DeleteFunc(k.splits, func(_ string, s feedback.Splits) bool { return s.Forgotten(now) })
	k.splits[key] = k.splits[key].With(now, share.Entry().Ended)
}

// splitsOf returns those of a share's key. They do not count while other slots are stuck, which may be waiting for the
// upstream slot that this key has.
func (k *Keeper) splitsOf(share *feeds.Share) feedback.Splits {
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.stuck) > 0 {
		return feedback.Splits{}
	}
	return k.splits[share.Key().String()]
}

// guarded returns pos, or the position before it that the failover guard has reached on a feed. What begins past the
// guard could begin past a fork.
func (k *Keeper) guarded(feed *feeds.Feed, pos protocol.LSN) protocol.LSN {
	if limit := k.Guard.State().Limit(feed.Record().History); limit < pos {
		return max(feed.Log().Floor(limit), min(pos, feed.Status().Acknowledged))
	}
	return pos
}
