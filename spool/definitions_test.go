package spool

import (
	"errors"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
)

// versionedItems returns an item for each version, the first of which ends 10 past from.
func versionedItems(from protocol.LSN, versions ...int) (items []modelItem) {
	for i, version := range versions {
		items = append(items, modelItem{end: from + protocol.LSN(10*i+10), sizes: []int{9}, version: version})
	}
	return items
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

func TestAVersionIsStoredOnce(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	log := createFeed(t, s)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()

	addItems(t, log, versionedItems(testFeed.Begin, slices.Repeat([]int{4}, 50)...))

	want := len(encodeMessages(modelDefinition(changingTable, 4))) + len(encodeMessages(modelDefinition(steadyTable, 1)))
	if got := log.definitions.size(); got != 2*uint64(want) {
		t.Errorf("the files have %d bytes, want twice %d", got, want)
	}
}

func TestOutdatedVersionsAreTrimmed(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	log := createFeed(t, s)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	items := versionedItems(testFeed.Begin, slices.Repeat([]int{4, 9}, 5)...)
	addItems(t, log, items)

	for _, item := range items {
		must(t, log.Trim(item.end))
		checkFeed(t, log, log.View().Start, items)
	}

	if files := filesLike(t, mem, s.feedPath(testFeed.ID), definitionsPrefix); len(files) != 1 || log.definitions.size() > 3*minDefinitionsFile {
		t.Errorf("%d bytes are left, in %q", log.definitions.size(), files)
	}
}

func TestDefinitionsOutlastACutAndACopy(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	log := createFeed(t, s)
	aside, err := s.CreateFeedLog(Feed{ID: 2, Begin: 110})
	must(t, err)
	defer func() { must(t, errors.Join(aside.Close(), log.Close(), s.Close())) }()
	lost := versionedItems(testFeed.Begin, 4, 9, 4, 9, 4, 1)
	addItems(t, log, lost)

	must(t, errors.Join(log.CopyTo(t.Context(), aside), log.Cut(110)))
	// The files of the lost items have names among the new positions, and must not pass for the new items' files.
	kept := slices.Concat(lost[:1], versionedItems(110, 2, 2, 2, 2, 2, 2))
	addItems(t, log, kept)
	must(t, log.Trim(160))

	checkFeed(t, log, 160, kept)
	checkFeed(t, aside, 110, lost)
}

func TestADefinitionIsMendedFromItsTwin(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	log, items := createFeed(t, s), versionedItems(testFeed.Begin, 1, 1)
	addItems(t, log, items)
	rot(t, mem, log.definitions.paths(testFeed.Begin)[0])
	must(t, errors.Join(log.Close(), s.Close()))

	for i, readOnly := range []bool{true, false, true} {
		s, err := open(mem, "", Options{Log: zap.NewNop(), ReadOnly: readOnly})
		must(t, err)
		log, err := s.OpenFeedLog(testFeed)
		must(t, err)
		faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
		if must(t, err); (len(faults) == 1) != (i == 0) || len(s.Damage()) > 0 {
			t.Errorf("start %d: %q, %+v", i, faults, s.Damage())
		}
		checkFeed(t, log, testFeed.Begin, items)
		must(t, errors.Join(log.Close(), s.Close()))
	}
}

func TestALostDefinitionIsDamageToItsItems(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	log, items := createFeed(t, s), versionedItems(testFeed.Begin, 0, 1, 1, 0, 1)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	w := log.Writer()
	for _, item := range items[:4] {
		must(t, errors.Join(item.addTo(w), item.finish(w), w.Commit()))
	}
	paths := log.definitions.paths(110)
	rot(t, mem, paths[:]...)

	reader, err := log.Reader(120)
	must(t, err)
	if err := readItem(t, reader, log.View(), items[2]); protocol.CodeOf(err) != protocol.DataCorrupted {
		t.Fatalf("the read gave %v", err)
	}
	// The writer has the definition, and stores it anew.
	must(t, errors.Join(items[4].addTo(w), items[4].finish(w), w.Close()))
	checkFeed(t, log, 130, items)
	must(t, s.Inspect(t.Context()))

	found := s.Damage()
	if len(found) != 1 || found[0].From != 110 || found[0].To != 130 {
		t.Fatalf("the damage is %+v", found)
	}
	must(t, log.CutDamage(found[0], found[0].From))
	addItems(t, log, items)
	checkFeed(t, log, testFeed.Begin, items)
}
