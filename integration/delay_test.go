package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	rowCount = "SELECT count(*) FROM t"
	rowIDs   = "SELECT string_agg(id::text, ',' ORDER BY id) FROM t"
	// quickFlush has a subscriber confirm its commits soon.
	quickFlush = "synchronous_commit = local"
)

// hub is a publisher, a relay, and a subscriber with the slot s.
type hub struct {
	*harness.World
	publisher, subscriber *harness.Server
	relay                 *harness.Relay
}

func newHub(t *testing.T) hub { return hubIn(newWorld(t)) }

func hubIn(w *harness.World, flags ...string) hub {
	h := hub{World: w, publisher: w.Publisher()}
	h.relay = w.Relay(h.publisher, flags...)
	h.subscriber = w.Subscriber(h.relay, "s", quickFlush)
	h.relay.AwaitSlot("s", "taken over", owned)
	return h
}

// commit runs a transaction, waits until it is spooled, and returns its ID.
func (h hub) commit(format string, args ...any) string {
	xid := h.publisher.Commit(fmt.Sprintf(format, args...))
	h.relay.AwaitFed(h.publisher.Flushed())
	return xid
}

// insert adds each row in a transaction of its own, and returns their IDs.
func (h hub) insert(ids ...int) (xids []string) {
	for _, id := range ids {
		xids = append(xids, h.commit("INSERT INTO t VALUES (%d)", id))
	}
	return xids
}

func xidsOf(transactions []admin.Transaction) string {
	var xids []string
	for _, t := range transactions {
		xids = append(xids, fmt.Sprint(t.XID))
	}
	return strings.Join(xids, ",")
}

func actionsOf(entries []admin.AuditEntry) (actions string) {
	for _, e := range entries {
		actions += " " + e.Action
	}
	return strings.TrimSpace(actions)
}

// TestRescueFromABadDelete undoes a DELETE and skips both it and its undo, with a crash after each command.
func TestRescueFromABadDelete(t *testing.T) {
	h := newHub(t)
	relay, publisher, delayed := h.relay, h.publisher, h.subscriber
	relay.Run("slot", "set", "s", "--delay", "1h")
	relay.Crash()
	h.commit("INSERT INTO t (v) SELECT i FROM generate_series(1, 5000) i")
	h.commit("DELETE FROM t WHERE id = 1")
	h.commit("DELETE FROM t")
	h.commit("INSERT INTO t (v) VALUES ('later')")
	delayed.Expect(rowCount, "0")

	found := relay.Queue("s", "--op", "delete", "--min-rows", "1000", "--since", "15min ago")
	equal(t, "candidates", len(found), 1)
	bad := fmt.Sprint(found[0].XID)
	relay.Run("queue", "stop-before", "s", "--xid", bad, "--catch-up")
	delayed.Expect(rowCount, "4999")
	relay.Crash()
	relay.AwaitGate("s", "stopped", bad)
	script := relay.Run("queue", "undo", "s", "--xid", bad, "--from", delayed.SuperConninfo())
	repair := strings.TrimSpace(publisher.Psql(strings.TrimSuffix(script, "COMMIT;\n") + "SELECT txid_current(); COMMIT"))
	contains(t, relay.Run("queue", "skip", "s", "--xid", bad+","+repair, "--reason", "DELETE without WHERE"),
		"delete 4999 public.t", "insert 4999 public.t")
	relay.Crash()
	relay.AwaitGate("s", "stopped", bad)
	contains(t, relay.Run("slot", "resume", "s"), "which is skipped")
	relay.Crash()

	relay.AwaitGate("s", "delayed", bad)
	h.commit("INSERT INTO t (v) VALUES ('last')")
	relay.Run("slot", "set", "s", "--delay", "1ms") // An hour passes.
	delayed.AwaitEqual(publisher)
	delayed.Expect(rowCount, "5001")

	log := harness.Decode[[]admin.AuditEntry](relay, "audit", "s")
	equal(t, "actions", actionsOf(log), "set stop-before stop skip resume set")
	contains(t, fmt.Sprintf("%+v", log[3]), " (pid ", "transaction "+bad, "transaction "+repair, "DELETE without WHERE")
	equal(t, "who stopped it", log[2].Who, "walrelay")
	equal(t, "since",
		actionsOf(harness.Decode[[]admin.AuditEntry](relay, "audit", "--since", log[4].Time.Format(time.RFC3339Nano))),
		"resume set")
	equal(t, "another slot's", relay.Run("audit", "other"), "no entries\n")
}

