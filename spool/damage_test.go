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
)

// specimen is a data directory as SIGKILL left it, with what it had acknowledged.
type specimen struct {
	fs    *vfs.MemFS
	end   protocol.LSN
	items []modelItem
}

func addItems(t *testing.T, log *FeedLog, items []modelItem) {
	t.Helper()
	w := log.Writer()
	for _, item := range items {
		if item.end > w.End() {
			must(t, errors.Join(item.addTo(w), item.finish(w), w.Commit()))
		}
	}
	must(t, w.Close())
}

func makeSpecimen(t *testing.T, rng *rand.Rand) (sp specimen) {
	mem := &crashableFS{MemFS: vfs.NewCrashableMem()}
	s := openMem(t, mem)
	log := createFeed(t, s)
	must(t, s.WAL().Begin(source(firstTimeline), logStart))
	for round := range 6 {
		write(t, s.WAL(), 1+rng.IntN(500_000), rng.IntN(2)*minBacklog, time.Now())
		for range 8 {
			sp.items = append(sp.items, randomItem(rng, testFeed.Begin+protocol.LSN(10*len(sp.items)+10)))
		}
		addItems(t, log, sp.items)
		if rng.IntN(3) == 0 { // A promotion cuts both back.
			view := s.WAL().View()
			next := protocol.Timeline{ID: view.History().Tip() + 1, Begin: max(view.End()-5000, view.History()[len(view.History())-1].Begin+8) &^ 7}
			must(t, s.WAL().Follow(source(append(slices.Clone(view.History()), next))))
			write(t, s.WAL(), 1+rng.IntN(300_000), 0, time.Now())
			addItems(t, log, []modelItem{{end: protocol.MaxLSN / 2, sizes: []int{2 * blockSize}}})
			must(t, log.Cut(sp.items[len(sp.items)-1].end))
		}
		must(t, s.Catalog().PutLogin(Login{LoginKey: LoginKey{Role: fmt.Sprint(round)}}))
		if rng.IntN(2) == 0 {
			must(t, errors.Join(s.wal.db.Flush(), log.db.Flush()))
		}
	}
	s.wal.db.seal.catchUp()
	log.db.seal.catchUp()
	sp.fs, sp.end = mem.clone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rng}), s.WAL().View().End()
	must(t, errors.Join(log.Close(), s.Close()))
	return sp
}

// harm flips a bit of a file, cuts it short or removes it.
func harm(t *testing.T, fs vfs.FS, path string, rng *rand.Rand) string {
	t.Helper()
	content, err := readFile(fs, path)
	must(t, err)
	at := rng.IntN(max(1, len(content)))
	switch how := rng.IntN(5); {
	case how == 0 || len(content) == 0:
		must(t, fs.Remove(path))
		return "removed " + path
	case how == 1:
		must(t, writeFile(fs, path, content[:at]))
		return fmt.Sprintf("cut %s at %d", path, at)
	}
	content[at] ^= 1 << rng.IntN(8)
	must(t, writeFile(fs, path, content))
	return fmt.Sprintf("flipped a bit of %s at %d", path, at)
}

func filesLike(t *testing.T, fs vfs.FS, dir, part string) (paths []string) {
	t.Helper()
	names, err := fs.List(dir)
	must(t, err)
	for _, name := range slices.Sorted(slices.Values(names)) {
		if strings.Contains(name, part) && !strings.HasPrefix(name, twinPrefix) && !strings.HasPrefix(name, "marker") {
			paths = append(paths, fs.PathJoin(dir, name))
		}
	}
	return paths
}

