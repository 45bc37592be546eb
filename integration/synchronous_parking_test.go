package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestSynchronousConsumersGoOnWhileLaggardsAreParked(t *testing.T) {
	w := newWorld(t)
	publisher := bulkPublisher(w)
	relay := w.Relay(publisher, "--spool-max-size", "64MB")
	standby, sharer := w.Standby(relay, "standby"), bulkSubscriber(w, relay, "sharer", "p")
	takenOver(w, publisher, relay, "logical", binaryRows)
	laggardAt(relay)
	writeBulk(publisher, 4)
	shared := relay.AwaitSlot("logical", "listed", unparked).Feed
	relay.AwaitSlot("sharer", "on the laggard's feed", func(s admin.Slot) bool { return s.Feed == shared })
	sharer.AwaitSame(publisher, "t", "bulk")
	waitFor(publisher, "ANY 2 (standby, sharer)")

	// The feed is split while a commit waits for the subscriber that has to leave it.
	sharer.Disable("sharer")
	await, waitsAt := beginCommit(w, publisher, "remote_apply"), publisher.Flushed()
	relay.Run("slot", "set", "logical", "--max-size", "1MB")
	relay.Run("slot", "set", "laggard", "--max-size", "1MB")
	relay.AwaitSlot("logical", "parked", parked)
	relay.AwaitSlot("laggard", "parked", parked)
	relay.AwaitSlot("sharer", "on a feed of its own", func(s admin.Slot) bool { return s.Feed != shared })
	publisher.Await(fmt.Sprintf(
		"SELECT replay_lsn >= '%s' FROM pg_stat_replication WHERE application_name = 'standby'", waitsAt), "t")
	expectWaiting(publisher)

	sharer.Exec("ALTER SUBSCRIPTION sharer ENABLE")
	await()
	publisher.Exec("SET synchronous_commit = remote_apply; INSERT INTO t (v) VALUES ('seen at once')")
	standby.Expect(rowCount, publisher.Exec(rowCount))
	sharer.Expect(rowCount, publisher.Exec(rowCount))
}