func TestDelayedAndLiveSubscribersShareAFeed(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("wal_sender_timeout = 2s")
	relay := w.Relay(publisher, "--config", w.File("relay.toml", "[[slot]]\nname = 'late_*'\ndelay = '2w'"))
	h := hub{World: w, publisher: publisher, relay: relay, subscriber: w.Primary("wal_receiver_timeout = 2s")}
	h.subscriber.Subscribe(relay, "late_1", "p", quickFlush)
	live := w.Subscriber(relay, "live")
	relay.AwaitSlot("live", "taken over", owned)
	feed := relay.AwaitFeeds(1)[0]
	worker := h.subscriber.Exec("SELECT pid FROM pg_stat_subscription")

	xids := h.insert(1, 2)
	end := publisher.Flushed()
	live.Await(rowIDs, "1,2")
	publisher.Await(harness.SlotQuery(string(feed.Name), fmt.Sprintf("confirmed_flush_lsn >= '%s'", end)), "t")
	publisher.Await(fmt.Sprintf("SELECT bool_and(replay_lsn >= '%s') FROM pg_stat_replication", end), "t")
	relay.AwaitGate("late_1", "delayed", xids[0])

	// The subscriber's connection outlasts both sides' timeouts, and nothing is confirmed that the subscriber lacks.
	since := h.subscriber.Exec("SELECT now()")
	h.subscriber.Await(fmt.Sprintf("SELECT last_msg_receipt_time > '%s'::timestamptz + '3s' FROM pg_stat_subscription",
		since), "t")
	h.subscriber.Expect("SELECT pid FROM pg_stat_subscription", worker)
	h.subscriber.Expect(rowCount, "0")
	slot := relay.AwaitGate("late_1", "delayed", xids[0])
	first := relay.Queue("late_1")[0]
	equal(t, "release", first.ReleaseTime.Sub(first.CommitTime).Round(time.Hour), 14*24*time.Hour)
	if slot.LagBytes != 0 || slot.Lag != 0 || slot.DelayedBytes == 0 {
		t.Errorf("the lag is not net of the delay: %+v", slot.Progress)
	}
	contains(t, relay.Run("status"), "delayed 14d", "transaction "+xids[0])

	// What is overdue is lag again.
	relay.Run("slot", "pause", "late_1")
	relay.Run("slot", "set", "late_1", "--delay", "1s")
	relay.AwaitSlot("late_1", "lags", func(s admin.Slot) bool { return s.LagBytes >= end.Since(s.FlushLSN) && s.Lag > 0 })
	relay.Run("slot", "resume", "late_1")
	h.subscriber.Await(rowIDs, "1,2")
	contains(t, relay.Run("slot", "set", "late_1", "--delay", "default"), "14d")
	relay.AwaitGate("late_1", "delayed", h.insert(3)[0])
	h.subscriber.Expect("SELECT pid FROM pg_stat_subscription", worker)
}

