package feedback

import (
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// Move is a slot on its way from or to the upstream. Next decides the steps of takeover and release, for physical and
// logical slots alike. A runner carries out the step that Next returns, notes the outcome in Run, and asks again.
type Move struct {
	// These fields come from the slot's record, which the runner reads anew before every step.
	Name        protocol.SlotName
	Phase       SlotPhase
	Logical     bool
	Flushed     protocol.LSN
	Invalidated bool
	Namesake    Namesake
	// Protected says that the relay can stand in for the original of a slot that it is taking over.
	Protected bool

	// Run is what the runner has found out so far. A crash loses it.
	Run MoveRun
}

// MoveRun has the outcomes of the steps that one run of a move has carried out.
type MoveRun struct {
	// Secured says that the slot's record is durable, also on the mirror, and that the relay's own upstream slot has the
	// consumers' xmins.
	Secured bool
	// Seen is the result of the last MoveLook. It is nil before that, and once the namesake may have changed.
	Seen *Sighting
	// Created says that the runner has tried to create the namesake. If the runner declined because the namesake would
	// begin ahead of the consumer, Ahead is the position where it would begin.
	Created bool
	Ahead   protocol.LSN
	// HandedOver is the namesake as it stands since the consumer was handed over to it, and nil before.
	HandedOver *Namesake
}

// MoveAction is what a runner does in one step.
type MoveAction string

const (
	// MoveRest ends the run, since nothing can be done for now.
	MoveRest MoveAction = "rest"
	// MoveSecure stores the slot's record, and waits until the mirror has it and the upstream has the xmins.
	MoveSecure MoveAction = "secure"
	// MoveLook asks the upstream for the state of the namesake.
	MoveLook MoveAction = "look"
	// MoveDrop drops the namesake.
	MoveDrop MoveAction = "drop"
	// MoveCreate creates the namesake. An unusable one is dropped first.
	MoveCreate MoveAction = "create"
	// MoveRecord stores the step's Namesake in the slot's record.
	MoveRecord MoveAction = "record"
	// MoveHandOver gives the namesake what the relay keeps for the consumer: a physical slot's xmins, or a logical slot's
	// position.
	MoveHandOver MoveAction = "hand-over"
	// MoveFinish stores the step's Event and Namesake, and ends the run.
	MoveFinish MoveAction = "finish"
)

// MoveStep is one step of a move.
type MoveStep struct {
	Action   MoveAction
	Event    SlotEvent
	Namesake Namesake
	// Note tells an operator what a resting move waits for, or what a finished one has left behind.
	Note string
}

// Next returns the step that is due.
func (m Move) Next() MoveStep {
	switch m.Phase {
	case SlotTakingOver:
		if !m.Protected {
			return MoveStep{Action: MoveRest}
		}
		return m.dropNamesake()
	case SlotDropping:
		return m.dropNamesake()
	case SlotReleasing:
		return m.release()
	case SlotUpstream:
		if m.Run.Seen == nil {
			return MoveStep{Action: MoveLook}
		}
		if !m.Run.Seen.Exists {
			return MoveStep{Action: MoveFinish, Event: SlotNamesakeGone}
		}
	default:
	}
	return MoveStep{Action: MoveRest}
}

// dropNamesake returns the next step of a takeover, or of a drop in mid-move. A drop must be secured as well: a relay
// further down drops its slot here once it has taken that slot over, and the slot's xmin must not lapse meanwhile.
func (m Move) dropNamesake() MoveStep {
	seen := m.Run.Seen
	switch {
	case !m.Run.Secured:
		return MoveStep{Action: MoveSecure}
	case seen == nil:
		return MoveStep{Action: MoveLook}
	case !seen.Exists:
		return MoveStep{Action: MoveFinish, Event: SlotNamesakeGone}
	}
	sighting := *seen
	awaited := sighting.Synchronized && m.Namesake.Followed
	sighting.Synchronized = sighting.Synchronized && !awaited
	reason := m.ExpectedNamesake().ReasonToKeep(sighting)
	switch {
	case reason == "" && awaited && m.Phase == SlotTakingOver:
		return MoveStep{Action: MoveRest}
	case reason == "":
		return MoveStep{Action: MoveDrop}
	case m.Phase == SlotDropping:
		return MoveStep{Action: MoveFinish, Event: SlotNamesakeGone, Note: reason}
	}
	return MoveStep{Action: MoveRest, Note: "the original stays on the upstream, where it holds WAL: " + reason}
}

// ExpectedNamesake returns the namesake as far on as the relay itself may have moved it.
func (m Move) ExpectedNamesake() Namesake {
	expected := m.Namesake
	if expected.Followed {
		expected.Position = max(expected.Position, m.Flushed)
	}
	return expected
}

// MayFollow reports whether a stand-in may move the namesake, or create it. It may not if something else uses that.
func (m Move) MayFollow(seen Sighting) bool {
	served := m.Phase == SlotOwned || m.Phase == SlotTakingOver
	return served && !m.Logical && !seen.OtherType && seen.Position <= m.ExpectedNamesake().Position
}

// release returns the next step of a release: create the namesake, record where it begins, wait for the consumer to
// pass that position, and hand the consumer over.
func (m Move) release() MoveStep {
	seen := m.Run.Seen
	switch {
	case m.Run.HandedOver != nil:
		return MoveStep{Action: MoveFinish, Event: SlotHandOver, Namesake: *m.Run.HandedOver}
	case m.Invalidated:
		return MoveStep{Action: MoveRest, Note: fmt.Sprintf("can no longer access replication slot %q", m.Name)}
	case m.Run.Ahead != 0:
		return waitFor(m.Run.Ahead)
	case seen == nil:
		return MoveStep{Action: MoveLook}
	case seen.OtherType:
		return MoveStep{Action: MoveRest, Note: fmt.Sprintf("the upstream has a logical slot %q", m.Name)}
	case !seen.Exists, !seen.Usable && !m.Logical:
		return m.createNamesake()
	}

	namesake := Namesake{Position: seen.Position, Inexact: seen.Inexact}
	if seen.Inexact && m.Namesake.Inexact {
		namesake = m.Namesake // The first upper bound is the best.
	}
	switch inUse := m.inUse(namesake); {
	// PostgreSQL refuses a physical consumer whose WAL is gone, but a logical one just starts later.
	case inUse && m.Logical && m.Flushed < m.Namesake.Position:
		return MoveStep{Action: MoveRest, Note: WentTooEarly}
	case inUse:
		return MoveStep{Action: MoveFinish, Event: SlotHandOver, Namesake: namesake}
	case namesake != m.Namesake:
		return MoveStep{Action: MoveRecord, Namesake: namesake}
	case !m.ConsumerHasPassed():
		return waitFor(namesake.Position)
	}
	return MoveStep{Action: MoveHandOver}
}

// WentTooEarly is the note of a release whose consumer did not wait for it.
const WentTooEarly = "the consumer went to the upstream too early, and may have missed changes that the relay " +
	"still has; drop the slot when done"

// createNamesake returns the next step of a release that has found no usable namesake.
func (m Move) createNamesake() MoveStep {
	switch {
	case m.Run.Created:
		return MoveStep{Action: MoveRest, Note: "the upstream's slot was gone as soon as it was created"}
	// The record must first forget the old namesake. Otherwise, after a crash, the new one would pass for the old one
	// having moved.
	case m.Namesake != Namesake{}:
		return MoveStep{Action: MoveRecord}
	}
	return MoveStep{Action: MoveCreate}
}

// inUse reports whether the consumer streams from the namesake already, or has done so. now is the namesake as it was
// last seen.
func (m Move) inUse(now Namesake) bool {
	expected := m.Namesake.Position
	if m.Logical { // A hand-over that a crash interrupted has advanced the namesake this far.
		expected = max(expected, m.Flushed)
	}
	return m.Run.Seen.Active || m.Namesake.Position != 0 && now.Position > expected
}

func waitFor(pos protocol.LSN) MoveStep {
	note := fmt.Sprintf("waiting for the consumer to pass %s, where the upstream's slot begins", pos)
	return MoveStep{Action: MoveRest, Note: note}
}

// ConsumerHasPassed reports whether the recorded namesake keeps all that the consumer needs.
func (m Move) ConsumerHasPassed() bool { return m.Flushed == 0 || m.Flushed >= m.Namesake.Position }

// StaysUpstream reports whether a consumer that asks for a released slot must leave it on the upstream.
// A slot is taken over again only once its consumer has streamed from the upstream directly.
func (m Move) StaysUpstream(seen Sighting) bool {
	unmoved := seen.Exists && (seen.Inexact || seen.Position <= m.Namesake.Position)
	return m.Phase == SlotForwarded || m.Phase == SlotReleased && unmoved
}

// BlocksRelease reports whether the upstream has a namesake that a release cannot use. The only namesake that it can
// use is the original of an unfinished takeover.
func (m Move) BlocksRelease(seen Sighting) bool {
	if !seen.Exists {
		return false
	}
	usedByOthers := m.Logical && (!seen.Usable || seen.Position > m.Namesake.Position)
	return m.Phase == SlotOwned || seen.OtherType || usedByOthers
}
