//go:build ecosystem

package integration

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// newBarman returns Barman with the manual's settings, and a primary that has given it the manual's rights.
func newBarman(w *harness.World) (barman *harness.Tool, primary *harness.Server, relay *harness.Relay) {
	primary = w.PrimaryWithSegments(16)
	primary.Exec(recipe(w, "pg_backup_start"))
	relay = relayAdmitting(w, primary, "barman")
	settings := fmt.Sprintf("[barman]\nbarman_home = %s\nbarman_user = %s\nlog_file = %s\n"+
		"immediate_checkpoint = true\n\n%s",
		w.Dir(), w.ToolUser(), w.Path("server.log"), recipeFor(w, "streaming_conninfo", relay))
	return w.Tool("barman", "barman", "--config", w.ToolFile("barman.conf", settings)), primary, relay
}

func TestEcosystemBarman(t *testing.T) {
	w := newWorld(t)
	barman, primary, relay := newBarman(w)
	// These commands stand in for barman cron, whose children would outlive the scenario.
	closeSegment := func() { barman.Run("switch-wal", "--archive", "--archive-timeout", "80", "main") }
	receiver := barman.Spawn("receive-wal", "main")

	relay.AwaitSlot("barman", "streams", func(s admin.Slot) bool { return s.Active })
	primary.Insert(100)
	closeSegment()
	contains(t, barman.Run("check", "main"), "replication slot: OK", "systemid coherence: OK", "receive-wal running: OK")
	contains(t, barman.Run("replication-status", "--target", "wal-streamer", "main"), "barman_receive_wal",
		"Replication slot: barman")
	primary.Expect(slotNames, "walrelay")

	barman.Run("backup", "--wait", "main")

	// The rows that follow reach the recovered server only by the relay's slot.
	relay.Kill()
	receiver.Wait()
	primary.WriteSegments(2)
	relay.Start()
	relay.AwaitDurable(primary.Flushed())
	primary.RemoveWAL()
	receiver = barman.Spawn("receive-wal", "main")
	closeSegment()
	barman.Run("check", "main")

	recovered := w.Path("recovered")
	barman.Run("recover", "main", "latest", recovered)
	w.ServerIn(recovered).AwaitEqual(primary)

	receiver.Signal(syscall.SIGTERM)
	relay.AwaitSlot("barman", "is idle", inactive)
	barman.Run("receive-wal", "--drop-slot", "main")
	equal(t, "slots", len(relay.Status().Slots), 0)
}

// A Barman that streamed from the primary changes only its connection strings.
func TestEcosystemBarmanMoves(t *testing.T) {
	w := newWorld(t)
	barman, primary, relay := newBarman(w)
	primary.Exec("SELECT pg_create_physical_replication_slot('barman', true)")
	primary.WriteSegments(1)

	receiver := barman.Spawn("receive-wal", "main")
	relay.AwaitSlot("barman", "is taken over", owned)
	primary.Await(slotNames, "walrelay")
	barman.Run("switch-wal", "--archive", "--archive-timeout", "80", "main")
	barman.Run("check", "main")

	// Barman's receiver outlasts the primary, but cannot start without it.
	primary.Stop()
	relay.AwaitState("connecting")
	equal(t, "receives", receiver.Running(), true)
	receiver.Signal(syscall.SIGTERM)
	receiver.Wait()
	equal(t, "exit status", barman.Spawn("receive-wal", "main").Wait(), 1)
}
