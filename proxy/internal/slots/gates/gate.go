package gates

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Gate decides which items one logical slot's stream may send, and stores what operators have decided for that slot.
// It is safe for concurrent use.
type Gate struct {
	Slot   protocol.SlotName
	Shapes *Shapes
	Apply  Apply

	set     *Set
	changed notify.Signal
	state   atomic.Pointer[feedback.Gate]
	policy  atomic.Pointer[feedback.Policy]
	barrier atomic.Pointer[Barrier]
	// ruleWorkers is parallel in the slot's rule. It is no part of the policy, since it keeps nothing back.
	ruleWorkers atomic.Int32

	// turn is held for a decision on an item, and for an edit until it is stored. The slot's stream waits for it, so
	// nobody may read an item while holding it.
	turn   sync.Mutex
	stored catalog.Gate
	// stamp is that of the last barrier, in microseconds.
	stamp int64

	// mu guards the fields below. A writer holds both turn and mu, so a reader needs only one of the two.
	mu       sync.Mutex
	delivery feedback.Delivery
	skips    map[protocol.LSN]feedback.Skip
	// oldestSkip is no later than any position in skips. It is zero if there never was a skip.
	oldestSkip protocol.LSN
	waiting    Waiting
}

// Waiting is the item that a stream is kept at.
type Waiting struct {
	feedback.Item
	feedback.Verdict
}

// State returns what operators and hold rules have decided.
func (g *Gate) State() feedback.Gate { return *g.state.Load() }

// Policy returns what the config file says of the slot.
func (g *Gate) Policy() feedback.Policy { return *g.policy.Load() }

// DelayInForce returns the slot's own delay, or else its policy's.
func (g *Gate) DelayInForce() time.Duration { return g.State().DelayUnder(g.Policy()) }

// HoldsBack reports whether the slot is behind on purpose, or will be.
func (g *Gate) HoldsBack() bool { return g.State().HoldsBack(g.Policy()) }

// Clear reports whether the gate has no reason to look at a transaction before it is sent.
func (g *Gate) Clear() bool { return !g.HoldsBack() && len(g.Policy().Hold) == 0 }

// Progress returns what the consumer has, and the item that its stream is kept at, which is zero if there is none.
func (g *Gate) Progress() (feedback.Delivery, Waiting) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.delivery, g.waiting
}

// Skip returns an item's skip, which may be empty.
func (g *Gate) Skip(pos protocol.LSN) feedback.Skip {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.skips[pos]
}

// SkipsFrom counts the items at or after pos that have a skip.
func (g *Gate) SkipsFrom(pos protocol.LSN) (n int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for at := range g.skips {
		if at >= pos {
			n++
		}
	}
	return n
}

func (g *Gate) putSkip(skip feedback.Skip) {
	if skip.Empty() {
		delete(g.skips, skip.Position)
		return
	}
	g.skips[skip.Position] = skip
	if g.oldestSkip == 0 || skip.Position < g.oldestSkip {
		g.oldestSkip = skip.Position
	}
}

// ForgetSkips removes the skips of the items before a position, which have left the spool. A skip is kept until then,
// because a rewind must find it.
func (g *Gate) ForgetSkips(before protocol.LSN) error {
	g.mu.Lock()
	due := len(g.skips) > 0 && g.oldestSkip < before
	g.mu.Unlock()
	if !due {
		return nil
	}
	return g.EditLocally(audit.Actor{}, func(d *Draft) error {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.oldestSkip = protocol.MaxLSN
		for pos := range g.skips {
			if pos < before {
				d.SetSkip(feedback.Skip{Position: pos})
				d.Skipped = true
			} else {
				g.oldestSkip = min(g.oldestSkip, pos)
			}
		}
		return nil
	})
}

// CutBack forgets all about the items past a fork, since other items are going to have their positions.
func (g *Gate) CutBack(fork protocol.LSN) error {
	if err := g.Shapes.CutBack(fork); err != nil {
		return err
	}
	return g.EditLocally(audit.Relay, func(d *Draft) error {
		g.barrier.Store(nil)
		d.Gate, d.Delivery = d.CutBack(fork), d.Delivery.CutBack(fork)
		for pos := range g.skips {
			if pos >= fork {
				d.SetSkip(feedback.Skip{Position: pos})
			}
		}
		return nil
	})
}

// Changed has a value whenever a decision may have changed since it was last received from.
// The stream then also asks its consumer for a reply.
func (g *Gate) Changed() <-chan struct{} { return g.changed }

// Wake gives Changed a value.
func (g *Gate) Wake() { g.changed.Raise() }

// Begin notes that a stream starts at pos.
func (g *Gate) Begin(pos protocol.LSN) error {
	g.turn.Lock()
	defer g.turn.Unlock()
	g.note(g.delivery.Begin(pos), Waiting{})
	return g.commit(g.draft(audit.Actor{}))
}

