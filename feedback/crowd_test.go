package feedback

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// In these tests every log ends at crowdEnd, and takes one byte for each position.
const (
	crowdLimit              = 1920
	crowdEnd   protocol.LSN = 10_000
)

func crowdOf(feeds map[FeedID]FeedFlow, backlogs ...Backlog) Crowd {
	return Crowd{
		Limit: crowdLimit, WALStart: crowdEnd - 2000, Feeds: feeds, Backlogs: backlogs,
		SizeOf: func(_ FeedID, s Span) uint64 { return min(s.To, crowdEnd).Since(s.From) },
	}
}

// lagOf returns the backlog of a slot that is that far behind a log's end.
func lagOf(slot protocol.SlotName, log FeedID, lag protocol.LSN, changes ...func(*Backlog)) Backlog {
	b := Backlog{Slot: slot, Log: log, Span: Span{From: crowdEnd - lag, To: protocol.MaxLSN}}
	for _, change := range changes {
		change(&b)
	}
	return b
}

func evicted(b *Backlog)   { b.Quota.WhenFull = EvictWhenFull }
func streaming(b *Backlog) { b.Streaming = true }
func spare(b *Backlog)     { b.Spare = true }

func limitedTo(size uint64) func(*Backlog) { return func(b *Backlog) { b.Quota.MaxSize = size } }

func keeping(size protocol.LSN) func(*Backlog) {
	return func(b *Backlog) { b.Kept = Span{From: b.From, To: b.From + size} }
}

func describePlan(plan CrowdPlan) string {
	var parts []string
	for _, id := range slices.Sorted(maps.Keys(plan.Splits)) {
		parts = append(parts, fmt.Sprint("split ", id, " ", plan.Splits[id]))
	}
	for _, id := range slices.Sorted(maps.Keys(plan.Waits)) {
		if plan.Waits[id] {
			parts = append(parts, fmt.Sprint(id, " waits"))
		}
	}
	for _, id := range plan.UnparkFeeds {
		parts = append(parts, fmt.Sprint("unpark ", id))
	}
	for i, slots := range [][]protocol.SlotName{plan.Park, plan.Unpark, plan.Evict} {
		if len(slots) > 0 {
			parts = append(parts, fmt.Sprint([]string{"park ", "unpark ", "evict "}[i], slots))
		}
	}
	return strings.Join(parts, ", ")
}

