package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Permit lets one mirror promote itself. It is an empty slot on the primary, and a record in both relays. Whichever
// relay drops the slot has decided: the mirror to take over, or the first relay to go on without the mirror.
//
// From before the slot exists until it is known to be gone, the first relay acknowledges and confirms only what that
// mirror has. So a mirror that has once caught up under a permit lacks nothing for as long as the slot is there.
type Permit struct {
	// Number is random, and is in the slot's name. It is zero if there is no permit.
	Number uint32 `json:"number"`
	// Timeline is the primary's. The permit is void on any other, where the slot can only be a stale copy.
	Timeline protocol.TimelineID `json:"timeline"`
	Mirror   protocol.SlotName   `json:"mirror"`
	// After is the mirror's promote_after: the least time from the first relay's last sign of life to a takeover.
	After time.Duration `json:"after"`
	// Issued says that the slot was seen to exist. No mirror hears of the permit before that, since a command that
	// creates the slot could still be on its way when the permit is withdrawn.
	Issued bool `json:"issued,omitzero"`
	// Waived says that an operator has told the first relay to disregard the permit, at the risk of having been replaced.
	Waived bool `json:"waived,omitzero"`
}

// Binds reports whether the first relay must reckon with a takeover.
func (p Permit) Binds() bool { return p.Number != 0 && !p.Waived }

// Lapsed reports whether the mirror may have taken over by now. unheard is the time since the first relay last knew
// that the primary or the mirror saw it alive.
func (p Permit) Lapsed(unheard time.Duration) bool { return p.Binds() && unheard >= p.After }

// Arbiter is what the primary shows of a pair.
type Arbiter struct {
	Timeline protocol.TimelineID
	// Fences has the generation of each fence, and Permits the number of each permit.
	Fences, Permits []uint32
	// Used says that the primary has any other slot with one of the relay's names.
	Used bool
}

// Supersedes reports whether a relay of that generation has a successor.
func (a Arbiter) Supersedes(generation uint32) bool {
	return len(a.Fences) > 0 && slices.Max(a.Fences) > generation
}

// Honours reports whether a permit is in force on this primary.
func (a Arbiter) Honours(p Permit) bool {
	return p.Number != 0 && p.Timeline == a.Timeline && slices.Contains(a.Permits, p.Number)
}

// PermitWish is what the settings of both relays ask for.
type PermitWish struct {
	// Mirror is the mirror that the first relay is to wait for, if any.
	Mirror protocol.SlotName
	// Polling says that this mirror is connected. Only then does After count, which is its promote_after.
	Polling bool
	After   time.Duration
}

// PermitStep is what a first relay does next about its permit.
type PermitStep string

// These are the steps.
const (
	PermitRest PermitStep = "rest"
	// PermitBegin stores a new permit, and then creates its slot.
	PermitBegin PermitStep = "begin"
	// PermitIssue stores that the slot exists, and the mirror's present promote_after.
	PermitIssue PermitStep = "issue"
	// PermitWithdraw drops the slot, makes sure that no takeover has come first, and then forgets the permit.
	PermitWithdraw PermitStep = "withdraw"
)

// Next returns the next step of a first relay that the arbiter does not supersede.
func (p Permit) Next(wish PermitWish, arbiter Arbiter) PermitStep {
	switch {
	case p.Number == 0 && wish.Mirror != "" && wish.Polling && wish.After > 0:
		return PermitBegin
	case p.Number == 0:
		return PermitRest
	case p.Waived, !arbiter.Honours(p), p.Mirror != wish.Mirror, wish.Polling && wish.After == 0:
		return PermitWithdraw
	case !p.Issued, wish.Polling && wish.After != p.After:
		return PermitIssue
	}
	return PermitRest
}
