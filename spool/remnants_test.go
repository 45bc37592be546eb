package spool

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/spooltest"
	"github.com/walrelay/walrelay/spool/wal"
)

// segments returns the span between two segments' beginnings, counted from the made-up WAL's first.
func segments(from, to protocol.LSN) feedback.Span {
	return feedback.Span{
		From: spooltest.WALStart + from*spooltest.SegmentSize, To: spooltest.WALStart + to*spooltest.SegmentSize,
	}
}

func withSixSegments(t *testing.T, s *Spool) *wal.Log {
	must(t, s.WAL().Begin(spooltest.WALSource(spooltest.FirstTimeline), spooltest.WALStart))
	for range 6 {
		spooltest.WriteWAL(t, s.WAL(), spooltest.SegmentSize, spooltest.MinBacklog, time.Now())
	}
	return s.WAL()
}

// expectRemnants checks that a spool has those remnants, that all of its WAL is right, and that it finds no damage.
func expectRemnants(t *testing.T, s *Spool, want ...feedback.Span) {
	t.Helper()
	view := s.WAL().View()
	if !slices.Equal(view.Remnants(), want) {
		t.Fatalf("the remnants are %v, want %v", view.Remnants(), want)
	}
	spooltest.CheckWAL(t, view)
	checker := s.WAL().Checker()
	_, err := checker.Verify(t.Context(), func(float64) {})
	if found := checker.Damage(); err != nil || len(found) > 0 {
		t.Fatalf("damage: %v, %v", found, err)
	}
}

func TestATrimKeepsRemnantsAndFreesTheRest(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	defer func() { must(t, s.Close()) }()
	log := withSixSegments(t, s)
	whole, partOfOne := log.SizeOf(segments(0, 6)), segments(3, 3)
	partOfOne.To += 1 << 16

	must(t, log.Trim(segments(0, 5).To, segments(0, 2), partOfOne))
	expectRemnants(t, s, segments(0, 2), partOfOne)
	if log.View().Has(partOfOne.To) || log.SizeOf(segments(0, 6)) > whole*2/3 {
		t.Errorf("%d of %d bytes are left", log.SizeOf(segments(0, 6)), whole)
	}

	must(t, log.Trim(0, segments(1, 3)))
	expectRemnants(t, s, segments(1, 2))
	must(t, log.Trim(0))
	expectRemnants(t, s)
}

func TestPrependedWALJoinsTheLogAndItsRemnants(t *testing.T) {
	mem := vfs.NewCrashableMem()
	s := openMem(t, mem)
	must(t, errors.Join(withSixSegments(t, s).Trim(segments(0, 5).To, segments(0, 3)), s.Close()))

	cuts := powerCuts(mem, 12, func(fs vfs.FS) {
		s := openMem(t, fs)
		must(t, errors.Join(s.WAL().Prepend(segments(2, 5), fetchWAL), s.Close()))
	})

	for i, fs := range cuts {
		s := openMem(t, fs)
		start, remnant := segments(0, 2).To, segments(0, 2)
		if s.WAL().View().Start() != start && i < len(cuts)-1 {
			start, remnant = segments(0, 5).To, segments(0, 3)
		}
		if got := s.WAL().View().Start(); got != start {
			t.Errorf("after cut %d the log starts at %s, want %s", i, got, start)
		}
		expectRemnants(t, s, remnant)
		must(t, s.Close())
	}
}

func fetchWAL(pos protocol.LSN) ([]byte, error) {
	return spooltest.WALBytes(spooltest.FirstTimeline, pos, protocol.MaxWALPayload), nil
}

func TestRemnantsEndAtAFork(t *testing.T) {
	s := openMem(t, vfs.NewMem())
	defer func() { must(t, s.Close()) }()
	log := withSixSegments(t, s)
	must(t, log.Trim(segments(0, 5).To, segments(0, 3)))

	must(t, log.Follow(spooltest.WALSource(protocol.History{{ID: 1}, {ID: 2, Begin: segments(2, 3).From + 80}})))
	spooltest.WriteWAL(t, log, 2*spooltest.SegmentSize, 0, time.Now())

	expectRemnants(t, s, segments(0, 2))
	must(t, log.Trim(protocol.MaxLSN, segments(1, 3)))
	expectRemnants(t, s, segments(1, 3))
}

func TestAPowerCutLeavesRemnantsWhole(t *testing.T) {
	mem := vfs.NewCrashableMem()
	s := openMem(t, mem)
	must(t, errors.Join(withSixSegments(t, s).Trim(segments(0, 1).To), s.Close()))
	stages := [][]feedback.Span{nil, {segments(1, 2)}, {segments(0, 2)}}

	cuts := powerCuts(mem, 12, func(fs vfs.FS) {
		s := openMem(t, fs)
		must(t, s.WAL().Trim(segments(0, 5).To, segments(1, 2)))
		must(t, errors.Join(s.WAL().AddRemnant(segments(0, 1), fetchWAL), s.Close()))
	})

	for i, fs := range cuts {
		s := openMem(t, fs)
		stage := slices.IndexFunc(stages, func(want []feedback.Span) bool {
			return slices.Equal(s.WAL().View().Remnants(), want)
		})
		if stage < 0 || i == len(cuts)-1 {
			stage = len(stages) - 1
		}
		expectRemnants(t, s, stages[stage]...)
		must(t, s.Close())
	}
}
