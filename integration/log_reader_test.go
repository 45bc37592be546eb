package integration

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// launchWithStalledLog launches a relay whose standard error is a full pipe that nobody reads. After resume, the
// pipe is copied to the file that relay.Log reads.
func launchWithStalledLog(t *testing.T, w *harness.World, relay *harness.Relay) (resume func()) {
	path := relay.Dir + ".log"
	w.Must(syscall.Mkfifo(path, 0o600))
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
	w.Must(err)
	for err == nil {
		_, err = syscall.Write(fd, []byte(strings.Repeat("\n", 4096)))
	}
	if !errors.Is(err, syscall.EAGAIN) {
		t.Fatal(err)
	}
	pipe := os.NewFile(uintptr(fd), path)
	relay.Launch()

	w.Must(os.Remove(path))
	file, err := os.Create(path)
	w.Must(err)
	t.Cleanup(func() { w.Must(errors.Join(pipe.Close(), file.Close())) })
	return func() {
		go func() { _, _ = io.Copy(file, pipe) }() // The copy ends when the pipe is closed.
	}
}

func TestCommitsGoOnWhileNobodyReadsTheLog(t *testing.T) {
	const consumers = 50
	w := newWorld(t)
	primary := w.Primary("synchronous_standby_names = 'walrelay'", "synchronous_commit = local")
	relay := w.NewRelay(primary, "--log-level", "debug")
	resume := launchWithStalledLog(t, w, relay)
	primary.Await("SELECT sync_state FROM pg_stat_replication WHERE application_name = 'walrelay'", "sync")
	relay.AwaitState("streaming")
	primary.Exec("CREATE TABLE committed (n int)")

	for i := range consumers {
		consumer := w.Connect(relay)
		consumer.Run("CREATE_REPLICATION_SLOT consumer_%d PHYSICAL RESERVE_WAL", i)
		consumer.Start("SLOT consumer_%d %s", i, relay.Status().Spool.EndLSN)
		primary.Exec("SET LOCAL synchronous_commit = on; INSERT INTO committed VALUES (1)")
		consumer.Close()
	}
	equal(t, "slots", len(relay.Status().Slots), consumers)

	resume()
	for i := range consumers {
		relay.AwaitLog(fmt.Sprintf(`"consumer_%d"`, i))
	}
}

func TestTheRelayEndsWhileNobodyReadsTheLog(t *testing.T) {
	w := newWorld(t)
	stopped := w.NewRelay(w.Vacant())
	launchWithStalledLog(t, w, stopped)
	w.Until("the relay answers", func() bool { return stopped.Try("status").Stdout != "" })

	// This relay fails on the first one's address, and cannot print its error.
	failed := w.NewRelay(w.Vacant())
	failed.Endpoint = stopped.Endpoint
	launchWithStalledLog(t, w, failed)
	equal(t, "exit status", failed.Wait(), 1)

	stopped.Stop()
}
