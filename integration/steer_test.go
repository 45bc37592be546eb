package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func TestPauseStepAndStopPoints(t *testing.T) {
	h := newHub(t)
	relay, subscriber := h.relay, h.subscriber
	at := func(state, xid, rows string) {
		t.Helper()
		relay.AwaitGate("s", state, xid)
		subscriber.Expect(rowIDs, rows)
	}
	relay.Run("slot", "pause", "s")
	contains(t, relay.Refused("queue", "step", "s"), "no transaction is waiting")
	x := h.insert(0, 1, 2, 3, 4, 5, 6)
	relay.Crash()
	at("paused", x[0], "")
	contains(t, relay.Refused("queue", "step", "s", "--xid", x[1]), "is not the next")
	contains(t, relay.Run("queue", "step", "s"), "transaction "+x[0], "insert 1 public.t")
	relay.Crash()
	at("paused", x[1], "0")

	// Ending a pause leaves the stop point, and a step from there lets just one through.
	queue := relay.Queue("s")
	relay.Run("queue", "stop-before", "s", "--lsn", (queue[1].CommitLSN - 1).String())
	contains(t, relay.Try("slot", "resume", "s").Stderr, "still stops before transaction "+x[2])
	at("stopped", x[2], "0,1")
	relay.Run("queue", "step", "s", "--xid", x[2])
	at("paused", x[3], "0,1,2")
	relay.Run("queue", "stop-before", "s", "--time", queue[4].CommitTime.Format(time.RFC3339Nano))
	relay.Crash()
	relay.Run("slot", "resume", "s")
	at("stopped", x[5], "0,1,2,3,4")
	contains(t, relay.Run("status"), "stopped before transaction "+x[5])
	for _, flags := range [][]string{
		{"--xid", x[4]}, {"--lsn", queue[0].CommitLSN.String()}, {"--time", queue[0].CommitTime.Format(time.RFC3339Nano)},
		{"--time", "1h ago"},
	} {
		contains(t, relay.Refused(append([]string{"queue", "stop-before", "s"}, flags...)...), "the consumer has already")
	}
	contains(t, relay.Refused("queue", "stop-before", "s", "--xid", "999999"), "is not in the queue")

	// Stop points ahead of the spool: a running transaction, a time, and an LSN.
	writer := h.publisher.Session()
	running, err := writer.Try("BEGIN; INSERT INTO t VALUES (8); SELECT pg_current_xact_id()")
	h.Must(err)
	contains(t, relay.Refused("queue", "skip", "s", "--xid", running), "has not committed yet")
	relay.Run("queue", "stop-before", "s", "--xid", running)
	nested, err := writer.Try("SAVEPOINT s; UPDATE t SET v = '' WHERE id = 8; SELECT xmin FROM t WHERE id = 8")
	h.Must(err)
	contains(t, relay.Refused("queue", "stop-before", "s", "--xid", nested), "subtransaction")
	h.insert(7)
	_, err = writer.Try("COMMIT")
	h.Must(err)
	at("stopped", running, "0,1,2,3,4,5,6,7")
	relay.Run("queue", "stop-before", "s", "--time", "now")
	at("stopped", h.insert(9)[0], "0,1,2,3,4,5,6,7,8")
	relay.Run("queue", "stop-before", "s", "--lsn", (h.publisher.Flushed() + 100_000).String())
	h.insert(10)
	at("stopped", h.commit("INSERT INTO t SELECT generate_series(100, 5000)"), "0,1,2,3,4,5,6,7,8,9,10")
	relay.Run("slot", "resume", "s")
	subscriber.AwaitEqual(h.publisher)
	relay.AwaitSlot("s", "has no gate", func(s admin.Slot) bool { return s.Gate == nil })
}