func TestDamageIsFoundAndMended(t *testing.T) {
	refilled, cut := 0, 0
	for seed := range seeds(8) {
		rng := rand.New(rand.NewPCG(seed, 6))
		sp := makeSpecimen(t, rng)
		for _, dir := range []string{walDir, feedsDir + "/1", catalogDir} {
			for _, kind := range []string{".sst", logSuffix, manifestPrefix, definitionsPrefix} {
				paths := filesLike(t, sp.fs, dir, kind)
				if len(paths) == 0 {
					continue
				}
				fs := sp.fs.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rng})
				t.Run(fmt.Sprint(seed, " ", harm(t, fs, paths[max(0, len(paths)-1-rng.IntN(3)*rng.IntN(2))], rng)), func(t *testing.T) {
					wal, feed := checkMending(t, fs, sp, dir == catalogDir || kind == manifestPrefix || kind == definitionsPrefix)
					refilled, cut = refilled+wal, cut+feed
				})
			}
		}
	}
	if refilled == 0 || cut == 0 {
		t.Errorf("%d stretches of WAL were fetched again, and %d feeds cut", refilled, cut)
	}
}

// checkMending expects all data back, once the upstream has sent what was lost. With a twin nothing may be lost.
func checkMending(t *testing.T, fs vfs.FS, sp specimen, twinned bool) (refilled, cut int) {
	s := openMem(t, fs)
	log, err := s.OpenFeedLog(testFeed)
	must(t, err)
	defer func() { must(t, errors.Join(log.Close(), s.Close())) }()
	log.Expect(testFeed.Begin)
	logins, err := s.Catalog().Logins()
	if must(t, err); len(logins) != 6 {
		t.Errorf("the catalog has %d of 6 records", len(logins))
	}
	last := sp.items[len(sp.items)-1].end
	shorter := s.WAL().View().End() < sp.end || log.View().End < last
	if log.View().End > last+1 {
		t.Errorf("what was cut off is back, up to %s", log.View().End)
	}
	if shorter && (twinned || len(s.alarm) == 0) {
		t.Errorf("the logs end at %s and %s, not at %s and %s, unnoticed or in spite of a twin", s.WAL().View().End(), log.View().End, sp.end, last)
	}

	mend := func() {
		faults, err := s.Verify(t.Context(), func(uint64, uint64) {})
		if must(t, err); len(faults) > 0 || twinned && len(s.Damage()) > 0 {
			t.Errorf("after the start: %q, %+v", faults, s.Damage())
		}
		for _, d := range s.Damage() {
			if d.Feed != 0 {
				must(t, log.CutDamage(d, d.From))
				cut++
				break
			}
			must(t, s.WAL().Refill(t.Context(), d, func(pos protocol.LSN) ([]byte, error) {
				return walBytes(s.WAL().View().History(), pos, 200_000-int(pos%8192)), nil
			}))
			refilled++
		}
		if len(s.Damage()) > 0 {
			t.Errorf("after mending: %+v", s.Damage())
		}
	}
	mend()
	write(t, s.WAL(), int(sp.end-s.WAL().View().End())+1000, 0, time.Now())
	mend() // A damaged last chunk lay past the end until now.
	addItems(t, log, sp.items)
	checkContent(t, s.WAL().View())
	checkFeed(t, log, testFeed.Begin, sp.items)
	return refilled, cut
}

func TestAFailedReadLeadsToTheDamage(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	must(t, s.WAL().Begin(source(firstTimeline), logStart))
	for range 3 {
		write(t, s.WAL(), segment, minBacklog, time.Now())
		must(t, s.wal.db.Flush())
	}
	must(t, s.Close())
	second := filesLike(t, mem, walDir, ".sst")[1]
	content, err := readFile(mem, second)
	must(t, err)
	content[len(content)/2] ^= 0xff
	must(t, writeFile(mem, second, content))
	s = openMem(t, mem)
	defer func() { must(t, s.Close()) }()

	pos, buf := logStart, make([]byte, protocol.MaxWALPayload)
	for err == nil {
		var data []byte
		data, err = s.WAL().View().Read(pos, buf)
		pos += protocol.LSN(len(data))
	}
	<-s.Suspicious()
	must(t, s.Inspect(t.Context()))

	found := s.Damage()
	if protocol.CodeOf(err) != protocol.DataCorrupted || len(found) != 1 || found[0].From-pos > protocol.MaxWALPayload || found[0].To != logStart+2*segment {
		t.Fatalf("the read at %s gave %v, and the inspection %+v", pos, err, found)
	}
	gone := errors.New("the upstream has removed it")
	if err := s.WAL().Refill(t.Context(), found[0], func(protocol.LSN) ([]byte, error) { return nil, gone }); !errors.Is(err, gone) {
		t.Errorf("refill: %v", err)
	}
	if after, _ := readFile(mem, second); !bytes.Equal(after, content) {
		t.Error("the damaged table was touched without a replacement")
	}
	must(t, s.WAL().Trim(logStart+2*segment))
	if found := s.Damage(); len(found) > 0 {
		t.Errorf("after a trim: %+v", found)
	}
}

