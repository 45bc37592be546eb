package feedback

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

func TestWhoMayWriteToAnArchive(t *testing.T) {
	ours := ArchiveHolder{Lineage: 7, Generation: 2, ID: 5}
	for name, c := range map[string]struct {
		claim ArchiveClaim
		want  ArchiveVerdict
	}{
		"the first time":         {ArchiveClaim{}, ArchiveBegin},
		"an emptied bucket":      {ArchiveClaim{Written: true}, ArchiveMissing},
		"a new URL":              {ArchiveClaim{Written: true, Moved: true}, ArchiveBegin},
		"a new URL too early":    {ArchiveClaim{Written: true, Moved: true, Needed: true}, ArchiveMissing},
		"a restart":              {ArchiveClaim{Theirs: ours, Written: true}, ArchiveTake},
		"a copied bucket":        {ArchiveClaim{Theirs: ours, Written: true, Moved: true, Needed: true}, ArchiveTake},
		"an older bucket":        {ArchiveClaim{Theirs: ours, Written: true, Needed: true, Short: true}, ArchiveShort},
		"an older directory":     {ArchiveClaim{Theirs: ours, Newer: true}, ArchiveOutdated},
		"another relay's":        {ArchiveClaim{Theirs: ArchiveHolder{Lineage: 8, ID: 5}}, ArchiveForeign},
		"a promoted mirror":      {ArchiveClaim{Theirs: ArchiveHolder{Lineage: 7, Generation: 1, ID: 9}}, ArchiveTake},
		"after a restore":        {ArchiveClaim{Theirs: ArchiveHolder{Lineage: 7, Generation: 3, ID: 9}}, ArchiveReplaced},
		"a restore came earlier": {ArchiveClaim{Theirs: ArchiveHolder{Lineage: 7, Generation: 2, ID: 9}}, ArchiveReplaced},
	} {
		c.claim.Ours = ours
		if got := c.claim.Judge(); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestTheArchivesSlotStaysUntilTheArchiveHasAllThatWasAcknowledged(t *testing.T) {
	kept := ArchiveSlot{Exists: true, Usable: true, Position: 100, Archived: 100, Acknowledged: 300}
	with := func(change func(*ArchiveSlot)) ArchiveSlot {
		s := kept
		change(&s)
		return s
	}
	for name, c := range map[string]struct {
		slot ArchiveSlot
		want ArchiveSlotAction
	}{
		"not wanted":       {ArchiveSlot{}, ArchiveSlotRest},
		"wanted":           {ArchiveSlot{Wanted: true}, ArchiveSlotCreate},
		"made":             {with(func(s *ArchiveSlot) { s.Wanted = true }), ArchiveSlotCover},
		"in use":           {with(func(s *ArchiveSlot) { s.Wanted, s.Covering = true, true }), ArchiveSlotRest},
		"invalidated":      {ArchiveSlot{Wanted: true, Exists: true}, ArchiveSlotDrop},
		"no longer wanted": {with(func(s *ArchiveSlot) { s.Covering, s.Archived = true, 300 }), ArchiveSlotUncover},
		"still needed":     {kept, ArchiveSlotRest},
		"left behind":      {with(func(s *ArchiveSlot) { s.Archived = 200 }), ArchiveSlotMove},
		"archive unknown":  {with(func(s *ArchiveSlot) { s.Archived = 0 }), ArchiveSlotRest},
		"caught up":        {with(func(s *ArchiveSlot) { s.Archived = 300 }), ArchiveSlotDrop},
	} {
		if got := c.slot.Next(); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestMergingKeepsPiecesFewAndUploadsLittleTwice(t *testing.T) {
	const full, rounds = 4 << 20, 3600
	for _, perRound := range []uint64{200, 20 << 10, 500 << 10, 3 << 20} {
		var (
			pieces   []Piece
			uploaded uint64
		)
		for range rounds {
			for i := range pieces {
				pieces[i].Age += time.Second
			}
			next, kept := Piece{Size: perRound}, len(pieces)-PiecesToMerge(pieces, full)
			for _, merged := range pieces[kept:] {
				next = Piece{Size: next.Size + merged.Size, Age: max(next.Age, merged.Age)}
			}
			pieces, uploaded = append(pieces[:kept], next), uploaded+next.Size
		}
		total := rounds * perRound
		if most := int(total/(full/2)) + 60; len(pieces) > most || uploaded > 6*total {
			t.Errorf("%d bytes a second: %d pieces of at most %d, and each byte was uploaded %d times",
				perRound, len(pieces), most, uploaded/total)
		}
	}
}

func TestTheSpoolKeepsWhatTheArchiveLacksUntilItIsPressed(t *testing.T) {
	feed := FeedUsage{ID: 1, LogUsage: LogUsage{
		Start: 500, End: 1000, Size: 200, Need: Need{Oldest: 900, Waiting: 900},
		Tier: &Tier{Archived: Spans{{From: 100, To: 700}}, Expired: 200},
	}}
	usage := SpoolUsage{Limit: 100, Feeds: []FeedUsage{feed}, Sacrificed: FeedsSacrificed}
	expect := func(what string, start, reach protocol.LSN) {
		t.Helper()
		starts := usage.Plan().Starts
		if plan := usage.PlanTiers(starts); starts[1] != start || plan.Reaches[1] != reach || plan.Floors[1] != reach {
			t.Errorf("%s: got %+v, want the spool from %s and the log from %s", what, plan, start, reach)
		}
	}
	expect("with a live consumer", 700, 200)
	usage.Pressed = true
	expect("pressed", 900, 900)
	usage.Feeds[0].Need = Need{Oldest: 150, Waiting: 150}
	expect("pressed, with a laggard", 700, 150)
}

// Whatever the sizes and the archive's holes, no plan takes from a slot what it could read before.
func TestNoPlanLosesWhatASlotNeeds(t *testing.T) {
	const size = 1 << 20
	rng := rand.New(rand.NewPCG(3, 4))
	segment := func() protocol.LSN { return protocol.LSN(1+rng.IntN(20)) * size }
	for i := range 20_000 {
		log := LogUsage{Start: segment(), End: 22*size + 5, Size: rng.Uint64N(200), Expired: segment()}
		log.Tier = &Tier{Expired: segment(), Archived: Union(Span{segment(), segment()}, Span{segment(), segment()})}
		reach := log.Tier.Archived.ReachBack(log.Start)
		log.Oldest = reach + protocol.LSN(rng.Uint64N(uint64(log.End-reach)))
		log.Waiting = log.Oldest
		usage := SpoolUsage{
			Limit: 100, SegmentSize: size, WAL: log, Feeds: []FeedUsage{{ID: 1, LogUsage: log}}, Pressed: rng.IntN(2) == 0,
			Sacrificed: Sacrifice(rng.IntN(3)),
		}
		starts := usage.Plan().Starts
		plan := usage.PlanTiers(starts)
		for _, id := range []FeedID{0, 1} {
			cached := max(log.Start, starts[id])
			readable := Union(append(slices.Clone(plan.Cold[id]), Span{From: cached, To: log.End})...)
			if len(readable.Gaps(Span{From: log.Oldest, To: log.End})) > 0 || plan.Reaches[id] > log.Oldest ||
				len(plan.Cold[id].Without(log.Tier.Archived.Within(Span{From: plan.Floors[id], To: log.End})...)) > 0 {
				t.Fatalf("case %d, log %d: %+v with %+v gives %+v", i, id, log, *log.Tier, plan)
			}
		}
	}
}