// End notes that the stream is over.
func (g *Gate) End() error {
	g.turn.Lock()
	defer g.turn.Unlock()
	g.note(g.delivery.End(), Waiting{})
	return errors.Join(g.commit(g.draft(audit.Actor{})), g.Shapes.Store())
}

// Amend changes the delivery of the running stream. End stores it.
func (g *Gate) Amend(change func(feedback.Delivery) feedback.Delivery) {
	g.turn.Lock()
	defer g.turn.Unlock()
	g.note(change(g.delivery), g.waiting)
}

func (g *Gate) note(delivery feedback.Delivery, waiting Waiting) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.delivery, g.waiting = delivery, waiting
}

// Tally is a count of what a skip leaves of an item.
type Tally struct {
	Position protocol.LSN
	Skip     feedback.Skip
	Left     feedback.Tally
}

// Admit decides on the item at the head of the stream. A tally of another item, or under
// another skip, is ignored. Once the verdict is Send or Omit, the item counts as gone by.
func (g *Gate) Admit(item feedback.Item, tally *Tally, now time.Time) (feedback.Verdict, error) {
	g.turn.Lock()
	defer g.turn.Unlock()
	if g.Barrier().Bars(item) {
		g.note(g.delivery, Waiting{})
		return feedback.Verdict{Action: feedback.Barred}, nil
	}
	skip, state := g.skips[item.Position], g.state.Load()
	var left *feedback.Tally
	if tally.Position == item.Position && tally.Skip.Equal(skip) {
		left = &tally.Left
	}
	verdict, next := state.Decide(g.Policy(), item, skip, left, now)
	if next != *state {
		if err := g.latch(verdict.Action, item, next); err != nil {
			return feedback.Verdict{}, err
		}
	}
	switch {
	case verdict.Action.Closed():
		g.note(g.delivery, Waiting{Item: item, Verdict: verdict})
	case verdict.Action != feedback.NeedTally:
		suspected := g.delivery.Suspect(0)
		g.note(g.delivery.Pass(item, verdict.Action == feedback.Send), Waiting{})
		if g.delivery.Suspect(0) && !suspected {
			g.set.log.Warn(
				"a consumer keeps asking for the same transaction, and may be failing on it or one soon after",
				zap.String("slot", string(g.Slot)), zap.Uint32("xid", uint32(item.XID)),
				zap.Stringer("lsn", item.Position))
		}
	}
	return verdict, nil
}

// MeetGap reports whether a stream must wait at a gap, which may be none. See feedback.Gate.MeetGap.
func (g *Gate) MeetGap(gap feedback.Gap, at feedback.Item) (closed bool, err error) {
	g.turn.Lock()
	defer g.turn.Unlock()
	d := g.draft(audit.Relay)
	before := d.Gate
	closed, d.Gate = before.MeetGap(gap, at)
	switch {
	case d.Gate == before:
		return closed, nil
	case closed:
		d.Record(audit.Hold, "held at %s: %s", at.Position, gap.Cause)
	default:
		d.Record(audit.Resume,
			"ended the hold at %s, since its consumer no longer lacks anything there", before.Hold.Position)
	}
	return closed, g.commit(d)
}

// latch stores that the stream has come to a stop point or a hold.
func (g *Gate) latch(action feedback.Action, item feedback.Item, next feedback.Gate) error {
	d := g.draft(audit.Relay)
	d.Gate = next
	if action == feedback.Held {
		d.Record(audit.Hold, "held before %s: %s", audit.Item(item.XID, item.Position), HoldCause(next.Hold))
	} else {
		d.Record(audit.Stop, "stopped before %s", audit.Item(item.XID, item.Position))
	}
	return g.commit(d)
}

// HoldCause says why a slot is held.
func HoldCause(hold feedback.Hold) string {
	if hold.Gap.Set() {
		return hold.Gap.Cause
	}
	if hold.Doubtful {
		return "salvage may have decoded it wrongly, since catalog rows were cleaned up while it was open"
	}
	if hold.ForStaleSkip() {
		return "its tables or rows were skipped under other publications or options, so that skip no longer applies"
	}
	return "it matches the hold rule " + hold.Rule.String()
}

// commit stores a draft, and then makes it count.
func (g *Gate) commit(d *Draft) error {
	record := catalog.Gate{ID: g.stored.ID, Gate: d.Gate, Delivery: d.Delivery.Stored()}
	if record != g.stored || len(d.skips)+len(d.entries) > 0 {
		if err := g.set.catalog.PutGate(record, slices.Collect(maps.Values(d.skips)), d.entries...); err != nil {
			return err
		}
	}
	audit.Log(g.set.log, d.entries...)
	g.stored = record
	g.state.Store(new(d.Gate))
	g.mu.Lock()
	defer g.mu.Unlock()
	g.delivery = d.Delivery
	for _, skip := range d.skips {
		g.putSkip(skip)
	}
	return nil
}
