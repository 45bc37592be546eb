package spool

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
)

// smallPiece makes a large item take several pieces.
const smallPiece = 300 << 10

// tiered is a spool with a feed, on top of an archive.
type tiered struct {
	*Spool
	archive spooltest.Archive
	log     *feedlog.Log
}

func newTiered(t *testing.T, a spooltest.Archive) tiered {
	t.Helper()
	s := tiered{Spool: openMem(t, vfs.NewMem()), archive: a}
	must(t, s.Attach(a.Reader))
	s.log = spooltest.CreateFeed(t, s.Spool)
	t.Cleanup(func() { must(t, errors.Join(s.log.Close(), s.Close())) })
	return s
}

// write appends the items that lie past the log's end, and commits after some of them.
func (s tiered) write(t *testing.T, rng *rand.Rand, items []spooltest.Item) {
	t.Helper()
	w := s.log.Writer()
	for _, item := range items {
		if item.End > w.End() {
			must(t, errors.Join(item.AddTo(w), item.Finish(w)))
		}
		if rng.IntN(3) == 0 {
			must(t, w.Commit())
		}
	}
	must(t, w.Close())
}

// upload gives the archive the rest of the feed.
func (s tiered) upload(t *testing.T) {
	t.Helper()
	s.archive.Change(t, func(d *archive.Draft) {
		span := feedback.Span{From: max(d.Logs[1].Index.End(), spooltest.Feed.Begin), To: s.log.View().End}
		if span.From >= span.To {
			return
		}
		packer, err := s.log.Packer(span)
		must(t, err)
		for !packer.Done() {
			piece, err := packer.Next(smallPiece)
			must(t, err)
			must(t, d.Add(1, piece))
		}
	})
}

// evict has the spool give up the feed before pos, and the log begin at start.
func (s tiered) evict(t *testing.T, start, pos protocol.LSN) {
	t.Helper()
	cold := feedback.Union(feedback.Span{From: start, To: max(pos, s.log.View().Cached)})
	must(t, errors.Join(s.SetCold(map[feedback.FeedID]feedback.Spans{1: cold}), s.log.Trim(pos)))
}

// check reads from pos on, and expects the items that a stream from there has.
func (s tiered) check(t *testing.T, pos protocol.LSN, model []spooltest.Item) {
	t.Helper()
	view := s.log.View()
	reader, err := s.log.Reader(pos)
	must(t, err)
	for _, item := range model {
		if item.End <= pos || item.End > view.End || len(item.Sizes) == 0 {
			continue
		}
		for header, found, _ := reader.Peek(view); found && header.End <= pos; header, found, _ = reader.Peek(view) {
			reader.Skip()
		}
		must(t, spooltest.ReadItem(t, s.log, reader, view, item))
	}
}

func randomItems(rng *rand.Rand, from protocol.LSN, count int) (items []spooltest.Item) {
	for i := range protocol.LSN(count) {
		items = append(items, spooltest.RandomItem(rng, from+10*i+10))
	}
	return items
}

// The archive is written in turn from two logs, as by a relay and then by its mirror. Their blocks begin elsewhere.
func TestAFeedReadsThroughTheArchive(t *testing.T) {
	for seed := range uint64(6) {
		rng, a := rand.New(rand.NewPCG(seed, 21)), spooltest.Lease(t, new(spooltest.Store))
		start, model := spooltest.Feed.Begin, randomItems(rng, spooltest.Feed.Begin, 90)
		first, second := newTiered(t, a), newTiered(t, a)
		// The mirror does not get the idle positions, so that a large item can begin before the archive's end.
		second.write(t, rng, slices.DeleteFunc(slices.Clone(model), func(i spooltest.Item) bool { return i.Sizes == nil }))
		for n := 0; n < len(model); {
			n = min(n+1+rng.IntN(12), len(model))
			s := first
			if n > len(model)/2 {
				s = second
			}
			s.write(t, rng, model[:n])
			s.upload(t)
			end := a.Writer.Manifest().Logs[1].Index.End()
			start = min(start+protocol.LSN(rng.IntN(20)), s.log.View().Cached)
			s.evict(t, start, start+protocol.LSN(rng.Uint64N(uint64(end-start)+1)))
			a.Change(t, func(d *archive.Draft) { must(t, d.Remove(1, feedback.Span{To: start})) })
			if view := s.log.View(); view.Start != start {
				t.Fatalf("seed %d: the log has %+v, and should begin at %s", seed, view, start)
			}
			s.check(t, start+protocol.LSN(rng.Uint64N(uint64(end-start)+1)), model)
		}
		second.check(t, start, model)
		if _, err := second.log.Reader(start - 1); !errors.Is(err, damage.ErrMissing) {
			t.Errorf("seed %d: before the start: %v", seed, err)
		}
	}
}