func TestSkipsOfTransactionsTablesAndRows(t *testing.T) {
	h := newHub(t)
	relay, publisher, subscriber := h.relay, h.publisher, h.subscriber
	other := h.Primary()
	both(`CREATE TABLE u (id int PRIMARY KEY); CREATE SCHEMA o; CREATE TABLE o.u (id int PRIMARY KEY)`,
		publisher, subscriber, other)
	publisher.Exec("ALTER PUBLICATION p ADD TABLE u, o.u")
	subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
	subscriber.AwaitCopied()
	other.Subscribe(relay, "other", "p")
	applied := h.insert(0)[0]
	subscriber.Await(rowIDs, "0")
	contains(t, relay.Refused("queue", "skip", "s", "--xid", applied), "the consumer has already applied it")

	relay.Run("slot", "pause", "s")
	x := h.insert(1, 2, 3, 4, 5, 6, 7)
	mixed := h.commit("INSERT INTO t VALUES (10); INSERT INTO u VALUES (1); INSERT INTO o.u VALUES (1); " +
		"INSERT INTO t VALUES (11)")
	rows := h.commit("INSERT INTO t VALUES (20, repeat('x', 3000000)), (21, repeat('y', 3000000)), (22, 'z'), (23, 'z')")
	truncate := h.commit("TRUNCATE u, o.u CASCADE")
	queue := relay.Queue("s")
	skip := func(flags ...string) []string { return append([]string{"queue", "skip", "s"}, flags...) }

	contains(t, relay.Run(skip("--xid", x[0], "--dry-run")...), "would skip transaction "+x[0])
	for want, flags := range map[string][]string{
		"already applied":           {"--xid", x[0] + "," + applied},
		"is not in the queue":       {"--xid", x[0] + ",999999"},
		"The next is transaction":   {"--lsn", (queue[0].CommitLSN - 1).String()},
		"does not change the table": {"--xid", x[0], "--table", "u"},
		"can be public.u or o.u":    {"--xid", mixed, "--table", "u"},
		"lacks a row":               {"--xid", rows, "--row", "4,5"},
		"within one transaction":    {"--xid", rows, "--xid", mixed, "--row", "1"},
	} {
		contains(t, relay.Refused(skip(flags...)...), want)
	}
	equal(t, "skips after refusals and a dry run", xidsOf(relay.Queue("s", "--skipped")), "")

	relay.Run(skip("--xid", x[1], "--lsn", queue[2].CommitLSN.String())...)
	relay.Run(skip("--xid", x[4], "--through", queue[6].CommitLSN.String())...)
	relay.Run(skip("--xid", mixed, "--table", "t")...)
	relay.Run(skip("--xid", rows, "--row", "1,3", "--row", "4")...)
	relay.Run(skip("--xid", truncate, "--table", "o.u")...)
	relay.Run("queue", "unskip", "s", "--xid", x[5])
	relay.Run("queue", "unskip", "s", "--xid", rows, "--row", "4")
	contains(t, relay.Refused("queue", "unskip", "s", "--xid", x[0]), "no such skip")
	contains(t, relay.Refused("queue", "unskip", "s", "--xid", x[1], "--row", "1"), "skipped whole")
	relay.Crash()
	equal(t, "skips", xidsOf(relay.Queue("s", "--skipped")),
		strings.Join([]string{x[1], x[2], x[4], x[6], mixed, rows, truncate}, ","))
	contains(t, relay.Refused("slot", "release", "s"), "skips")

	// The crash may have lost the slot's last position, until the subscriber tells it again.
	h.Until("the queue begins where it did", func() bool { return xidsOf(relay.Queue("s", "--limit", "1")) == x[0] })
	relay.Run("queue", "step", "s")
	contains(t, relay.Run("queue", "step", "s"), "transaction "+x[3])
	relay.AwaitGate("s", "paused", x[4])
	relay.Run("slot", "resume", "s")
	h.insert(30)
	subscriber.Await(rowIDs, "0,1,4,6,21,23,30")
	subscriber.Expect(
		"SELECT (SELECT count(*) FROM u), (SELECT count(*) FROM o.u), (SELECT length(v) FROM t WHERE id = 21)", "0|1|3000000")
	contains(t, relay.Refused("queue", "unskip", "s", "--xid", x[1]), "the slot has passed it")

	// The spool, and so every other slot, has it all.
	other.AwaitSame(publisher, "t", "u", "o.u")
	equal(t, "rows in the spool", len(harness.Decode[[]admin.Row](relay, "queue", "show", "s", "--xid", mixed)), 4)
	equal(t, "actions", actionsOf(harness.Decode[[]admin.AuditEntry](relay, "audit")),
		"pause skip skip skip skip skip unskip unskip step step resume")
}

