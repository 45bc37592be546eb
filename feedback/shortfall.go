package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// IsAncestor reports whether a server with the first history can come to have the second, by following promotions.
func IsAncestor(older, newer protocol.History) bool {
	return len(older) < len(newer) && slices.Equal(older, newer[:len(older)])
}

// EndToRecord returns the upstream's end as the catalog should have it. That must lie past the spool's end if the known
// end does, and never past the known end, which a fork moves back. Otherwise it stays, which saves a write.
func EndToRecord(recorded, known, spooled protocol.LSN) protocol.LSN {
	if recorded > known || recorded <= spooled && known > spooled {
		return known
	}
	return recorded
}
