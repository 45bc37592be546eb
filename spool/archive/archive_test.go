package archive_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A made-up piece has ten positions, each received that many seconds after the epoch.
const pieceLength = 10

func timeOf(pos protocol.LSN) time.Time { return time.Unix(int64(pos), 0) }

func addPieces(t *testing.T, d *archive.Draft, from protocol.LSN, count int) (end protocol.LSN) {
	t.Helper()
	for range count {
		var piece archive.Piece
		to := from + pieceLength
		piece.Add(archive.Key{LSN: from}, archive.Key{LSN: to}, timeOf(from), timeOf(to-1), fmt.Append(nil, from))
		must(t, d.Add(0, &piece))
		from = to
	}
	return from
}

func read(r *archive.Reader, pos protocol.LSN) (string, error) {
	frame, err := r.Frame(0, archive.Key{LSN: pos}, nil)
	if err != nil {
		return "", err
	}
	content, err := frame.AppendTo(nil)
	return string(content), err
}

func pieces(a spooltest.Archive) []string {
	return slices.DeleteFunc(a.Names(), func(name string) bool { return !strings.HasPrefix(name, "wal/") })
}

func TestTheIndexFollowsAppendsTrimsAndCuts(t *testing.T) {
	rng, a := rand.New(rand.NewPCG(1, 2)), spooltest.Lease(t, new(spooltest.Store))
	start, end, deepest := protocol.LSN(1000), protocol.LSN(1000), 0
	for step := range 60 {
		a.Change(t, func(d *archive.Draft) {
			within := start + protocol.LSN(rng.Uint64N(uint64(end-start)/pieceLength/8+1))*pieceLength
			switch rng.IntN(6) {
			case 0:
				start = within
				must(t, d.Remove(0, feedback.Span{To: start + 3})) // The piece that has this position stays.
			case 1:
				end -= within - start
				must(t, d.Remove(0, feedback.Span{From: end, To: protocol.MaxLSN}))
			default:
				end = addPieces(t, d, end, rng.IntN(900))
			}
		})
		index := a.Writer.Manifest().Logs[0].Index
		if got := index.Spans(); !slices.Equal(got, feedback.Union(feedback.Span{From: start, To: end})) || len(index) > 400 {
			t.Fatalf("step %d: %d entries have %v, want %s to %s", step, len(index), got, start, end)
		}
		for _, e := range index {
			deepest = max(deepest, e.Level)
		}
		pos := start - pieceLength + protocol.LSN(rng.Uint64N(uint64(end-start)+2*pieceLength))
		got, err := read(a.Reader, pos)
		if has := start <= pos && pos < end; has && got != fmt.Sprint(pos/pieceLength*pieceLength) ||
			!has && !errors.Is(err, damage.ErrMissing) {
			t.Fatalf("step %d: %q and %v at %s", step, got, err, pos)
		}
		if got := a.Reader.ReceivedBefore(0, timeOf(pos), true); start < end && got != min(max(pos/10*10, start), end) {
			t.Fatalf("step %d: %s was received before %s", step, got, pos)
		}
	}
	if deepest < 2 {
		t.Errorf("no page of pages was made")
	}
	a.Change(t, func(d *archive.Draft) { d.Drop(0) })
	if left := pieces(a); len(left) > 0 {
		t.Errorf("%d objects are left, such as %s", len(left), left[0])
	}
}

func TestALeaseFencesTheOneBefore(t *testing.T) {
	old := spooltest.Lease(t, new(spooltest.Store))
	old.Change(t, func(d *archive.Draft) { addPieces(t, d, 100, 200) })
	before := len(pieces(old))
	next := spooltest.Lease(t, old.Store)
	next.Change(t, func(d *archive.Draft) { addPieces(t, d, 2100, 1) })

	draft := old.Writer.Draft(t.Context())
	addPieces(t, draft, 2100, 3)
	must(t, draft.Remove(0, feedback.Span{To: 1000}))
	if err := errors.Join(draft.Commit(), old.Writer.Confirm(t.Context())); !errors.Is(err, archive.ErrFenced) {
		t.Fatalf("the old holder got %v", err)
	}
	must(t, errors.Join(old.Writer.Garbage.Collect(t.Context()), old.Reader.Sweep(t.Context())))
	must(t, errors.Join(next.Put(t.Context(), "wal/notes.txt", nil), next.Reader.Sweep(t.Context())))
	if got := len(pieces(next)); got != before+2 {
		t.Errorf("%d objects are left, want %d and the stranger", got, before+1)
	}
	faults, err := next.Reader.Verify(t.Context(), func(uint64) {})
	if err != nil || len(faults)+len(next.Reader.Damage()) > 0 {
		t.Errorf("verify: %v, %v, %v", faults, next.Reader.Damage(), err)
	}
}