func TestALogThatLostAllItHadOpensAgainAndAgain(t *testing.T) {
	mem := vfs.NewMem()
	s := openMem(t, mem)
	must(t, s.WAL().Begin(source(firstTimeline), logStart))
	write(t, s.WAL(), segment+1000, 0, time.Now())
	must(t, s.WAL().Trim(logStart+segment))
	must(t, errors.Join(s.wal.db.trim(branch{}.bound(0), nil, branch{Timeline: 2}.bound(0)), s.Close()))
	if _, err := open(mem, "", Options{Log: zap.NewNop()}); protocol.CodeOf(err) != protocol.DataCorrupted {
		t.Fatalf("with no damage to explain the loss: %v", err)
	}
	must(t, writeFile(mem, mem.PathJoin(walDir, sealFile), []byte("rot")))

	for start := range 3 {
		s = openMem(t, mem)
		if view := s.WAL().View(); view.Start() != logStart+segment || view.End() != view.Start() {
			t.Errorf("start %d: the log has %s to %s", start, view.Start(), view.End())
		}
		if start == 2 {
			write(t, s.WAL(), 1000, 0, time.Now())
			checkContent(t, s.WAL().View())
		}
		must(t, s.Close())
	}
}

func TestDamageWithoutARemedyChangesNothing(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 6))
	sp := makeSpecimen(t, rng)
	for _, dir := range []string{walDir, catalogDir} {
		fs := sp.fs.CrashClone(vfs.CrashCloneCfg{UnsyncedDataPercent: 100, RNG: rng})
		manifests := filesLike(t, fs, dir, manifestPrefix)
		name := fs.PathBase(manifests[len(manifests)-1])
		for _, name := range []string{name, twinPrefix + name} {
			must(t, writeFile(fs, fs.PathJoin(dir, name), []byte("rot")))
		}
		before := filesLike(t, fs, dir, "")

		_, err := open(fs, "", Options{Log: zap.NewNop()})

		if protocol.CodeOf(err) != protocol.DataCorrupted || !strings.Contains(err.Error(), name) || !slices.Equal(filesLike(t, fs, dir, ""), before) {
			t.Errorf("%s: %v; the files were %q, and are %q", dir, err, before, filesLike(t, fs, dir, ""))
		}
	}
}

func TestAFileThatTheDiskFailsToReadIsLeftAlone(t *testing.T) {
	for _, part := range []string{logSuffix, sealFile, "/" + manifestPrefix} {
		sp := makeSpecimen(t, rand.New(rand.NewPCG(0, 6)))
		_, err := open(errorfs.Wrap(sp.fs, errorfs.InjectorFunc(func(op errorfs.Op) error {
			if op.Kind == errorfs.OpFileRead && strings.HasPrefix(op.Path, walDir) && strings.Contains(op.Path, part) {
				return syscall.EIO
			}
			return nil
		})), "", Options{Log: zap.NewNop()})
		if protocol.CodeOf(err) != protocol.DataCorrupted {
			t.Fatalf("%s: got %v", part, err)
		}
		checkMending(t, sp.fs, sp, true)
	}
}
