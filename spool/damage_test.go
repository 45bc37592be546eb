package spool

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/cockroachdb/pebble/v2/vfs/errorfs"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// specimen is a data directory as SIGKILL left it, with what it had acknowledged.
type specimen struct {
	fs    *vfs.MemFS
	end   protocol.LSN
	items []spooltest.Item
}

func makeSpecimen(t *testing.T, rng *rand.Rand) (sp specimen) {
	mem := &spooltest.CrashableFS{MemFS: vfs.NewCrashableMem()}
	s := openMem(t, mem)
	log := spooltest.CreateFeed(t, s)
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
	for round := range 6 {
		spooltest.WriteWAL(t, s.WAL(), 1+rng.IntN(500_000), rng.IntN(2)*spooltest.MinBacklog, time.Now())
		for range 8 {
			sp.items = append(sp.items, spooltest.RandomItem(rng, spooltest.Feed.Begin+protocol.LSN(10*len(sp.items)+10)))
		}
		spooltest.AddItems(t, log, sp.items)
		if rng.IntN(3) == 0 { // A promotion cuts both back.
			view := s.WAL().View()
			tip := view.History()[len(view.History())-1]
			next := protocol.Timeline{ID: tip.ID + 1, Begin: max(view.End()-5000, tip.Begin+8) &^ 7}
			must(t, s.WAL().Follow(spooltest.WALSource(append(slices.Clone(view.History()), next))))
			spooltest.WriteWAL(t, s.WAL(), 1+rng.IntN(300_000), 0, time.Now())
			spooltest.AddItems(t, log, []spooltest.Item{{End: protocol.MaxLSN / 2, Sizes: []int{2 * spooltest.BlockSize}}})
			must(t, log.Cut(sp.items[len(sp.items)-1].End))
		}
		must(t, s.Catalog().PutLogin(catalog.Login{LoginKey: catalog.LoginKey{Role: fmt.Sprint(round)}}))
		if rng.IntN(2) == 0 {
			must(t, errors.Join(s.WAL().Checker().DB.Flush(), log.Checker().DB.Flush()))
		}
	}
	s.WAL().Checker().DB.WriteSeal()
	log.Checker().DB.WriteSeal()
	sp.fs, sp.end = mem.Clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rng}), s.WAL().View().End()
	must(t, errors.Join(log.Close(), s.Close()))
	return sp
}

// harm flips a bit of a file, cuts it short or removes it.
func harm(t *testing.T, fs vfs.FS, path string, rng *rand.Rand) string {
	t.Helper()
	content, err := store.ReadFile(fs, path)
	must(t, err)
	at := rng.IntN(max(1, len(content)))
	switch how := rng.IntN(5); {
	case how == 0 || len(content) == 0:
		must(t, fs.Remove(path))
		return "removed " + path
	case how == 1:
		must(t, store.WriteFile(fs, path, content[:at]))
		return fmt.Sprintf("cut %s at %d", path, at)
	}
	content[at] ^= 1 << rng.IntN(8)
	must(t, store.WriteFile(fs, path, content))
	return fmt.Sprintf("flipped a bit of %s at %d", path, at)
}

func TestDamageIsFoundAndRepaired(t *testing.T) {
	refilled, cut := 0, 0
	for seed := range spooltest.Seeds(8) {
		rng := rand.New(rand.NewPCG(seed, 6))
		sp := makeSpecimen(t, rng)
		for _, dir := range []string{store.WALDir, store.FeedsDir + "/1", store.CatalogDir} {
			for _, kind := range []string{".sst", logSuffix, manifestPrefix, definitionsPrefix} {
				paths := spooltest.FilesLike(t, sp.fs, dir, kind)
				if len(paths) == 0 {
					continue
				}
				fs := sp.fs.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rng})
				path := paths[max(0, len(paths)-1-rng.IntN(3)*rng.IntN(2))]
				twinned := dir == store.CatalogDir || kind == manifestPrefix || kind == definitionsPrefix
				t.Run(fmt.Sprint(seed, " ", harm(t, fs, path, rng)), func(t *testing.T) {
					refills, cuts := checkRepair(t, fs, sp, twinned)
					refilled, cut = refilled+refills, cut+cuts
				})
			}
		}
	}
	if refilled == 0 || cut == 0 {
		t.Errorf("%d stretches of WAL were fetched again, and %d feeds cut", refilled, cut)
	}
}

