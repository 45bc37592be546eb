package integration

import (
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// From PostgreSQL 17 on, the subscriber's changes wait for the upper relay's slot. So that slot must not wait for them.
func TestStandInOfALowerRelayHoldsNoWALBack(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	upper := w.Relay(publisher, "--upstream-ack", "downstream")
	if site.Version >= 17 {
		publisher.Configure("synchronized_standby_slots = 'walrelay'")
	}
	leaf := w.Relay(upper, "--name", "leaf")
	subscriber := w.Subscriber(leaf, "s")
	leaf.AwaitSlot("s", "taken over", owned)
	waitFor(publisher, "s")
	awaitSyncState(publisher, "s", "sync")
	leaf.Run("slot", "pause", "s")

	await, end := beginCommit(w, publisher, "remote_apply"), publisher.Flushed()

	upper.Await("keeps no WAL for the subscriber", func(s admin.Status) bool { return s.Oldest.LSN >= end })
	if site.Version >= 17 {
		publisher.Await(harness.SlotQuery("walrelay", "restart_lsn >= '"+end.String()+"'"), "t")
	}
	publisher.Expect(waitingCommits, "1")
	leaf.Run("slot", "resume", "s")
	await()
	subscriber.Expect(rowCount, publisher.Exec(rowCount))
}
