package integration

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// As under Patroni, wait_for names every node, and the primary has neither a slot nor a primary_slot_name.
func TestTheGuardDoesNotMissThePrimarysSlot(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.NewRelay(primary, "--failover-wait-for", "db1,db2", "--failover-wait-for-any", "1")
	relay.Conninfo = harness.Hosts(primary, w.Vacant())
	relay.Start()
	relay.Await("misses a slot", func(s admin.Status) bool { return strings.Contains(s.Guard.Problem, "has the slot") })

	primary.Exec("SELECT pg_create_physical_replication_slot('db2', true)")
	w.Connect(primary).Start("SLOT db2 PHYSICAL %s", segment.Floor(primary.Flushed()))

	relay.Await("has no problem", func(s admin.Status) bool { return s.Guard.Problem == "" })
}
