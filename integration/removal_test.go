package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// TestRemovingTheRelay follows docs/removal.md, on a primary that is written to and waits for the relay.
func TestRemovingTheRelay(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher()
	relay := w.Relay(primary)
	standby, subscriber := w.Standby(relay, "s1"), w.Subscriber(relay, "late")
	primary.Configure("synchronous_standby_names = 'walrelay'")
	const synchronous = "SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'"
	primary.Await(synchronous, "walrelay")
	relay.AwaitSlot("late", "taken over", owned)
	relay.Run("slot", "set", "late", "--delay", "1h")
	primary.Insert(10)
	stop := primary.Load()

	contains(t, relay.Refused("slot", "release", "late"), "delay")
	relay.Run("slot", "set", "late", "--delay", "0")
	primary.Configure("synchronous_standby_names = 'FIRST 1 (s1, walrelay)'")
	relay.Run("slot", "release", "s1")
	standby.Follow(primary)
	relay.Run("slot", "release", "late")
	subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION late CONNECTION '%s'", harness.DatabaseConninfo(primary)))
	relay.Await("has no consumers", func(s admin.Status) bool { return len(s.Consumers) == 0 })
	primary.Await(synchronous, "s1")
	primary.Configure("synchronous_standby_names = 's1'")
	relay.Stop()
	primary.Await("SELECT count(*) FROM pg_stat_replication WHERE application_name LIKE 'walrelay%'", "0")
	primary.Exec(documented(w, "removal.md", "sql"))

	stop()
	primary.Await("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0")
	primary.Insert(10)
	primary.Expect(slotNames, "late,s1")
	standby.AwaitEqual(primary)
	subscriber.AwaitEqual(primary)
}
