package integration

import (
	"encoding/binary"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	smallWorkMem = "logical_decoding_work_mem = 64kB"
	manyRows     = "INSERT INTO t (v) SELECT md5(random()::text) FROM generate_series(1, 3000)"
	// applying counts the subscriber's workers that are within a transaction.
	applying = "SELECT count(*) FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND backend_type LIKE 'logical%'"
	// feedSender finds the walsender of a relay's first feed.
	feedSender = "FROM pg_stat_replication r JOIN pg_stat_activity USING (pid) WHERE r.application_name = 'walrelay_f1'"
)

func needsVersion(t *testing.T, major int) {
	t.Helper()
	if site.Version < major {
		t.Skipf("this takes PostgreSQL %d or later", major)
	}
}

func startStreamed(w *harness.World, e harness.Endpoint, slot string) *harness.Client {
	return w.ConnectLogical(e).
		Start("SLOT %s LOGICAL 0/0 (proto_version '2', publication_names 'p', streaming 'on')", slot)
}

func run(w *harness.World, session *harness.Session, statements ...string) {
	for _, sql := range statements {
		_, err := session.Try(sql)
		w.Must(err)
	}
}

// asApplied returns what a client makes of a stream: each streamed transaction at its commit, without what was rolled
// back. It also returns how many of those there were.
func asApplied(changes []protocol.XLogData) (whole []protocol.XLogData, streamed int) {
	be, open := binary.BigEndian, map[uint32][]protocol.XLogData{}
	var current uint32
	for _, m := range changes {
		switch kind := m.Data[0]; {
		case kind == 'S':
			current = be.Uint32(m.Data[1:])
		case kind == 'E':
			current = 0
		case kind == 'A':
			xid, sub := be.Uint32(m.Data[1:]), be.Uint32(m.Data[5:])
			open[xid] = slices.DeleteFunc(open[xid], func(m protocol.XLogData) bool {
				return sub == xid || be.Uint32(m.Data[1:]) == sub
			})
		case kind == 'c':
			messages := open[be.Uint32(m.Data[1:])]
			first := slices.IndexFunc(messages, func(m protocol.XLogData) bool { return m.Start != 0 })
			if first < 0 {
				continue
			}
			begin := messages[first]
			begin.Data = slices.Concat([]byte("B"), m.Data[6:14], m.Data[22:30], m.Data[1:5])
			whole, streamed = append(whole, begin), streamed+1
			for _, change := range append(messages, m) {
				change.Data = slices.Concat([]byte(strings.ToUpper(string(change.Data[:1]))), change.Data[5:])
				whole = append(whole, change)
			}
		case current != 0:
			open[current] = append(open[current], m)
		default:
			whole = append(whole, m)
		}
	}
	return whole, streamed
}

func TestStreamedTransactionsEqualADirectSlotsAndDoNotSpill(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := randomPublisher(w)
	relay := w.Relay(publisher)
	leaf := w.Relay(relay, "--name", "leaf")
	for _, slot := range []string{"direct", "whole", "live", "below"} {
		logicalSlot(publisher, slot)
	}
	whole := w.ConnectLogical(relay).StartChanges("whole", 0)
	live, below := startStreamed(w, relay, "live"), startStreamed(w, leaf, "below")
	relay.AwaitFeeds(1)
	leaf.AwaitFeeds(1)
	// No other session commits meanwhile, so this transaction is still open when it reaches each consumer.
	session := publisher.Session()
	run(w, session, "BEGIN", manyRows, "SAVEPOINT s", manyRows)
	publisher.Exec("CHECKPOINT")
	for _, c := range []*harness.Client{live, below} {
		c.ReadUntil(func() bool { return len(c.Changes) > 5000 })
	}
	run(w, session, "ROLLBACK TO s", "INSERT INTO w0 (v) VALUES (repeat('long', 700000))", "COMMIT")

	writeAtRandom(w, publisher, 7, 150, false)()

	end, want := publisher.Insert(1), transcript{direct: true}
	want.add(t, w.ConnectLogical(publisher).StartChanges("direct", 0).ReadTo(end).Changes)
	for _, c := range []*harness.Client{whole, live, below} {
		applied, streamed := asApplied(c.ReadTo(end).Changes)
		got := transcript{}
		got.add(t, applied)
		got.expect(t, &want)
		equal(t, "some transactions were streamed", streamed > 0, c != whole)
	}
	lacks(t, relay.Log()+leaf.Log(), "whole transactions", "not streaming")
	publisher.Await("SELECT stream_txns > 0, spill_txns FROM pg_stat_replication_slots WHERE slot_name = 'walrelay_f1'",
		"t|0")
	w.Until("the stages' files are gone", func() bool {
		files, _ := filepath.Glob(filepath.Join(relay.Dir, "incoming", "stage-*"))
		return len(files) == 0
	})
}

