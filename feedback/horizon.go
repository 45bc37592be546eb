package feedback

import (
	"math"

	"github.com/walrelay/walrelay/protocol"
)

// UpstreamHorizon is what the relay knows of its upstream slot's xmins.
//
// On a slot, PostgreSQL lets each xmin move only forward: it ignores a lower value, and zero clears the field. So
// lowering an xmin takes two messages, and between them the slot protects nothing. A connection without a slot can
// report any xmin, so a second connection protects the rows meanwhile.
type UpstreamHorizon struct {
	// atMost is an upper bound on each of the slot's xmins. A field is zero if that xmin is known to be clear.
	atMost protocol.Horizon
	// told says that a message was sent on this connection, and last is that message.
	told bool
	last protocol.Horizon
}

// UnknownHorizon describes a slot that existed before this connection. The zero
// UpstreamHorizon describes a slot that was just created.
func UnknownHorizon() UpstreamHorizon {
	return UpstreamHorizon{atMost: protocol.Horizon{Xmin: math.MaxUint64, CatalogXmin: math.MaxUint64}}
}

// HorizonPlan says how to move the upstream slot's xmins.
type HorizonPlan struct {
	// InterimXmin, unless zero, is the xmin that a second connection must report, from before the first message is sent
	// until the upstream has processed the last.
	InterimXmin protocol.FullXID
	Messages    []protocol.Horizon
}

// Plan returns the steps after which the slot has exactly the xmins in want. Call Sent for each message that goes out.
// If no second connection can be had, it is safe to send want alone.
func (u UpstreamHorizon) Plan(want protocol.Horizon) HorizonPlan {
	cleared := want
	if want.Xmin < u.atMost.Xmin {
		cleared.Xmin = 0
	}
	if want.CatalogXmin < u.atMost.CatalogXmin {
		cleared.CatalogXmin = 0
	}
	switch {
	case cleared != want:
		// Without a slot there is one xmin for both kinds of row.
		var oldest Oldest[protocol.FullXID]
		oldest.Lower(want.Xmin, "")
		oldest.Lower(want.CatalogXmin, "")
		return HorizonPlan{InterimXmin: oldest.Value, Messages: []protocol.Horizon{cleared, want}}
	case u.told && u.last == want:
		return HorizonPlan{}
	default:
		return HorizonPlan{Messages: []protocol.Horizon{want}}
	}
}

// Sent returns what is known of the slot after one more hot standby feedback message.
func (u UpstreamHorizon) Sent(message protocol.Horizon) UpstreamHorizon {
	apply := func(current, sent protocol.FullXID) protocol.FullXID {
		if sent == 0 {
			return 0
		}
		return max(current, sent)
	}
	return UpstreamHorizon{told: true, last: message, atMost: protocol.Horizon{
		Xmin:        apply(u.atMost.Xmin, message.Xmin),
		CatalogXmin: apply(u.atMost.CatalogXmin, message.CatalogXmin),
	}}
}
