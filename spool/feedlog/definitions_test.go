package feedlog_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

func TestAVersionIsStoredOnce(t *testing.T) {
	s := spooltest.NewParts(t, vfs.NewMem())
	log := spooltest.CreateFeed(t, s)
	defer func() { must(t, log.Close()) }()

	spooltest.AddItems(t, log, spooltest.VersionedItems(spooltest.Feed.Begin, slices.Repeat([]int{4}, 50)...))

	want := len(feedlog.EncodeMessages(spooltest.Definition(spooltest.ChangingTable, 4))) +
		len(feedlog.EncodeMessages(spooltest.Definition(spooltest.SteadyTable, 1)))
	if got := log.DefinitionsSize(); got != 2*uint64(want) {
		t.Errorf("the files have %d bytes, want twice %d", got, want)
	}
}

func TestOutdatedVersionsAreTrimmed(t *testing.T) {
	mem := vfs.NewMem()
	s := spooltest.NewParts(t, mem)
	log := spooltest.CreateFeed(t, s)
	defer func() { must(t, log.Close()) }()
	items := spooltest.VersionedItems(spooltest.Feed.Begin, slices.Repeat([]int{4, 9}, 5)...)
	spooltest.AddItems(t, log, items)

	for _, item := range items {
		must(t, log.Trim(item.End))
		spooltest.CheckFeed(t, log, log.View().Start, items)
	}

	files := spooltest.FilesLike(t, mem, store.FeedsDir+"/1", feedlog.DefinitionsPrefix)
	if len(files) != 1 || log.DefinitionsSize() > 3*spooltest.MinDefinitionsFile {
		t.Errorf("%d bytes are left, in %q", log.DefinitionsSize(), files)
	}
}

func TestDefinitionsOutlastACutAndACopy(t *testing.T) {
	s := spooltest.NewParts(t, vfs.NewMem())
	log := spooltest.CreateFeed(t, s)
	aside, err := s.FeedLogs().Create(catalog.Feed{ID: 2, Begin: 110})
	must(t, err)
	defer func() { must(t, errors.Join(aside.Close(), log.Close())) }()
	lost := spooltest.VersionedItems(spooltest.Feed.Begin, 4, 9, 4, 9, 4, 1)
	spooltest.AddItems(t, log, lost)

	must(t, errors.Join(log.CopyTo(t.Context(), aside), log.Cut(110)))
	// The files of the lost items have names among the new positions, and must not pass for the new items' files.
	kept := slices.Concat(lost[:1], spooltest.VersionedItems(110, 2, 2, 2, 2, 2, 2))
	spooltest.AddItems(t, log, kept)
	must(t, log.Trim(160))

	spooltest.CheckFeed(t, log, 160, kept)
	spooltest.CheckFeed(t, aside, 110, lost)
}