func TestAReaderGoesOnWithinAnItemThatTheSpoolGivesUp(t *testing.T) {
	rng, a := rand.New(rand.NewPCG(1, 1)), spooltest.Lease(t, new(spooltest.Store))
	large := spooltest.Item{End: 110, Sizes: slices.Repeat([]int{20_000}, 100), Version: 1}
	model := []spooltest.Item{large, {End: 120, Sizes: []int{9}}}
	own, other := newTiered(t, a), newTiered(t, a)
	own.write(t, rng, model)
	other.write(t, rng, model)
	own.upload(t)
	readAcross := func(s tiered) error {
		view := s.log.View()
		reader, err := s.log.Reader(100)
		must(t, err)
		_, _, err = reader.Peek(view)
		must(t, err)
		s.evict(t, 100, 120)
		return spooltest.ReadItem(t, s.log, reader, view, large)
	}
	must(t, readAcross(own))
	// Another relay may have cut the item into other parts.
	if err := readAcross(other); protocol.CodeOf(err) != protocol.CannotConnectNow {
		t.Errorf("from another relay's parts: %v", err)
	}
	other.check(t, 100, model)
}

func TestAFeedIsCutBackIntoTheArchive(t *testing.T) {
	for seed := range uint64(6) {
		rng := rand.New(rand.NewPCG(seed, 22))
		s, model := newTiered(t, spooltest.Lease(t, new(spooltest.Store))), randomItems(rng, 100, 40)
		s.write(t, rng, model)
		s.upload(t)
		s.evict(t, 100, s.log.View().End)
		kept := 1 + rng.IntN(30)
		fork := model[kept-1].End + 5
		must(t, s.log.Cut(fork))
		model = append(model[:kept], randomItems(rng, fork+2, 20)...)
		s.write(t, rng, model)
		s.check(t, 100, model) // The archive still has what was cut off.
		s.archive.Change(t, func(d *archive.Draft) { must(t, d.Remove(1, feedback.Span{From: fork, To: protocol.MaxLSN})) })
		s.upload(t)
		s.evict(t, 100, s.log.View().End)
		s.check(t, 100, model)
		must(t, s.log.SkipTo(s.log.View().End))
		s.check(t, 100, model)
	}
}

func TestWALIsReadThroughTheArchive(t *testing.T) {
	const size = spooltest.SegmentSize
	s := newTiered(t, spooltest.Lease(t, new(spooltest.Store)))
	log, start, long := s.WAL(), spooltest.WALStart, time.Now().Add(-time.Hour).Truncate(time.Second)
	must(t, log.Begin(spooltest.WALSource(spooltest.FirstTimeline), start))
	spooltest.WriteWAL(t, log, 6*size+5000, 0, long)
	before := log.View()
	s.archive.Change(t, func(d *archive.Draft) {
		d.Logs[0], d.WAL.SegmentSize = archive.Log{History: before.History()}, size
		for _, span := range []feedback.Span{{From: start, To: start + size}, {From: start + 2*size, To: before.End()}} {
			for span.From < span.To {
				piece, err := before.Pack(span, smallPiece)
				must(t, err)
				must(t, d.Add(0, piece))
				span.From = piece.Entry().To.LSN
			}
		}
	})
	archived := s.archive.Writer.Manifest().Logs[0].Index.Spans().WholeSegments(size)
	must(t, errors.Join(s.SetCold(map[feedback.FeedID]feedback.Spans{0: archived}), log.Trim(start+5*size)))
	view := log.View()
	if view.Start() != start+2*size || view.Cached() != start+5*size || view.Has(start+size) || !view.Has(start) {
		t.Fatalf("the log has %v, and %s to %s", view.Remnants(), view.Start(), view.End())
	}
	spooltest.CheckWAL(t, view)
	if _, err := before.Read(start+3*size, make([]byte, protocol.MaxWALPayload)); err != nil {
		t.Errorf("by a view from before the trim: %v", err)
	}
	if received, err := view.ReceivedAt(view.Start()); err != nil || !received.Equal(long) {
		t.Errorf("received at %s, %v", received, err)
	}

	// WAL that is fetched again joins what the archive has.
	must(t, log.Prepend(feedback.Span{From: start + size, To: view.Start()}, func(pos protocol.LSN) ([]byte, error) {
		return spooltest.WALBytes(view.History(), pos, 8192), nil
	}))
	if got := log.View().Start(); got != start {
		t.Errorf("with the hole filled, the log starts at %s", got)
	}
	spooltest.CheckWAL(t, log.View())

	// A fork before the spool's part hides what the archive has past it.
	must(t, log.Follow(spooltest.WALSource(protocol.History{{ID: 1}, {ID: 2, Begin: start + 3*size + 800}})))
	spooltest.WriteWAL(t, log, 3*size, 0, time.Now())
	spooltest.CheckWAL(t, log.View())
}
