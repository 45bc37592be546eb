//go:build torture

package torture

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// The plain role may log in, and lacks REPLICATION.
const plainRole, plainPassword = "plain", "pl4in-w0rd"

// probeCards returns the faults that make a check of their own.
func (c *cluster) probeCards() []card {
	probe := func(kind, target string, holds parts, run func()) card {
		inject := func(*rand.Rand) func() { run(); return nil }
		return card{kind: kind, target: target, holds: holds, probe: true, inject: inject}
	}
	return []card{
		probe("shutdown", "of the primary", primary|first|upstreamPath, func() {
			c.primary().Stop() // Stop fails the run if the shutdown is held up.
			c.primary().Start()
		}),
		probe("stuck consumer", "behind a large transaction", trunk, c.stickConsumer),
		probe("other cluster", "in the primary's place", first|upstreamPath, c.swapPrimary),
		probe("no free slot", "on the primary", trunk|newSlots, c.crowdOut),
		probe("lost slot", "of a feed", trunk, c.loseFeedSlot),
	}
}

// stickConsumer has a consumer stop reading, with more WAL on its way than its socket holds. The taps and the
// relay's slot on the primary must still advance.
func (c *cluster) stickConsumer() {
	stuck := c.Connect(c.first(), "options='-c wal_sender_timeout=0'")
	defer stuck.Close()
	stuck.Start("%s", c.first().Status().Spool.EndLSN)
	c.primary().Exec("INSERT INTO t (v) SELECT repeat(md5(i::text), 50) FROM generate_series(1, 6000) i")
	end := c.mark()
	c.await(func() error {
		err := errors.Join(c.taps[0].reached(end), c.taps[1].reached(end),
			unless(c.primarySlots()["walrelay"] >= end, "the primary has to keep WAL"))
		return unless(err == nil, "promise %s: %v", independence, err)
	})
}

// swapPrimary puts another cluster in the primary's place. The first relay must halt, and make no slot there.
func (c *cluster) swapPrimary() {
	link := c.paths[upstreamPath][c.leader.Load()]
	link.Switch(c.impostor)
	defer link.Switch(c.primary())
	c.await(func() error {
		upstream := c.first().Status().Upstream
		return unless(upstream.State == "halted" && strings.Contains(upstream.Problem.Message, "another database system"),
			"promise %s: the relay has not halted: %+v", continuity, upstream)
	})
	c.require(c.impostor.Exec("SELECT count(*) FROM pg_replication_slots") == "0", continuity,
		"the relay made a slot on another cluster")
}

// loseFeedSlot drops a feed's slot on the primary. The feed must fail, and the relay must not create the slot again.
func (c *cluster) loseFeedSlot() {
	feed := c.takeOverOn("orphan", "lost", unshared).Feed

	mend := c.cut(upstreamPath)
	c.await(func() error {
		_, err := c.primary().Try(fmt.Sprintf("SELECT pg_drop_replication_slot('%s')", feed))
		return err
	})
	mend()
	c.first().Await("the feed fails", func(s admin.Status) bool {
		return slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool { return f.Name == feed && f.State == "failed" })
	})
	c.require(c.primarySlots()[string(feed)] == 0, continuity, "the lost slot %s was created again", feed)
	c.first().Run("slot", "drop", "orphan", "--purge")
}

const asPlain = " user=" + plainRole + " password=" + plainPassword

// trespasses are logins and commands that the primary would refuse, each with the SQLSTATE of that refusal.
// The first is allowed, and shows that the plain role can log in.
var trespasses = []struct{ login, command, refusal string }{
	{asPlain, "SELECT 1", ""},
	{asPlain + " replication=true", "IDENTIFY_SYSTEM", "42501"},
	{asPlain + " replication=database", "IDENTIFY_SYSTEM", "42501"},
	{asPlain, "SELECT pg_create_physical_replication_slot('trespasser')", "42501"},
	{asPlain, "SELECT * FROM tally", "42501"},
	{" password=guess replication=true", "IDENTIFY_SYSTEM", "28P01"},
}

// trespass keeps trying each of trespasses through the relays, until the run ends.
func (c *cluster) trespass() {
	for {
		for _, path := range []parts{consumerPath, tierConsumerPath} {
			for i, attempt := range trespasses {
				switch _, err := ask(c.ctx, c.conninfo(path)+attempt.login, attempt.command); {
				case c.ctx.Err() != nil:
					return
				case err == nil && attempt.refusal != "":
					c.broken(rights, "%s succeeded with%s", attempt.command, attempt.login)
				case err == nil, attempt.refusal != "" && sqlState(err) == attempt.refusal:
					c.judged.Or(1 << i)
				}
				nap(c.ctx, 300*time.Millisecond)
			}
		}
	}
}
