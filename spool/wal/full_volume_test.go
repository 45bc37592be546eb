package wal_test

import (
	"errors"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

func TestWritesWaitForSpace(t *testing.T) {
	var full atomic.Bool
	refused := make(chan struct{}, 1)
	walLog := begun(t, errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if full.Load() && (op.Kind == errorfs.OpCreate || op.Kind == errorfs.OpFileWrite) {
			store.Raise(refused)
			return syscall.ENOSPC
		}
		return nil
	})))
	for _, backlog := range []int{0, spooltest.MinBacklog} {
		before, written := walLog.View().End(), make(chan error)
		full.Store(true)
		go func() {
			w := spooltest.NewWALWriter(walLog)
			written <- errors.Join(w.Receive(1000, backlog, time.Now()), w.Close())
		}()
		for range 3 {
			<-refused
		}
		spooltest.CheckWAL(t, walLog.View())
		if walLog.View().End() != before {
			t.Errorf("the log grew to %s", walLog.View().End())
		}
		full.Store(false)
		must(t, <-written)
		spooltest.CheckWAL(t, walLog.View())
		if walLog.View().End() != before+1000 {
			t.Errorf("the log ends at %s", walLog.View().End())
		}
	}
}

func TestATrimFreesSpaceWithoutTakingAny(t *testing.T) {
	var full atomic.Bool
	mem, removed := vfs.NewMem(), make(chan struct{}, 1)
	walLog := begun(t, errorfs.Wrap(fillingFS{mem, &full}, errorfs.InjectorFunc(func(op errorfs.Op) error {
		switch {
		case !full.Load() || !strings.HasSuffix(op.Path, ".sst"):
		case op.Kind == errorfs.OpRemove:
			full.Store(false)
			store.Raise(removed)
		case op.Kind == errorfs.OpCreate:
			return syscall.ENOSPC
		}
		return nil
	})))
	// The memtable has keys on both sides of the tables.
	for _, backlog := range []int{0, spooltest.MinBacklog, spooltest.MinBacklog, 0} {
		spooltest.WriteWAL(t, walLog, spooltest.SegmentSize, backlog, time.Now())
	}
	full.Store(true)
	_, err := walLog.Checker().DB.Volume.FreeSpace()
	must(t, err)

	must(t, walLog.Trim(walLog.View().End()))

	<-removed
	spooltest.CheckWAL(t, walLog.View())
}

// fillingFS reports that it has no free space while full is set.
type fillingFS struct {
	vfs.FS
	full *atomic.Bool
}

func (f fillingFS) GetDiskUsage(path string) (vfs.DiskUsage, error) {
	if f.full.Load() {
		return vfs.DiskUsage{TotalBytes: 1 << 30, UsedBytes: 1 << 30}, nil
	}
	return f.FS.GetDiskUsage(path)
}
