package feedback

import (
	"cmp"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// suspectAfter is how often a transaction is resent before it is pointed out.
const suspectAfter = 3

// Delivery is what the relay knows, beyond a logical slot's position, of what the consumer has.
type Delivery struct {
	// Started is where the latest stream began. The consumer has all before it.
	Started protocol.LSN `json:"started,omitzero"`
	// The items before Offered have been sent at some time, if only in part.
	Offered protocol.LSN `json:"offered,omitzero"`
	Resent  Resent       `json:"resent,omitzero"`
	// Streaming says that a stream is running, so that a crash can leave Offered too low. Doubt allows for that.
	Streaming bool  `json:"streaming,omitzero"`
	Doubt     Doubt `json:"doubt,omitzero"`
	// The items before Passed were sent or omitted by the running stream. Without one it is zero.
	Passed protocol.LSN `json:"-"`
	// First is the position of the first item that the running stream has sent, or zero.
	First protocol.LSN `json:"-"`
}

// Resent is the transaction that the latest streams all began with. A consumer starts
// after the last one that it applied, so it fails on this one. Or on a later one, if those
// between changed nothing there.
type Resent struct {
	Position protocol.LSN `json:"position"`
	XID      protocol.XID `json:"xid,omitzero"`
	Times    int          `json:"times"`
}

// Doubt describes the items that a stream may have sent before a crash: those before both bounds.
type Doubt struct {
	Position protocol.LSN `json:"position"`
	Received time.Time    `json:"received"`
}

// Recover returns the delivery after a start, given the gate as it was stored.
func (d Delivery) Recover(g Gate, policy Policy, now time.Time) Delivery {
	if !d.Streaming {
		return d
	}
	d.Streaming, d.Doubt = false, Doubt{Position: min(cmp.Or(g.Stop.Position, protocol.MaxLSN), cmp.Or(g.Hold.Position, protocol.MaxLSN)), Received: now}
	if d.Offered = max(d.Offered, g.Stepped); g.Paused {
		d.Doubt = Doubt{}
	} else if !g.Stop.CatchUp {
		d.Doubt.Received = now.Add(-g.DelayUnder(policy))
	}
	return d
}

// Stored leaves out what only the running stream knows.
func (d Delivery) Stored() Delivery {
	d.Passed, d.First = 0, 0
	return d
}

// Begin notes that a stream starts at pos.
func (d Delivery) Begin(pos protocol.LSN) Delivery {
	d.Started, d.Passed, d.First, d.Streaming, d.Doubt = pos, pos, 0, true, Doubt{}
	return d
}

// Pass notes that the stream sends an item, or omits it.
func (d Delivery) Pass(item Item, sent bool) Delivery {
	switch {
	case !sent && d.Resent.Position == item.Position:
		d.Resent = Resent{}
	case !sent, d.First != 0:
	case item.Position >= d.Offered:
		d.Resent = Resent{}
	case item.Position == d.Resent.Position:
		d.Resent.Times++
	default:
		d.Resent = Resent{Position: item.Position, XID: item.XID, Times: 1}
	}
	d.Passed = item.Position + 1
	if sent {
		d.Offered, d.First = max(d.Offered, d.Passed), cmp.Or(d.First, item.Position)
	}
	return d
}

// End notes that the stream is over.
func (d Delivery) End() Delivery {
	d.Streaming = false
	return d.Stored()
}

// Standing says how far an item has come.
type Standing string

const (
	// Waiting has never been sent.
	Waiting Standing = "waiting"
	// InFlight has gone by on the running stream, and cannot be called back.
	InFlight Standing = "in flight"
	// SentBefore went, or may have gone, to an earlier stream, which did not say that it had applied it.
	SentBefore Standing = "sent"
	// Applied lies before what the consumer has reported.
	Applied Standing = "applied"
)

// Applied returns where the queue begins, given the furthest position that the consumer has reported.
func (d Delivery) Applied(reported protocol.LSN) protocol.LSN { return max(reported, d.Started) }

// Standing says how far an item has come.
func (d Delivery) Standing(item Item, reported protocol.LSN) Standing {
	switch pos := item.Position; {
	case pos < d.Applied(reported):
		return Applied
	case pos < d.Passed:
		return InFlight
	case pos < d.Offered, pos < d.Doubt.Position && !item.Received.After(d.Doubt.Received):
		return SentBefore
	}
	return Waiting
}

// Suspect reports whether the consumer keeps coming back for a transaction that it still
// lacks. Then what is in flight is likely to be asked for again.
func (d Delivery) Suspect(reported protocol.LSN) bool {
	return d.Resent.Times >= suspectAfter && d.Resent.Position >= d.Applied(reported)
}
