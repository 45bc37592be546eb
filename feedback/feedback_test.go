package feedback

import (
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

// TestMain fixes the seed. Give -rapid.seed=0 to try others.
func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "2000", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	m.Run()
}

// precedes is PostgreSQL's comparison of 32-bit transaction IDs, which is valid within 2^31.
func precedes(a, b uint32) bool { return int32(a-b) < 0 }

// TestOldestXminAcrossWraparound sends feedback as standbys do, near the end of an
// epoch, and checks the result as a primary does.
func TestOldestXminAcrossWraparound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		nextEpoch, nextXID := rapid.Uint32Range(1, 9).Draw(t, "epoch"), rapid.Uint32Range(3, 1000).Draw(t, "next")
		if rapid.Bool().Draw(t, "before the wrap") {
			nextXID = -nextXID
		}
		epochOf := func(xid uint32) uint32 {
			if xid > nextXID {
				return nextEpoch - 1
			}
			return nextEpoch
		}
		age := rapid.OneOf(rapid.Uint32Range(0, 2000), rapid.Uint32Range(0, 1<<31-1), rapid.Just(nextXID))
		var (
			claims []Claim
			oldest [2]uint32
		)
		for i := range rapid.IntRange(0, 6).Draw(t, "standbys") {
			var sent [2]protocol.FullXID
			for field := range sent {
				xid := nextXID - age.Draw(t, "age")
				if xid >= 3 && !precedes(nextXID, xid) && (oldest[field] == 0 || precedes(xid, oldest[field])) {
					oldest[field] = xid
				}
				if !precedes(nextXID, xid) {
					sent[field] = protocol.FullXID(epochOf(xid))<<32 | protocol.FullXID(xid)
				}
			}
			message := protocol.Horizon{Xmin: sent[0], CatalogXmin: sent[1]}.Append(nil, time.Time{})
			horizon, err := protocol.ParseHorizon(message[5:])
			if err != nil {
				t.Fatal(err)
			}
			claims = append(claims, Claim{Holder: fmt.Sprint(i), Horizon: horizon})
		}

		summary := summarize(claims, []protocol.SlotName{"only_positions_are_narrowed"})
		for field, got := range []protocol.FullXID{summary.Horizon().Xmin, summary.Horizon().CatalogXmin} {
			if got.XID() != oldest[field] || got != 0 && got.Epoch() != epochOf(got.XID()) {
				t.Fatalf("field %d: got %d in epoch %d, want %d", field, got.XID(), got.Epoch(), oldest[field])
			}
		}
		slices.Reverse(claims)
		if summarize(claims, nil) != summary {
			t.Fatalf("the order of claims matters")
		}
	})
}

// primarySlot is a slot's xmins as PostgreSQL moves them.
type primarySlot [2]protocol.FullXID

func (s *primarySlot) receive(m protocol.Horizon) {
	for i, x := range []protocol.FullXID{m.Xmin, m.CatalogXmin} {
		if x == 0 || x > s[i] {
			s[i] = x
		}
	}
}

func TestHorizonPlanNeverLeavesAGap(t *testing.T) {
	xid := rapid.SampledFrom([]protocol.FullXID{0, 1<<32 - 9, 1<<32 - 1, 1<<32 + 3, 1<<32 + 9})
	rapid.Check(t, func(t *rapid.T) {
		slot, known := primarySlot{xid.Draw(t, "xmin"), xid.Draw(t, "catalog_xmin")}, UnknownHorizon()
		for range 12 {
			want := primarySlot{xid.Draw(t, "xmin"), xid.Draw(t, "catalog_xmin")}
			horizon := protocol.Horizon{Xmin: want[0], CatalogXmin: want[1]}
			plan, before := known.Plan(horizon), slot
			followed := plan.InterimXmin == 0 || rapid.Bool().Draw(t, "the second connection opens")
			if !followed {
				plan = HorizonPlan{Messages: []protocol.Horizon{horizon}}
			}
			for _, m := range plan.Messages {
				slot.receive(m)
				known = known.Sent(m)
				// What was protected, and is still wanted, stays protected.
				for i := range slot {
					kept := max(before[i], want[i])
					if before[i] != 0 && want[i] != 0 && older(kept, slot[i]) && older(kept, plan.InterimXmin) {
						t.Fatalf("from %v to %v by way of %v, with %d on the second connection", before, want, slot, plan.InterimXmin)
					}
				}
			}
			if followed && (slot != want || len(known.Plan(horizon).Messages) != 0) {
				t.Fatalf("the slot has %v, want %v, and next comes %v", slot, want, known.Plan(horizon))
			}
			if rapid.IntRange(0, 4).Draw(t, "reconnect") == 0 {
				known = UnknownHorizon()
			}
		}
	})
}

