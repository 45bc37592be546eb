//go:build ecosystem

package integration

import (
	"fmt"
	"os"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// psycopg2Program returns a way to run consume.py.
func psycopg2Program(w *harness.World) func(source harness.Endpoint, args ...string) string {
	w.Need("/usr/lib/python3/dist-packages/psycopg2", "python3-psycopg2")
	program, err := os.ReadFile("testdata/ecosystem/consume.py")
	w.Must(err)
	python := w.Tool("python3", "python3", w.ToolFile("consume.py", string(program)))
	return func(source harness.Endpoint, args ...string) string {
		return python.Run(append([]string{harness.DatabaseConninfo(source)}, args...)...)
	}
}

func TestEcosystemPsycopg2Logical(t *testing.T) {
	for _, plugin := range []struct{ name, command, insert, deletion string }{
		{"pgoutput", "logical", ` b'I\x00`, ` b'D\x00`},
		{"test_decoding", "text", "INSERT: id[integer]:1", "DELETE: id[integer]:2"},
	} {
		t.Run(plugin.name, func(t *testing.T) {
			w := newWorld(t)
			consume, publisher := psycopg2Program(w), w.Publisher()
			relay := w.Relay(publisher)
			asDirectly := func(args ...string) string {
				t.Helper()
				publisher.Await(harness.SlotQuery("direct", "count(active_pid)"), "0")
				direct := consume(publisher, append([]string{"direct"}, args...)...)
				equal(t, fmt.Sprint(args), consume(relay, append([]string{"relayed"}, args...)...), direct)
				return direct
			}
			contains(t, asDirectly(plugin.command, "1"), "UndefinedObject")
			equal(t, "creating the slot", asDirectly("create", plugin.name), "")
			publisher.Insert(3)
			publisher.Exec("UPDATE t SET v = 'geändert' WHERE id = 1")

			contains(t, asDirectly(plugin.command, "2"), plugin.insert)
			relay.AwaitSlot("relayed", "is idle", inactive)
			contains(t, asDirectly("create", plugin.name), "DuplicateObject")

			// The client keeps no position, so the slot's position decides.
			relay.Stop()
			publisher.Exec("DELETE FROM t WHERE id = 2")
			relay.Start()
			rest := asDirectly(plugin.command, "1")
			contains(t, rest, plugin.deletion)
			lacks(t, rest, plugin.insert)

			relay.AwaitSlot("relayed", "is idle", inactive)
			equal(t, "dropping the slot", asDirectly("drop"), "")
			equal(t, "slots", len(relay.Status().Slots), 0)
		})
	}
}

func TestEcosystemPsycopg2Physical(t *testing.T) {
	w := newWorld(t)
	consume, primary := psycopg2Program(w), w.Primary("wal_keep_size = 1GB")
	relay := w.Relay(primary)
	consume(primary, "direct", "create-physical")
	consume(relay, "relayed", "create-physical")
	from, to := primary.Flushed(), primary.Insert(20000)
	span := []string{"physical", fmt.Sprint(uint64(from)), fmt.Sprint(uint64(to))}

	got := consume(relay, append([]string{"relayed"}, span...)...)

	contains(t, got, "WAL ")
	equal(t, "WAL", got, consume(primary, append([]string{"direct"}, span...)...))
	relay.AwaitSlot("relayed", "has moved", func(s admin.Slot) bool { return s.FlushLSN == to && inactive(s) })
	primary.Expect(slotNames, "direct,walrelay")
}
