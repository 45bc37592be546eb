//go:build ecosystem

package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// TestEcosystemPgUpgrade follows docs/upgrades.md, up to PostgreSQL 18.
func TestEcosystemPgUpgrade(t *testing.T) {
	w := newWorld(t).WithVersion(fmt.Sprint(min(site.Version, 17)))
	old := w.Publisher()
	relay := w.Relay(old)
	prompt, late := w.Subscriber(relay, "prompt"), w.Subscriber(relay, "late")
	relay.AwaitSlot("late", "taken over", owned)
	relay.Run("slot", "set", "late", "--delay", "1h")

	// An upgrade of the relay, and a minor one of PostgreSQL, are restarts.
	relay.Stop()
	old.Insert(100)
	relay.Start()
	old.Stop()
	old.Start()
	relay.AwaitFed(old.Insert(100))
	prompt.AwaitEqual(old)
	before := old.Exec(harness.Digest)

	prompt.Disable("prompt")
	late.Disable("late")
	relay.Stop()
	old.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	old.Exec(documented(w, "removal.md", "sql"))
	old.Stop()
	w = w.WithVersion("18")
	primary := w.Upgrade(old, "wal_level = logical")
	primary.Expect(slotNames, "")

	// The old directory does not go with the new cluster.
	relay.Start()
	contains(t, relay.AwaitState("halted").Upstream.Problem.Message, "another database system")
	contains(t, relay.Try("check").Stdout, "After pg_upgrade")
	relay.Stop()

	former := w.NewRelay(w.Vacant())
	former.Dir, relay.Dir = relay.Dir, former.Dir
	former.Conninfo = strings.Replace(former.Conninfo, "127.0.0.1", w.Dir(), 1)
	relay.Flags = []string{"--config", w.File("walrelay.toml", "[[slot]]\nname = 'late'\ndelay = '1h'\n")}
	relay.Start()
	relay.AwaitState("streaming")
	for _, slot := range []string{"prompt", "late"} {
		primary.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", slot))
	}
	primary.Insert(100)
	prompt.Exec("ALTER SUBSCRIPTION prompt ENABLE")
	prompt.AwaitEqual(primary)
	w.Standby(relay, "s1").AwaitEqual(primary)

	// The delayed subscriber drains the old directory first. Ending the delay stands in for the hour.
	former.Start()
	late.Exec(fmt.Sprintf("ALTER SUBSCRIPTION late CONNECTION '%s'; ALTER SUBSCRIPTION late ENABLE",
		harness.DatabaseConninfo(former)))
	former.AwaitSlot("late", "streams", func(s admin.Slot) bool { return s.Active })
	equal(t, "transactions that are still delayed", len(former.Queue("late")), 2)
	former.Run("slot", "set", "late", "--delay", "0")
	w.Until("the queue is empty", func() bool { return len(former.Queue("late")) == 0 })
	late.Expect(harness.Digest, before)
	late.Exec(fmt.Sprintf("ALTER SUBSCRIPTION late CONNECTION '%s'", harness.DatabaseConninfo(relay)))
	relay.AwaitSlot("late", "taken over", owned)
	equal(t, "transactions that are delayed on the new relay", len(relay.Queue("late")), 1)
	relay.Run("slot", "set", "late", "--delay", "0")
	late.AwaitEqual(primary)
}
