package integration

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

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
	settings := strings.NewReplacer(
		"host=db1,db2 user=replicator", harness.Hosts(nodes[0], nodes[1]),
		"host=db1 user=replicator", harness.Conninfo(nodes[0]), "host=db2 user=replicator", harness.Conninfo(nodes[1]),
	).Replace(runbookBlock(w, "[failover]"))
	plain := ""
	if native {
		plain = "sync_replication_slots = off"
		settings, _, _ = strings.Cut(settings, "[[standby]]")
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
	}
	lacks(t, subscriber.Log(), "duplicate key", "did not find")
	lacks(t, relay.Log(), "is refused", "gap in")
}

// clonedPair is a publisher and a standby that has its slots, on any version. The standby streams from it directly.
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

func TestThePrimaryDiesAheadOfItsStandby(t *testing.T) {
	h, heir := clonedPair(newWorld(t), "--failover-wait-for", "heir")
	relay, publisher := h.relay, h.publisher
	h.insert(-1)
	h.subscriber.Await(rowIDs, "-1")
	relay.AwaitReady("")
	heir.Detach()
	safe := heir.LSN("SELECT pg_last_wal_receive_lsn()")
	h.commit("INSERT INTO t SELECT generate_series(1, 5000)")

	// Neither a change, nor a keepalive, nor an acknowledgement, nor a table copy passes the standby.
	relay.Run("slot", "create", "probe", "--feed", "walrelay_f1", "--at", relay.Queue("s")[0].CommitLSN.String())
	probe := h.ConnectLogical(relay, likeASubscriber(relay)).StartChanges("probe", 0)
	probe.Report(protocol.StandbyStatus{}, protocol.Horizon{})
	equal(t, "past the guard", probe.Reached() > safe || len(probe.Changes) > 0, false)
	probe.Close()
	publisher.Expect(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn <= '%s'", safe)), "t")
	creating := h.ConnectLogical(relay)
	creating.Send(&pgproto3.Query{String: "CREATE_REPLICATION_SLOT copy TEMPORARY LOGICAL pgoutput"})
	relay.AwaitLog("a new logical slot waits for the failover guard")
	contains(t, relay.Run("status"), "waits for all of heir", "holds back")
	relay.Crash()

	publisher.Kill()
	contains(t, relay.Try("failover", "ready").Stdout, "the primary does not answer", "have it stream from the relay", "no consumer has been sent any")
	heir.Promote()
	heir.Exec("INSERT INTO t SELECT generate_series(10001, 10100)")
	h.subscriber.AwaitEqual(heir)
	h.subscriber.Expect(rowCount, "101")
	equal(t, "exempt", relay.Status().Guard.Exempt, "heir")
}

func TestPromotingAStandbyThatIsBehindTheSpool(t *testing.T) {
	w := newWorld(t)
	h, heir := clonedPair(w)
	relay := h.relay
	lower := w.Relay(relay, "--name", "lower")
	away, below, standby := w.Subscriber(relay, "away", quickFlush), w.Subscriber(lower, "below", quickFlush), w.Standby(relay, "standby")
	h.insert(1)
	heir.Await(rowIDs, "1")
	for name, s := range map[string]*harness.Server{"away": away, "below": below} {
		s.Await(rowIDs, "1")
		s.Disable(name)
	}
	heir.Detach()
	ghost := h.insert(2)[0]
	relay.Run("queue", "skip", "away", "--xid", h.insert(3)[0])
	lower.AwaitFed(h.publisher.Flushed())
	h.subscriber.Await(rowIDs, "1,2,3")
	standby.Await(rowIDs, "1,2,3")
	relay.AwaitSlot("standby", "has reported", func(s admin.Slot) bool { return s.LagBytes == 0 })
	h.publisher.Kill()
	contains(t, relay.Try("failover", "ready").Stdout, "refuses the consumers that have some: lower_f1, s")
	heir.Promote()
	heir.Exec("INSERT INTO t VALUES (4); INSERT INTO t SELECT generate_series(100, 200)")

	refused := relay.AwaitSlot("s", "is refused", func(s admin.Slot) bool { return s.State == admin.Forked })
	h.subscriber.AwaitLog(`the consumer of replication slot "s" has transactions that the new primary lacks`)
	contains(t, relay.AwaitSlot("standby", "is named", func(s admin.Slot) bool { return s.Note != "" }).Note, "past the fork")
	relay.Crash()
	for name, s := range map[string]*harness.Server{"away": away, "below": below} {
		s.Exec("ALTER SUBSCRIPTION " + name + " ENABLE")
		s.AwaitEqual(heir)
	}
	equal(t, "skips of lost transactions", xidsOf(relay.Queue("away", "--applied", "--skipped")), "")

	// What was lost can be read, undone on the subscriber, and then that carries on.
	aside := relay.Status().Feeds[1]
	equal(t, "state", aside.State, "set_aside")
	equal(t, "lost transactions", len(relay.Queue(string(aside.Name))), 2)
	contains(t, relay.Run("queue", "show", string(aside.Name), "--xid", ghost, "--sql"), "VALUES ('2', NULL)")
	contains(t, relay.Refused("slot", "pause", string(aside.Name)), "can only be read")
	h.subscriber.Disable("s")
	h.subscriber.Expect(rowIDs, "1,2,3")
	h.subscriber.Exec("DELETE FROM t WHERE id > 1")
	relay.AwaitSlot("s", "is inactive", inactive)
	_, sql, _ := strings.Cut(relay.Run("slot", "rewind", "s", "--to", refused.FlushLSN.String()), "database:")
	h.subscriber.Exec(sql)
	h.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	h.subscriber.AwaitEqual(heir)
	relay.Run("feed", "drop", string(aside.Name))
	relay.AwaitFeeds(1)
}

// TestAnIdlePositionPastTheForkLosesNothing has a client come back with the highest position that it has seen.
func TestAnIdlePositionPastTheForkLosesNothing(t *testing.T) {
	w := newWorld(t)
	h, heir := clonedPair(w, "--upstream-physical", "false")
	h.subscriber.Disable("s")
	h.relay.AwaitSlot("s", "is inactive", inactive)
	heir.Detach()
	h.publisher.Exec("CREATE TABLE unpublished AS SELECT generate_series(1, 20000)")
	client := w.ConnectLogical(h.relay, likeASubscriber(h.relay)).StartChanges("s", 0).ReadTo(h.publisher.Flushed())
	seen := client.Reached()
	client.Report(protocol.StandbyStatus{Flush: seen}, protocol.Horizon{})
	h.publisher.Kill()
	heir.Promote()
	equal(t, "the end of its stream", client.Read(), "complete COPY 0; closed")
	for range 2 {
		end := heir.Insert(1)
		h.relay.Await("follows", func(s admin.Status) bool {
			return s.Feeds[0].EndLSN >= end && s.Feeds[0].EndLSN < seen && !s.Slots[0].Active
		})
		client = w.ConnectLogical(h.relay, likeASubscriber(h.relay)).StartChanges("s", seen).ReadTo(end)
		client.Report(protocol.StandbyStatus{Flush: seen}, protocol.Horizon{})
		equal(t, "changes", client.Kinds(), "BRIC")
		client.Close()
	}
	h.relay.AwaitFeeds(1)
}

// likeASubscriber returns the settings with which a client has the key of the relay's first feed.
func likeASubscriber(relay *harness.Relay) string {
	options := ""
	for name, value := range relay.Status().Feeds[0].Settings {
		options += fmt.Sprintf("-c %s=%s ", name, value)
	}
	return "options='" + options + "'"
}

func TestTwoPrimariesStopAcknowledgements(t *testing.T) {
	h, heir := clonedPair(newWorld(t))
	relay, publisher := h.relay, h.publisher
	h.insert(1)
	heir.Await(rowIDs, "1")
	heir.Promote()
	contains(t, relay.AwaitState("halted").Upstream.Problem.Message, "more than one primary", harness.Address(heir), harness.Address(publisher))
	publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	acknowledged := publisher.Exec("SELECT max(coalesce(confirmed_flush_lsn, restart_lsn)) FROM pg_replication_slots")
	publisher.Exec("INSERT INTO t VALUES (2)")
	heir.Exec("INSERT INTO t VALUES (3)")
	relay.Crash()
	relay.AwaitState("halted")
	publisher.Expect("SELECT max(coalesce(confirmed_flush_lsn, restart_lsn)) FROM pg_replication_slots", acknowledged)
	equal(t, "ready", relay.Readiness().Ready, false)

	publisher.Kill()
	h.subscriber.Await(rowIDs, "1,3")
}

func TestAHungPrimaryIsLeftForAPromotedStandby(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_keep_size = 1GB")
	link, heir := w.Link(primary), w.Reserve()
	relay := w.NewRelay(link, "--upstream-timeout", "1h")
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

func TestTheGuardWaitsForAnyOrAll(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("SELECT pg_create_physical_replication_slot('direct', true), pg_create_logical_replication_slot('s', 'pgoutput')")
	relay := w.Relay(publisher, "--failover-wait-for", "direct,relayed,missing", "--failover-wait-for-any", "2")
	relay.Run("slot", "create", "relayed")
	start := segment.Floor(publisher.Flushed())
	standbys := map[string]*harness.Client{
		"direct": w.Connect(publisher).Start("SLOT direct PHYSICAL %s", start), "relayed": w.Connect(relay).Start("SLOT relayed PHYSICAL %s", start),
	}
	flush := func(slot string, lsn protocol.LSN) {
		standbys[slot].Report(protocol.StandbyStatus{Write: lsn, Flush: lsn, Apply: lsn}, protocol.Horizon{})
	}
	client := w.ConnectLogical(relay).StartChanges("s", 0)
	publisher.Insert(1)
	relay.AwaitFed(publisher.Insert(1))
	queue := relay.Queue("s")
	// expect shows what has passed once the guard stands at a position.
	expect := func(safe, reached protocol.LSN, kinds string) {
		t.Helper()
		relay.Await(fmt.Sprint("the guard is at ", safe), func(s admin.Status) bool { return s.Guard.SafeLSN == safe })
		client.ReadTo(reached).Report(protocol.StandbyStatus{}, protocol.Horizon{})
		equal(t, "changes", client.Kinds(), kinds)
		equal(t, "keepalive", client.Reached(), reached)
		publisher.Expect(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn <= '%s'", reached)), "t")
	}
	flush("direct", queue[1].EndLSN)
	flush("relayed", queue[0].EndLSN-1) // It has only a part of the commit record.
	expect(queue[0].EndLSN-1, queue[0].CommitLSN, "")
	flush("relayed", queue[0].EndLSN)
	expect(queue[0].EndLSN, queue[0].EndLSN, "BRIC")
	contains(t, relay.Status().Guard.Problem, `"missing"`)

	// The primary does not wait for the guard to shut down.
	standbys["direct"].Close()
	publisher.Stop()
	flush("relayed", queue[1].EndLSN)
	client.ReadTo(queue[1].EndLSN)
	equal(t, "changes", client.Kinds(), "BRICBIC")
}

func TestSynchronizedStandbySlotsGuardFeedsToo(t *testing.T) {
	if site.Version < 17 {
		t.Skip("this version has no synchronized_standby_slots")
	}
	w := newWorld(t)
	publisher := w.Publisher("synchronized_standby_slots = 'walrelay'")
	relay := w.Relay(publisher)
	standby, subscriber := w.Standby(relay, "standby"), w.Subscriber(relay, "s")
	relay.AwaitSlot("s", "taken over", owned)
	standby.Detach()
	end := publisher.Insert(1)
	relay.AwaitDurable(end)
	publisher.Await("SELECT wait_event FROM pg_stat_activity WHERE application_name = 'walrelay_f1'", "WaitForStandbyConfirmation")
	subscriber.Expect(rowCount, "0")
	standby.Follow(relay)
	subscriber.Await(rowCount, "1")
}

func TestAFeedOnAStandbyOutlivesItsPromotion(t *testing.T) {
	if site.Version < 16 {
		t.Skip("this version cannot decode on a standby")
	}
	w := newWorld(t)
	publisher := w.Publisher()
	standby := w.Standby(publisher, "standby", "hot_standby_feedback = on")
	creating := w.ConnectLogical(standby)
	creating.Send(&pgproto3.Query{String: "CREATE_REPLICATION_SLOT s LOGICAL pgoutput"})
	w.Until("the slot is created", func() bool {
		publisher.Exec("SELECT pg_log_standby_snapshot()")
		return standby.Exec(harness.SlotQuery("s", "NOT active")) == "t"
	})
	// Without WAL it learns of the promotion only at its next look, so the feed streams on across it.
	relay := w.NewRelay(standby, "--upstream-physical", "false")
	relay.Start()
	subscriber := w.Subscriber(relay, "s", onExistingSlot)
	relay.AwaitSlot("s", "taken over", owned)
	publisher.Insert(1)
	subscriber.Await(rowCount, "1")
	standby.Promote()
	standby.Insert(1)
	subscriber.Await(rowCount, "2")
	relay.Stop()
	relay.Start()
	standby.Insert(1)
	subscriber.AwaitEqual(standby)
	relay.AwaitFeeds(1)
}
