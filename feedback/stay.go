package feedback

import (
	"cmp"

	"github.com/walrelay/walrelay/protocol"
)

// StayReason says why a slot that was used through the relay stays on the upstream.
type StayReason string

// The reasons are stored in the catalog, and shown in the status.
const (
	// StayNotStreamed is a slot that was created through the relay, and whose consumer has not asked for a stream.
	StayNotStreamed StayReason = "not_streamed"
	// StayNoLogin says that the relay's own role cannot log in to the slot's database.
	StayNoLogin StayReason = "no_login"
	// StayNoRoom says that the slot needs a new feed, and that the upstream has no free slot or the relay no free feed.
	StayNoRoom StayReason = "no_room"
	// StayNoPublication says that the consumer asks for a publication that does not exist.
	StayNoPublication StayReason = "no_publication"
	// StayInexact says that an upstream relay has the slot's backlog only under other publications or options. That may
	// do for the slot's own consumer, but not for others that would share its feed.
	StayInexact StayReason = "inexact"
	// StaySession says that no feed could write values as the consumer's session does.
	StaySession StayReason = "session"
	// StayOptions says that the consumer's options are not valid, or that no feed can serve them.
	StayOptions StayReason = "options"
	// StayPluginRefused says that output_plugin_libraries keeps the relay's own role from using the slot's plugin.
	StayPluginRefused StayReason = "plugin_refused"
	// StayOtherPlugin says that the relay cannot find the transactions among the messages of the slot's plugin.
	StayOtherPlugin StayReason = "other_plugin"
	// StayTwoPhase is a two-phase slot of another plugin than pgoutput.
	StayTwoPhase StayReason = "two_phase"
	// StayPrepared is a two-phase slot of which the relay cannot tell yet which PREPAREs its consumer has had.
	StayPrepared  StayReason = "prepared"
	StayTemporary StayReason = "temporary"
	StayTableCopy StayReason = "table_copy"
	// StayUnusable is a slot that cannot be copied for a feed, for a cause that has no reason of its own.
	StayUnusable    StayReason = "unusable"
	StayTakeOverOff StayReason = "take_over_off"
	StayReleased    StayReason = "released"
	// StayDirect says that the consumer has used the slot without the relay since it was last tunnelled.
	StayDirect StayReason = "direct"
)

// stayCauses has a clause for each reason.
var stayCauses = map[StayReason]string{
	StayNotStreamed:   "its consumer has not streamed through the relay yet",
	StayNoLogin:       "the relay's role cannot log in to its database",
	StayNoRoom:        "there is no room for its feed",
	StayNoPublication: "its consumer asks for a missing publication",
	StaySession:       "no feed can write values as its consumer's session does",
	StayInexact:       "the upstream relay has its backlog only under other publications or options",
	StayOptions:       "no feed can serve its consumer's options",
	StayPluginRefused: "the relay's role may not use its output plugin",
	StayOtherPlugin:   "the relay does not know its output plugin",
	StayTwoPhase:      "it is two-phase, and its output plugin is not pgoutput",
	StayPrepared:      "it is two-phase, and the upstream does not tell which prepared transactions its consumer has",
	StayTemporary:     "it is temporary",
	StayTableCopy:     "it serves a table's initial copy",
	StayUnusable:      "it is synchronized, invalidated, or has a gate in an upstream relay",
	StayTakeOverOff:   "upstream.take_over is false",
	StayReleased:      "it was released",
	StayDirect:        "its consumer has gone to the upstream directly",
}

// Adoptable reports whether an operator can have the slot taken over in spite of the reason.
func (r StayReason) Adoptable() bool {
	return r == StayNotStreamed || r == StayTakeOverOff || r == StayDirect
}

// Curable reports whether the reason can go away while the consumer's request stays the same. The relay then keeps
// trying to take the slot over.
func (r StayReason) Curable() bool {
	return r == StayNoLogin || r == StayNoRoom || r == StayNoPublication || r == StayInexact || r == StayUnusable ||
		r == StayPrepared
}

// Stay is a reason with its particulars.
type Stay struct {
	Reason StayReason `json:"reason"`
	// Detail is the text of the error behind the reason, or the name of the other plugin.
	Detail string `json:"detail,omitempty"`
	// Until is set for StayInexact, and may be for StayPrepared. The reason is gone once the slot has reached it.
	Until protocol.LSN `json:"until,omitzero"`
}

// Cause words the reason and its detail as a clause about the slot.
func (s Stay) Cause() string {
	cause := cmp.Or(stayCauses[s.Reason], string(s.Reason))
	if s.Detail != "" {
		cause += ": " + s.Detail
	}
	return cause
}

// Given returns the stay as the upstream's own row for the slot explains it. A property of the slot outranks an
// obstacle, since the slot would stay without that obstacle too. The row is zero if it is not known.
func (s Stay) Given(slot ServerSlot) Stay {
	switch {
	case s.Reason == StayTableCopy || s.Reason == StayReleased:
		return s
	case slot.Temporary:
		return Stay{Reason: StayTemporary}
	case slot.hasUnknownPlugin():
		return Stay{Reason: StayOtherPlugin, Detail: slot.Plugin}
	case slot.isOpaqueTwoPhase():
		return Stay{Reason: StayTwoPhase}
	}
	return s
}

// hasUnknownPlugin reports whether the slot is logical, and has a plugin that no feed can have.
func (s ServerSlot) hasUnknownPlugin() bool {
	_, known := protocol.PluginNamed(s.Plugin)
	return s.Plugin != "" && !known
}

func (s ServerSlot) isOpaqueTwoPhase() bool {
	return s.TwoPhase && s.Plugin != protocol.Pgoutput.String()
}

// WorthRetrying reports whether the relay should look if the reason is gone. slot is the upstream's row for the slot,
// or zero if that is not known.
func (s Stay) WorthRetrying(slot ServerSlot) bool {
	return s.Given(slot).Reason.Curable() && !slot.Invalidated && slot.Position >= s.Until
}

// StayStep is what to do about a slot whose reason to stay is gone.
type StayStep string

const (
	// StayWait leaves the slot until its consumer next connects.
	StayWait StayStep = "wait"
	// StayReconnect ends the tunnelled stream. The consumer's next stream takes the slot over.
	StayReconnect StayStep = "reconnect"
	// StayTakeOver takes the slot over in its consumer's absence.
	StayTakeOver StayStep = "take-over"
	// StayGiveUp records that the consumer has gone to the upstream directly.
	StayGiveUp StayStep = "give-up"
)

// AfterStay decides about a slot whose reason to stay is gone. left is the slot's position when its last tunnelled
// stream had ended, or zero if the relay did not see that. A takeover drops the original, which would break a consumer
// that has gone to the upstream. So an idle slot is taken over only if nothing has used it since it was left.
func AfterStay(tunnelled bool, left protocol.LSN, seen Sighting) StayStep {
	switch {
	case tunnelled:
		return StayReconnect
	case left == 0:
		return StayWait
	case seen.Active || seen.Position > left:
		return StayGiveUp
	}
	return StayTakeOver
}
