package feedback

import "github.com/walrelay/walrelay/protocol"

// Stretch names a leg of a route as a consumer with one key sees it.
type Stretch struct {
	// Key is a digest of the consumer's key, and Until is where the leg ends.
	Key   uint64       `json:"key,string"`
	Until protocol.LSN `json:"until"`
}

// Gap says that a leg, which was decoded under another key, may not have what a direct slot would send.
type Gap struct {
	Stretch
	// Cause names the tables and the range. It is empty if there is no gap.
	Cause string `json:"cause"`
	// OfItem says that the gap was found in one item. Otherwise the leg lacks something that no item shows.
	OfItem bool `json:"of_item,omitzero"`
}

// Set reports whether there is a gap.
func (g Gap) Set() bool { return g.Cause != "" }

// MeetGap holds a stream that has come to a gap at an item or a position, unless an operator has accepted that stretch.
// A stream calls it for each leg that it enters, with or without a gap, which ends a hold that no longer has a cause.
// If next differs from g, it must be stored before the stream goes on.
func (g Gate) MeetGap(gap Gap, at Item) (closed bool, next Gate) {
	held := g.Hold.Gap
	switch {
	case gap.Set() && gap.Stretch != g.Accepted:
		if held != gap || g.Hold.Position != at.Position {
			g.Hold = Hold{Position: at.Position, XID: at.XID, Gap: gap}
		}
		return true, g
	case held.Set() && (held.Stretch != gap.Stretch || !held.OfItem):
		g.Hold = Hold{}
	}
	return false, g
}