func TestAParallelWorkerAppliesATransactionWhileItRuns(t *testing.T) {
	needsVersion(t, 16)
	w := newWorld(t)
	publisher := w.Publisher(smallWorkMem)
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "s", "streaming = parallel")
	relay.AwaitSlot("s", "taken over", owned)
	session := publisher.Session()
	begin := func() {
		// A subscriber starts no parallel worker until it has applied a transaction after its copy.
		publisher.Insert(1)
		subscriber.AwaitEqual(publisher)
		run(w, session, "BEGIN", manyRows)
		publisher.Exec("CHECKPOINT") // A walsender reads only what is flushed.
		subscriber.Await(applying, "1")
	}
	commit := func() {
		run(w, session, manyRows, "COMMIT")
		subscriber.AwaitEqual(publisher)
	}

	// A key that is rolled back is free for another transaction, which must not overtake the rollback.
	begin()
	run(w, session, "SAVEPOINT s", "INSERT INTO t VALUES (-1)", manyRows, "ROLLBACK TO s")
	publisher.Exec("INSERT INTO t VALUES (-1)")
	run(w, session, "UPDATE t SET v = 'updated' WHERE id = -1")
	commit()
	lacks(t, subscriber.Log(), "ERROR")

	begin()
	before := subscriber.Exec(rowCount)
	relay.Run("slot", "pause", "s")
	subscriber.Await(applying, "0")
	run(w, session, "COMMIT")
	relay.AwaitFed(publisher.Flushed())
	subscriber.Expect(rowCount, before)
	relay.Run("slot", "resume", "s")
	subscriber.AwaitEqual(publisher)

	begin()
	publisher.Exec("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_replication " +
		"WHERE application_name = 'walrelay_f1'")
	commit()
	lacks(t, subscriber.Log(), "ERROR")

	for _, crash := range []func(){relay.Crash, func() { subscriber.Kill(); subscriber.Start() }} {
		begin()
		crash()
		commit()
	}
}

// oddTransaction is one that would differ from a whole one if it were streamed. cause is how the relay's log says so.
type oddTransaction struct{ cause, opening, closing string }

const (
	// PostgreSQL spills a subtransaction that has this value, streams it, and then does not tell of its rollback.
	manyChunks  = " (v) VALUES (repeat('x', 8400000))"
	setOrigin   = "SELECT pg_replication_origin_session_setup('elsewhere');"
	resetOrigin = "COMMIT; SELECT pg_replication_origin_session_reset()"
)

var (
	silentRollback = oddTransaction{
		"without a Stream Abort", manyRows + "; SAVEPOINT s; INSERT INTO t" + manyChunks, "ROLLBACK TO s; COMMIT",
	}
	// Streamed, this one has no Origin message.
	hiddenOrigin = oddTransaction{"replication origin", setOrigin + "TRUNCATE t;" + manyRows, resetOrigin}
)

func TestAFeedGoesOnWithWholeTransactionsWhereStreamingWouldDiffer(t *testing.T) {
	expectWholeForAWhile(t, "--upstream-physical=true",
		oddTransaction{"division by zero", "INSERT INTO filtered VALUES (0);" + manyRows, "ROLLBACK"},
		oddTransaction{
			"replication origin", setOrigin + "SELECT pg_replication_origin_xact_setup('0/42', now());" + manyRows, resetOrigin,
		},
		hiddenOrigin, silentRollback,
		oddTransaction{
			"logical message",
			"SAVEPOINT s; SELECT pg_logical_emit_message(true, 'rolled', 'back'); INSERT INTO unpublished" + manyChunks,
			"ROLLBACK TO s; COMMIT",
		})
}

func TestAFeedWithoutWALGoesOnWithWholeTransactionsInDoubt(t *testing.T) {
	expectWholeForAWhile(t, "--upstream-physical=false", hiddenOrigin, silentRollback)
}

func expectWholeForAWhile(t *testing.T, flag string, transactions ...oddTransaction) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := w.Publisher(smallWorkMem)
	publisher.Exec(`SELECT pg_replication_origin_create('elsewhere');
		CREATE TABLE filtered (id int PRIMARY KEY); ALTER PUBLICATION p ADD TABLE filtered WHERE (1 / id > 0);
		ALTER TABLE t ALTER v SET STORAGE EXTERNAL; CREATE TABLE unpublished (LIKE t INCLUDING ALL)`)
	relay := w.NewRelay(publisher, flag, "--upstream-margin", "100ms")
	relay.Start()
	relay.Await("has reached the primary", func(s admin.Status) bool { return s.Upstream.Connected() })
	logicalSlot(publisher, "direct")
	logicalSlot(publisher, "s")
	const options = "messages 'true'"
	relayed := w.ConnectLogical(relay).StartChanges("s", 0, options)
	session := publisher.Session()

	for i, odd := range transactions {
		// The first time the feed goes back to streaming by itself. Later it would wait longer.
		if i > 1 {
			publisher.Exec("SELECT pg_terminate_backend(pid, 5000) " + feedSender + " AND query !~ 'streaming'")
		}
		publisher.Await("SELECT query ~ 'streaming', r.state "+feedSender, "t|streaming")
		logged := len(relay.Log())
		run(w, session, "BEGIN", odd.opening)
		publisher.Exec("CHECKPOINT")
		relay.AwaitFed(publisher.Flushed())
		run(w, session, odd.closing)
		end := publisher.Insert(1)
		relayed.ReadTo(end)
		contains(t, relay.Log()[logged:], "goes on with whole transactions", odd.cause)
		publisher.Await(feedConfirmed(">=", end), "t") // Or the next connection would have the transaction again.
	}

	got, want := transcript{}, transcript{direct: true}
	got.add(t, relayed.Changes)
	want.add(t, w.ConnectLogical(publisher).StartChanges("direct", 0, options).ReadTo(relayed.Reached()).Changes)
	got.expect(t, &want)
}