func TestStatus(t *testing.T) {
	const durable = 100
	behind := []Claim{{Slot: "a", Flushed: 80, Replayed: 40}, {Slot: "archive", Flushed: 60}, {Slot: "new"}}
	for name, c := range map[string]struct {
		claims    []Claim
		mode      AckMode
		answering bool
		flush     protocol.LSN
		apply     protocol.LSN
	}{
		"spool":                  {behind, AckSpool, false, durable, 40},
		"spool, answering":       {behind, AckSpool, true, durable, 40},
		"downstream":             {behind, AckDownstream, false, 60, 40},
		"downstream, answering":  {behind, AckDownstream, true, 0, 40},
		"no consumers":           {nil, AckDownstream, true, durable, durable},
		"a claim past the spool": {[]Claim{{Flushed: 500, Replayed: 500}}, AckDownstream, false, durable, durable},
	} {
		want := protocol.StandbyStatus{Write: durable, Flush: c.flush, Apply: c.apply}
		if got := summarize(c.claims, nil).Status(c.mode, durable, c.answering); got != want {
			t.Errorf("%s: got %+v, want %+v", name, got, want)
		}
	}
}

func TestOnlyAClaimToMoreExceeds(t *testing.T) {
	old := Claim{Flushed: 50, Horizon: protocol.Horizon{Xmin: 50}}
	for claim, want := range map[Claim]bool{
		old: false, {}: false, {Flushed: 60, Horizon: protocol.Horizon{Xmin: 60}}: false,
		{Flushed: 40}: true, {Replayed: 90}: true,
		{Horizon: protocol.Horizon{Xmin: 40}}:        true,
		{Horizon: protocol.Horizon{CatalogXmin: 90}}: true,
	} {
		if claim.Exceeds(old) != want {
			t.Errorf("%+v: want %t", claim, want)
		}
	}
}

func TestExpireXmin(t *testing.T) {
	both := protocol.Horizon{Xmin: 5, CatalogXmin: 4}
	got := []protocol.Horizon{
		ExpireXmin(both, time.Hour-1, time.Hour), ExpireXmin(both, time.Hour, 0), ExpireXmin(both, time.Hour, time.Hour),
	}
	if want := []protocol.Horizon{both, both, {CatalogXmin: 4}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

const size protocol.SegmentSize = 1 << 20

func drawRetention(t *rapid.T) walRetention {
	lsn := rapid.Map(rapid.Uint64Range(0, 40), func(n uint64) protocol.LSN { return protocol.LSN(n << 18) })
	r := walRetention{
		SegmentSize: size, Start: size.Floor(lsn.Draw(t, "start")),
		Needed: lsn.Draw(t, "needed"), Expired: lsn.Draw(t, "expired"),
	}
	r.End, r.Size, r.MaxSize = r.Start+lsn.Draw(t, "length"), rapid.Uint64Range(1, 200).Draw(t, "size"), 100
	return r
}

func TestTrimKeepsWhatItMust(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := drawRetention(t)
		plan, over := r.Plan(), r.Size > r.MaxSize
		switch trims := plan.Start > r.Start; {
		case plan.Start < r.Start || plan.Start != size.Floor(plan.Start):
			t.Fatalf("starts at %s", plan.Start)
		case trims && (plan.Start >= r.End || r.Needed != 0 && plan.Start > r.Needed):
			t.Fatalf("trims what is needed, up to %s", plan.Start)
		case trims && !over && (plan.Start > r.Expired || r.Needed != 0 && size.Next(plan.Start) > r.Needed):
			t.Fatalf("trims early, up to %s", plan.Start)
		}
	})
}

func TestTrimDoesWhatItCan(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := drawRetention(t)
		plan, over := r.Plan(), r.Size > r.MaxSize
		switch trims := plan.Start > r.Start; {
		case plan.Full && (!over || r.Needed == 0 || r.Needed >= size.Next(plan.Start)):
			t.Fatalf("is full, but no consumer is in the way")
		case over && !trims && !plan.Full && r.End > size.Next(r.Start):
			t.Fatalf("is over the limit and does nothing")
		case r.Needed == 0 && min(r.Expired+1, r.End) > size.Next(plan.Start):
			t.Fatalf("keeps an expired segment at %s", plan.Start)
		}
	})
}

func TestTakeoverIsProtected(t *testing.T) {
	replaying := protocol.StandbyStatus{Flush: 100, Apply: 90}
	for takeover, want := range map[Takeover]bool{
		{HorizonReported: true}: false,
		{Status: replaying, HorizonReported: true, SpoolStart: 101}: false,
		{Status: replaying, HorizonReported: true, SpoolStart: 100}: true,
		{Status: replaying}: false,
		{Status: replaying, StreamingFor: horizonPatience}: true,
		{Status: protocol.StandbyStatus{Flush: 100}}:       true,
	} {
		if takeover.Protected() != want {
			t.Errorf("%+v: want %t", takeover, want)
		}
	}
}

func summarize(claims []Claim, ackSlots []protocol.SlotName) (summary Summary) {
	for _, claim := range claims {
		summary.Add(claim, ackSlots)
	}
	return summary
}
