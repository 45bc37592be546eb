package share

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// splitPause is the time between two attempts to give a share's slots a feed.
	splitPause = time.Second
	// lockPatience is how long an attempt waits for the share's feed. It has another feed pinned meanwhile, for which a
	// split in the other direction may be waiting.
	lockPatience = 10 * time.Second
)

// splitAll gives the slots of each of a feed's held shares a feed to go on from. It returns once none is held.
func (k *Keeper) splitAll(ctx context.Context, feed *feeds.Feed) {
	defer func() {
		for _, share := range feed.Shares() {
			k.noteStuck(share.Ref(), nil)
		}
	}()
	for ctx.Err() == nil && k.Feeds.Get(feed.ID) == feed {
		held := slices.DeleteFunc(feed.Shares(), func(share *feeds.Share) bool { return !share.Entry().Held })
		if len(held) == 0 {
			return
		}
		failed, reshared := false, k.Feeds.Reshared()
		for _, share := range held {
			err := k.split(ctx, share)
			failed = failed || err != nil
			if news := k.noteStuck(share.Ref(), err); news && ctx.Err() == nil {
				k.Log.Warn("slots wait for a feed of their own", feed.Field(),
					zap.Strings("publications", share.Key().Publications), zap.Error(err))
			}
		}
		if failed {
			notify.Pause(ctx, splitPause, reshared)
		}
	}
}

// split has the slots of an ended share go on from another feed, and then lets the upstream slot go on too.
func (k *Keeper) split(ctx context.Context, share *feeds.Share) error {
	var (
		pins feeds.Pins
		next *feeds.Share
		err  error
	)
	defer pins.Release()
	use := k.Slots.Use(share)
	if len(use.Slots) > 0 || use.Dropped {
		next, err = k.successor(ctx, &pins, share)
		if err != nil && (len(use.Slots) > 0 || passing(err)) {
			return err
		}
	}
	waiting, cancel := context.WithTimeoutCause(ctx, lockPatience,
		protocol.Errorf(protocol.ObjectInUse, "another job is using the feed %q", share.Slot))
	defer cancel()
	unlock, err := share.Lock(waiting)
	if err != nil {
		return err
	}
	defer unlock()
	if k.Feeds.Get(share.ID) != share.Feed {
		return nil
	}
	// A feed that began past a fork may have given slots back meanwhile. Abandon would give up the dropped ones.
	if next == nil && !use.Dropped && k.Slots.Use(share).Dropped {
		return protocol.Errorf(protocol.CannotConnectNow, "a dropped slot has just come")
	}
	if next != nil {
		// The slots stay here for the part that the other feed's upstream slot has passed, and so keep their margin.
		start, _ := next.Range()
		at := max(start, min(next.Status().Acknowledged, share.Entry().Until))
		if err := k.Slots.HandOver(ctx, share, next, at); err != nil {
			return err
		}
		k.noteSplit(share)
		k.Log.Info("slots go on from a feed of their own", share.Field(), zap.String("to", string(next.Slot)),
			zap.Strings("publications", share.Key().Publications))
	}
	if err := k.Slots.Abandon(ctx, share); err != nil {
		return err
	}
	return share.EditShare(func(entry *catalog.Share) { entry.Held = false })
}

// passing reports whether a failure to make a feed ends by itself. A dropped slot waits for that. It is not worth
// holding the upstream's WAL for any other.
func passing(err error) bool {
	code := protocol.CodeOf(err)
	return code.Transient() && code != protocol.ConfigurationLimitExceeded && code != protocol.TooManyConnections
}

// successor pins and returns a share with the key of one that has ended, which starts no later than that ends. It makes
// a feed if there is none, or if the upstream could no longer decode what lies between the two.
func (k *Keeper) successor(ctx context.Context, pins *feeds.Pins, share *feeds.Share) (*feeds.Share, error) {
	var own feeds.Pins
	defer own.Release()
	if err := own.Add(ctx, share.Feed); err != nil {
		return nil, err
	}
	entry := share.Entry()
	existing, err := pins.AddBest(ctx, func() []*feeds.Share {
		return slices.DeleteFunc(k.Feeds.Healthy(entry.Key), func(other *feeds.Share) bool {
			return other.Feed == share.Feed || other.Cover().Start > entry.Until || !other.Continues(share.Feed)
		})
	})
	if err != nil || existing != nil && existing.Status().Acknowledged <= entry.Until {
		return existing, err
	}
	made, err := k.makeSuccessor(ctx, pins, share)
	if err != nil && existing != nil {
		return existing, nil
	}
	return made, err
}

// makeSuccessor creates and pins a feed that starts where a share has ended.
func (k *Keeper) makeSuccessor(ctx context.Context, pins *feeds.Pins, share *feeds.Share) (*feeds.Share, error) {
	entry := share.Entry()
	conn, err := k.Control.Logical(ctx, entry.Key)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	if _, _, err := k.Streams.Verify(ctx, share.Feed, conn.Conn); err != nil {
		return nil, err
	}
	record := share.Record()
	feed, err := k.Creator.Create(ctx, pins, conn.Conn, entry.Key, upkeep.Seed{
		Slot: share.Slot, From: record, QuietUntil: record.QuietUntil,
		Place: func(next *feeds.Feed) (protocol.LSN, error) {
			return conn.AdvanceLogicalSlot(ctx, next.Slot, k.guarded(share.Feed, entry.Until))
		},
	})
	if err != nil {
		return nil, err
	}
	feed.Update(func(status *feeds.Status) { status.Regrouped = time.Now() })
	return feed.Share(0), nil
}