// TestDelayIsNeverEarly checks that a delay counts from when a transaction was spooled, not from its origin's
// commit time, and not from when a large transaction began to arrive.
func TestDelayIsNeverEarly(t *testing.T) {
	const delay = 300 * time.Millisecond
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("SELECT pg_replication_origin_create('elsewhere')")
	relay := w.Relay(publisher)
	client := w.ConnectLogical(relay)
	client.Run("CREATE_REPLICATION_SLOT s LOGICAL pgoutput NOEXPORT_SNAPSHOT")
	contains(t, relay.Try("slot", "set", "s", "--delay", delay.String()).Stderr, "still on the upstream")
	relay.Crash()
	client = w.ConnectLogical(relay).StartChanges("s", 0, "messages 'true'")

	for _, sql := range []string{
		"INSERT INTO t (v) VALUES ('small')",
		"INSERT INTO t (v) SELECT generate_series(1, 20000)",
		"SELECT pg_logical_emit_message(false, 'note', 'alone'); SELECT pg_switch_wal()",
		"SELECT pg_replication_origin_session_setup('elsewhere'), pg_replication_origin_xact_setup('0/1', '2001-01-01'); " +
			"INSERT INTO t (v) VALUES ('old')",
	} {
		before := time.Now()
		publisher.Exec(sql)
		client.Changes = nil
		client.ReadUntil(func() bool { return strings.ContainsAny(client.Kinds(), "IM") })
		arrived := time.Now()
		all := relay.Queue("s")
		last := all[len(all)-1]
		if arrived.Sub(before) < delay || arrived.Before(last.ReleaseTime) {
			t.Errorf("%s arrived after %s, and %s before its release", sql, arrived.Sub(before), last.ReleaseTime.Sub(arrived))
		}
		for _, keepalive := range client.Keepalives {
			if keepalive.Sent > last.CommitLSN {
				t.Errorf("a keepalive at %s passed %s", keepalive.Sent, last.CommitLSN)
			}
		}
		client.ReadTo(last.EndLSN)
	}
}

func TestStuckAndDelayedSubscribersDoNotBlockShutdown(t *testing.T) {
	for _, ack := range []string{"spool", "downstream"} {
		t.Run(ack, func(t *testing.T) {
			w := newWorld(t)
			// Without a timeout, a walsender that waited for either would wait for ever.
			publisher := w.Publisher("wal_sender_timeout = 0")
			relay := w.Relay(publisher, "--upstream-ack", ack, "--upstream-timeout", "2s")
			blocked, delayed := w.Subscriber(relay, "blocked"), w.Subscriber(relay, "delayed")
			relay.Run("slot", "set", "delayed", "--delay", "1h")
			lock := blocked.Session()
			_, err := lock.Try("BEGIN; LOCK t")
			w.Must(err)
			relay.AwaitFed(publisher.Insert(50_000))
			blocked.Await("SELECT count(*) FROM pg_locks WHERE NOT granted", "1")
			want := publisher.Exec(harness.Digest)

			publisher.Stop()
			delayed.Expect(rowCount, "0")
			_, err = lock.Try("COMMIT")
			w.Must(err)
			relay.Run("slot", "set", "delayed", "--delay", "0")
			blocked.Await(harness.Digest, want)
			delayed.Await(harness.Digest, want)
		})
	}
}

func TestTableSyncConvergesBehindADelay(t *testing.T) {
	h := newHub(t)
	both("CREATE TABLE u (id int PRIMARY KEY); CREATE TABLE v (id int PRIMARY KEY)", h.publisher, h.subscriber)
	h.relay.Run("slot", "set", "s", "--delay", "1h")
	first := h.insert(1)[0]
	h.commit("ALTER PUBLICATION p ADD TABLE u; CREATE PUBLICATION q FOR TABLE v")
	h.commit("INSERT INTO u VALUES (1); INSERT INTO v VALUES (1)")
	h.subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION p, q")

	// The copies are current, and not ready until the delayed stream has passed them.
	h.subscriber.Await("SELECT string_agg(srsubstate::text, '' ORDER BY srrelid::regclass::text) FROM pg_subscription_rel",
		"rss")
	h.subscriber.Expect("SELECT (SELECT count(*) FROM t), (SELECT count(*) FROM u), (SELECT count(*) FROM v)", "0|1|1")
	last := h.commit("INSERT INTO t VALUES (2); INSERT INTO u VALUES (2); INSERT INTO v VALUES (2)")
	h.relay.AwaitGate("s", "delayed", first)
	queue := h.relay.Queue("s")
	equal(t, "transactions on both feeds", len(queue), 3)
	equal(t, "the last", fmt.Sprint(queue[2].XID, queue[2].Tables), last+" [public.t public.u public.v]")

	h.relay.Run("slot", "set", "s", "--delay", "200ms")
	h.subscriber.AwaitCopied()
	h.subscriber.AwaitSame(h.publisher, "t", "u", "v")
}

