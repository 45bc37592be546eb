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
		if child.ProcessState.ExitCode() != 1 || !failed || !strings.Contains(after, "could not sync") || strings.Contains(after, "went on") {
			t.Errorf("%s: %v\n%s", suffix, err, out)
		}
	}
}

func writeUntilASyncFails(t *testing.T, suffix string) {
	var armed atomic.Bool
	fs := errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if (op.Kind == errorfs.OpFileSync || op.Kind == errorfs.OpFileSyncData) && strings.HasSuffix(op.Path, suffix) && armed.CompareAndSwap(true, false) {
			fmt.Println("failing")
			return syscall.EIO
		}
		return nil
	}))
	s, err := open(fs, "", Options{Log: zap.NewExample()})
	must(t, err)
	must(t, s.WAL().Begin(source(firstTimeline), logStart))
	armed.Store(true)
	w, backlog := s.WAL().Writer(), minBacklog
	if suffix == logSuffix {
		backlog = 0
	}
	fmt.Println("went on", errors.Join(appendWAL(w, 1000, backlog, time.Now()), w.Close()))
}

func TestWritesWaitForSpace(t *testing.T) {
	var full atomic.Bool
	refused := make(chan struct{}, 1)
	wal := begun(t, errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if full.Load() && (op.Kind == errorfs.OpCreate || op.Kind == errorfs.OpFileWrite) {
			raise(refused)
			return syscall.ENOSPC
		}
		return nil
	})))
	for _, backlog := range []int{0, minBacklog} {
		before, written := wal.View().End(), make(chan error)
		full.Store(true)
		go func() {
			w := wal.Writer()
			written <- errors.Join(appendWAL(w, 1000, backlog, time.Now()), w.Close())
		}()
		for range 3 {
			<-refused
		}
		if checkContent(t, wal.View()); wal.View().End() != before {
			t.Errorf("the log grew to %s", wal.View().End())
		}
		full.Store(false)
		must(t, <-written)
		if checkContent(t, wal.View()); wal.View().End() != before+1000 {
			t.Errorf("the log ends at %s", wal.View().End())
		}
	}
}

func TestATrimFreesSpaceWithoutTakingAny(t *testing.T) {
	var full atomic.Bool
	mem, removed := vfs.NewMem(), make(chan struct{}, 1)
	wal := begun(t, errorfs.Wrap(mem, errorfs.InjectorFunc(func(op errorfs.Op) error {
		switch {
		case !full.Load() || !strings.HasSuffix(op.Path, ".sst"):
		case op.Kind == errorfs.OpRemove:
			full.Store(false)
			raise(removed)
		case op.Kind == errorfs.OpCreate:
			return syscall.ENOSPC
		}
		return nil
	})))
	for _, backlog := range []int{0, minBacklog, minBacklog, 0} { // The memtable has keys on both sides of the tables.
		write(t, wal, segment, backlog, time.Now())
	}
	full.Store(true)
	wal.db.volume.cramped.Store(true)

	must(t, wal.Trim(wal.View().End()))

	<-removed
	checkContent(t, wal.View())
}
