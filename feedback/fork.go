package feedback

import (
	"cmp"

	"github.com/walrelay/walrelay/protocol"
)

// Cut describes the part [At, End) of a feed that a promotion has left on the old timeline.
type Cut struct {
	At  protocol.LSN `json:"at"`
	End protocol.LSN `json:"end"`
	// Lost is the position of its first item, or MaxLSN if it has none.
	Lost protocol.LSN `json:"lost"`
}

// Fork marks a logical slot whose feed was cut. The same positions now mean other
// transactions, so its consumer's position is not taken at its word.
type Fork struct {
	Cut
	// Confirmed says that the consumer has confirmed a lost item, and Sent that one went to it.
	Confirmed bool `json:"confirmed,omitzero"`
	Sent      bool `json:"sent,omitzero"`
	// Refused says that its last stream was, and Cleared that one has shown that it has no lost item.
	Refused bool `json:"refused,omitzero"`
	Cleared bool `json:"cleared,omitzero"`
	// Stale is the idle position of the old timeline that it then asked for. A client that keeps
	// the highest position that it has seen goes on naming that, whatever it gets meanwhile.
	Stale protocol.LSN `json:"stale,omitzero"`
}

// Set reports whether there is a mark.
func (f Fork) Set() bool { return f.At != 0 }

// Diverged reports whether the consumer is known to have a transaction that the primary lacks.
func (f Fork) Diverged() bool { return f.Confirmed || f.Refused }

// With adds a cut, given what the consumer had reported, and before where items had been sent.
func (f Fork) With(cut Cut, reported, offered protocol.LSN) Fork {
	if cut.End = max(cut.End, f.End); f.Cleared {
		f = Fork{}
	}
	f.Confirmed, f.Sent = f.Confirmed || reported > cut.Lost, f.Sent || offered > cut.Lost
	f.Cut = Cut{At: min(cut.At, cmp.Or(f.At, cut.At)), End: cut.End, Lost: min(cut.Lost, cmp.Or(f.Lost, cut.Lost))}
	return f
}

// Resume decides on a stream that asks to start at a position, or at zero for the slot's.
// A relay cuts its own feed, so what it confirmed before does not count.
func (f Fork) Resume(start protocol.LSN, relay bool) (from protocol.LSN, next Fork) {
	switch {
	case !f.Set(), f.Cleared:
		return f.Trust(start), f
	case start > f.Lost, start == 0 && f.Sent, f.Confirmed && !relay:
		f.Refused = true
		return 0, f
	}
	if next = (Fork{Cut: f.Cut, Cleared: true}); start > f.At {
		next.Stale = start
	}
	return min(start, f.At), next
}

// Trust returns a position that the consumer names, or zero if that says nothing.
func (f Fork) Trust(pos protocol.LSN) protocol.LSN {
	if pos == f.Stale {
		return 0
	}
	return pos
}

// Unchecked reports whether the consumer has yet to show that it has no lost item.
func (f Fork) Unchecked() bool { return f.Set() && !f.Cleared }

// CutBack forgets what the gate has let through or held past a fork. A stop point stays, to be safe.
func (g Gate) CutBack(fork protocol.LSN) Gate {
	if g.Approved, g.Stepped = min(g.Approved, fork), min(g.Stepped, fork); g.Hold.Position >= fork {
		g.Hold = Hold{}
	}
	if g.Stop.Position >= fork {
		g.Stop = Stop{Position: fork, CatchUp: g.Stop.CatchUp}
	}
	return g
}

// CutBack forgets what was sent past a fork.
func (d Delivery) CutBack(fork protocol.LSN) Delivery {
	d.Started, d.Offered, d.Passed, d.Doubt.Position = min(d.Started, fork), min(d.Offered, fork), min(d.Passed, fork), min(d.Doubt.Position, fork)
	if d.Resent.Position >= fork {
		d.Resent = Resent{}
	}
	return d
}