func TestAWriteWhoseAnswerIsLostCountsOnceItIsSettled(t *testing.T) {
	a, lost := spooltest.Lease(t, new(spooltest.Store)), errors.New("timeout")
	a.Change(t, func(d *archive.Draft) { addPieces(t, d, 100, 2) })
	a.After = func(string) error { return lost }
	draft := a.Writer.Draft(t.Context())
	must(t, draft.Remove(0, feedback.Span{To: 110}))
	if err := draft.Commit(); !errors.Is(err, lost) || !a.Writer.Unsettled() {
		t.Fatalf("got %v", err)
	}
	must(t, a.Writer.Garbage.Collect(t.Context()))
	if len(pieces(a)) != 2 {
		t.Errorf("an object was deleted before the manifest was known to be without it")
	}
	a.After = nil
	must(t, errors.Join(a.Writer.Settle(t.Context()), a.Writer.Garbage.Collect(t.Context())))
	a.Change(t, func(d *archive.Draft) { addPieces(t, d, 120, 1) })
	if got := a.Writer.Manifest().Logs[0].Index.Spans(); !slices.Equal(got, feedback.Spans{{From: 110, To: 130}}) ||
		len(pieces(a)) != 2 {
		t.Errorf("the archive has %v in %v", got, pieces(a))
	}
}

func TestAnObjectThatIsNotAsWrittenIsNeverServed(t *testing.T) {
	a := spooltest.Lease(t, new(spooltest.Store))
	a.Change(t, func(d *archive.Draft) { addPieces(t, d, 100, 4) })
	names := pieces(a)
	other, _, err := a.Get(t.Context(), names[0])
	must(t, errors.Join(err, a.Put(t.Context(), names[1], other), a.Delete(t.Context(), names[3])))
	for pos, want := range map[protocol.LSN]string{115: "has changed", 135: "is missing"} {
		if _, err := read(a.Reader, pos); !damage.Unreadable(err) || !strings.Contains(err.Error(), want) {
			t.Errorf("at %s: got %v, want %q", pos, err, want)
		}
	}
	fresh := spooltest.Lease(t, a.Store)
	_, err = fresh.Reader.Verify(t.Context(), func(uint64) {})
	if found := fresh.Reader.Damage(); err != nil || len(found) != 2 || found[0].From != 110 || found[1].To != 140 {
		t.Errorf("verify has found %v, %v", found, err)
	}
	fresh.Change(t, func(d *archive.Draft) { must(t, d.Remove(0, feedback.Span{To: 120})) })
	if found := fresh.Reader.Damage(); len(found) != 1 {
		t.Errorf("after a trim: %v", found)
	}
}

func TestVerifyMissesTheManifest(t *testing.T) {
	a := spooltest.Lease(t, new(spooltest.Store))
	must(t, a.Delete(t.Context(), archive.ManifestName))
	faults, err := a.Reader.Verify(t.Context(), func(uint64) {})
	if err != nil || !slices.Equal(faults, []string{"the archive's object manifest is missing"}) {
		t.Errorf("got %q, %v", faults, err)
	}
}

func TestAPageThatIsPutBackLeadsToAllThatWasKept(t *testing.T) {
	a := spooltest.Lease(t, new(spooltest.Store))
	a.Change(t, func(d *archive.Draft) { addPieces(t, d, 100, 100) })
	name := a.Writer.Manifest().Logs[0].Index[0].Object.Name
	page, _, err := a.Get(t.Context(), name)
	must(t, errors.Join(err, a.Delete(t.Context(), name)))
	a.Change(t, func(d *archive.Draft) {
		must(t, errors.Join(d.Remove(0, feedback.Span{To: 200}), d.Remove(0, feedback.Span{From: 305, To: protocol.MaxLSN})))
		addPieces(t, d, 305, 1)
	})
	must(t, a.Put(t.Context(), name, page))

	a = spooltest.Lease(t, a.Store)
	must(t, a.Reader.Sweep(t.Context()))
	for _, trimTo := range []protocol.LSN{0, 200} {
		a.Change(t, func(d *archive.Draft) { must(t, d.Remove(0, feedback.Span{To: trimTo})) })
		for pos, end := range map[protocol.LSN]protocol.LSN{200: 210, 304: 305, 305: 315} {
			if frame, err := a.Reader.Frame(0, archive.Key{LSN: pos}, nil); err != nil || frame.Entry.To.LSN != end {
				t.Errorf("at %s: got %+v and %v, want a piece up to %s", pos, frame.Entry, err, end)
			}
		}
		if _, err := a.Reader.Verify(t.Context(), func(uint64) {}); err != nil || len(a.Reader.Damage()) > 0 {
			t.Errorf("verify: %v, %v", a.Reader.Damage(), err)
		}
	}
}

func TestAReaderElsewhereFollowsAMerge(t *testing.T) {
	a := spooltest.Lease(t, new(spooltest.Store))
	a.Change(t, func(d *archive.Draft) { addPieces(t, d, 100, 1) })
	elsewhere := archive.NewReader(a.Store, 1<<20)
	defer elsewhere.Close()
	elsewhere.Follow = true
	elsewhere.Use(a.Writer.Manifest())
	a.Change(t, func(d *archive.Draft) {
		must(t, d.Remove(0, feedback.Span{From: 100, To: 110}))
		addPieces(t, d, 100, 2)
	})
	if got, err := read(elsewhere, 105); err != nil || got != fmt.Sprint(protocol.LSN(100)) {
		t.Errorf("got %q, %v", got, err)
	}
}
