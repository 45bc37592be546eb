package spool

import (
	"errors"
	"fmt"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// definitionPaths returns the paths of the test feed's file of definitions that is named for an LSN, and of its twin.
func definitionPaths(file protocol.LSN) []string {
	name := fmt.Sprintf("%s%016x", definitionsPrefix, uint64(file))
	return []string{store.FeedsDir + "/1/" + name, store.FeedsDir + "/1/" + store.TwinPrefix + name}
}

// rot changes the first byte of each file.
func rot(t *testing.T, fs vfs.FS, paths ...string) {
	t.Helper()
	for _, path := range paths {
		f, err := fs.OpenReadWrite(path, vfs.WriteCategoryUnspecified)
		must(t, err)
		_, err = f.WriteAt([]byte{0xff}, 0)
		must(t, errors.Join(err, f.Close()))
	}
}

func TestADefinitionIsRepairedFromItsTwin(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	log, items := spooltest.CreateFeed(t, s), spooltest.VersionedItems(spooltest.Feed.Begin, 1, 1)
	spooltest.AddItems(t, log, items)
	rot(t, mem, definitionPaths(spooltest.Feed.Begin)[0])
	must(t, errors.Join(log.Close(), s.Close()))

	for i, readOnly := range []bool{true, false, true} {
		s, err := open(mem, "", Options{Log: zap.NewNop(), ReadOnly: readOnly})
		must(t, err)
		log, err := s.FeedLogs().Open(spooltest.Feed)
		must(t, err)
		faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
		must(t, err)
		if (len(faults) == 1) != (i == 0) || len(s.Damage()) > 0 {
			t.Errorf("start %d: %q, %+v", i, faults, s.Damage())
		}
		spooltest.CheckFeed(t, log, spooltest.Feed.Begin, items)
		must(t, errors.Join(log.Close(), s.Close()))
	}
}

func TestALostDefinitionIsDamageToItsItems(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	log, items := spooltest.CreateFeed(t, s), spooltest.VersionedItems(spooltest.Feed.Begin, 0, 1, 1, 0, 1)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	w := log.Writer()
	for _, item := range items[:4] {
		must(t, errors.Join(item.AddTo(w), item.Finish(w), w.Commit()))
	}
	paths := definitionPaths(110)
	rot(t, mem, paths...)

	reader, err := log.Reader(120)
	must(t, err)
	if err := spooltest.ReadItem(t, log, reader, log.View(), items[2]); protocol.CodeOf(err) != protocol.DataCorrupted {
		t.Fatalf("the read gave %v", err)
	}
	// The writer has the definition, and stores it anew.
	must(t, errors.Join(items[4].AddTo(w), items[4].Finish(w), w.Close()))
	spooltest.CheckFeed(t, log, 130, items)
	must(t, s.Inspect(t.Context()))

	found := s.Damage()
	if len(found) != 1 || found[0].From != 110 || found[0].To != 130 {
		t.Fatalf("the damage is %+v", found)
	}
	must(t, log.CutDamage(found[0], found[0].From))
	spooltest.AddItems(t, log, items)
	spooltest.CheckFeed(t, log, spooltest.Feed.Begin, items)
}
