package integration

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// Directly, nothing would have ended these streams.
func TestAskingASubscriberToReconnectDoesNotDisableIt(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	for name, cause := range map[string]func(*harness.Server){
		"can now take its slot over": func(s *harness.Server) { s.Exec("SELECT pg_drop_replication_slot('filler1')") },
		"synchronized_standby_slots": func(s *harness.Server) { s.Configure("synchronized_standby_slots = 'other'") },
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay := w.Relay(publisher)
			publisher.Exec("SELECT pg_create_physical_replication_slot('other')")
			logicalSlot(publisher, "s")
			if strings.HasPrefix(name, "can") {
				takeFreeSlots(publisher)
			}
			subscriber := w.Subscriber(relay, "s", "create_slot = false", "copy_data = false", "disable_on_error")
			publisher.Insert(1)
			subscriber.AwaitEqual(publisher)
			worker := subscriber.Exec("SELECT pid FROM pg_stat_subscription")

			cause(publisher)

			subscriber.Await("SELECT count(*) FROM pg_stat_subscription WHERE pid = "+worker, "0")
			subscriber.Expect("SELECT subenabled FROM pg_subscription", "t")
			relay.AwaitSlot("s", "taken over", owned)
			publisher.Insert(1)
			subscriber.AwaitEqual(publisher)
			contains(t, subscriber.Log(), name)
		})
	}
}
