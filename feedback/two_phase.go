package feedback

import "github.com/walrelay/walrelay/protocol"

// A two-phase slot has a position since which it is so, PostgreSQL's two_phase_at. Its consumer gets a transaction
// that is prepared from there on at its PREPARE, and one that was prepared earlier late, right before its commit.
//
// A feed's upstream slot is a copy, and so is two-phase only since the feed's beginning. Such a feed can serve any
// slot that has been two-phase since then or longer: a late PREPARE that the consumer has had is left out.
const (
	// TwoPhaseAsked stands for the position of a slot that becomes two-phase where its next stream starts.
	TwoPhaseAsked = protocol.MaxLSN
	// TwoPhaseLongAgo stands for a position before every PREPARE that matters.
	TwoPhaseLongAgo protocol.LSN = 1
)

// Phase says what an item is of a prepared transaction. It is empty for any other item.
type Phase string

// The phases. A late PREPARE is one item with its commit.
const (
	Prepare          Phase = "prepare"
	CommitPrepared   Phase = "commit_prepared"
	RollbackPrepared Phase = "rollback_prepared"
	PrepareAndCommit Phase = "prepare_and_commit"
)

// Ends reports whether the item has no changes, and only ends a transaction that an earlier one has prepared.
func (p Phase) Ends() bool { return p == CommitPrepared || p == RollbackPrepared }

// Form says what a consumer gets of an item.
type Form int

const (
	// AsSpooled is all of it.
	AsSpooled Form = iota
	// CommitOnly is the commit of a late PREPARE.
	CommitOnly
	// Whole is an ordinary transaction, made of the PREPARE's changes.
	Whole
	// Nothing is nothing.
	Nothing
)

// FormFor returns the form of an item for a slot that has been two-phase since a position, which is zero if it is not.
// prepared is the position of a late PREPARE.
func (p Phase) FormFor(since, prepared protocol.LSN) Form {
	switch {
	case p == "":
		return AsSpooled
	case since == 0 && (p == Prepare || p == RollbackPrepared):
		return Nothing
	case since == 0:
		return Whole
	case p == PrepareAndCommit && prepared >= since:
		return CommitOnly
	}
	return AsSpooled
}

// TwoPhaseOn returns since when a slot with that position is two-phase, as far as a leg of its route goes. That is zero
// on the legs before the position.
func (l Leg) TwoPhaseOn(since protocol.LSN) protocol.LSN {
	if l.Until <= since {
		return 0
	}
	return since
}

// TwoPhaseOriginal is what is known of a two-phase slot on the upstream that is to be taken over.
type TwoPhaseOriginal struct {
	Confirmed protocol.LSN
	// Since is its two_phase_at, or zero if that is not known. PostgreSQL shows it from version 18 on.
	Since protocol.LSN
	// Settled is a position by which every transaction that was prepared before that has ended, or zero.
	Settled protocol.LSN
}

// TakeOver returns since when the slot counts as two-phase in the relay. If the relay could not tell which PREPAREs the
// consumer has had, since is zero. The slot must then reach until, which is zero if Settled has yet to be found.
func (o TwoPhaseOriginal) TakeOver() (since, until protocol.LSN) {
	switch {
	case o.Since > o.Confirmed: // A feed from the slot's position would have PREPAREs that the consumer starts past.
		return 0, o.Since
	case o.Since != 0:
		return o.Since, 0
	case o.Settled != 0 && o.Settled <= o.Confirmed:
		return TwoPhaseLongAgo, 0
	}
	return 0, o.Settled
}
