//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"
)

// parts is a set of things that faults act on.
type parts uint32

const (
	primary parts = 1 << iota
	candidate
	first
	mirror
	tier
	standby
	liveSubscriber
	delayedSubscriber
	tierSubscriber
	upstreamPath
	mirrorPath
	consumerPath
	tierPath
	tierConsumerPath
	// store is that of the pair's archive.
	store
	// newSlots stands for the slots that a relay has not taken over yet, which a promotion would lose.
	newSlots

	// trunk is what a change passes, or waits for, on its way to a consumer of the first relay.
	trunk = primary | candidate | first | mirror | upstreamPath | mirrorPath | consumerPath | store
)

// card is one fault that the schedule can deal.
type card struct {
	kind, target string
	// holds are the parts that the fault acts on or needs in working order. Faults that share no part can overlap.
	holds parts
	// A probe does its work in inject, after the other faults of its round have begun. A promotion is dealt like
	// a probe, and its round begins with an audit.
	probe, promotion bool
	endsRelay        bool
	// inject begins the fault. It returns a function that ends the fault, or nil if nothing is left to end.
	inject func(*rand.Rand) (heal func())
}

const (
	maxOverlap = 4
	// Within a round, up to maxGap passes after each step, and up to maxHold with all faults in force.
	maxGap, maxHold = 300 * time.Millisecond, 1500 * time.Millisecond
	// One round in longOdds lasts beyond every timeout.
	longOdds     = 10
	auditedEvery = 10
)

// schedule deals the cards from a shuffled deck, so that each comes once before any comes twice. It
// depends on the seed alone; what a fault meets depends on timing too.
type schedule struct {
	random      *rand.Rand
	cards, deck []card
	unaudited   int

	injected int
	counts   map[string]int
	journal
}

// journal has what a run has done, for the report of a failure.
type journal struct{ lines []string }

// deal takes up to maxOverlap cards that share no part from the deck. Probes and promotions come last in the hand.
func (s *schedule) deal() (hand []card) {
	if len(s.deck) == 0 {
		s.deck = slices.Clone(s.cards)
		s.random.Shuffle(len(s.deck), func(i, j int) { s.deck[i], s.deck[j] = s.deck[j], s.deck[i] })
	}
	var held parts
	var probes []card
	room := 1 + s.random.IntN(maxOverlap)
	s.deck = slices.DeleteFunc(s.deck, func(f card) bool {
		if room == 0 || f.holds&held != 0 {
			return false
		}
		room, held = room-1, held|f.holds
		if f.probe || f.promotion {
			probes = append(probes, f)
		} else {
			hand = append(hand, f)
		}
		return true
	})
	return append(hand, probes...)
}

func (j *journal) note(format string, args ...any) {
	j.lines = append(j.lines, clock()+" "+fmt.Sprintf(format, args...))
}

func (s *schedule) pause(most time.Duration) { time.Sleep(time.Duration(s.random.Int64N(int64(most)))) }

// playRound injects some faults, ends them in another order, and waits until commits get through again.
func (s *schedule) playRound(c *cluster) {
	hand := s.deal()
	s.unaudited++
	if s.unaudited > auditedEvery || slices.ContainsFunc(hand, func(f card) bool { return f.promotion }) {
		s.note("audit")
		c.audit()
		s.unaudited = 0
	}
	c.maybeAlter(hand)
	heals := make([]func(), len(hand))
	for i, f := range hand {
		s.injected++
		s.counts[f.kind]++
		s.note("fault %d: %s %s", s.injected, f.kind, f.target)
		heals[i] = f.inject(rand.New(rand.NewPCG(s.random.Uint64(), 0)))
		s.pause(maxGap)
	}
	s.pause(maxHold)
	if s.random.IntN(longOdds) == 0 {
		time.Sleep(timeout)
	}
	for _, i := range s.random.Perm(len(hand)) {
		if heals[i] != nil {
			s.note("  end of %s %s", hand[i].kind, hand[i].target)
			heals[i]()
			s.pause(maxGap)
		}
	}
	c.afterRound()
}
