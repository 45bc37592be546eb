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
	// Started is where the latest stream began. The consumer has every item before that.
	Started protocol.LSN `json:"started,omitzero"`
	// The items before Offered have been sent at some time, if only in part.
	Offered protocol.LSN `json:"offered,omitzero"`
	Resent  Resent       `json:"resent,omitzero"`
	// Setback keeps transactions from parallel workers that may have failed on them.
	Setback Setback `json:"setback,omitzero"`
	// Cutoffs say how far the latest gets and peeks in SQL went.
	Cutoffs Cutoffs `json:"cutoffs,omitzero"`
	// Streaming says that a stream is running. Offered is not stored for each item, so a crash can then leave it too low,
	// and Doubt covers the items that may have been sent beyond it.
	Streaming bool  `json:"streaming,omitzero"`
	Doubt     Doubt `json:"doubt,omitzero"`
	// The items before Passed were sent or omitted by the running stream. Passed is zero while no stream runs.
	Passed protocol.LSN `json:"-"`
	// First is the position of the first item that the running stream has sent, or zero.
	First protocol.LSN `json:"-"`
}

// Resent is the transaction that the latest streams all began with, and how many Times it was sent again. A consumer
// starts after the last transaction that it applied, so it is failing on this one, or on a later one if those in
// between changed nothing on the consumer.
type Resent struct {
	Position protocol.LSN `json:"position"`
	XID      protocol.XID `json:"xid,omitzero"`
	Times    int          `json:"times"`
}

// Doubt describes the items that a stream may have sent before a crash: those that lie before Position and were
// received no later than Received.
type Doubt struct {
	Position protocol.LSN `json:"position"`
	Received time.Time    `json:"received"`
}

// Recover returns the delivery after a start of the relay, given the gate as it was stored. If a stream was running,
// every item that the gate would have let through is in doubt.
func (d Delivery) Recover(g Gate, policy Policy, now time.Time) Delivery {
	if !d.Streaming {
		return d
	}
	d.Streaming, d.Offered = false, max(d.Offered, g.Stepped)
	closedAt := min(cmp.Or(g.Stop.Position, protocol.MaxLSN), cmp.Or(g.Hold.Position, protocol.MaxLSN))
	switch {
	case g.Paused:
		d.Doubt = Doubt{}
	case g.Stop.CatchUp:
		d.Doubt = Doubt{Position: closedAt, Received: now}
	default:
		d.Doubt = Doubt{Position: closedAt, Received: now.Add(-g.DelayUnder(policy))}
	}
	return d
}

// Stored returns the delivery as it is written to disk, without what only the running stream knows.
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

// Standing says how far an item has come on its way to the consumer.
type Standing string

const (
	// Waiting is an item that has never been sent.
	Waiting Standing = "waiting"
	// InFlight is an item that has gone by on the running stream, and cannot be called back.
	InFlight Standing = "in flight"
	// SentBefore is an item that went, or may have gone, to an earlier stream, whose consumer did not report it applied.
	SentBefore Standing = "sent"
	// Applied is an item before the position that the consumer has reported.
	Applied Standing = "applied"
)

// Applied returns where the queue begins, given the furthest position that the consumer has reported.
func (d Delivery) Applied(reported protocol.LSN) protocol.LSN { return max(reported, d.Started) }

// Standing says how far an item has come, given the furthest position that the consumer has reported.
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
