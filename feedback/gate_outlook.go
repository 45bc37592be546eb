package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// The methods in this file answer an operator's questions about a gate. They change nothing, and those about one item
// ask Decide, so that what an operator is told is what a stream will meet.

// Restraint returns what keeps the slot's items back in general: Paused, Held, Stopped or Delayed, in the order in
// which Decide looks at them. It returns Send for an open gate. A stop point counts once a stream has reached it.
func (g Gate) Restraint(policy Policy) Action {
	switch {
	case g.Paused:
		return Paused
	case g.Hold.Set():
		return Held
	case g.Stop.Reached:
		return Stopped
	case g.DelayUnder(policy) > 0:
		return Delayed
	}
	return Send
}

// Keeps reports whether the gate would keep an item from the consumer now. A hold rule counts only once a stream has
// met it, since that needs a tally of the item.
func (g Gate) Keeps(policy Policy, item Item, skip Skip, now time.Time) bool {
	verdict, _ := g.Decide(policy, item, skip, &Tally{}, now)
	return verdict.Action.Closed()
}

// HoldFor returns the hold that stands at an item, or else the hold that a stream will meet there once nothing else
// keeps it back. The tally counts what the skip leaves of the item. The result is zero if there is no such hold.
func (g Gate) HoldFor(policy Policy, item Item, skip Skip, left Tally) Hold {
	if g.Hold.Position == item.Position {
		return g.Hold
	}
	g.Paused, g.Stop, g.Hold = false, Stop{}, Hold{}
	_, next := g.Decide(policy, item, skip, &left, item.Received)
	return next.Hold
}

// PointsAt reports whether the stop point or the hold stands right before an item, so that the slot's status names it.
func (g Gate) PointsAt(item Item) bool {
	return g.Stop.Position == item.Position || g.Hold.Position == item.Position
}

// Undecided returns where the items begin that neither a stream nor a step has let through. The consumer has applied
// the items before applied.
func (g Gate) Undecided(delivery Delivery, applied protocol.LSN) protocol.LSN {
	return max(applied, delivery.Passed, g.Stepped)
}

// GateReach says whether a change to the gate can still decide what becomes of an item.
type GateReach string

const (
	// InReach means that the item has never been sent.
	InReach GateReach = "in reach"
	// InReachIfResent means that the item was sent, or may have been, and that the consumer may ask for it again.
	InReachIfResent GateReach = "in reach if resent"
	// GoneSkipped means that the item was skipped whole, and that the slot has passed it.
	GoneSkipped GateReach = "skipped"
	// GoneApplied means that the consumer has applied the item.
	GoneApplied GateReach = "applied"
	// GoneInFlight means that the running stream has sent the item, and that the consumer may be applying it.
	GoneInFlight GateReach = "in flight"
)

// GateReach says whether the gate can still decide on an item that has that skip, given the furthest position that the
// consumer has reported.
func (d Delivery) GateReach(item Item, skip Skip, reported protocol.LSN) GateReach {
	standing := d.Standing(item, reported)
	switch {
	case standing == Waiting:
		return InReach
	case standing == SentBefore, standing == InFlight && d.Suspect(reported):
		return InReachIfResent
	case skip.Whole:
		return GoneSkipped
	case standing == Applied:
		return GoneApplied
	}
	return GoneInFlight
}
