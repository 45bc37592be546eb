package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// IsAncestor reports whether a server with the first history can come to have the second, by following promotions.
func IsAncestor(older, newer protocol.History) bool {
	return len(older) < len(newer) && slices.Equal(older, newer[:len(older)])
}

// EndToRecord returns the end of the upstream's WAL as the catalog should have it, given the end that is recorded
// there, the end that is known now, and the spool's end. The record must lie past the spool's end if the known end
// does, so that a shortfall is remembered. It must never lie past the known end, which a fork moves back. Otherwise it
// stays as it is, which saves a write.
func EndToRecord(recorded, known, spooled protocol.LSN) protocol.LSN {
	if recorded > known || recorded <= spooled && known > spooled {
		return known
	}
	return recorded
}
