package pair

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// beatInterval is how often the relay uses its session on the primary.
	beatInterval = upstream.ArbiterIdle / 4
	// presenceRetry is the pause before it opens that session again. It is short, so that after a restart of the primary
	// the relay is back long before a mirror misses it.
	presenceRetry = 200 * time.Millisecond
	// withdrawTimeout is how long a change waits for the permit's withdrawal.
	withdrawTimeout = 5 * time.Second
)

var (
	errNoPrimary    = errors.New("the upstream is a standby or a relay, and only a primary can decide between two relays")
	errOtherPrimary = errors.New("the upstream is of another cluster, or on an older timeline")
)

// wish returns what the settings of both relays ask for.
func (p *Pair) wish() feedback.PermitWish {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	if p.role.Unbacked {
		return feedback.PermitWish{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return feedback.PermitWish{
		Mirror: p.settings.WaitFor, After: p.copy.promoteAfter,
		Polling: p.copy.connected() && p.terms.Load().mirror == p.settings.WaitFor,
	}
}

// needsPrimary reports whether there is a permit, or is to be one.
func (p *Pair) needsPrimary() bool {
	permit := p.terms.Load().permit
	return permit.Number != 0 || permit.Next(p.wish(), feedback.Arbiter{}) == feedback.PermitBegin
}

// keepPermit issues and withdraws permits, and is present on the primary meanwhile, until ctx ends.
func (p *Pair) keepPermit(ctx context.Context) {
	for ; ctx.Err() == nil; notify.Pause(ctx, presenceRetry, nil) {
		if !p.needsPrimary() {
			p.notePermit(nil)
			continue
		}
		err := p.attend(ctx)
		p.notePermit(err)
		if err != nil && p.terms.Load().permit.Number == 0 { // Without a permit nothing is urgent.
			notify.Pause(ctx, fenceRetry, nil)
		}
	}
}

// notePermit has the status show why the permit is not what it should be. An outage is a problem of its own.
func (p *Pair) notePermit(err error) {
	code := protocol.CodeOf(err)
	if err != nil && !errors.Is(err, context.Canceled) && code != protocol.ConnectionFailure &&
		code != protocol.CannotConnectNow && code != protocol.AdminShutdown {
		err = fmt.Errorf("the relay cannot keep its mirror's permit to take over: %w", err)
	} else {
		err = nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.permitErr = err
}

// arbiter is a session on the primary.
type arbiter struct {
	*upstream.Conn
	timeline protocol.TimelineID
}

// dialArbiter opens a session on a server that can decide between the relays.
func (p *Pair) dialArbiter(ctx context.Context, purpose upstream.Purpose) (arbiter, error) {
	conn, err := p.upstream.Dialer.DialArbiter(ctx, purpose)
	if err != nil {
		return arbiter{}, err
	}
	theirs, err := conn.Identify()
	switch ours := p.upstream.Cluster.Identity(); {
	case err != nil:
	case !conn.Primary():
		err = errNoPrimary
	case theirs.SystemID != ours.SystemID, theirs.Timeline < max(ours.Timeline, p.terms.Load().permit.Timeline):
		err = errOtherPrimary
	}
	if err != nil {
		conn.Close()
		return arbiter{}, err
	}
	return arbiter{Conn: conn, timeline: theirs.Timeline}, nil
}

// attend keeps one session on the primary for as long as that is needed and works.
func (p *Pair) attend(ctx context.Context) error {
	ctx, stop := notify.Until(ctx, p.upstream.Cluster.Interrupted(), nil)
	defer stop()
	primary, err := p.dialArbiter(ctx, upstream.ForPresence)
	if err != nil {
		return err
	}
	defer primary.Close()
	for p.needsPrimary() {
		rest, err := p.beat(ctx, primary)
		if err != nil {
			return err
		}
		if rest {
			p.notePermit(nil)
			notify.Pause(ctx, beatInterval, nil)
		}
	}
	return nil
}

// beat looks at the primary, and takes the permit's next step. It reports whether there was none to take.
func (p *Pair) beat(ctx context.Context, primary arbiter) (rest bool, err error) {
	if err := p.permitting.Acquire(ctx, 1); err != nil {
		return false, err
	}
	defer p.permitting.Release(1)
	asked := time.Now()
	seen, err := p.consult(primary.Conn)
	if err != nil {
		return false, err
	}
	seen.Timeline = primary.timeline
	permit, wish := p.terms.Load().permit, p.wish()
	if permit.Number == 0 || seen.Honours(permit) {
		p.noteHeard(asked)
	}
	switch permit.Next(wish, seen) {
	case feedback.PermitBegin:
		return false, p.begin(ctx, primary, wish)
	case feedback.PermitIssue:
		permit.Issued = true
		if wish.Polling {
			permit.After = wish.After
		}
		return false, p.putPermit(permit)
	case feedback.PermitWithdraw:
		return false, p.withdraw(primary)
	case feedback.PermitRest:
	}
	return true, nil
}

// begin stores a new permit, and then creates its slot.
func (p *Pair) begin(ctx context.Context, primary arbiter, wish feedback.PermitWish) error {
	dialer := p.upstream.Dialer
	if err := dropStale(dialer, primary.Conn, p.Role()); err != nil {
		return err
	}
	permit := feedback.Permit{
		Number: 1 + rand.Uint32N(math.MaxUint32), Timeline: primary.timeline, Mirror: wish.Mirror, After: wish.After,
	}
	// Without this check a primary that has no free slot would cost two writes for each attempt.
	dialer.MakeRoomForSlot(ctx, dialer.PermitSlot(permit.Number))
	if err := primary.CheckFreeSlot(); err != nil {
		return err
	}
	if err := p.putPermit(permit); err != nil {
		return err
	}
	return primary.CreateEmptySlot(dialer.PermitSlot(permit.Number))
}

// withdraw makes sure that the mirror has not used the permit and never can, and then forgets it. It returns
// ErrReplaced if the mirror was faster. The caller has permitting.
func (p *Pair) withdraw(primary arbiter) error {
	permit := p.terms.Load().permit
	if err := primary.DropSlot(p.upstream.Dialer.PermitSlot(permit.Number)); err != nil {
		return err
	}
	// If it was the mirror that dropped the slot, its fence may not be there yet.
	if err := primary.EndTakeovers(); err != nil {
		return err
	}
	if _, err := p.consult(primary.Conn); err != nil {
		return err
	}
	return p.putPermit(feedback.Permit{})
}

// putPermit durably replaces the permit.
func (p *Pair) putPermit(permit feedback.Permit) error {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	if p.role.State.Ended() {
		return refusalError(p.role.Step(feedback.RoleEvent{Kind: feedback.OnConsumer}).Refusal)
	}
	next := p.role
	next.Permit = permit
	if err := p.catalog.PutRole(next); err != nil {
		return err
	}
	if before := p.role.Permit; permit.Issued && !before.Issued {
		p.log.Info("the mirror may take over by itself", zap.String("mirror", string(permit.Mirror)))
	} else if before.Issued && !permit.Issued {
		p.log.Info("the mirror may no longer take over by itself", zap.String("mirror", string(before.Mirror)))
	}
	p.role = next
	p.publishTerms()
	return nil
}

// BeforeChange fails unless a change can be confirmed without a second relay's confirming others. That is so if the
// mirror is connected, or has no permit. It withdraws the permit of a mirror that is not connected.
func (p *Pair) BeforeChange(ctx context.Context) error {
	if err := p.endCause(); err != nil || !p.terms.Load().permit.Binds() {
		return err
	}
	if err := p.awaitHello(ctx); err != nil {
		return err
	}
	if p.Await(ctx) == nil && p.connected() {
		return nil
	}
	return p.goAlone(ctx, "the change is refused")
}

// WithoutMirror withdraws the permit, if there is one, since the mirror lacks a change that is to be confirmed.
func (p *Pair) WithoutMirror(ctx context.Context) error {
	if err := p.endCause(); err != nil || !p.terms.Load().permit.Binds() {
		return err
	}
	return p.goAlone(ctx, "the change is stored, and is lost if the mirror takes over")
}

// goAlone withdraws the permit. If it cannot, its error begins with consequence.
func (p *Pair) goAlone(ctx context.Context, consequence string) error {
	err := p.dialAndWithdraw(ctx)
	if err == nil || errors.Is(err, ErrReplaced) {
		return err
	}
	return protocol.Errorf(protocol.CannotConnectNow,
		"%s: the mirror does not answer, and the primary cannot be told that this relay goes on alone", consequence).
		WithDetail("%s.", protocol.Describe(err).Message).WithHint("%s", ErrOutOfTouch.Hint)
}

func (p *Pair) dialAndWithdraw(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, withdrawTimeout)
	defer cancel()
	primary, err := p.dialArbiter(ctx, upstream.ForPair)
	if err != nil {
		return err
	}
	defer primary.Close()
	if err := p.permitting.Acquire(ctx, 1); err != nil {
		return err
	}
	defer p.permitting.Release(1)
	switch permit := p.terms.Load().permit; {
	case permit.Number == 0:
		return nil
	case permit.Timeline > primary.timeline:
		return errOtherPrimary
	}
	return p.withdraw(primary)
}
