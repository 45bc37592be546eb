package spool

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

// TestAFailedSyncEndsTheProcess runs itself again, since the process must really end.
func TestAFailedSyncEndsTheProcess(t *testing.T) {
	const variable = "WALRELAY_TEST_FAILING_SYNC"
	if suffix := os.Getenv(variable); suffix != "" {
		writeUntilASyncFails(t, suffix)
		return
	}
	for _, suffix := range []string{logSuffix, ".sst", "MANIFEST-000001"} {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run", "^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"="+suffix)
		out, err := child.CombinedOutput()
		_, after, failed := strings.Cut(string(out), "failing")
		stopped := strings.Contains(after, "could not sync") && !strings.Contains(after, "went on")
		if child.ProcessState.ExitCode() != 1 || !failed || !stopped {
			t.Errorf("%s: %v\n%s", suffix, err, out)
		}
	}
}

func writeUntilASyncFails(t *testing.T, suffix string) {
	var armed atomic.Bool
	fs := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		isSync := op.Kind == errorfs.OpFileSync || op.Kind == errorfs.OpFileSyncData
		if !isSync || !strings.HasSuffix(op.Path, suffix) {
			return nil
		}
		wasArmed := armed.Swap(false)
		if wasArmed {
			fmt.Println("failing")
			return syscall.EIO
		}
		return nil
	}))
	s, err := open(fs, "", Options{Log: zap.NewExample()})
	must(t, err)
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
	armed.Store(true)
	w, backlog := spooltest.NewWALWriter(s.WAL()), spooltest.MinBacklog
	if suffix == logSuffix {
		backlog = 0
	}
	fmt.Println("went on", errors.Join(w.Receive(1000, backlog, time.Now()), w.Close()))
}
