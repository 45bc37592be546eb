package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// expectRunning makes sure that the subscription streams from the relay again, and that nothing is left over.
func (s *repairScene) expectRunning() {
	s.t.Helper()
	s.publisher.Insert(1)
	s.expectSame()
	s.relay.AwaitSlot("s", "owned", func(slot admin.Slot) bool { return owned(slot) && !slot.Resyncing })
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name !~ '^walrelay(_[fg][0-9]+)?$'", "0")
	s.subscriber.Await("SELECT count(*) FROM pg_replication_origin", "1")
}

// collide has the subscriber fail on a row of parent, with a backlog behind that.
func (s *repairScene) collide(id int) {
	s.subscriber.Exec(fmt.Sprintf("INSERT INTO parent OVERRIDING SYSTEM VALUE VALUES (%d, 0)", id))
	s.publisher.Exec(fmt.Sprintf("INSERT INTO parent OVERRIDING SYSTEM VALUE VALUES (%d, %[1]d)", id))
	s.publisher.Exec(fmt.Sprintf("INSERT INTO child (parent) VALUES (%d)", id))
}

func TestResyncRevivesASubscriber(t *testing.T) {
	w := newWorld(t)
	s := newRepairScene(t, w)
	backup := s.publisher.ColdCopy()
	stop := s.write()

	t.Log("It fails on a transaction.")
	s.collide(1000)
	contains(t, s.relay.Refused(s.args("compare")...), "keeps failing", "resync s --dry-run")
	contains(t, s.relay.Refused(s.args("resync", "--table", "parent")...), "without --table")
	contains(t, wrongRows(s.resync("--dry-run").Tables), "child 1/0/0", "parent 0/0/1")
	s.spoil()
	equal(t, "why", s.resync().Revived, "it keeps failing on a transaction")
	equal(t, "differences", s.compare(), "")
	stop()
	s.expectRunning()
	s.subscriber.Disable("s")
	s.relay.AwaitSlot("s", "free", inactive)
	clone := w.ConnectLogical(s.relay, "options='-c search_path= -c extra_float_digits=3'")
	equal(t, "a clone that was left behind",
		clone.Run("START_REPLICATION SLOT s LOGICAL 0/100 (proto_version '1', publication_names 'p')"),
		"ERROR 55000; ready")
	clone.Close()
	s.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")

	t.Log("A skip is undone only on request.")
	s.relay.Run("slot", "pause", "s")
	s.relay.Run("queue", "skip", "s", "--xid", s.publisher.Commit("DELETE FROM child WHERE id < 4"))
	contains(t, s.relay.Refused(s.args("compare")...), "is paused")
	s.relay.Run("slot", "resume", "s")
	contains(t, s.relay.Refused(s.args("resync")...), "skipped on purpose", "--undo-skips")
	equal(t, "rows", wrongRows(s.resync("--undo-skips").Tables), "child 0/3/0")
	equal(t, "rows", wrongRows(s.resync().Tables), "")

	t.Log("Its slot is evicted.")
	s.subscriber.Disable("s")
	s.relay.Run("slot", "set", "s", "--max-size", "1MB", "--when-full", "evict")
	s.publisher.Exec("INSERT INTO t (v) SELECT md5(i::text) || md5(random()::text) FROM generate_series(1, 60000) i")
	s.relay.AwaitSlot("s", "evicted", func(slot admin.Slot) bool { return slot.State == admin.Invalidated })
	contains(t, s.relay.Try("status").Stdout, "walrelay resync s")
	equal(t, "rows", wrongRows(s.resync().Tables), "t 60000/0/0")
	s.expectRunning()
	equal(t, "its quota", s.relay.AwaitSlot("s", "listed", owned).WhenFull, "evict")

	t.Log("The primary is restored, and the relay begins anew. The subscriber's position lies in their future.")
	s.relay.Stop()
	s.publisher.Restore(backup)
	s.publisher.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
	s.relay = w.Relay(s.publisher)
	s.subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'", harness.DatabaseConninfo(s.relay)))
	equal(t, "why", s.resync().Revived, "the relay has no such slot")
	s.expectRunning()
}

