//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

func (c *cluster) promotionCards() []card {
	promotion := func(target string, endsRelay bool, run func()) card {
		inject := func(*rand.Rand) func() {
			run()
			end := c.mark()
			c.first().AwaitDurable(end)
			c.await(func() error { return c.taps[1].reached(end) })
			return nil
		}
		return card{
			kind: "promotion", target: target, holds: trunk | newSlots, promotion: true, endsRelay: endsRelay, inject: inject,
		}
	}
	return []card{
		promotion("of the candidate, by a switchover", false, func() { c.failOver(false) }),
		promotion("of the candidate, after a crash", false, func() { c.failOver(true) }),
		promotion("of the mirror, by hand", true, c.promoteMirror),
		promotion("of the mirror, after a kill", true, func() { c.takeOverFromKilled(false) }),
		promotion("of the mirror, after the loss of a directory", true, func() { c.takeOverFromKilled(true) }),
		promotion("of the mirror, after a freeze", true, c.takeOverFromFrozen),
	}
}

// failOver promotes the candidate by the runbook in docs/failover.md, after a crash or a clean stop of the
// primary. The former primary becomes the new candidate.
func (c *cluster) failOver(crash bool) {
	old, heir, relay := c.primary(), c.candidate(), c.first()
	oldName := fmt.Sprint("db", 1+c.leader.Load())
	c.referTo(heir)
	c.closeSnapshot() // Nothing holds rows on the heir until the relay gets there.
	relay.AwaitReady("")
	if crash {
		old.KillAll()
		relay.AwaitReady(admin.LacksChanges)
	} else {
		old.Stop()
		relay.AwaitReady("")
	}
	heir.Promote()
	heir.Exec("CHECKPOINT")
	fork, err := c.timelines.follow(c.Dir(), heir)
	c.Must(err)
	for _, r := range c.references {
		r.all = r.all[:len(r.all)-len(r.from(fork))]
	}
	for _, t := range c.taps {
		pos, _ := t.state()
		c.require(!t.logical || pos <= fork, continuity, "%s has changes up to %s, past the fork at %s", t.slot, pos, fork)
	}
	c.leader.Store(1 - c.leader.Load())
	c.alterNow()

	status := relay.Await("follows", func(s admin.Status) bool {
		return s.Upstream.State == "streaming" && s.Spool.EndLSN > fork && int(s.Spool.Timeline) == len(c.timelines.all)
	})
	if !slices.ContainsFunc(status.Slots, func(s admin.Slot) bool { return string(s.Name) == oldName }) {
		relay.Run("slot", "create", oldName)
	}
	if source := c.paths[consumerPath][c.serving]; crash {
		old.Rebuild(source, oldName, c.followsPair())
	} else {
		old.Rejoin(source, oldName, c.followsPair())
		old.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name ~ 'reference'")
	}
}

// referTo creates the reference slots on a standby, and then reads the primary's to their end. So
// those leave no gap between them.
func (c *cluster) referTo(heir *harness.Server) {
	created := make(chan error, 1)
	var creations []string
	for _, r := range c.references {
		creations = append(creations, r.creation())
	}
	go func() {
		_, err := heir.Try(strings.Join(creations, "; "))
		created <- err
	}()
	c.await(func() error {
		c.primary().Exec("SELECT pg_log_standby_snapshot()")
		return unless(len(created) > 0, "the candidate has no reference slot")
	})
	c.Must(<-created)
	c.compareChanges(c.references...)
}