// checkRepair expects all data back, once the upstream has sent what was lost. With a twin nothing may be lost.
func checkRepair(t *testing.T, fs vfs.FS, sp specimen, twinned bool) (refilled, cut int) {
	s := openMem(t, fs)
	log, err := s.FeedLogs().Open(spooltest.Feed)
	must(t, err)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	log.Expect(spooltest.Feed.Begin)
	logins, err := s.Catalog().Logins()
	must(t, err)
	if len(logins) != 6 {
		t.Errorf("the catalog has %d of 6 records", len(logins))
	}
	last := sp.items[len(sp.items)-1].End
	shorter := s.WAL().View().End() < sp.end || log.View().End < last
	if log.View().End > last+1 {
		t.Errorf("what was cut off is back, up to %s", log.View().End)
	}
	if shorter && (twinned || len(s.alarm) == 0) {
		t.Errorf("the logs end at %s and %s, not at %s and %s, unnoticed or in spite of a twin",
			s.WAL().View().End(), log.View().End, sp.end, last)
	}

	repair := func() {
		faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
		must(t, err)
		if len(faults) > 0 || twinned && len(s.Damage()) > 0 {
			t.Errorf("after the start: %q, %+v", faults, s.Damage())
		}
		for _, d := range s.Damage() {
			if d.Feed != 0 {
				must(t, log.CutDamage(d, d.From))
				cut++
				break
			}
			must(t, s.WAL().Refill(t.Context(), d, func(pos protocol.LSN) ([]byte, error) {
				return spooltest.WALBytes(s.WAL().View().History(), pos, 200_000-int(pos%8192)), nil
			}))
			refilled++
		}
		if len(s.Damage()) > 0 {
			t.Errorf("after the repair: %+v", s.Damage())
		}
	}
	repair()
	spooltest.WriteWAL(t, s.WAL(), int(sp.end-s.WAL().View().End())+1000, 0, time.Now())
	repair() // A damaged last chunk lay past the end until now.
	spooltest.AddItems(t, log, sp.items)
	spooltest.CheckWAL(t, s.WAL().View())
	spooltest.CheckFeed(t, log, spooltest.Feed.Begin, sp.items)
	return refilled, cut
}

func TestAFailedReadLeadsToTheDamage(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
	for range 3 {
		spooltest.WriteWAL(t, s.WAL(), spooltest.SegmentSize, spooltest.MinBacklog, time.Now())
		must(t, s.WAL().Checker().DB.Flush())
	}
	must(t, s.Close())
	second := spooltest.FilesLike(t, mem, store.WALDir, ".sst")[1]
	content, err := store.ReadFile(mem, second)
	must(t, err)
	content[len(content)/2] ^= 0xff
	must(t, store.WriteFile(mem, second, content))
	s = openMem(t, mem)
	defer func() { must(t, s.Close()) }()

	pos, buf := spooltest.WALStart, make([]byte, protocol.MaxWALPayload)
	for err == nil {
		var data []byte
		data, err = s.WAL().View().Read(pos, buf)
		pos += protocol.LSN(len(data))
	}
	<-s.Suspicious()
	must(t, s.Inspect(t.Context()))

	found := s.Damage()
	if protocol.CodeOf(err) != protocol.DataCorrupted || len(found) != 1 ||
		found[0].From-pos > protocol.MaxWALPayload || found[0].To != spooltest.WALStart+2*spooltest.SegmentSize {
		t.Fatalf("the read at %s gave %v, and the inspection %+v", pos, err, found)
	}
	gone := errors.New("the upstream has removed it")
	failingFetch := func(protocol.LSN) ([]byte, error) { return nil, gone }
	if err := s.WAL().Refill(t.Context(), found[0], failingFetch); !errors.Is(err, gone) {
		t.Errorf("refill: %v", err)
	}
	if after, _ := store.ReadFile(mem, second); !bytes.Equal(after, content) {
		t.Error("the damaged table was touched without a replacement")
	}
	must(t, s.WAL().Trim(spooltest.WALStart+2*spooltest.SegmentSize))
	if found := s.Damage(); len(found) > 0 {
		t.Errorf("after a trim: %+v", found)
	}
}

