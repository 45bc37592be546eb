package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Succession has the facts by which a mirror decides whether to promote itself.
type Succession struct {
	Role Role
	// Permit is the last one under which the mirror has caught up.
	Permit  Permit
	Arbiter Arbiter
	// Timeline is the latest that the mirror has copied anything of.
	Timeline protocol.TimelineID
	// Damaged says that a log of the mirror's is known to be damaged.
	Damaged bool
	// LacksArchive says that a slot needs what only the archive has, and the mirror's settings name none.
	LacksArchive bool
	// Logs has an entry for the WAL, and one for each feed that has an upstream slot.
	Logs []CopiedLog
	// After is the mirror's promote_after.
	After time.Duration
	// Silent is how long the mirror has not heard from the first relay. Absent is how long it has watched the primary
	// be without that relay's session.
	Silent, Absent time.Duration
}

// CopiedLog has the end of a mirror's log, and the position of that log's slot on the primary.
type CopiedLog struct{ End, Acknowledged protocol.LSN }

// Obstacle says why a mirror does not promote itself. It is empty if the mirror does.
type Obstacle string

// These are the obstacles. The last two are the normal state of a pair.
const (
	ObstacleSuperseded  Obstacle = "superseded"
	ObstaclePartial     Obstacle = "partial"
	ObstacleNoPermit    Obstacle = "no-permit"
	ObstacleTimeline    Obstacle = "timeline"
	ObstacleWithdrawn   Obstacle = "withdrawn"
	ObstacleDamaged     Obstacle = "damaged"
	ObstacleNoArchive   Obstacle = "no-archive"
	ObstacleLacks       Obstacle = "lacks"
	ObstacleFirstHeard  Obstacle = "first-heard"
	ObstacleFirstIsSeen Obstacle = "first-is-seen"
)

// Obstacle returns the first reason not to take over.
func (s Succession) Obstacle() Obstacle {
	after := max(s.After, s.Permit.After)
	switch {
	case s.Role.State != RoleCompleteMirror:
		return ObstaclePartial
	case s.Arbiter.Supersedes(s.Role.Generation):
		return ObstacleSuperseded
	case s.Permit.Number == 0:
		return ObstacleNoPermit
	case s.Arbiter.Timeline != s.Permit.Timeline, s.Arbiter.Timeline < s.Timeline:
		return ObstacleTimeline
	case !s.Arbiter.Honours(s.Permit):
		return ObstacleWithdrawn
	case s.Damaged:
		return ObstacleDamaged
	case s.LacksArchive:
		return ObstacleNoArchive
	// The permit says as much, unless this directory has been put back to an older copy.
	case slices.ContainsFunc(s.Logs, func(log CopiedLog) bool { return log.End < log.Acknowledged }):
		return ObstacleLacks
	case s.Silent < after:
		return ObstacleFirstHeard
	case s.Absent < after:
		return ObstacleFirstIsSeen
	}
	return ""
}

// Founding is what an empty relay of a pair with the same settings does about being the first.
type Founding string

// These are the answers.
const (
	// FoundingBid creates a slot with the relay's bid in its name.
	FoundingBid Founding = "bid"
	// FoundingWon makes the relay the first.
	FoundingWon Founding = "won"
	// FoundingLost leaves it a mirror.
	FoundingLost Founding = "lost"
)

// Founding returns the next step of an empty relay, which must hold the lock on the primary. bid is a random number
// that it has stored, by which it knows its own slot after a crash.
func (a Arbiter) Founding(bid uint32) Founding {
	switch {
	case slices.Contains(a.Permits, bid):
		return FoundingWon
	case a.Used || len(a.Fences)+len(a.Permits) > 0:
		return FoundingLost
	}
	return FoundingBid
}
