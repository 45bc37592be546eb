package feedback

import "github.com/walrelay/walrelay/protocol"

// MaxMarginWAL is the most WAL by which a feed's upstream slot trails the feed for the margin's sake.
const MaxMarginWAL = 256 << 20

// Margin is what decides how far a feed's upstream slot stays behind the feed. While it is at or before
// a consumer's position, the upstream can decode that consumer's backlog again under another key.
type Margin struct {
	// Wanted is the oldest position that should stay decodable, or zero if there is none.
	Wanted protocol.LSN
	// Pinned is the oldest position of a slot that is being released, or zero. No limit of time or size applies to it.
	Pinned protocol.LSN
	// Expired is the position up to which the feed was received longer ago than upstream.margin.
	Expired protocol.LSN
	// Acknowledged is where the slot stands already. It cannot go back.
	Acknowledged protocol.LSN
}

// Limit returns how far a feed that is durable up to a position may be acknowledged.
func (m Margin) Limit(durable protocol.LSN) protocol.LSN {
	limit := durable
	if m.Wanted != 0 {
		limit = min(limit, max(m.Wanted, m.Expired, m.Acknowledged, durable-min(durable, MaxMarginWAL)))
	}
	if m.Pinned != 0 {
		limit = min(limit, max(m.Pinned, m.Acknowledged))
	}
	return limit
}
