package feedback

import (
	"cmp"

	"github.com/walrelay/walrelay/protocol"
)

// Cut describes the part [At, End) of a feed that a promotion has left on the old timeline.
type Cut struct {
	At  protocol.LSN `json:"at"`
	End protocol.LSN `json:"end"`
	// Lost is the position of the first item in that part, or MaxLSN if it has none. Such items are the lost items.
	Lost protocol.LSN `json:"lost"`
}

// Fork records on a logical slot that its feed was cut. The same positions now mean other transactions, so the position
// that its consumer names is not taken at its word.
type Fork struct {
	Cut
	// Confirmed says that the consumer has confirmed a lost item, and Sent that a lost item was sent to it.
	Confirmed bool `json:"confirmed,omitzero"`
	Sent      bool `json:"sent,omitzero"`
	// Refused says that the consumer's last stream was refused. Cleared says that a stream has shown that the consumer has
	// no lost item.
	Refused bool `json:"refused,omitzero"`
	Cleared bool `json:"cleared,omitzero"`
	// Stale is the position that the clearing stream asked for, if that lay on the old timeline, between the fork and the
	// first lost item. A client that keeps the highest position that it has seen goes on naming that one, whatever it gets
	// meanwhile.
	Stale protocol.LSN `json:"stale,omitzero"`
}

// Set reports whether a cut is recorded.
func (f Fork) Set() bool { return f.At != 0 }

// Diverged reports whether the consumer is known to have a transaction that the primary lacks.
func (f Fork) Diverged() bool { return f.Confirmed || f.Refused }

// With returns the record after a further cut. The consumer had reported the position reported, and the items before
// offered had been sent to it.
func (f Fork) With(cut Cut, reported, offered protocol.LSN) Fork {
	cut.End = max(cut.End, f.End)
	if f.Cleared {
		f = Fork{}
	}
	f.Confirmed, f.Sent = f.Confirmed || reported > cut.Lost, f.Sent || offered > cut.Lost
	f.Cut = Cut{At: min(cut.At, cmp.Or(f.At, cut.At)), End: cut.End, Lost: min(cut.Lost, cmp.Or(f.Lost, cut.Lost))}
	return f
}

// Resume decides on a stream that asks to start at a position, or at zero for the slot's position. It returns where the
// stream starts, and the next record, in which Refused is set if it must not start. relay says that the consumer is
// another relay. That cuts its own feed, so what it confirmed before does not count.
func (f Fork) Resume(start protocol.LSN, relay bool) (from protocol.LSN, next Fork) {
	switch {
	case !f.Set(), f.Cleared:
		return f.Trust(start), f
	case start > f.Lost, start == 0 && f.Sent, f.Confirmed && !relay:
		f.Refused = true
		return 0, f
	}
	next = Fork{Cut: f.Cut, Cleared: true}
	if start > f.At {
		next.Stale = start
	}
	return min(start, f.At), next
}

// Trust returns the position that the consumer names, or zero if that is the Stale position, which says nothing.
func (f Fork) Trust(pos protocol.LSN) protocol.LSN {
	if pos == f.Stale {
		return 0
	}
	return pos
}

// Unchecked reports whether the consumer has yet to show that it has no lost item.
func (f Fork) Unchecked() bool { return f.Set() && !f.Cleared }

// CutBack forgets what the gate has let through or held past a fork. A stop point past the fork moves back to it, to be
// safe.
func (g Gate) CutBack(fork protocol.LSN) Gate {
	g.Approved, g.Stepped, g.Revived = min(g.Approved, fork), min(g.Stepped, fork), min(g.Revived, fork)
	if g.Hold.Position >= fork {
		g.Hold = Hold{}
	}
	if g.Stop.Position >= fork {
		g.Stop = Stop{Position: fork, CatchUp: g.Stop.CatchUp}
	}
	return g
}

// CutBack forgets what was sent past a fork.
func (d Delivery) CutBack(fork protocol.LSN) Delivery {
	d.Started, d.Offered = min(d.Started, fork), min(d.Offered, fork)
	d.Passed, d.Doubt.Position = min(d.Passed, fork), min(d.Doubt.Position, fork)
	d.Setback.To = min(d.Setback.To, fork)
	if d.Resent.Position >= fork {
		d.Resent = Resent{}
	}
	for i, cut := range d.Cutoffs {
		d.Cutoffs[i].At = min(cut.At, fork)
	}
	return d
}