// The upstream counts on the newer definition after the commit, although the streamed transaction had an older one.
func TestAStreamedTransactionLeavesTheNewerDefinitionInForce(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := w.Publisher(smallWorkMem)
	relay := w.Relay(publisher)
	logicalSlot(publisher, "s")
	c := startStreamed(w, relay, "s")
	relay.AwaitFeeds(1)
	session := publisher.Session()
	run(w, session, "BEGIN", manyRows, "SELECT pg_logical_emit_message(true, 'filler', repeat('x', 100000))")
	publisher.Exec("CHECKPOINT")
	c.ReadUntil(func() bool { return strings.Count(c.Kinds(), "I") == 3000 })
	publisher.Exec("CREATE SCHEMA moved; ALTER SCHEMA public RENAME TO renamed")
	publisher.Exec("INSERT INTO renamed.t (v) VALUES ('before')")
	run(w, session, "COMMIT")

	publisher.Exec("INSERT INTO renamed.t (v) VALUES ('after')")

	c.ReadTo(publisher.Flushed())
	last := c.Changes[strings.LastIndex(c.Kinds(), "R")]
	equal(t, "the last messages", c.Kinds()[len(c.Changes)-5:], "cBRIC")
	contains(t, string(last.Data), "renamed")
}

func TestAStreamedTransactionWaitsForTheGuardAndComesWholeToOthers(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := w.Publisher(smallWorkMem)
	publisher.Exec("SELECT pg_create_physical_replication_slot('standby', true)")
	relay := w.Relay(publisher, "--failover-wait-for", "standby")
	standby := w.Connect(publisher).Start("SLOT standby PHYSICAL %s", segment.Floor(publisher.Flushed()))
	flush := func(lsn protocol.LSN) protocol.LSN {
		standby.Report(protocol.StandbyStatus{Write: lsn, Flush: lsn, Apply: lsn}, protocol.Horizon{})
		relay.Await(fmt.Sprint("the guard is at ", lsn), func(s admin.Status) bool { return s.Guard.SafeLSN == lsn })
		return lsn
	}
	for _, slot := range []string{"live", "delayed", "ahead", "behind"} {
		logicalSlot(publisher, slot)
	}
	before := flush(publisher.Flushed())
	live, delayed := startStreamed(w, relay, "live"), startStreamed(w, relay, "delayed")
	relay.AwaitFeeds(1)
	relay.Run("slot", "set", "delayed", "--delay", "1ms")

	session := publisher.Session()
	run(w, session, "BEGIN", manyRows)
	publisher.Exec("CHECKPOINT")
	middle := publisher.Flushed()
	relay.AwaitFed(middle)
	live.ReadTo(before).Report(protocol.StandbyStatus{}, protocol.Horizon{})
	equal(t, "messages past the guard", live.Kinds(), "")

	flush(middle)
	contains(t, live.ReadTo(middle).Kinds(), "SRII")
	ahead := w.ConnectLogical(relay).
		Start("SLOT ahead LOGICAL %s (proto_version '2', publication_names 'p', streaming 'on')", middle)
	run(w, session, "COMMIT")
	end := publisher.Flushed()
	relay.AwaitFed(end)
	commit := relay.Queue("live")[0]
	flush(commit.EndLSN - 8)
	live.ReadTo(commit.CommitLSN).Report(protocol.StandbyStatus{}, protocol.Horizon{})
	lacks(t, live.Kinds(), "c", "A", "B")

	flush(end)
	applied, streamed := asApplied(live.ReadTo(end).Changes)
	equal(t, "streamed transactions and their messages", fmt.Sprint(streamed, len(applied)), "1 3003")
	for name, c := range map[string]*harness.Client{
		"delayed": delayed, "ahead": ahead, "behind": startStreamed(w, relay, "behind"),
	} {
		equal(t, name+" gets it whole", c.ReadTo(end).Kinds() == "BR"+strings.Repeat("I", 3000)+"C", true)
	}
}
