package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestAChangeOfKeyThatWaitsForACommitsLockIsListed(t *testing.T) {
	if site.Version < 16 {
		t.Skip("listing a publication's tables locks them from PostgreSQL 16 on")
	}
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE PUBLICATION q")
	relay := watch(t, w, publisher, noMargin)
	subscriber := w.Subscriber(relay.Relay, "s")
	relay.AwaitSlot("s", "taken over", owned)
	subscriber.Disable("s")
	end := publisher.Insert(1)
	publisher.Await(fmt.Sprintf("SELECT bool_or(confirmed_flush_lsn >= '%s') FROM pg_replication_slots", end), "t")

	waitFor(publisher, "s")
	await := beginCommit(w, publisher, "on; ALTER TABLE t ALTER v SET DEFAULT 'x'")
	relay.awaitProblem(admin.KindSlotAwaited, "slot s", "has no consumer")

	subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION p, q WITH (refresh = false); ALTER SUBSCRIPTION s ENABLE")
	relay.awaitProblem(admin.KindConsumerWaiting, "slot s", "other publications")
	publisher.Exec("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'")
	await()
	awaitSyncState(publisher, "s", "sync")
	subscriber.AwaitEqual(publisher)
}

func TestASynchronousConsumerThatCannotConfirmIsAProblem(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "reports", "slot_name = s")
	awaited := func(s admin.Status) bool { return indexOfProblem(s, admin.KindSlotAwaited, "slot s") >= 0 }
	well := func(s admin.Status) bool { return !awaited(s) }
	relay.AwaitSlot("s", "taken over", owned)
	waitFor(publisher, "Reports")
	awaitSyncState(publisher, "reports", "sync")
	relay.Await("is well", well)

	subscriber.Disable("reports")
	await := beginCommit(w, publisher, "on")
	relay.Await("says that it is away", awaited)
	subscriber.Exec("ALTER SUBSCRIPTION reports ENABLE")
	await()
	relay.Await("is well", well)

	relay.Run("slot", "pause", "s")
	await = beginCommit(w, publisher, "on")
	contains(t, relay.Run("status"), "slot s is paused", "slot_awaited")
	relay.Run("slot", "resume", "s")
	await()
	relay.Await("is well", well)
}
