package feedback

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// MaxStandIns is how many stand-ins a relay has at most. Each takes a walsender, and receives all WAL.
	MaxStandIns = 16
	// spareVoters is how many more consumers than a commit needs get a stand-in for the sake of *.
	spareVoters = 2
)

// Synchrony says what the upstream waits for.
type Synchrony struct {
	// Standbys is synchronous_standby_names, and Slots is synchronized_standby_slots.
	Standbys protocol.StandbyNames
	Slots    protocol.StandbyNames
}

// HoldsFailoverSlots reports whether the upstream holds back the logical slots that have failover, for reasons that
// are not the relay's. Naming the relay's own slot is how an operator has all of its feeds held back.
func (s Synchrony) HoldsFailoverSlots(relay protocol.SlotName) bool {
	return s.Slots.Count > 0 && !s.Slots.Has(string(relay))
}

// Voter is a consumer's stream that the relay serves from the spool.
type Voter struct {
	ApplicationName string
	// Slot is set if the stream has a physical slot that the upstream could be made to follow.
	Slot    protocol.SlotName
	Logical bool
	// IsRelay says that the stream fills another relay's spool.
	IsRelay bool
	// Status is the consumer's last report. PostgreSQL does not count one without a flush position.
	Status protocol.StandbyStatus
	// HeldBack says that the stream's slot is delayed, paused or stopped.
	HeldBack bool
	// Starved says that the relay is not receiving the WAL, or the feed, that the stream is served from.
	Starved bool
	// Seated says that the consumer has a stand-in already.
	Seated bool
	// Draining says that the upstream may be shutting down, and that a physical consumer has yet to confirm the spool's
	// end. The relay's own stream ends first then, and a switchover needs the upstream to wait for the consumer.
	Draining bool
}

// StandIn is a connection that reports one consumer's positions to the upstream, under that consumer's name.
type StandIn struct {
	// Voter is the consumer's index.
	Voter int
	// Slot is the upstream slot that the stand-in moves, if any.
	Slot protocol.SlotName
	// Mute says that it only moves the slot. It then has a name of the relay's, and is not to release any commit.
	Mute bool
}

// Seating says which consumers get a stand-in.
type Seating struct {
	Chosen []StandIn
	// Starved and OverLimit have the indexes of the consumers that the upstream names, and that get none. A starved
	// consumer gets none so that the next standby in the list takes its place, as when a direct one loses its link.
	Starved, OverLimit []int
}

// Seat chooses among the streams, oldest first, those that the upstream waits for. relay is the relay's own name,
// which already has a vote. Those that are named come first. For *, those that have reached pace are preferred, so
// that a few consumers which are stuck do not keep out the ones that could release a commit.
func (s Synchrony) Seat(voters []Voter, relay protocol.SlotName, pace protocol.StandbyStatus) (seating Seating) {
	var others []StandIn
	for i, v := range voters {
		v.Starved = v.Starved && (!v.Seated || !v.Draining)
		named := s.Standbys.Has(v.ApplicationName)
		standIn := StandIn{Voter: i, Mute: v.IsRelay && !named || strings.EqualFold(v.ApplicationName, string(relay))}
		if v.Slot != "" && s.Slots.Has(string(v.Slot)) {
			standIn.Slot = v.Slot
		}
		switch awaited := standIn.Slot != "" || named && !standIn.Mute; {
		case awaited && v.Starved:
			seating.Starved = append(seating.Starved, i)
		case awaited && len(seating.Chosen) == MaxStandIns:
			seating.OverLimit = append(seating.OverLimit, i)
		case awaited:
			seating.Chosen = append(seating.Chosen, standIn)
		case s.Standbys.Wildcard && !standIn.Mute && v.fitsWildcard():
			others = append(others, standIn)
		}
	}
	slices.SortStableFunc(others, func(a, b StandIn) int {
		return cmp.Compare(voters[a.Voter].rank(pace), voters[b.Voter].rank(pace))
	})
	seats := min(len(others), s.Standbys.Count+spareVoters, MaxStandIns-len(seating.Chosen))
	seating.Chosen = append(seating.Chosen, others[:seats]...)
	return seating
}

// AwaitsFeeds reports whether commits may be waiting for a consumer that is served from a feed, here or further down.
// A lower relay's stand-in for such a consumer looks like any physical stream without a slot.
func (s Seating) AwaitsFeeds(voters []Voter) bool {
	feedsARelay := slices.ContainsFunc(voters, func(v Voter) bool { return v.Logical && v.IsRelay })
	return slices.ContainsFunc(s.Chosen, func(plan StandIn) bool {
		v := voters[plan.Voter]
		return v.Logical || feedsARelay && v.Slot == "" && !v.IsRelay
	})
}

func (v Voter) fitsWildcard() bool {
	return v.Status.Flush != 0 && !v.IsRelay && !v.HeldBack && !v.Starved
}

// rank is lowest for the consumer that is most worth a stand-in for the sake of *.
func (v Voter) rank(pace protocol.StandbyStatus) (rank int) {
	for _, drawback := range []bool{v.Status.Flush < pace.Flush, v.Status.Apply < pace.Apply, v.Logical, !v.Seated} {
		rank *= 2
		if drawback {
			rank++
		}
	}
	return rank
}

// Pace returns the furthest positions of the consumers that could satisfy *. Seat is given those of a moment ago.
func Pace(voters []Voter) (pace protocol.StandbyStatus) {
	for _, v := range voters {
		if v.fitsWildcard() {
			pace.Flush, pace.Apply = max(pace.Flush, v.Status.Flush), max(pace.Apply, v.Status.Apply)
		}
	}
	return pace
}

// catchUpLag is how far behind the server a consumer may be and still count as having caught up. The relay is between
// the two, so under load the consumer is never at the very end.
const catchUpLag = time.Second

// CatchUp follows a consumer until it has caught up. PostgreSQL counts no standby before that, since commits would
// wait for its whole backlog although the next standby in the list could release them.
type CatchUp struct {
	// Target is where the server's WAL ended at the time Since.
	Target protocol.LSN
	Since  time.Time
}

// Step takes in how far the consumer has been sent WAL, and where the server's WAL ends now.
func (c CatchUp) Step(sent, end protocol.LSN, now time.Time) (next CatchUp, done bool) {
	if sent < c.Target {
		return c, false
	}
	return CatchUp{Target: end, Since: now}, sent >= end || now.Sub(c.Since) <= catchUpLag
}

// Vote returns what a stand-in reports of its consumer's status. shared is where the consumer's history leaves the
// upstream's: past that, the same positions mean other commits. answering says that the consumer is a subscriber, and
// that the upstream has asked for this report after sending WAL up to received.
//
// A server that is shutting down waits until a stand-in has all its WAL, which a subscriber never confirms. So such an
// answer leaves out a flush position that lags. The server then goes by the write position, and releases no commit.
func Vote(status protocol.StandbyStatus, shared, received protocol.LSN, answering bool) protocol.StandbyStatus {
	vote := protocol.StandbyStatus{
		Write: min(status.Write, shared), Flush: min(status.Flush, shared), Apply: min(status.Apply, shared),
	}
	if answering && vote.Flush < received {
		return protocol.StandbyStatus{Write: received}
	}
	return vote
}
