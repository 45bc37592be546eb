//go:build torture

package torture

import (
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// The pair has an archive, in a real S3 server behind a gateway that can fail.

const restorable promise = "of the archive"

func (c *cluster) archiveCards() []card {
	failure := func(kind string, begin func() (end func())) card {
		return card{kind: kind, target: "of the store", holds: store, inject: func(*rand.Rand) func() { return begin() }}
	}
	loss := func(target string, stalled func() bool) card {
		inject := func(*rand.Rand) func() { c.losePair(stalled); return nil }
		return card{
			kind: "deleted directories", target: target, holds: trunk | newSlots, promotion: true, endsRelay: true,
			inject: inject,
		}
	}
	feedSlotKept := func() bool { return len(c.first().Status().Archive.Slots) > 1 }
	return []card{
		failure("stall", c.gateway.Stall), failure("errors", c.gateway.Fail), failure("lost answers", c.gateway.Mute),
		failure("slowness", func() func() {
			c.gateway.Delay(300 * time.Millisecond)
			return func() { c.gateway.Delay(0) }
		}),
		loss("of the pair", func() bool { return true }),
		loss("of the pair, after a long stall of the store", feedSlotKept),
	}
}

// awaitArchive waits until the store is known to work, so that the next round's commands are confirmed.
func (c *cluster) awaitArchive() {
	c.await(func() error {
		archive := c.first().Status().Archive
		return unless(archive.Problem == nil && !archive.RestoreTime.IsZero(), "the archive has %+v", archive)
	})
}

// losePair deletes both relays' directories, once the store has been stalled until stalled holds. One is restored,
// and the other becomes its mirror.
func (c *cluster) losePair(stalled func() bool) {
	generation := c.first().Status().Mirror.Generation
	note := c.first().Try("slot", "create", "confirmed")
	c.require(note.Status == 0 && note.Stderr == "", restorable, "a command was not confirmed: %+v", note)
	resume := c.gateway.Stall()
	defer resume()
	for done := false; !done; done = stalled() {
		end := c.mark()
		c.await(func() error {
			err := errors.Join(c.taps[0].reached(end), c.taps[1].reached(end))
			return unless(err == nil, "promise %s: a live consumer waits for the store: %v", restorable, err)
		})
		nap(c.ctx, 300*time.Millisecond)
	}
	for _, r := range []*relay{c.mirror(), c.first()} {
		c.kill(r)
		c.Must(os.RemoveAll(r.Dir))
	}
	resume()
	c.alterNow()
	restored := c.first().Restore("--force")
	c.require(restored.Status == 0, restorable, "the restore has failed: %+v", restored)
	c.first().Start()
	c.awaitFirst(generation + 1)
	c.mirror().Launch()
	c.awaitMirror(patient)
	dropped := c.first().Try("slot", "drop", "confirmed", "--purge")
	c.require(dropped.Status == 0, restorable, "the restored relay lacks a slot that was confirmed: %+v", dropped)
	end := c.mark()
	c.await(func() error { return errors.Join(c.taps[0].reached(end), c.taps[1].reached(end)) })
}

// isCold reports whether only the archive has a guest's next change.
func (c *cluster) isCold(g *guest) bool {
	status, slot := c.first().Status(), c.slotOf(g)
	if !g.logical {
		return slot.FlushLSN < status.Spool.CachedLSN
	}
	return slices.ContainsFunc(status.Feeds, func(f admin.Feed) bool {
		return slices.Contains(f.Slots, slot.Name) && slot.FlushLSN < f.CachedLSN
	})
}

// checkArchive requires that all of the archive can be read.
func (c *cluster) checkArchive() {
	verified := c.first().Try("verify")
	c.require(verified.Status == 0, restorable, "walrelay verify: %+v", verified)
}
