package spool

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
	"github.com/walrelay/walrelay/spool/wal"
)

func TestCatalogSurvivesACrash(t *testing.T) {
	mem := vfs.NewCrashableMem()
	s := openMem(t, mem)
	slot := catalog.Slot{
		Name: "kept", Phase: feedback.SlotTakingOver, Flushed: 1 << 40, Replayed: 7, Namesake: feedback.Namesake{Position: 5},
		Horizon:       protocol.Horizon{Xmin: protocol.NewFullXID(1<<31, 9), CatalogXmin: 3},
		InactiveSince: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC),
	}
	login := catalog.Login{LoginKey: catalog.LoginKey{Role: "a/b"}, Parameters: map[string]string{"TimeZone": "UTC"}}
	history := wal.Source{SystemID: 1<<64 - 1, SegmentSize: spooltest.SegmentSize, History: spooltest.FirstTimeline,
		HistoryFiles: map[protocol.TimelineID][]byte{2: []byte("1\t0/1\t\xff\n")}}
	must(t, s.Catalog().ChangeSlots(catalog.SlotChanges{Put: []catalog.Slot{slot, {Name: "dropped"}}}))
	must(t, s.Catalog().ChangeSlots(catalog.SlotChanges{Delete: []protocol.SlotName{"dropped"}}))
	must(t, s.Catalog().PutLogin(login))
	must(t, s.Catalog().PutUpstream(catalog.Upstream{Slot: "relay"}))
	must(t, s.WAL().Begin(history, spooltest.WALStart))
	crashed := mem.CrashClone(vfs.CrashCloneCfg{})
	must(t, s.Close())

	s = openMem(t, crashed)
	defer func() { must(t, s.Close()) }()
	slots, err := s.Catalog().Slots()
	must(t, err)
	logins, err := s.Catalog().Logins()
	must(t, err)
	upstream, err := s.Catalog().Upstream()
	must(t, err)
	file, _, err := s.WAL().HistoryFile(2)
	must(t, err)
	if !reflect.DeepEqual(slots, []catalog.Slot{slot}) || !reflect.DeepEqual(logins, []catalog.Login{login}) ||
		upstream.Slot != "relay" || string(file) != string(history.HistoryFiles[2]) ||
		s.WAL().View().SystemID() != history.SystemID {
		t.Errorf("got %+v, %+v, %+v, %q", slots, logins, upstream, file)
	}
}

func TestDirectoryIsLocked(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	if _, err := open(mem, "", Options{Log: zap.NewNop()}); err == nil || !strings.Contains(err.Error(), "another relay") {
		t.Errorf("second open: %v", err)
	}
	must(t, s.Close())
	must(t, openMem(t, mem).Close())
}

func TestOpenRefuses(t *testing.T) {
	for want, spoil := range map[string]func(dir string) error{
		`format "3"`: func(dir string) error {
			return os.WriteFile(filepath.Join(dir, formatFile), []byte("3\n"), 0o600)
		},
		"FORMAT file is missing": func(dir string) error { return os.Remove(filepath.Join(dir, formatFile)) },
		"catalog: ":              func(dir string) error { return os.RemoveAll(filepath.Join(dir, store.CatalogDir)) },
		"WAL log: ":              func(dir string) error { return os.RemoveAll(filepath.Join(dir, store.WALDir)) },
	} {
		dir := t.TempDir()
		s, err := Open(dir, Options{Log: zap.NewNop()})
		must(t, err)
		must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
		must(t, s.Close())
		must(t, spoil(dir))
		if _, err := Open(dir, Options{Log: zap.NewNop()}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestOnlyItsOwnDirectoryBecomesPrivate(t *testing.T) {
	for file, want := range map[string]os.FileMode{"walrelay.toml": 0o700, "PG_VERSION": 0o755} {
		dir := t.TempDir()
		must(t, os.Chmod(dir, 0o755))
		must(t, os.WriteFile(filepath.Join(dir, file), nil, 0o600))
		s, err := Open(dir, Options{Log: zap.NewNop()})
		if err == nil {
			must(t, s.Close())
		}
		info, statErr := os.Stat(dir)
		must(t, statErr)
		if info.Mode().Perm() != want || (err == nil) != (want == 0o700) {
			t.Errorf("with %s: mode %v, error %v", file, info.Mode(), err)
		}
	}
}
