package spool

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/goleak"
	"go.uber.org/zap"
)

// The names of files on disk, as the package comments give them.
const (
	sealFile          = "SEAL"
	logSuffix         = ".log"
	manifestPrefix    = "MANIFEST-"
	definitionsPrefix = "definitions-"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openMem(t *testing.T, fs vfs.FS) *Spool {
	t.Helper()
	s, err := open(fs, "", Options{Log: zap.NewNop()})
	must(t, err)
	return s
}
