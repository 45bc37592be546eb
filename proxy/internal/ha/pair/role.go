package pair

import (
	"cmp"
	"fmt"
	"math/rand/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

var (
	// ErrReplaced ends a relay whose mirror was promoted, and keeps it from starting.
	ErrReplaced error = protocol.Fatalf(protocol.CannotConnectNow,
		"this relay was replaced by its mirror, and must not serve").
		WithHint("To make it the mirror of its successor, start it on an empty data directory, " +
			"with mirror.of and another name.")

	// ErrOutdated ends a relay whose mirror has a newer state, and keeps it from starting.
	ErrOutdated error = protocol.Fatalf(protocol.CannotConnectNow,
		"the first relay's data directory is an older copy of what its mirror has, and must not serve").
		WithDetail("The mirror keeps its state.").
		WithHint("Run walrelay mirror promote on the mirror, or start the first relay on its latest directory. " +
			"To give the newer state up instead, stop the mirror, empty its directory, " +
			"and start the first relay once without mirror.wait_for.")

	// ErrOtherLineage refuses to overwrite a mirror's copy of another relay.
	ErrOtherLineage error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the mirror's data is from another relay, or a later one, and is kept").
		WithHint("If that relay is lost, run walrelay mirror promote --force. " +
			"Otherwise start the mirror on an empty data directory.")

	errUnsure error = protocol.Fatalf(protocol.CannotConnectNow,
		"the relay cannot tell yet whether its mirror has replaced it").
		WithHint("It needs to reach the upstream or its mirror. " +
			"If both are gone for good, start it without mirror.wait_for.")

	errAwaitsHello error = protocol.Fatalf(protocol.CannotConnectNow,
		"the relay has just started, and waits a moment to hear from its mirror")
)

// refusalErrors has the error for each refusal that a first relay's role can give.
var refusalErrors = map[feedback.RoleRefusal]error{
	feedback.RefusedReplaced:     ErrReplaced,
	feedback.RefusedOutdated:     ErrOutdated,
	feedback.RefusedOtherLineage: ErrOtherLineage,
	feedback.RefusedUnsure:       errUnsure,
	feedback.RefusedAwaitsHello:  errAwaitsHello,
}

// refusalError returns the error for a refusal, or nil if the refusal is empty.
func refusalError(refusal feedback.RoleRefusal) error {
	if err, worded := refusalErrors[refusal]; worded || refusal == "" {
		return err
	}
	return fmt.Errorf("the data directory is not a first relay's: %s", refusal)
}

// startRole applies the start event to the stored role, and returns the result. A directory gets its lineage at its
// first start, so that a mirror recognizes even the earliest copy of it.
func startRole(cat *catalog.Catalog, waitsForMirror bool) (catalog.Role, error) {
	role, err := cat.Role()
	if err != nil {
		return role, err
	}
	step := role.Step(feedback.RoleEvent{
		Kind: feedback.OnStart, WaitsForMirror: waitsForMirror, Lineage: rand.Uint64() | 1,
	})
	role.Role = step.Next
	if step.Store {
		err = cat.PutRole(role)
	}
	return role, cmp.Or(err, refusalError(step.Refusal))
}

// Role returns the relay's present role.
func (p *Pair) Role() catalog.Role {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	return p.role
}

// step applies an event to the role, stores the result if it must, and returns the event's refusal as an error.
// If the role cannot be stored it stays as it was, except that a relay which must exit does so anyway.
func (p *Pair) step(event feedback.RoleEvent) (err error) {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	step, next := p.role.Step(event), p.role
	next.Role = step.Next
	if step.Store {
		err = p.catalog.PutRole(next)
	}
	if next.State.Ended() && !p.role.State.Ended() {
		close(p.ended)
	}
	if err == nil || next.State.Ended() {
		p.role = next
	}
	return cmp.Or(err, refusalError(step.Refusal))
}

// endCause returns why the relay must exit, or nil if it may go on.
func (p *Pair) endCause() error {
	if !p.Role().State.Ended() {
		return nil
	}
	return p.MayServe()
}

// MayServe fails unless the relay knows that it was not replaced, and its mirror has had time to show a newer state.
func (p *Pair) MayServe() error {
	return p.step(feedback.RoleEvent{Kind: feedback.OnConsumer, AwaitsHello: p.awaitsHello()})
}

// Enroll admits a mirror's poll. Before a mirror gets anything, the relay durably records that it has one.
func (p *Pair) Enroll(mirror protocol.SlotName) error {
	return p.step(feedback.RoleEvent{Kind: feedback.OnPoll, Named: mirror == p.Mirror})
}

// TakeNotice handles a promoted mirror's notice. If that mirror is a successor of this relay, it durably ends the
// relay's service and returns ErrReplaced. Otherwise the notice was meant for another relay.
func (p *Pair) TakeNotice(lineage uint64, generation uint32) error {
	return p.step(feedback.RoleEvent{Kind: feedback.OnNotice, Lineage: lineage, Generation: generation})
}

// Unreached notes that the upstream could not be asked for fences. A relay that names no mirror serves anyway.
func (p *Pair) Unreached() {
	// This step neither stores nor refuses anything.
	_ = p.step(feedback.RoleEvent{Kind: feedback.OnUnreached, WaitsForMirror: p.Mirror != ""})
}
