package wal_test

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/goleak"

	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/wal"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// begun returns an empty log that starts at spooltest.WALStart.
func begun(t *testing.T, fs vfs.FS) *wal.Log {
	t.Helper()
	log := spooltest.NewParts(t, fs).WAL()
	must(t, log.Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart+100))
	return log
}

func TestSpooltestHasTheBacklogOfThisPackage(t *testing.T) {
	if spooltest.MinBacklog != wal.MinBacklog {
		t.Errorf("got %d, want %d", spooltest.MinBacklog, wal.MinBacklog)
	}
}
