package feedback

import (
	"cmp"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// Recovery is the state of a slot that was made anew after the relay was lost. The slot has it until a stream has shown
// that its consumer goes on without a gap.
type Recovery struct {
	// The consumer is known to have all before Known, and the upstream had all from Floor on. If Floor is the later,
	// the consumer has to show where it stands.
	Known protocol.LSN `json:"known,omitzero"`
	Floor protocol.LSN `json:"floor,omitzero"`
	// End and Timeline are where the upstream's WAL ended. No consumer of this server can be past that.
	End      protocol.LSN        `json:"end,omitzero"`
	Timeline protocol.TimelineID `json:"timeline,omitzero"`
	// Seed is the lost relay's feed whose upstream slot keeps the changes. It is zero once a new feed has them.
	Seed FeedID `json:"seed,omitzero"`
	// Held says why the consumer cannot go on. It is empty if it may.
	Held string `json:"held,omitzero"`
}

// Proven reports whether the upstream is known to have had all that the consumer lacks.
func (r Recovery) Proven() bool { return r.Floor <= r.Known }

// Refusal says why a logical stream must not start at a position, or returns "" if it may. Zero is no position.
func (r Recovery) Refusal(start protocol.LSN) string {
	switch {
	case start > r.End+1: // Some clients start a byte past their last commit.
		return fmt.Sprintf("its consumer is at %s, and the primary's WAL ended at %s when the relay was recovered",
			start, r.End)
	case r.Proven(), start >= r.Floor:
		return ""
	case start == 0:
		return fmt.Sprintf("its consumer names no position, and the changes before %s were only in the lost relay", r.Floor)
	}
	return fmt.Sprintf("its consumer is at %s, and the changes from there to %s were only in the lost relay",
		start, r.Floor)
}

// Remains is what a lost relay has left on the upstream.
type Remains struct {
	// Feeds are its feeds' upstream slots.
	Feeds map[FeedID]ServerSlot
	// History and End describe the upstream's WAL.
	History protocol.History
	End     protocol.LSN
	// Written is the timeline that the ledger was written on, or zero if there is no ledger.
	Written protocol.TimelineID
	// Guarded says that the upstream is a promoted standby that the lost relay's guard never ceased to wait for.
	Guarded bool
}

// Plan returns how a logical slot goes on, and its record of a fork. The slot is to stand at the Floor.
func (r Remains) Plan(e LedgerEntry) (Recovery, Fork) {
	written := cmp.Or(e.Timeline, r.Written)
	plan := Recovery{Known: min(e.From, forkOf(written, r.History)), End: r.End, Timeline: r.History.Tip()}
	// Without the guard, a promoted standby can have a copy of the feed's slot that has moved on, and lack the ledger that
	// allowed it.
	trusted := r.Guarded || r.Written == plan.Timeline
	if promised := r.Feeds[e.Feed]; trusted && promised.Database == e.Database {
		plan.Known = max(plan.Known, promised.Position)
	}
	plan.Seed = r.seedFor(e, plan.Known)
	plan.Floor = max(plan.Known, r.Feeds[plan.Seed].Position)
	if e.TwoPhaseAt != TwoPhaseAsked { // No feed can tell which PREPAREs from before then the consumer has had.
		plan.Floor = max(plan.Floor, e.TwoPhaseAt)
	}
	switch {
	case e.Broken:
		plan.Held = "it was lost, or being resynced, before the relay was"
	case plan.Seed == 0:
		plan.Held = "the lost relay has left no usable slot in its database on the primary"
	case e.Named && r.anyTwoPhase(e.Database):
		plan.Held = "it may have been two-phase, and no ledger says since when"
	}
	if plan.Held != "" {
		plan.Seed = 0
	}
	fork := ForkSince(e.Fork, written, r.History)
	if r.Guarded && written == r.Written { // No consumer was sent anything that this server lacked.
		fork.Sent = e.Fork.Sent && !e.Fork.Cleared
	}
	return plan, fork
}

// seedFor returns the feed whose slot stands last at or before a position, or else the one that stands first. Any
// feed of the database will do, since a slot does not depend on publications.
func (r Remains) seedFor(e LedgerEntry, pos protocol.LSN) (seed FeedID) {
	for id, slot := range r.Feeds {
		usable := !slot.Invalidated && slot.Position != 0 && slot.Position <= r.End
		if !usable || slot.Database != e.Database || slot.Plugin != e.Plugin.String() {
			continue
		}
		switch best := r.Feeds[seed].Position; {
		case seed == 0, slot.Position == best && id < seed,
			slot.Position > best && slot.Position <= pos, slot.Position < best && best > pos:
			seed = id
		}
	}
	return seed
}

func (r Remains) anyTwoPhase(database string) bool {
	for _, slot := range r.Feeds {
		if slot.Database == database && slot.TwoPhase {
			return true
		}
	}
	return false
}

// ForkSince returns a slot's record of a fork, given the timeline that was last known and the upstream's history. After
// a promotion that no feed has followed, the consumer may have been sent anything past the fork.
func ForkSince(fork Fork, known protocol.TimelineID, history protocol.History) Fork {
	at := forkOf(known, history)
	if at == protocol.MaxLSN {
		return fork
	}
	return fork.With(Cut{At: at, End: at, Lost: at}, 0, protocol.MaxLSN)
}

// forkOf returns where a history leaves a timeline. That is MaxLSN for its tip or for no timeline, and the first
// position for a timeline that it lacks.
func forkOf(timeline protocol.TimelineID, history protocol.History) protocol.LSN {
	if timeline == 0 {
		return protocol.MaxLSN
	}
	_, next, _ := history.Find(timeline)
	return max(next.Begin, 1)
}

// Confirmed returns the position that a physical slot's consumer is known to have, on the upstream's history.
func (r Remains) Confirmed(e LedgerEntry) protocol.LSN {
	return min(e.From, r.End, forkOf(r.Written, r.History))
}
