package pair

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/spool/catalog"
)

var (
	// ErrReplaced ends the service of a relay whose mirror was promoted, and keeps it from starting as a first relay.
	ErrReplaced error = protocol.Fatalf(protocol.CannotConnectNow,
		"this relay was replaced by its mirror or by a restore, and must not serve").
		WithHint("To make it the mirror of its successor, start it with mirror.of.")

	// errReplacedUnbacked is ErrReplaced for a directory that must not be overwritten.
	errReplacedUnbacked error = protocol.Fatalf(protocol.CannotConnectNow,
		"this relay was replaced by its mirror or by a restore, and must not serve").
		WithDetail("It did not wait for a mirror, so its data directory may have changes that exist nowhere else.").
		WithHint("To give those up and make it the mirror of its successor, start it with mirror.of on an empty one.")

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
//
// A start with neither mirror.wait_for nor mirror.promote_after waives the permit. That is the operator's way out when
// the primary and the mirror are both gone.
func startRole(cat *catalog.Catalog, settings config.Mirror) (catalog.Role, error) {
	role, err := cat.Role()
	if err != nil {
		return role, err
	}
	step := role.Step(feedback.RoleEvent{
		Kind: feedback.OnStart, WaitsForMirror: settings.WaitFor != "", Lineage: rand.Uint64() | 1,
	})
	if step.Refusal == feedback.RefusedReplaced && role.Unbacked {
		return role, errReplacedUnbacked
	}
	waive := role.Permit.Binds() && settings.WaitFor == "" && settings.PromoteAfter == 0
	role.Role, role.Permit.Waived = step.Next, role.Permit.Waived || waive
	getsAhead := settings.WaitFor == "" && !role.Ahead && step.Refusal == ""
	role.Ahead = role.Ahead || getsAhead
	if step.Store || waive || getsAhead {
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
	event.WaitsForMirror, event.Ahead = p.terms.Load().mirror != "", p.role.Ahead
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
	if step.Store {
		p.publishTerms()
	}
	return cmp.Or(err, refusalError(step.Refusal))
}

// endCause returns why the relay must stop being a first relay, or nil if it may go on.
func (p *Pair) endCause() error {
	switch role := p.Role(); {
	case !role.State.Ended():
		return nil
	case role.State == feedback.RoleReplaced && role.Unbacked:
		return errReplacedUnbacked
	}
	return p.MayServe()
}

// MayServe fails unless the relay knows that it was not replaced, and its mirror has had time to show a newer state.
func (p *Pair) MayServe() error {
	if err := p.step(feedback.RoleEvent{Kind: feedback.OnConsumer, AwaitsHello: p.awaitsHello()}); err != nil {
		return err
	}
	return p.InTouch()
}

// Poll is what a mirror says in a request for the catalog's changes.
type Poll struct {
	Mirror protocol.SlotName
	// Has is the version of the catalog that it has made durable.
	Has catalog.Version
	// WALFrom is where its copy of the WAL log starts, or zero if that is not known.
	WALFrom protocol.LSN
	// Complete says that it has caught up with an answer on this connection, in which the relay named it.
	Complete     bool
	PromoteAfter time.Duration
	// Answered is when the relay began the answer that the mirror had before this poll.
	Answered time.Time
}

// Enroll admits a mirror's poll, and takes in what that says. Before a mirror gets anything, the relay durably records
// that it has one.
func (p *Pair) Enroll(poll Poll) error {
	err := p.step(feedback.RoleEvent{
		Kind: feedback.OnPoll, Named: poll.Mirror == p.terms.Load().mirror, Complete: poll.Complete,
	})
	if err == nil && poll.Complete {
		err = p.noteCaughtUp(poll.Mirror)
	}
	if err != nil {
		return err
	}
	p.report(poll.Mirror, func(c *copyProgress) {
		c.version, c.walFrom, c.promoteAfter, c.lastSeen = poll.Has, poll.WALFrom, poll.PromoteAfter, time.Now()
		// The poll itself may have lain in a buffer while this relay was frozen.
		p.noteHeard(poll.Answered)
	})
	return nil
}

// noteCaughtUp durably records that the relay is no longer ahead, if the mirror is the one that it waits for.
func (p *Pair) noteCaughtUp(mirror protocol.SlotName) error {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	if mirror != p.settings.WaitFor {
		return nil
	}
	return p.putAhead(false)
}

// putAhead durably sets the role's Ahead. The caller has roleMu.
func (p *Pair) putAhead(ahead bool) error {
	if p.role.Ahead == ahead {
		return nil
	}
	next := p.role
	next.Ahead = ahead
	if err := p.catalog.PutRole(next); err != nil {
		return err
	}
	p.role = next
	return nil
}

// TakeNotice handles a promoted mirror's notice. If that mirror is a successor of this relay, it durably ends the
// relay's service and returns ErrReplaced. Otherwise the notice was meant for another relay.
func (p *Pair) TakeNotice(lineage uint64, generation uint32) error {
	return p.step(feedback.RoleEvent{Kind: feedback.OnNotice, Lineage: lineage, Generation: generation})
}

// Unreached notes that the upstream could not be asked for fences. A relay that names no mirror serves anyway.
func (p *Pair) Unreached() {
	// This step neither stores nor refuses anything.
	_ = p.step(feedback.RoleEvent{Kind: feedback.OnUnreached})
}

// Ancestry returns the catalog's ancestry at the start.
func (p *Pair) Ancestry() feedback.Ancestry { return p.ancestry }

// NoteArchive durably records that a restore may replace the relay, which then looks for fences.
func (p *Pair) NoteArchive() error { return p.step(feedback.RoleEvent{Kind: feedback.OnArchive}) }

// Replace durably ends the relay's service, since a successor has its archive. It returns the error to exit with.
func (p *Pair) Replace() error {
	err := p.step(feedback.RoleEvent{Kind: feedback.OnFence})
	return cmp.Or(p.endCause(), err)
}