func TestAResyncOutlastsACrashOfEachParty(t *testing.T) {
	s := newRepairScene(t, newWorld(t))
	// begin has a resync come to the table parts, after the others, and wait there.
	begin := func() *harness.Process {
		s.spoil()
		_, err := s.subscriber.Session().Try("BEGIN; LOCK low IN SHARE MODE; PREPARE TRANSACTION 'lock'")
		s.Must(err)
		resyncing := s.relay.Begin(s.args("resync")...)
		s.subscriber.Await("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'low'::regclass", "1")
		return resyncing
	}
	finish := func(resyncing *harness.Process) {
		s.subscriber.Exec("ROLLBACK PREPARED 'lock'")
		if resyncing.Wait() != 0 {
			t.Fatal(resyncing.Log())
		}
		s.expectRunning()
	}

	resyncing := begin()
	s.relay.Crash()
	finish(resyncing)

	s.subscriber.Disable("s")
	s.publisher.Exec("DELETE FROM child WHERE id = 1; INSERT INTO parts VALUES (-1)")
	resyncing = begin()
	s.subscriber.Expect("SELECT count(*) FROM child WHERE id = 1", "0")
	s.subscriber.Kill()
	s.relay.Crash()
	resyncing.AwaitLog("the relay is back")
	s.subscriber.Start()
	s.publisher.Kill()
	s.publisher.Start()
	// Half of its tables are past the old slot, which must stay closed whoever enables the subscription.
	slot := s.relay.AwaitSlot("s", "listed", func(admin.Slot) bool { return true })
	equal(t, "the slot is closed", slot.State == admin.Invalidated && slot.Resyncing, true)
	finish(resyncing)
}

func TestARuleHasABrokenSubscriberResynced(t *testing.T) {
	w := newWorld(t)
	file := w.File("relay.toml", "")
	s := newRepairScene(t, w, "--config", file)
	w.Must(os.WriteFile(file, fmt.Appendf(nil, "[[slot]]\nname = 's'\non_break = 'resync'\nsubscriber = '%s'\n",
		asSuperuser(s.subscriber)), 0o600))
	equal(t, "the rule is taken", s.relay.Reload(), true)
	stop := s.write()

	s.collide(1000)

	s.Until("it is resynced", func() bool { return strings.Contains(s.relay.Run("audit", "s"), "ended the resync") })
	stop()
	s.expectRunning()
	contains(t, s.relay.Run("compare", "s"), "equals the primary")

	s.relay.Crash()
	s.collide(1001)
	s.relay.Await("the next has to wait", func(status admin.Status) bool {
		return slices.ContainsFunc(status.Problems, func(p admin.Problem) bool {
			return p.Kind == admin.KindResyncFailed && strings.Contains(p.Cause, "broke again within 10min")
		})
	})
	equal(t, "resyncs", strings.Count(s.relay.Run("audit", "s"), "began a resync"), 1)
}

func TestAResyncWithPreparedTransactions(t *testing.T) {
	needsVersion(t, 16)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher)
	subscriber := twoPhaseSubscriber(w, publisher, relay)
	resync := []string{"resync", "s", "--subscriber", asSuperuser(subscriber)}

	t.Log("A prepared update has missed its row, so the row is mended again after the commit.")
	subscriber.Exec("DELETE FROM t")
	prepare(publisher, "first", "UPDATE t SET v = 'new' WHERE id = 1")
	subscriber.Await(preparedCount, "1")
	resyncing := relay.Begin(resync...)
	resyncing.AwaitLog("waiting for the prepared transaction")
	resyncing.Signal(syscall.SIGINT)
	resyncing.Wait()
	w.Until("it has stopped", func() bool { return relay.Try("compare", "s", resync[2], resync[3]).Status == 0 })
	resyncing = relay.Begin(resync...) // It finds the table equal.
	resyncing.AwaitLog("waiting for the prepared transaction")
	publisher.Exec("COMMIT PREPARED 'first'")
	equal(t, "exit status", resyncing.Wait(), 0)
	subscriber.Expect("SELECT v FROM t WHERE id = 1", "new")

	t.Log("A revival takes the place of the commit that the old stream still owes.")
	prepare(publisher, "second", "UPDATE t SET v = 'newer' WHERE id = 1")
	subscriber.Await(preparedCount, "1")
	subscriber.Disable("s")
	publisher.Exec("COMMIT PREPARED 'second'")
	relay.Run(resync...)
	subscriber.Expect("SELECT v FROM t WHERE id = 1", "newer")
	subscriber.Expect(preparedCount, "0")
	prepare(publisher, "third", "DELETE FROM t")
	subscriber.Await(preparedCount, "1")
	publisher.Exec("COMMIT PREPARED 'third'")
	subscriber.Await("SELECT count(*) FROM t", "0")
}
