package spool

import (
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"

	"github.com/walrelay/walrelay/protocol"
)

// cutShort leaves too little of a feed's nth table to be read.
func cutShort(t *testing.T, fs vfs.FS, n int) {
	t.Helper()
	must(t, writeFile(fs, filesLike(t, fs, feedsDir+"/1", ".sst")[n], []byte("rot")))
}

func reopen(t *testing.T, fs vfs.FS) (*Spool, *FeedLog) {
	t.Helper()
	s := openMem(t, fs)
	log, err := s.OpenFeedLog(testFeed)
	must(t, err)
	return s, log
}

func TestAHoleShowsAfterARestart(t *testing.T) {
	for table, from := range []protocol.LSN{100, 200} {
		t.Run(fmt.Sprint("table ", table), func(t *testing.T) {
			mem := vfs.NewMem()
			s := openMem(t, mem)
			log := createFeed(t, s)
			var items []modelItem
			for end := protocol.LSN(150); end <= 400; end += 50 {
				items = append(items, modelItem{end: end, sizes: []int{9}})
				if addItems(t, log, items); end%100 == 0 {
					must(t, log.db.Flush())
				}
			}
			must(t, errors.Join(log.Close(), s.Close()))
			cutShort(t, mem, table)
			s, log = reopen(t, mem)
			must(t, s.Inspect(t.Context()))
			must(t, log.CutDamage(s.Damage()[0], from+50))
			addItems(t, log, items)
			must(t, errors.Join(log.Close(), s.Close()))

			s, log = reopen(t, mem)
			defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
			must(t, s.Inspect(t.Context()))

			if found := s.Damage(); len(found) != 1 || found[0].From != from || found[0].To != from+50 {
				t.Errorf("the damage is %+v", found)
			}
			checkFeed(t, log, from+50, items)
			must(t, log.Trim(from+50))
			if found := s.Damage(); len(found) > 0 {
				t.Errorf("after a trim: %+v", found)
			}
		})
	}
}

// A large item has a part in each of three tables. Whichever is damaged, no reader begins the item once that is known.
func TestAnItemThatLacksAPartIsNotBegun(t *testing.T) {
	for _, finished := range []bool{false, true} {
		for table := range 3 {
			t.Run(fmt.Sprint("finished ", finished, ", table ", table), func(t *testing.T) {
				mem := &crashableFS{MemFS: vfs.NewCrashableMem()}
				s := openMem(t, mem)
				log, item := createFeed(t, s), modelItem{end: 200, sizes: []int{blockSize, blockSize}}
				w := log.Writer()
				for i := range 3 {
					if must(t, item.addTo(w)); finished && i == 2 {
						must(t, item.finish(w))
					}
					must(t, errors.Join(w.Commit(), log.db.Flush()))
				}
				crashed := mem.clone(vfs.CrashCloneCfg{})
				must(t, errors.Join(w.Close(), log.Close(), s.Close()))
				path := filesLike(t, crashed, feedsDir+"/1", ".sst")[table]
				content, err := readFile(crashed, path)
				must(t, err)
				content[len(content)/3] ^= 1
				must(t, writeFile(crashed, path, content))
				s, log = reopen(t, crashed)
				defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
				_, err = s.Verify(t.Context(), func(uint64, uint64) {})
				must(t, err)

				if reader, err := log.Reader(testFeed.Begin); err == nil {
					if _, found, _ := reader.Peek(log.View()); found {
						t.Errorf("the item is begun, and the damage is %+v", s.Damage())
					}
				}
			})
		}
	}
}

// If a writer cannot discard its half-written item, the next one must not leave parts of that behind its own.
func TestAFailedDiscardIsRepeated(t *testing.T) {
	var failing atomic.Bool
	s := openMem(t, errorfs.Wrap(vfs.NewMem(), errorfs.InjectorFunc(func(op errorfs.Op) error {
		if failing.Load() && op.Kind == errorfs.OpCreate && strings.HasPrefix(op.Path, incomingDir) {
			return syscall.EMFILE
		}
		return nil
	})))
	log := createFeed(t, s)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	w := log.Writer()
	must(t, errors.Join(modelItem{end: 200, sizes: []int{blockSize, blockSize, blockSize, blockSize}}.addTo(w), w.Commit()))
	failing.Store(true)
	if err := w.Close(); !errors.Is(err, syscall.EMFILE) {
		t.Fatalf("the discard gave %v", err)
	}
	failing.Store(false)

	items := []modelItem{{end: 200, sizes: []int{blockSize, 9}}}
	addItems(t, log, items)

	reader, err := log.Reader(testFeed.Begin)
	must(t, err)
	_, _, err = reader.Peek(log.View())
	must(t, err)
	checkFeed(t, log, testFeed.Begin, items)
}
