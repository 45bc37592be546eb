package feedback

import (
	"cmp"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Item is the beginning of a transaction, or a logical message outside one, at the head of a slot's queue.
type Item struct {
	// Position is the item's commit LSN.
	Position protocol.LSN
	// From is set if Position lies within the item's last WAL record, where PostgreSQL would take the item for passed. It
	// is then a position before that record, and after the feed's earlier items.
	From protocol.LSN
	// XID is zero for a message. A message has no commit time, so its Committed equals its Received.
	XID protocol.XID
	// Received is when the relay had spooled the item's last byte.
	Committed, Received time.Time
	Numbering           Numbering
	// Doubtful says that a salvage may have decoded the item wrongly.
	Doubtful bool
	// Phase is set on the items of a prepared transaction. Position and Committed are then those of that step.
	Phase Phase
}

// Before returns the position that a consumer may confirm while the item waits, and from which it gets the item.
func (i Item) Before() protocol.LSN { return cmp.Or(i.From, i.Position) }

// Policy is what the config file says of a slot.
type Policy struct {
	Delay time.Duration `json:"delay,omitzero"`
	Hold  []Match       `json:"hold,omitempty"`
}

// Gate is what operators and hold rules have decided for a slot. The zero gate leaves all to the policy.
type Gate struct {
	// OwnDelay says that Delay overrides the policy's.
	OwnDelay bool          `json:"own_delay,omitzero"`
	Delay    time.Duration `json:"delay,omitzero"`
	Paused   bool          `json:"paused,omitzero"`
	Stop     Stop          `json:"stop,omitzero"`
	Hold     Hold          `json:"hold,omitzero"`
	// The items before Approved are exempt from hold rules. The items before Stepped are exempt from everything but
	// their skips.
	Approved protocol.LSN `json:"approved,omitzero"`
	Stepped  protocol.LSN `json:"stepped,omitzero"`
	// Accepted is the last stretch whose gap an operator has accepted.
	Accepted Stretch `json:"accepted,omitzero"`
	// Skipped says that a skip has left the spool since the last resync. The consumer differs on purpose then.
	Skipped bool `json:"skipped,omitzero"`
	// Revived is where a resync has begun the slot anew. A subscriber that names an earlier position is not the one that
	// was brought there.
	Revived protocol.LSN `json:"revived,omitzero"`
	// Parallel is with how many workers the subscriber may apply a backlog. Zero leaves that to the slot's rule.
	Parallel int `json:"parallel,omitzero"`
}

// Stop is a stop point. It goes by Position if that is known, and else by XID or Time.
type Stop struct {
	Position protocol.LSN `json:"position,omitzero"`
	XID      protocol.XID `json:"xid,omitzero"`
	Time     time.Time    `json:"time,omitzero"`
	// CatchUp waives the delay for the items before the stop point.
	CatchUp bool `json:"catch_up,omitzero"`
	// Reached says that a stream has come to the stop point. Position and XID are then those of the item that waits.
	Reached bool `json:"reached,omitzero"`
}

// Set reports whether there is a stop point.
func (s Stop) Set() bool { return s.Position != 0 || s.XID != 0 || !s.Time.IsZero() }

// Blocks reports whether an item is at or past the stop point.
func (s Stop) Blocks(item Item) bool {
	switch {
	case s.Position != 0:
		return item.Position >= s.Position
	case s.XID != 0:
		return item.XID == s.XID
	}
	return !s.Time.IsZero() && !item.Committed.Before(s.Time)
}

// Hold is a stop that the gate has made by itself.
type Hold struct {
	Position protocol.LSN `json:"position,omitzero"`
	XID      protocol.XID `json:"xid,omitzero"`
	// Rule is the hold rule that matched. Without a rule, the stream has met a Gap, the item is Doubtful, or the item's
	// skip is stale under its Numbering.
	Rule      Match     `json:"rule,omitzero"`
	Gap       Gap       `json:"gap,omitzero"`
	Numbering Numbering `json:"numbering,omitzero"`
	Doubtful  bool      `json:"doubtful,omitzero"`
}

// Set reports whether there is a hold.
func (h Hold) Set() bool { return h.Position != 0 }

// ForStaleSkip reports whether the cause of the hold is a stale skip.
func (h Hold) ForStaleSkip() bool { return h.Rule == (Match{}) && !h.Doubtful && !h.Gap.Set() }

// Blocks reports whether an item is at or past the held item.
func (h Hold) Blocks(item Item) bool { return h.Position != 0 && item.Position >= h.Position }

// Action is what a stream does with an item.
type Action string

// The actions.
const (
	// Send lets the item through, without what Verdict.Skip covers.
	Send Action = "send"
	// Omit passes over the item.
	Omit Action = "omit"
	// NeedTally asks for another decision, with a tally of what Verdict.Skip leaves.
	NeedTally Action = "tally"
	// Delayed keeps the item until Verdict.Release. Paused, Stopped and Held keep it until the gate changes.
	Delayed Action = "delayed"
	Paused  Action = "paused"
	Stopped Action = "stopped"
	Held    Action = "held"
	// Barred keeps it for the moment that a comparison takes its snapshots.
	Barred Action = "barred"
)

// Closed reports whether the item has to wait.
func (a Action) Closed() bool { return a != Send && a != Omit && a != NeedTally }

// Verdict is the gate's decision on an item.
type Verdict struct {
	Action  Action
	Release time.Time
	Skip    Skip
}

// DelayUnder returns the delay in force.
func (g Gate) DelayUnder(policy Policy) time.Duration {
	if g.OwnDelay {
		return g.Delay
	}
	return policy.Delay
}

// Release returns when the delay lets an item go.
func (g Gate) Release(policy Policy, item Item) time.Time {
	if item.Position < g.Stepped || g.Stop.CatchUp && item.Position < g.Stop.Position {
		return item.Received
	}
	return item.Received.Add(g.DelayUnder(policy))
}

// HoldsBack reports whether the slot is behind on purpose, or will be.
func (g Gate) HoldsBack(policy Policy) bool {
	return g.DelayUnder(policy) > 0 || g.Paused || g.Stop.Set() || g.Hold.Position != 0
}

// Decide says what becomes of the item at the head of the queue. The tally is nil until a verdict of NeedTally has
// asked for it. If next differs from g, it must be stored before the verdict is acted on.
//
// A stop point also stops before a skipped item, so that the slot stays where it is
// until it is resumed. Hold rules come before the delay, so that they warn early.
func (g Gate) Decide(policy Policy, item Item, skip Skip, tally *Tally, now time.Time) (verdict Verdict, next Gate) {
	stepped := item.Position < g.Stepped
	switch {
	case g.Paused && !stepped:
		return Verdict{Action: Paused}, g
	case g.Hold.Blocks(item) && !stepped:
		return Verdict{Action: Held}, g
	case g.Stop.Blocks(item) && !stepped:
		g.Stop = Stop{Position: item.Position, XID: item.XID, CatchUp: g.Stop.CatchUp, Reached: true}
		return Verdict{Action: Stopped}, g
	case skip.Stale(item.Numbering):
		g.Hold = Hold{Position: item.Position, XID: item.XID, Numbering: item.Numbering}
		g.Stepped = min(g.Stepped, item.Position)
		return Verdict{Action: Held}, g
	case stepped, item.Position < g.Approved, skip.Whole:
	case item.Doubtful:
		g.Hold = Hold{Position: item.Position, XID: item.XID, Doubtful: true}
		return Verdict{Action: Held}, g
	case len(policy.Hold) > 0 && tally == nil:
		return Verdict{Action: NeedTally, Skip: skip}, g
	case len(policy.Hold) > 0:
		if rule, found := policy.Holds(*tally); found {
			g.Hold = Hold{Position: item.Position, XID: item.XID, Rule: rule}
			return Verdict{Action: Held}, g
		}
	}
	// A skipped item waits out the delay too, so that an operator has that long to take the skip back. A clock that was
	// set back must not stall a slot without a delay.
	if release := g.Release(policy, item); release.After(item.Received) && now.Before(release) {
		return Verdict{Action: Delayed, Release: release}, g
	}
	// The consumer gets a skipped PREPARE without its changes, since it is going to get the transaction's end.
	if skip.Whole && item.Phase == "" {
		return Verdict{Action: Omit}, g
	}
	return Verdict{Action: Send, Skip: skip}, g
}

// Holds returns the first hold rule that matches.
func (p Policy) Holds(tally Tally) (rule Match, found bool) {
	for _, rule := range p.Hold {
		if rule.Matches(tally) {
			return rule, true
		}
	}
	return Match{}, false
}

// Pause closes the gate. It also takes back the steps that no stream has acted on yet.
func (g Gate) Pause() Gate {
	g.Paused, g.Stepped = true, 0
	return g
}

// Resume lifts one restraint, and returns which: a pause, or else a hold, or else a stop point. So whoever ends a pause
// does not let through what was stopped for another reason. If there is none of them, it returns Send.
func (g Gate) Resume() (next Gate, lifted Action) {
	switch {
	case g.Paused:
		g.Paused = false
		return g, Paused
	case g.Hold.Gap.Set():
		g.Accepted, g.Hold = g.Hold.Gap.Stretch, Hold{}
		return g, Held
	case g.Hold.Position != 0:
		if !g.Hold.ForStaleSkip() {
			g.Approved = max(g.Approved, g.Hold.Position+1)
		}
		g.Hold = Hold{}
		return g, Held
	case g.Stop.Set():
		g.Stop = Stop{}
		return g, Stopped
	}
	return g, Send
}

// StopBefore replaces the stop point. A stop point with CatchUp also ends a pause.
func (g Gate) StopBefore(stop Stop) Gate {
	g.Stop, g.Paused = stop, g.Paused && !stop.CatchUp
	if stop.Position != 0 {
		g.Stepped = min(g.Stepped, stop.Position)
	}
	return g
}

// Step lets through an item, and the skipped ones before it. A stop point or a hold
// that it passes becomes a pause, so that nothing follows.
func (g Gate) Step(item Item) Gate {
	if g.Stop.Blocks(item) {
		g.Paused, g.Stop = true, Stop{}
	}
	if g.Hold.Blocks(item) {
		g.Paused, g.Hold = true, Hold{}
	}
	g.Stepped = item.Position + 1
	return g
}

// Rewind forgets which items were let through or held, so that they meet the gate again.
func (g Gate) Rewind() Gate {
	g.Approved, g.Stepped, g.Hold, g.Stop.Reached, g.Stop.CatchUp = 0, 0, Hold{}, false, false
	g.Accepted, g.Revived = Stretch{}, 0
	return g
}
