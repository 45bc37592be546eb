package integration

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// A switchover stops the primary and promotes its synchronous standby, which then must have all WAL.
func TestAPrimarysShutdownWaitsForItsSynchronousStandby(t *testing.T) {
	for relays, route := range []string{"directly", "through a relay", "through two relays, without a slot"} {
		t.Run(route, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary()
			relay, standby := w.Relay(primary), w.Standby(primary, "s1")
			switch relays {
			case 1:
				standby.Follow(relay)
				relay.AwaitSlot("s1", "taken over", owned)
			case 2:
				leaf := w.Relay(relay, "--name", "leaf")
				standby.Configure("primary_slot_name = ''", "cluster_name = s1")
				standby.Follow(leaf)
				leaf.Await("has the standby", func(s admin.Status) bool { return len(s.Consumers) == 1 })
			}
			waitFor(primary, "s1")
			primary.Insert(1)
			awaitSyncState(primary, "s1", "sync")
			thaw := freezeReceiver(w, standby)
			defer thaw()
			primary.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local')")

			primary.Signal(syscall.SIGINT)

			// The relay's own stream ends once the relay has the shutdown checkpoint.
			relay.AwaitState("connecting")
			for range 3 {
				refusals := strings.Count(primary.Log(), "the database system is shutting down")
				w.Until("the relay's next attempt", func() bool {
					if !primary.Running() {
						t.Fatal("the primary has exited, and its standby lacks the last WAL")
					}
					return strings.Count(primary.Log(), "the database system is shutting down") > refusals
				})
			}
			thaw()
			equal(t, "the primary's exit status", primary.Wait(), 0)
			standby.Expect(fmt.Sprintf("SELECT pg_last_wal_receive_lsn() >= '%s'", relay.Status().Spool.EndLSN), "t")
		})
	}
}

// Neither confirms the shutdown checkpoint by itself: pg_receivewal must be asked, and a subscriber is never sent it.
func TestOtherSynchronousConsumersLetAPrimaryShutDown(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	leaf := chain(w, publisher, 2)
	w.Subscriber(leaf, "s")
	leaf.Run("slot", "create", "archive")
	w.Spawn("pg_receivewal", "--dbname", harness.Conninfo(leaf), "--directory", w.Dir(), "--slot", "archive",
		"--status-interval", "1")
	publisher.WriteSegments(2)
	waitFor(publisher, "ANY 1 (s, pg_receivewal)")
	awaitSyncState(publisher, "s", "quorum")
	awaitSyncState(publisher, "pg_receivewal", "quorum")
	publisher.Insert(1)

	publisher.Signal(syscall.SIGINT)

	equal(t, "the primary's exit status", publisher.Wait(), 0)
}

func freezeReceiver(w *harness.World, standby *harness.Server) (thaw func()) {
	pid, err := strconv.Atoi(standby.Exec("SELECT pid FROM pg_stat_wal_receiver"))
	w.Must(err)
	w.Must(syscall.Kill(pid, syscall.SIGSTOP))
	return sync.OnceFunc(func() { w.Must(syscall.Kill(pid, syscall.SIGCONT)) })
}
