package integration

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// runbookBlock returns the first fenced block of docs/failover.md that has a text.
func runbookBlock(w *harness.World, text string) string {
	manual, err := os.ReadFile("../docs/failover.md")
	w.Must(err)
	for i, block := range strings.Split(string(manual), "```") {
		if _, content, _ := strings.Cut(block, "\n"); i%2 == 1 && strings.Contains(content, text) {
			return content
		}
	}
	w.Must(fmt.Errorf("the runbook has no block with %q", text))
	return ""
}

// TestFailoversUnderLoad follows the runbook in docs/failover.md, with the settings that it
// shows. Switchovers and crashes alternate in pairs, so that each node has both.
// WALRELAY_TEST_FAILOVERS says how many there are.
func TestFailoversUnderLoad(t *testing.T) {
	rounds, err := strconv.Atoi(cmp.Or(os.Getenv("WALRELAY_TEST_FAILOVERS"), "2"))
	if err != nil {
		t.Fatal(err)
	}
	for route, since := range map[string]int{"pulled": 16, "native": 17} {
		t.Run(route, func(t *testing.T) {
			if site.Version < since {
				t.Skip("this version cannot keep logical slots on a standby that way")
			}
			failOver(t, newWorld(t), route == "native", rounds)
		})
	}
}

func failOver(t *testing.T, w *harness.World, native bool, rounds int) {
	names := []string{"db1", "db2"}
	nodes := []*harness.Server{w.Publisher(runbookBlock(w, "hot_standby_feedback")), w.Reserve()}
	settings := strings.ReplaceAll(runbookBlock(w, "[failover]"),
		"host=db1,db2 user=replicator", harness.Hosts(nodes[0], nodes[1]))
	plain := ""
	if native {
		plain = "sync_replication_slots = off"
		nodes[0].Configure("sync_replication_slots = on")
	}
	relay := w.NewRelay(nodes[0], "--config", w.File("relay.toml", settings))
	relay.Conninfo = ""
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "db2")
	nodes[1].Rebuild(relay, "db2")
	standby, subscriber := w.Standby(relay, "standby", plain), w.Subscriber(relay, "s")

	for round := range rounds {
		old, heir, crash := nodes[round%2], nodes[1-round%2], (round+1)/2%2 == 1
		stopLoad := old.Load()
		subscriber.Await(fmt.Sprintf("SELECT count(*) > %s + 50 FROM t", old.Exec(rowCount)), "t")
		relay.AwaitReady("")
		if crash {
			old.Kill()
			relay.AwaitReady(admin.LacksChanges)
		} else {
			old.Stop()
			relay.AwaitReady("")
		}
		stopLoad()
		heir.Promote()
		relay.Await("follows", func(s admin.Status) bool {
			return s.Upstream.State == "streaming" && s.Spool.Timeline == protocol.TimelineID(round+2)
		})
		stopLoad = heir.Load()
		if round == 0 {
			relay.Run("slot", "create", "db1")
		}
		if crash {
			old.Rebuild(relay, names[round%2])
		} else {
			old.Rejoin(relay, names[round%2])
		}
		subscriber.Await(fmt.Sprintf("SELECT count(*) > %s FROM t", heir.Exec(rowCount)), "t")
		stopLoad()
		heir.Await("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0")
		subscriber.AwaitEqual(heir)
		standby.AwaitEqual(heir)
		// The former primary's physical slots must hold no xmin, or its feedback would stop VACUUM on the heir for good.
		old.Await("SELECT count(xmin) + count(catalog_xmin) FROM pg_replication_slots WHERE slot_type = 'physical'", "0")
	}
	lacks(t, subscriber.Log(), "duplicate key", "did not find")
	lacks(t, relay.Log(), "is refused", "gap in")
}

// clonedPair starts a publisher and a standby that has its slots, on any version. The standby streams directly
// from the publisher.
func clonedPair(w *harness.World, flags ...string) (h hub, heir *harness.Server) {
	h, heir = hub{World: w, publisher: w.Publisher("wal_keep_size = 1GB")}, w.Reserve()
	h.publisher.Exec("SELECT pg_create_physical_replication_slot('heir', true)")
	h.relay = w.NewRelay(h.publisher, flags...)
	h.relay.Conninfo = harness.Hosts(h.publisher, heir)
	h.relay.Start()
	h.publisher.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	h.subscriber = w.Subscriber(h.relay, "s", quickFlush, onExistingSlot)
	h.relay.AwaitSlot("s", "taken over", owned)
	h.publisher.CloneInto(heir)
	heir.Rejoin(h.publisher, "heir", "hot_standby_feedback = on")
	return h, heir
}

func TestTwoPrimariesStopAcknowledgements(t *testing.T) {
	h, heir := clonedPair(newWorld(t))
	relay, publisher := h.relay, h.publisher
	h.insert(1)
	heir.Await(rowIDs, "1")
	heir.Promote()
	contains(t, relay.AwaitState("halted").Upstream.Problem.Message, "more than one primary", harness.Address(heir),
		harness.Address(publisher))
	publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	acknowledged := publisher.Exec("SELECT max(coalesce(confirmed_flush_lsn, restart_lsn)) FROM pg_replication_slots")
	publisher.Exec("INSERT INTO t VALUES (2)")
	heir.Exec("INSERT INTO t VALUES (3)")
	relay.Crash()
	relay.AwaitState("halted")
	publisher.Expect("SELECT max(coalesce(confirmed_flush_lsn, restart_lsn)) FROM pg_replication_slots", acknowledged)
	contains(t, relay.Refused("failover", "ready"), "not ready")
	contains(t, relay.Try("failover", "ready").Stdout, "more than one primary")

	publisher.Kill()
	h.subscriber.Await(rowIDs, "1,3")
}

func TestAHungPrimaryIsLeftForAPromotedStandby(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_keep_size = 1GB")
	link, heir := w.Link(primary), w.Reserve()
	relay := w.NewRelay(link, "--upstream-timeout", "1h", "--failover-copy-slots", "false")
	relay.Conninfo = harness.Hosts(link, heir)
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "heir")
	heir.Rebuild(relay, "heir", "hot_standby_feedback = on")
	standby := w.Standby(relay, "standby")
	relay.Await("sees the standby", func(s admin.Status) bool { return s.Standbys[1].State == "standby" })
	link.Stall()
	primary.Kill()
	heir.Promote()
	heir.Insert(1)
	standby.AwaitEqual(heir)
	contains(t, relay.Log(), "was created again; WAL continues without a gap")

	// Its own slot no longer holds WAL or an xmin.
	relay.Crash()
	slot := relay.AwaitSlot("heir", "is promoted", func(s admin.Slot) bool { return s.State == admin.Promoted })
	equal(t, "its claims", slot.Progress, admin.Progress{})
	heir.Await(relaySlot("xmin IS NULL"), "t")

	// Nor does the relay stream in a circle.
	relay.Follow(standby)
	relay.Await("refuses its own consumer", func(s admin.Status) bool {
		return s.Upstream.Problem != nil && strings.Contains(s.Upstream.Problem.Message, "streams from this relay")
	})
}
