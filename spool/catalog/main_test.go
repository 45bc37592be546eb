package catalog

import (
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/goleak"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/spool/internal/store"
)

// openOn opens the catalog on a file system, or creates it if fresh is set. It is closed when the test ends.
func openOn(t *testing.T, fs vfs.FS, fresh bool) *Catalog {
	t.Helper()
	log := zap.NewNop()
	c, err := Open(store.Environment{Volume: store.NewVolume(fs, "", log, nil), Log: log, Fresh: fresh})
	must(t, err)
	t.Cleanup(func() { must(t, c.Close()) })
	return c
}

func memCatalog(t *testing.T) *Catalog {
	t.Helper()
	return openOn(t, vfs.NewMem(), true)
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
