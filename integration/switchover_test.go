package integration

import (
	"fmt"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// A switchover stops the primary and promotes its synchronous standby, which then must have all WAL.
func TestAPrimarysShutdownWaitsForItsSynchronousStandby(t *testing.T) {
	for _, route := range []string{"directly", "through the relay"} {
		t.Run(route, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary()
			relay, standby := w.Relay(primary), w.Standby(primary, "s1")
			if route != "directly" {
				standby.Follow(relay)
				relay.AwaitSlot("s1", "taken over", owned)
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

func freezeReceiver(w *harness.World, standby *harness.Server) (thaw func()) {
	pid, err := strconv.Atoi(standby.Exec("SELECT pid FROM pg_stat_wal_receiver"))
	w.Must(err)
	w.Must(syscall.Kill(pid, syscall.SIGSTOP))
	return sync.OnceFunc(func() { w.Must(syscall.Kill(pid, syscall.SIGCONT)) })
}
