package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestWhateverInTheRelayHoldsCommitsUpIsListed(t *testing.T) {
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

	relay.Run("slot", "pause", "s")
	await = beginCommit(w, publisher, "on")
	relay.Await("lists the pause", func(s admin.Status) bool {
		i := indexOfProblem(s, admin.KindSlotAwaited, "slot s")
		return i >= 0 && strings.Contains(s.Problems[i].Cause, "is paused")
	})
	relay.Run("slot", "resume", "s")
	await()
	subscriber.AwaitEqual(publisher)
}
