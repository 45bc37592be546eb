package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// sharersWithHeir returns sharers whose relay has no guard, and also follows a server that has yet to be cloned.
func sharersWithHeir(t *testing.T, schema string) (*sharers, *harness.Server) {
	w := newWorld(t)
	s, heir := sharersIn(t, w, schema+"; SELECT pg_create_physical_replication_slot('heir', true)"), w.Reserve()
	s.relay = w.NewRelay(s.publisher, "--failover-copy-slots", "false")
	s.relay.Conninfo = harness.Hosts(s.publisher, heir)
	s.relay.Start()
	return s, heir
}

func TestAPromotionCostsOnlyTheSharesThatLostChanges(t *testing.T) {
	s, heir := sharersWithHeir(t, twoTables+"CREATE PUBLICATION pc")
	s.share("pa", "pb", "pc")
	s.exec(intoBoth)
	s.compare("pa", "pb")
	s.publisher.CloneInto(heir)
	heir.Rejoin(s.publisher, "heir", "hot_standby_feedback = on")
	// The heir has no copy of the feed that pc leaves for, and its quota keeps it there.
	s.relay.Run("slot", "set", "pc", "--max-size", "1GB")
	s.awaitGroups("pa pb", "pc")
	s.exec("ALTER PUBLICATION pc ADD TABLE b", "INSERT INTO b VALUES (-1)")
	heir.Await("SELECT count(*) FROM b", "2")
	heir.Detach()
	s.exec("INSERT INTO a VALUES (-1)")
	lost := s.publisher.Flushed()
	s.compare("pa")
	s.compare("pb") // It confirms a position past the fork, and has had no change there.

	s.publisher.Kill()
	heir.Promote()
	s.publisher = heir
	s.relay.AwaitSlot("pa", "refused", func(slot admin.Slot) bool { return slot.State == admin.Forked })
	s.exec(intoBoth, "INSERT INTO t (v) SELECT generate_series(1, 1000)")
	s.relay.Await("follows", func(status admin.Status) bool {
		return status.Feeds[0].State == "streaming" && status.Feeds[0].EndLSN > lost
	})
	s.awaitGroups("pa pb", "pc")
	s.compare("pb", "pc")
}

// Each key has a table of its own. Its name says what it does in the part that the promotion loses, and whether it has
// no row there, one that its consumer has yet to get, or one that it got. An absent consumer is still before the fork.
func TestAPromotionLosesTheMomentAtWhichKeysJoinedOrLeft(t *testing.T) {
	var schema string
	names := []string{"anchor", "anchor2", "leaves_absent"}
	for _, move := range []string{"joins", "leaves", "returns"} {
		names = append(names, move+"_idle", move+"_pending", move+"_got")
	}
	for _, name := range names {
		schema += fmt.Sprintf("CREATE TABLE %s (id int); CREATE PUBLICATION %[1]s FOR TABLE %[1]s;", name)
	}
	s, heir := sharersWithHeir(t, schema)
	those := func(part string) []string {
		return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !strings.Contains(name, part) })
	}
	// apart gives just those slots a quota, which keeps each on a feed of its own.
	apart := func(alone ...string) {
		var together []string
		for _, name := range names {
			quota := "1GB"
			if !slices.Contains(alone, name) {
				quota, together = "0", append(together, name)
			}
			s.relay.Run("slot", "set", name, "--max-size", quota)
		}
		slices.Sort(together)
		s.awaitGroups(append(alone, strings.Join(together, " "))...)
	}
	insert := func(id int, tables ...string) {
		for _, name := range tables {
			s.exec(fmt.Sprintf("INSERT INTO %s VALUES (%d)", name, id))
		}
	}
	for _, name := range names {
		s.add(name, "")
	}
	apart(those("joins")...)
	s.publisher.CloneInto(heir)
	heir.Rejoin(s.publisher, "heir", "hot_standby_feedback = on")
	insert(1, names...)
	s.compare()
	heir.Await("SELECT count(*) FROM "+names[len(names)-1], "1")
	heir.Detach()
	fork := s.all["anchor"].at

	s.exec("INSERT INTO t (v) SELECT generate_series(1, 100)")
	apart(slices.Concat(those("joins"), those("leaves"), those("returns"))...)
	for _, name := range those("pending") {
		s.read(name, s.publisher.Flushed())
	}
	insert(2, slices.Concat(those("absent"), those("pending"), those("got"))...)
	s.relay.AwaitFed(s.publisher.Flushed())
	apart(those("leaves")...)
	s.exec("INSERT INTO t (v) VALUES (1)")
	for _, name := range slices.Concat(those("anchor"), those("idle"), those("got")) {
		s.read(name, s.publisher.Flushed())
	}

	s.publisher.Kill()
	heir.Promote()
	s.publisher = heir

	refused := func(slot admin.Slot) bool { return slot.State == admin.Forked }
	for _, name := range those("got") {
		s.relay.AwaitSlot(protocol.SlotName(name), "refused", refused)
	}
	insert(3, names...)
	end := heir.Flushed()
	s.relay.Await("all feeds have followed", func(status admin.Status) bool {
		return !slices.ContainsFunc(status.Feeds, func(f admin.Feed) bool { return f.State == "connecting" })
	})
	for _, name := range slices.Concat(those("anchor"), those("idle"), those("absent"), those("pending")) {
		s.relay.AwaitSlot(protocol.SlotName(name), "cut back", func(slot admin.Slot) bool { return slot.FlushLSN < end })
		relayed := s.start(s.relay, name, name).ReadTo(end) // It names a position on the old timeline.
		s.all[name].at = fork
		s.same(name, relayed.Changes, s.start(heir, name, "direct_"+name).ReadTo(end))
	}
	var aside string
	for _, feed := range s.relay.Status().Feeds {
		if feed.State == "set_aside" {
			aside += s.relay.Run("queue", "list", string(feed.Name))
		}
	}
	for _, name := range slices.Concat(those("absent"), those("pending"), those("got")) {
		equal(t, "how often the row of "+name+" is set aside", strings.Count(aside, name), 1)
	}
}