func TestOnlyLaggardsWait(t *testing.T) {
	growing := map[FeedID]FeedFlow{1: {}, 2: {}}
	flow := func(f FeedFlow) map[FeedID]FeedFlow { return map[FeedID]FeedFlow{1: f, 2: {}} }
	parked, caughtUp := flow(FeedFlow{Parked: true}), flow(FeedFlow{Parked: true, CaughtUp: true})
	waited := func(log FeedID, c Crowd) Crowd {
		c.Waited = map[FeedID]bool{log: true}
		return c
	}
	for name, c := range map[string]struct {
		crowd Crowd
		want  string
	}{
		"two thirds fit": {crowdOf(growing, lagOf("a", 0, 1280)), ""},
		"and no more":    {crowdOf(growing, lagOf("a", 0, 1281), lagOf("b", 0, 700), lagOf("c", 0, 600)), "park [a b]"},
		"of all logs, the largest backlog goes first": {
			crowdOf(growing, lagOf("a", 0, 40), lagOf("b", 1, 1210), lagOf("c", 1, 10), lagOf("d", 2, 40)), "split 1 [c]",
		},
		"and then the next, until the rest fits": {
			crowdOf(growing, lagOf("a", 0, 600), lagOf("b", 1, 700), lagOf("d", 2, 40)), "split 1 [], park [a]",
		},
		"a log stops if its parking is overdue": {crowdOf(growing, lagOf("a", 0, 1441)), "0 waits, park [a]"},
		"until none is due":                     {waited(0, crowdOf(growing, lagOf("a", 0, 1281))), "0 waits, park [a]"},
		"a second laggard gets half of what is left": {
			crowdOf(growing, lagOf("a", 0, 5000, keeping(1280)), lagOf("b", 1, 160)), "",
		},
		"and not more": {
			crowdOf(growing, lagOf("a", 0, 5000, keeping(1280)), lagOf("b", 1, 161)), "split 1 []",
		},
		"what is kept costs no more":  {crowdOf(growing, lagOf("a", 0, 1300, keeping(1280)), lagOf("b", 0, 600)), ""},
		"a small backlog never waits": {crowdOf(growing, lagOf("a", 0, 5000, keeping(1650)), lagOf("b", 1, 30)), ""},
		"a failed feed does not grow": {crowdOf(flow(FeedFlow{Ended: true}), lagOf("a", 1, 1500)), ""},

		"a slot that may be evicted is not parked": {crowdOf(growing, lagOf("a", 0, 1900, evicted)), ""},
		"and leaves a feed that is": {
			crowdOf(growing, lagOf("a", 1, 1500, evicted), lagOf("b", 1, 1300)), "split 1 [a]",
		},
		"a limit of its own parks a slot": {
			crowdOf(growing, lagOf("a", 1, 101, limitedTo(100)), lagOf("b", 1, 900)), "split 1 [b]",
		},
		"or evicts it":                {crowdOf(growing, lagOf("a", 0, 101, limitedTo(100), evicted)), "evict [a]"},
		"a spare route is no backlog": {crowdOf(growing, lagOf("a", 1, 500, limitedTo(100), spare)), ""},

		"a parked feed waits until a quarter is drained": {waited(1, crowdOf(parked, lagOf("a", 1, 961))), "1 waits"},
		"then it goes on":          {waited(1, crowdOf(parked, lagOf("a", 1, 960))), ""},
		"until it is full again":   {crowdOf(parked, lagOf("a", 1, 1281)), "1 waits"},
		"others have room first":   {crowdOf(parked, lagOf("a", 1, 1200), lagOf("b", 2, 100)), "1 waits"},
		"it ends its parking last": {crowdOf(caughtUp, lagOf("a", 1, 960)), "unpark 1"},
		"a consumer that has drained it leaves it": {
			crowdOf(parked, lagOf("a", 1, 1300), lagOf("b", 1, 100, streaming), lagOf("c", 1, 100)), "split 1 [b], 1 waits",
		},

		"a parked slot stays so outside the spool": {crowdOf(growing, lagOf("a", 0, 2001, keeping(10))), ""},
		"and while it does not fit":                {crowdOf(growing, lagOf("a", 0, 1000, keeping(10))), ""},
		"then it is back":                          {crowdOf(growing, lagOf("a", 0, 900, keeping(10))), "unpark [a]"},
		"unless it may be evicted by now": {
			crowdOf(growing, lagOf("a", 0, 2001, keeping(10), evicted), lagOf("b", 0, 1500, keeping(10), evicted)),
			"unpark [b], evict [a]",
		},
	} {
		if got := describePlan(c.crowd.Plan()); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

// Each of many slots is abandoned once the one before has been parked.
func TestLaggardsLeaveRoomForTheOthers(t *testing.T) {
	feeds, backlogs := map[FeedID]FeedFlow{}, []Backlog{}
	for id := FeedID(1); id <= 8; id++ {
		feeds[id], backlogs = FeedFlow{}, append(backlogs, lagOf(protocol.SlotName(fmt.Sprint("s", id)), id, 0))
		for len(crowdOf(feeds, backlogs...).Plan().Splits) == 0 {
			backlogs[id-1].From--
		}
		feeds[id] = FeedFlow{Parked: true}
	}
	usage := SpoolUsage{Limit: crowdLimit, SegmentSize: tinySegment}
	for _, b := range backlogs {
		usage.Feeds = append(usage.Feeds, FeedUsage{ID: b.Log, LogUsage: neededLog(crowdEnd - b.From)})
	}

	left := usage.Without(crowdOf(feeds, backlogs...).Plan().Frozen)

	if _, plan := retentionPass(t, left); left.Limit < crowdLimit/8 || plan.FeedsFull || plan.WALFull {
		t.Errorf("%d of %d bytes are left, and the plan is %+v", left.Limit, crowdLimit, plan)
	}
}