func TestAPoisonTransactionIsPointedOutAndSkipped(t *testing.T) {
	h := newHub(t)
	h.subscriber.Exec("INSERT INTO t VALUES (3)")
	h.relay.Run("slot", "pause", "s")
	h.insert(1)
	h.publisher.Exec("CREATE TABLE unpublished AS SELECT 1")
	poison := h.commit("INSERT INTO t VALUES (2), (3)")
	h.insert(4)
	h.relay.Run("slot", "resume", "s")

	slot := h.relay.AwaitSlot("s", "points to it", func(s admin.Slot) bool { return s.Resent != nil })
	if fmt.Sprint(slot.Resent.XID) != poison || slot.Resent.Times < 3 {
		t.Errorf("got %+v, want transaction %s", slot.Resent, poison)
	}
	contains(t, h.relay.Run("status"), "transaction "+poison, "has been resent")
	contains(t, h.relay.Run("queue", "show", "s"), "transaction "+poison, "[sent]")
	contains(t, h.relay.Try("queue", "skip", "s", "--xid", poison, "--row", "2").Stderr, "was sent before")
	h.subscriber.Await(rowIDs, "1,2,3,4")
	h.relay.AwaitSlot("s", "is over it", func(s admin.Slot) bool { return s.Resent == nil })

	// A transaction that the consumer has in hand may yet be applied, so it cannot be reported as skipped.
	lock := h.subscriber.Session()
	_, err := lock.Try("BEGIN; LOCK t")
	h.Must(err)
	blocked := h.insert(5)[0]
	h.subscriber.Await("SELECT count(*) FROM pg_locks WHERE NOT granted", "1")
	contains(t, h.relay.Refused("queue", "skip", "s", "--xid", blocked), "may be applying it")
	h.relay.Crash()
	contains(t, h.relay.Try("queue", "skip", "s", "--xid", blocked, "--dry-run").Stderr, "may have been")
	h.relay.Run("queue", "stop-before", "s", "--xid", blocked)
	_, err = lock.Try("COMMIT")
	h.Must(err)
	h.relay.AwaitSlot("s", "has applied it", func(s admin.Slot) bool { return s.FlushLSN > s.Gate.Stop.CommitLSN })
	contains(t, h.relay.Refused("queue", "stop-before", "s", "--xid", blocked, "--catch-up"), "already applied")
}

func TestHoldRules(t *testing.T) {
	w := newWorld(t)
	h := hubIn(w, "--config", w.File("relay.toml", `[[slot]]
		name = "s"
		hold = [{ op = "delete", table = "t", min_rows = 5000 }, { op = "truncate" }]`))
	relay, subscriber := h.relay, h.subscriber
	h.commit("INSERT INTO t SELECT generate_series(1, 30000)")
	h.commit("DELETE FROM t WHERE id < 5000")
	bad := h.commit("DELETE FROM t WHERE id < 10000")
	approved := h.commit("DELETE FROM t WHERE id BETWEEN 10000 AND 14999")
	stepped := h.commit("DELETE FROM t WHERE id BETWEEN 15000 AND 19999")
	after := h.insert(1)[0]
	trimmed, blind := h.commit("DELETE FROM t WHERE id BETWEEN 20000 AND 24999"), h.commit("TRUNCATE t")
	held := func(xid, rows string) {
		t.Helper()
		relay.AwaitGate("s", "held", xid)
		subscriber.Expect(rowCount, rows)
	}
	held(bad, "25001")
	contains(t, relay.Log(), "a slot is held", "transaction "+bad)
	relay.Crash()
	contains(t, relay.Run("status"), "held before transaction "+bad, `{ op = "delete", table = "t", min_rows = 5000 }`)
	equal(t, "marks", strings.Count(relay.Run("queue", "list", "s"), "[hold]"), 5)

	// Neither the end of a pause nor a skip lifts the hold.
	relay.Run("slot", "pause", "s")
	relay.Run("slot", "resume", "s")
	contains(t, relay.Try("queue", "skip", "s", "--xid", bad).Stderr, "stays held")
	relay.Run("queue", "skip", "s", "--xid", trimmed, "--row", "1")
	held(bad, "25001")
	relay.Run("slot", "resume", "s")
	held(approved, "25001")
	subscriber.Disable("s")
	contains(t, relay.Run("slot", "resume", "s"), "which is not skipped")
	relay.Crash()
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	held(stepped, "20001")
	relay.Run("queue", "step", "s")
	relay.AwaitGate("s", "paused", after)
	relay.Run("queue", "step", "s")
	relay.Run("queue", "step", "s") // What its skip leaves is too little for the rule.
	contains(t, relay.Refused("queue", "step", "s"), "transaction "+blind, "matches the hold rule")
	relay.Run("slot", "resume", "s")
	held(blind, "10003")
	equal(t, "holds in the audit log",
		strings.Count(actionsOf(harness.Decode[[]admin.AuditEntry](relay, "audit")), "hold"), 4)
}

