package feedback

import "github.com/walrelay/walrelay/protocol"

// Continuity compares a feed with a server that it might stream from, as far as that can be done without a stream. An
// Overlap then compares the items themselves.
type Continuity struct {
	// The feed came from the cluster SystemID and lies on History. Its log has [Start, End).
	SystemID   protocol.SystemID
	History    protocol.History
	Start, End protocol.LSN
	// LatestEnd is the log's end after the server had answered. It can be past End, since a running stream moves both the
	// log and the upstream slot meanwhile.
	LatestEnd protocol.LSN
	// Diverged is the feed's record of an earlier divergence, or nil.
	Diverged *Divergence

	Server FeedServer
}

// FeedServer is what a server says of itself and of a feed's upstream slot.
type FeedServer struct {
	SystemID protocol.SystemID
	History  protocol.History
	// Flushed is where the server's WAL ends.
	Flushed protocol.LSN
	// A server that is neither a Primary nor a Relay is a standby.
	Primary, Relay bool
	// HasSlot says that the feed's upstream slot exists, and Confirmed is its confirmed_flush_lsn.
	HasSlot   bool
	Confirmed protocol.LSN
}

// Break says why a server does not continue a feed.
type Break string

const (
	// NoBreak says that the server continues the feed.
	NoBreak Break = ""
	// BreakOtherSystem says that the server belongs to another cluster.
	BreakOtherSystem Break = "other system"
	// BreakNotFollowed says that the server is on a later timeline, which the feed can follow but has not yet.
	BreakNotFollowed Break = "not followed"
	// BreakForked says that the server's history leaves the feed's, and the feed cannot follow it.
	BreakForked Break = "forked"
	// BreakDiverged says that an earlier check has found this very server to have another history.
	BreakDiverged Break = "diverged"
	// BreakLostWAL says that a primary has less WAL than the feed came from.
	BreakLostWAL Break = "lost WAL"
	// BreakBehind says that a standby has yet to reach the feed's end.
	BreakBehind Break = "behind"
	// BreakNoSlot says that the feed's upstream slot does not exist.
	BreakNoSlot Break = "no slot"
	// BreakGap says that the slot is past the feed's end. PostgreSQL would go on from there without a word.
	BreakGap Break = "gap"
)

// Judge returns the first reason why the server does not continue the feed.
func (c Continuity) Judge() Break {
	server := c.Server
	fork, short := server.History.Fork(c.History), server.Flushed < c.End
	switch {
	case server.SystemID != c.SystemID:
		return BreakOtherSystem
	case server.History.Tip() > c.History.Tip() && fork >= c.Start:
		return BreakNotFollowed
	case fork < c.End, server.History.Tip() < c.History.Tip():
		return BreakForked
	case c.Diverged != nil && c.Diverged.Rules(server.Confirmed):
		return BreakDiverged
	case short && server.Primary:
		return BreakLostWAL
	// A relay serves from its own feed, which may have more than the server above it. That rest must still be read.
	case short && !server.Relay:
		return BreakBehind
	case !server.HasSlot:
		return BreakNoSlot
	case server.Confirmed > c.LatestEnd:
		return BreakGap
	}
	return NoBreak
}