func TestALogThatLostAllItHadOpensAgainAndAgain(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
	spooltest.WriteWAL(t, s.WAL(), spooltest.SegmentSize+1000, 0, time.Now())
	must(t, s.WAL().Trim(spooltest.WALStart+spooltest.SegmentSize))
	// A chunk's key begins with its timeline, so this removes every chunk.
	must(t, errors.Join(s.WAL().Checker().DB.Trim([]byte{0, 0, 0, 0}, nil, []byte{0, 0, 0, 2}), s.Close()))
	if _, err := open(mem, "", Options{Log: zap.NewNop()}); protocol.CodeOf(err) != protocol.DataCorrupted {
		t.Fatalf("with no damage to explain the loss: %v", err)
	}
	must(t, store.WriteFile(mem, mem.PathJoin(store.WALDir, sealFile), []byte("rot")))

	for start := range 3 {
		s = openMem(t, mem)
		if view := s.WAL().View(); view.Start() != spooltest.WALStart+spooltest.SegmentSize || view.End() != view.Start() {
			t.Errorf("start %d: the log has %s to %s", start, view.Start(), view.End())
		}
		if start == 2 {
			spooltest.WriteWAL(t, s.WAL(), 1000, 0, time.Now())
			spooltest.CheckWAL(t, s.WAL().View())
		}
		must(t, s.Close())
	}
}

func TestDamageWithoutARemedyChangesNothing(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 6))
	sp := makeSpecimen(t, rng)
	for _, dir := range []string{store.WALDir, store.CatalogDir} {
		fs := sp.fs.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rng})
		manifests := spooltest.FilesLike(t, fs, dir, manifestPrefix)
		name := fs.PathBase(manifests[len(manifests)-1])
		for _, name := range []string{name, store.TwinPrefix + name} {
			must(t, store.WriteFile(fs, fs.PathJoin(dir, name), []byte("rot")))
		}
		before := spooltest.FilesLike(t, fs, dir, "")

		_, err := open(fs, "", Options{Log: zap.NewNop()})

		after := spooltest.FilesLike(t, fs, dir, "")
		refused := protocol.CodeOf(err) == protocol.DataCorrupted && strings.Contains(err.Error(), name)
		if !refused || !slices.Equal(after, before) {
			t.Errorf("%s: %v; the files were %q, and are %q", dir, err, before, after)
		}
	}
}

func TestAFileThatTheDiskFailsToReadIsLeftAlone(t *testing.T) {
	for _, part := range []string{logSuffix, sealFile, "/" + manifestPrefix} {
		sp := makeSpecimen(t, rand.New(rand.NewPCG(0, 6)))
		_, err := open(errorfs.Wrap(sp.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpFileRead && strings.HasPrefix(op.Path, store.WALDir) && strings.Contains(op.Path, part) {
				return syscall.EIO
			}
			return nil
		})), "", Options{Log: zap.NewNop()})
		if protocol.CodeOf(err) != protocol.DataCorrupted {
			t.Fatalf("%s: got %v", part, err)
		}
		checkRepair(t, sp.fs, sp, true)
	}
}