func TestAGateIsNeverBypassed(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, "--config", w.File("relay.toml", "[[slot]]\nname = 'late*'\ndelay = '1h'"))
	publisher.Exec("SELECT pg_create_logical_replication_slot('late_two_phase', 'test_decoding', false, true), " +
		"pg_create_logical_replication_slot('late', 'pgoutput'), " +
		"pg_create_logical_replication_slot('plain', 'test_decoding', false, true)")
	const start = "START_REPLICATION SLOT %s LOGICAL 0/0 (proto_version '1', publication_names 'p')"
	client := w.ConnectLogical(relay)
	equal(t, "a slot that only a tunnel could serve", client.Run(start, "late_two_phase"), "ERROR 55000; ready")
	equal(t, "a missing one", client.Run(start, "late_missing"), "ERROR 42704; ready")
	client.Start("SLOT plain LOGICAL 0/0")
	contains(t, relay.Refused("slot", "pause", "plain"), "tunnelled")
	relay.Run("slot", "create", "physical")
	contains(t, relay.Refused("slot", "set", "physical", "--delay", "1h"), "recovery_min_apply_delay")
	contains(t, relay.Refused("queue", "list", "missing"), "does not exist")

	// A relay further down leaves the slot where its gate is.
	w.ConnectLogical(relay).StartChanges("late", 0).Close()
	relay.AwaitSlot("late", "taken over", func(s admin.Slot) bool { return owned(s) && inactive(s) })
	lower := w.Relay(relay, "--name", "lower")
	xid := publisher.Commit("INSERT INTO t VALUES (1)")
	client = w.ConnectLogical(lower).StartChanges("late", 0)
	relay.AwaitSlot("late", "waits", func(s admin.Slot) bool {
		return s.Gate.Next != nil && fmt.Sprint(s.Gate.Next.XID) == xid
	})
	equal(t, "feeds below", len(lower.Status().Feeds), 0)
	contains(t, relay.Refused("slot", "release", "late"), "delayed")
	relay.Run("slot", "set", "late", "--delay", "0")
	client.ReadUntil(func() bool { return strings.Contains(client.Kinds(), "I") })
}

func TestAMergeDoesNotRestartADelay(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("SELECT pg_create_logical_replication_slot('lagging', 'pgoutput')")
	publisher.Insert(1)
	h := hub{World: w, publisher: publisher, relay: w.Relay(publisher)}
	h.subscriber = w.Subscriber(h.relay, "s", quickFlush)
	h.relay.Run("slot", "set", "s", "--delay", "1h")
	xid := h.insert(10)[0]
	release := h.relay.Queue("s")[0].ReleaseTime
	w.Until("it has waited a while", func() bool { return time.Until(release) < time.Hour-500*time.Millisecond })

	// The lagging slot's feed has more history, and would take the other's place.
	w.Subscriber(h.relay, "lagging", onExistingSlot, quickFlush).AwaitEqual(publisher)
	h.relay.AwaitFeeds(1)
	equal(t, "release", h.relay.AwaitGate("s", "delayed", xid).Gate.Next.ReleaseTime.UnixMicro(), release.UnixMicro())
}