// TestRowNumbersDoNotOutliveTheirFeed moves a slot to a feed in which the same number is another row.
func TestRowNumbersDoNotOutliveTheirFeed(t *testing.T) {
	h := hubIn(newWorld(t), unshared)
	other := h.Primary()
	both("CREATE TABLE u (id int PRIMARY KEY)", h.publisher, h.subscriber, other)
	h.publisher.Exec("CREATE PUBLICATION q FOR TABLE u")
	other.Subscribe(h.relay, "other", "p, q")
	h.insert(0)
	h.relay.AwaitSlot("s", "is past the other feed's start", func(s admin.Slot) bool { return s.LagBytes == 0 })
	h.relay.Run("slot", "pause", "s")
	xid := h.commit("INSERT INTO u VALUES (1); INSERT INTO t VALUES (1), (2)")
	h.relay.Run("queue", "skip", "s", "--xid", xid, "--row", "2")
	h.subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION p, q WITH (refresh = false)")
	h.relay.Await("one feed serves both", func(s admin.Status) bool { return s.Slots[0].Feed == s.Slots[1].Feed })
	contains(t, h.relay.Refused("queue", "step", "s"), "no longer applies")
	lacks(t, h.relay.Run("queue", "show", "s"), "skipped")
	h.relay.Run("slot", "resume", "s")

	contains(t, h.relay.AwaitGate("s", "held", xid).Gate.Hold.Cause, "no longer applies")
	h.relay.Run("queue", "skip", "s", "--xid", xid, "--row", "3")
	h.relay.Run("slot", "resume", "s")
	h.subscriber.Await(rowIDs, "0,1")
}

func TestAHoldDuringAReleaseCanBeLifted(t *testing.T) {
	w := newWorld(t)
	h := hubIn(w, noMargin, "--config", w.File("relay.toml", "[[slot]]\nname = 's'\nhold = [{ op = 'truncate' }]"))
	h.subscriber.Disable("s")
	h.relay.AwaitSlot("s", "is inactive", inactive)
	h.insert(1)
	xid := h.commit("TRUNCATE t")
	advance := fmt.Sprintf("SELECT pg_replication_slot_advance('s', '%s')", h.publisher.Flushed())
	acknowledged := fmt.Sprintf("confirmed_flush_lsn >= '%s'", h.publisher.Flushed())
	h.publisher.Await(harness.SlotQuery("walrelay_f1", acknowledged), "t")
	_, err := adminclient.New(h.relay.Dir).ReleaseSlot(t.Context(), "s")
	w.Must(err)
	h.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	h.relay.AwaitGate("s", "held", xid)

	h.subscriber.Disable("s")
	h.relay.AwaitSlot("s", "is inactive", inactive)
	_, err = w.Login(h.relay).Try(advance)
	contains(t, fmt.Sprint(err), "past its pause, hold or stop point")
	h.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	h.relay.Run("queue", "skip", "s", "--xid", xid)
	h.relay.Run("slot", "resume", "s")
	h.relay.Run("slot", "release", "s")
	h.publisher.Exec("INSERT INTO t VALUES (2)")
	h.subscriber.Await(rowIDs, "1,2")
}
