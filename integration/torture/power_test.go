//go:build torture

package torture

import (
	"cmp"
	"math/rand/v2"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// positions maps the name of a slot or a feed to an LSN.
type positions map[string]protocol.LSN

func (c *cluster) powerCards() []card {
	power := func(target string, holds parts, run func()) card {
		inject := func(*rand.Rand) func() { run(); return nil }
		return card{kind: "power cut", target: target, holds: holds, probe: true, endsRelay: true, inject: inject}
	}
	return []card{
		// After a start the first relay serves only once it has heard from the upstream or the mirror.
		power("the first relay", trunk&^candidate, func() {
			c.kill(c.first())
			c.alterNow()
			defer c.cut(upstreamPath)()
			status := c.restartAfterPowerCut(c.first())
			c.checkAcknowledged(status, "walrelay", c.primarySlots())
			c.checkServed(c.first(), status, consumerPath)
		}),
		// The primary is told nothing that the mirror lacks.
		power("the mirror", mirror|mirrorPath|primary, func() {
			c.kill(c.mirror())
			defer c.cut(mirrorPath)()
			status := c.restartAfterPowerCut(c.mirror())
			if !status.Mirror.Complete { // The mirror is copying a feed anew, and says that it cannot be promoted.
				status.Feeds = nil
			}
			c.checkAcknowledged(status, "walrelay", c.primarySlots())
		}),
		power("the tier relay", tier|tierPath|tierConsumerPath|first, func() {
			c.kill(c.tier)
			defer c.cut(tierPath)()
			status, acknowledged := c.restartAfterPowerCut(c.tier), positions{}
			for _, slot := range c.first().Status().Slots {
				acknowledged[string(slot.Name)] = slot.FlushLSN
			}
			c.checkAcknowledged(status, "tier", acknowledged)
			c.checkServed(c.tier, status, tierConsumerPath)
		}),
	}
}

// restartAfterPowerCut discards a killed relay's unsynced writes, starts it, and returns its status. The
// relay's upstream must be out of reach, so that the status shows only what the disk kept.
func (c *cluster) restartAfterPowerCut(r *relay) admin.Status {
	r.disk.CutPower()
	r.Start()
	return r.Status()
}

func (c *cluster) primarySlots() positions {
	all := positions{}
	const query = "SELECT slot_name, coalesce(confirmed_flush_lsn, restart_lsn, '0/0') FROM pg_replication_slots"
	for line := range strings.Lines(c.primary().Exec(query)) {
		name, text, _ := strings.Cut(strings.TrimSpace(line), "|")
		pos, err := protocol.ParseLSN(text)
		c.Must(err)
		all[name] = pos
	}
	return all
}

// checkAcknowledged requires that a relay has kept all that it acknowledged on the WAL slot name and on its
// feeds' slots.
func (c *cluster) checkAcknowledged(kept admin.Status, name string, acknowledged positions) {
	c.require(acknowledged[name] != 0 && acknowledged[name] <= kept.Spool.EndLSN, durableFirst,
		"%s acknowledged WAL up to %s, and has kept that before %s", kept.Name, acknowledged[name], kept.Spool.EndLSN)
	for _, feed := range kept.Feeds {
		pos := acknowledged[string(feed.Name)]
		c.require(pos <= feed.EndLSN || feed.EndLSN == 0, durableFirst,
			"%s acknowledged %s up to %s, and has kept that before %s", kept.Name, feed.Name, pos, feed.EndLSN)
	}
}

// checkServed makes sure that a relay has kept all that it served, and that it serves without its upstream.
func (c *cluster) checkServed(r *relay, kept admin.Status, path parts) {
	ends := positions{}
	for _, feed := range kept.Feeds {
		ends[string(feed.Name)] = feed.EndLSN
	}
	for _, slot := range kept.Slots {
		ends[string(slot.Name)] = kept.Spool.EndLSN
		if slot.Type == "logical" {
			ends[string(slot.Name)] = ends[string(slot.Feed)]
		}
	}
	for _, feed := range kept.Feeds {
		for _, share := range feed.Shares {
			for _, slot := range share.Slots {
				// The slots of a share that has ended need the upstream for a feed of their own.
				ends[string(slot)] = cmp.Or(share.EndLSN, feed.EndLSN)
			}
		}
	}
	for _, t := range c.taps {
		if t.path != path {
			continue
		}
		pos, _ := t.state()
		c.require(pos <= ends[t.slot], durableFirst, "%s was served up to %s, and %s has kept that before %s",
			t.slot, pos, kept.Name, ends[t.slot])
		goal := ends[t.slot]
		if t.logical && kept.Guard != nil { // The guard can stand within a commit record.
			goal = max(min(goal, kept.Guard.SafeLSN), largestCommit) - largestCommit
		}
		c.await(func() (err error) {
			t.update(func() {
				err = unless(t.askedAt.After(r.killedAt) && t.confirmed > 0 && t.confirmed >= goal,
					"promise %s: %s has drained up to %s, and not to %s: %v", outage, t.slot, t.confirmed, goal, t.problem)
			})
			return err
		})
	}
}

// largestCommit is above the size of the workload's commit records.
const largestCommit = 8 << 10
