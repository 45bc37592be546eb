package feedback

import (
	"cmp"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

// feedBench is a feed that the relay takes as far towards its end as it can after each line of a transcript.
type feedBench struct{ life FeedLife }

func (b *feedBench) run(t *testing.T, words []string) {
	t.Helper()
	life := &b.life
	switch words[0] {
	case "is":
		setFacts(t, words[1:], map[string]*bool{
			"healthy": &life.Healthy, "salvaging": &life.Salvaging, "kept": &life.Kept, "read": &life.Use.Read,
		})
	case "slots":
		life.Use.Slots = make([]protocol.SlotName, parsePosition(t, words[1]))
	case "legs":
		life.Use.Legs = make([]protocol.SlotName, parsePosition(t, words[1]))
	case "until":
		life.Use.LegsUntil = parsePosition(t, words[1])
	case "end":
		life.End = parsePosition(t, words[1])
	case "ack":
		life.Ack = AckMode(words[1])
	default:
		possible := b.take(FeedEvent(words[0]))
		if !possible {
			t.Fatalf("the phase %q does not allow %q", life.Phase, words[0])
		}
	}
}

func (b *feedBench) take(event FeedEvent) (possible bool) {
	b.life.Phase, possible = b.life.Phase.After(event)
	b.life.Healthy = b.life.Phase == FeedReceiving
	return possible
}

func (b *feedBench) outcome() string {
	var steps []string
	for event := b.life.Next(); event != ""; event = b.life.Next() {
		possible := b.take(event)
		if !possible {
			return "impossible " + string(event)
		}
		steps = append(steps, string(event))
	}
	return strings.Join(append(steps, cmp.Or(string(b.life.Phase), "absent")), ", ")
}

func TestFeedTranscripts(t *testing.T) {
	runTranscripts(t, "testdata/feed.txt", func() transcriptBench { return &feedBench{} })
}

// TestAFeedForgetsNoUpstreamSlot checks the table itself: a feed that may have an upstream slot can lose its record or
// be retired only by an event that says that there is no such slot, and no feed receives a second time.
func TestAFeedForgetsNoUpstreamSlot(t *testing.T) {
	mayHaveSlot := map[FeedPhase]bool{FeedCreating: true, FeedReceiving: true, FeedRetiring: true}
	for phase, row := range feedTransitions {
		for event, next := range row {
			if mayHaveSlot[phase] && !mayHaveSlot[next] && event != FeedDropSlot && event != FeedAbandon {
				t.Errorf("%q forgets the upstream slot of a feed in the phase %q", event, phase)
			}
			if next == FeedReceiving && phase != FeedCreating || event == FeedAbandon && phase != FeedCreating {
				t.Errorf("%q leads from %q to %q", event, phase, next)
			}
		}
	}
}

// mergeBench is two feeds with the same key. Feed 1 is the older.
type mergeBench struct {
	ack      AckMode
	diverged bool
	feeds    map[FeedID]*mergeFeed
}

type mergeFeed struct {
	cover              Cover
	needed, restorable protocol.LSN
	// late says that the feed has received a delayed slot's backlog later than the other feed.
	late bool
}

func (b *mergeBench) run(t *testing.T, words []string) {
	t.Helper()
	switch words[0] {
	case "ack":
		b.ack = AckMode(words[1])
		return
	case "diverged":
		b.diverged = true
		return
	}
	feed := b.feeds[FeedID(parsePosition(t, words[0]))]
	positions := map[string]*protocol.LSN{
		"starts": &feed.cover.Start, "acknowledged": &feed.cover.Acknowledged,
		"needed": &feed.needed, "restorable": &feed.restorable,
	}
	if position := positions[words[1]]; position != nil {
		*position = parsePosition(t, words[2])
	} else {
		setFacts(t, words[1:], map[string]*bool{"verified": &feed.cover.Verified, "late": &feed.late})
	}
}

func (b *mergeBench) givesWay(id, otherID FeedID) bool {
	replacement := func(survivor, feed *mergeFeed) Replacement {
		return Replacement{
			Survivor: survivor.cover, Continues: !b.diverged, RestartsDelay: survivor.late, Ack: b.ack,
			Start: feed.cover.Start, Needed: feed.needed, Restorable: feed.restorable,
		}
	}
	feed, other := b.feeds[id], b.feeds[otherID]
	return Merge{Feed: id, Other: otherID, ByOther: replacement(other, feed), ByFeed: replacement(feed, other)}.GivesWay()
}

func (b *mergeBench) outcome() string {
	switch first, second := b.givesWay(1, 2), b.givesWay(2, 1); {
	case first && second:
		return "both give way"
	case first:
		return "2 stays"
	case second:
		return "1 stays"
	}
	return "both stay"
}

func newMergeBench() *mergeBench {
	verified := Cover{Verified: true}
	return &mergeBench{ack: AckSpool, feeds: map[FeedID]*mergeFeed{1: {cover: verified}, 2: {cover: verified}}}
}

func TestMergeTranscripts(t *testing.T) {
	runTranscripts(t, "testdata/merge.txt", func() transcriptBench { return newMergeBench() })
}

// TestTwoFeedsNeverBothGiveWay matters because each feed's job decides by itself.
func TestTwoFeedsNeverBothGiveWay(t *testing.T) {
	position := rapid.Map(rapid.IntRange(0, 3), func(n int) protocol.LSN { return protocol.LSN(n) })
	rapid.Check(t, func(t *rapid.T) {
		b := newMergeBench()
		b.ack = rapid.SampledFrom([]AckMode{AckSpool, AckDownstream}).Draw(t, "ack")
		for _, feed := range []*mergeFeed{b.feeds[1], b.feeds[2]} {
			feed.cover.Start, feed.cover.Acknowledged = position.Draw(t, "start"), position.Draw(t, "acknowledged")
			feed.needed, feed.restorable = position.Draw(t, "needed"), position.Draw(t, "restorable")
		}
		if b.givesWay(1, 2) && b.givesWay(2, 1) {
			t.Fatalf("both give way: %+v and %+v", b.feeds[1], b.feeds[2])
		}
	})
}
