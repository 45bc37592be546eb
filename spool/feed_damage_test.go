package spool

import (
	"errors"
	"fmt"
	"testing"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// cutShort leaves too little of a feed's nth table to be read.
func cutShort(t *testing.T, fs vfs.FS, n int) {
	t.Helper()
	must(t, store.WriteFile(fs, spooltest.FilesLike(t, fs, store.FeedsDir+"/1", ".sst")[n], []byte("rot")))
}

func reopen(t *testing.T, fs vfs.FS) (*Spool, *feedlog.Log) {
	t.Helper()
	s := openMem(t, fs)
	log, err := s.FeedLogs().Open(spooltest.Feed)
	must(t, err)
	return s, log
}

func TestAHoleShowsAfterARestart(t *testing.T) {
	for table, from := range []protocol.LSN{100, 200} {
		t.Run(fmt.Sprint("table ", table), func(t *testing.T) {
			mem := vfs.NewMem()
			s := openMem(t, mem)
			log := spooltest.CreateFeed(t, s)
			var items []spooltest.Item
			for end := protocol.LSN(150); end <= 400; end += 50 {
				items = append(items, spooltest.Item{End: end, Sizes: []int{9}})
				spooltest.AddItems(t, log, items)
				if end%100 == 0 {
					must(t, log.Checker().DB.Flush())
				}
			}
			must(t, errors.Join(log.Close(), s.Close()))
			cutShort(t, mem, table)
			s, log = reopen(t, mem)
			must(t, s.Inspect(t.Context()))
			must(t, log.CutDamage(s.Damage()[0], from+50))
			spooltest.AddItems(t, log, items)
			must(t, errors.Join(log.Close(), s.Close()))

			s, log = reopen(t, mem)
			defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
			must(t, s.Inspect(t.Context()))

			if found := s.Damage(); len(found) != 1 || found[0].From != from || found[0].To != from+50 {
				t.Errorf("the damage is %+v", found)
			}
			spooltest.CheckFeed(t, log, from+50, items)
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
				mem := &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}
				s := openMem(t, mem)
				log := spooltest.CreateFeed(t, s)
				item := spooltest.Item{End: 200, Sizes: []int{spooltest.BlockSize, spooltest.BlockSize}}
				w := log.Writer()
				for i := range 3 {
					must(t, item.AddTo(w))
					if finished && i == 2 {
						must(t, item.Finish(w))
					}
					must(t, errors.Join(w.Commit(), log.Checker().DB.Flush()))
				}
				crashed := mem.Clone(vfs.CrashCloneCfg{})
				must(t, errors.Join(w.Close(), log.Close(), s.Close()))
				path := spooltest.FilesLike(t, crashed, store.FeedsDir+"/1", ".sst")[table]
				content, err := store.ReadFile(crashed, path)
				must(t, err)
				content[len(content)/3] ^= 1
				must(t, store.WriteFile(crashed, path, content))
				s, log = reopen(t, crashed)
				defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
				_, err = s.Verify(t.Context(), func(uint64, uint64) {})
				must(t, err)

				if reader, err := log.Reader(spooltest.Feed.Begin); err == nil {
					if _, found, _ := reader.Peek(log.View()); found {
						t.Errorf("the item is begun, and the damage is %+v", s.Damage())
					}
				}
			})
		}
	}
}
