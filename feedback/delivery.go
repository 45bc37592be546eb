package feedback

import "github.com/walrelay/walrelay/protocol"

// suspectAfter is how often a transaction is resent before it is pointed out.
const suspectAfter = 3

// Delivery is what the relay knows, beyond a logical slot's position, of what the consumer has.
type Delivery struct {
	// Started is where the latest stream began. The consumer has all before it.
	Started protocol.LSN `json:"started,omitzero"`
	// The items before Offered have been sent at some time, if only in part.
	Offered protocol.LSN `json:"offered,omitzero"`
	Resent  Resent       `json:"resent,omitzero"`
	// The items before Passed were sent or omitted by the running stream. Without one it is zero.
	Passed protocol.LSN `json:"-"`
	// fresh says that the running stream has sent nothing yet.
	fresh bool
}

// Resent is the transaction that the latest streams all began with. A consumer starts
// after the last one that it applied, so this is the one that it fails on.
type Resent struct {
	Position protocol.LSN `json:"position"`
	XID      protocol.XID `json:"xid,omitzero"`
	Times    int          `json:"times"`
}

// Begin notes that a stream starts at pos.
func (d Delivery) Begin(pos protocol.LSN) Delivery {
	d.Started, d.Passed, d.fresh = pos, pos, true
	return d
}

// Pass notes that the stream sends an item, or omits it.
func (d Delivery) Pass(item Item, sent bool) Delivery {
	switch {
	case !sent && d.Resent.Position == item.Position:
		d.Resent = Resent{}
	case !sent, !d.fresh:
	case item.Position >= d.Offered:
		d.Resent = Resent{}
	case item.Position == d.Resent.Position:
		d.Resent.Times++
	default:
		d.Resent = Resent{Position: item.Position, XID: item.XID, Times: 1}
	}
	if d.Passed = item.Position + 1; sent {
		d.Offered, d.fresh = max(d.Offered, d.Passed), false
	}
	return d
}

// End notes that the stream is over.
func (d Delivery) End() Delivery {
	d.Passed, d.fresh = 0, false
	return d
}

// Standing says how far an item has come.
type Standing string

const (
	// Waiting has never been sent.
	Waiting Standing = "waiting"
	// InFlight has gone by on the running stream, and cannot be called back.
	InFlight Standing = "in flight"
	// SentBefore went to an earlier stream, which did not say that it had applied it.
	SentBefore Standing = "sent"
	// Applied lies before what the consumer has reported.
	Applied Standing = "applied"
)

// Applied returns where the queue begins, given the furthest position that the consumer has reported.
func (d Delivery) Applied(reported protocol.LSN) protocol.LSN { return max(reported, d.Started) }

// Standing says how far the item at pos has come.
func (d Delivery) Standing(pos, reported protocol.LSN) Standing {
	switch {
	case pos < d.Applied(reported):
		return Applied
	case pos < d.Passed:
		return InFlight
	case pos < d.Offered:
		return SentBefore
	}
	return Waiting
}

// Stuck reports whether the consumer has come back for a transaction that it still lacks.
// Then what is in flight is likely to be asked for again.
func (d Delivery) Stuck(reported protocol.LSN) bool {
	return d.Resent.Times > 0 && d.Resent.Position >= d.Applied(reported)
}

// Suspect reports whether Resent should be pointed out.
func (d Delivery) Suspect(reported protocol.LSN) bool {
	return d.Stuck(reported) && d.Resent.Times >= suspectAfter
}
