package pair

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// fenceRetry is the pause between attempts to fence off the predecessor.
const fenceRetry = 2 * time.Second

// retryFence tries again to fence off the predecessor whenever Claim could not, until ctx ends.
func (p *Pair) retryFence(ctx context.Context) {
	dialer := p.upstream.Dialer
	logical := dialer.To(upstream.Target{Mode: upstream.Logical})
	for p.awaitFenceFailure(ctx) && notify.Pause(ctx, fenceRetry, nil) {
		conn, err := logical.Dial(ctx, upstream.ForControl)
		if err == nil {
			p.noteFence(p.fence(ctx, dialer, conn))
			conn.Close()
		}
	}
}

// awaitFenceFailure waits until the last attempt at the fence is one that failed. It returns false if ctx has ended.
func (p *Pair) awaitFenceFailure(ctx context.Context) bool {
	failed := p.fenceFailed.Next()
	p.mu.Lock()
	fenced := p.fenceErr == nil
	p.mu.Unlock()
	if fenced {
		select {
		case <-failed:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// Claimed reports whether Claim has succeeded since the start or is not needed, and no takeover can have followed.
func (p *Pair) Claimed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.claimed && p.InTouch() == nil
}

// Check looks for a successor's fence on the upstream. If there is one, it durably ends the relay's service, and
// returns ErrReplaced.
func (p *Pair) Check(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	for _, generation := range p.Role().SuccessorFences() {
		fence, err := conn.InspectSlot(ctx, dialer.FenceSlot(generation))
		if err != nil {
			return err
		}
		if fence.Exists {
			return p.step(feedback.RoleEvent{Kind: feedback.OnFence})
		}
	}
	return nil
}

// Claim runs Check, fences off the predecessor if there is one, and then lets the relay serve. A failure to fence
// is reported by Status, and is no reason not to serve.
func (p *Pair) Claim(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	if err := p.Check(ctx, dialer, conn); err != nil {
		return err
	}
	if err := p.checkAllFences(ctx, dialer); err != nil {
		return err
	}
	if p.keepsFence() {
		p.noteFence(p.fence(ctx, dialer, conn))
	}
	if err := p.step(feedback.RoleEvent{Kind: feedback.OnNoFence}); err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.claimed = true
	return nil
}

// checkAllFences is Check for the fences of all later generations. Only a relay that was stopped can have missed more
// promotions than Check covers, so it does nothing once the relay has claimed the upstream. A role that is denied SQL
// cannot list the fences, but then its successors cannot either, and leave all of them in place.
func (p *Pair) checkAllFences(ctx context.Context, dialer *upstream.Dialer) error {
	role := p.Role()
	p.mu.Lock()
	claimed := p.claimed
	p.mu.Unlock()
	if claimed || !role.Replaceable() {
		return nil
	}
	conn, err := dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForControl)
	if upstream.Denied(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer conn.Close()
	_, err = p.consult(conn)
	return err
}

// consult returns what a server shows of the pair. If that is a successor, it durably ends the relay's service, and
// returns ErrReplaced.
func (p *Pair) consult(conn *upstream.Conn) (feedback.Arbiter, error) {
	arbiter, err := conn.Arbiter()
	if err == nil && arbiter.Supersedes(p.Role().Generation) {
		err = p.step(feedback.RoleEvent{Kind: feedback.OnFence})
	}
	return arbiter, err
}

// keepsFence reports whether the relay has a fence of its own. With shared settings it has one from the beginning,
// which keeps the other relay from founding the pair anew on an empty directory.
func (p *Pair) keepsFence() bool {
	p.roleMu.Lock()
	defer p.roleMu.Unlock()
	return p.role.Promoted() || p.settings.Shared()
}

// fence creates this generation's fence if the upstream lacks it. After a promotion it also ends the predecessor's
// streams, which would keep the slots busy. The fence comes first, so the predecessor finds it when it reconnects.
func (p *Pair) fence(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	name := dialer.FenceSlot(p.Role().Generation)
	own, err := conn.InspectSlot(ctx, name)
	if err != nil {
		return err
	}
	if !own.Exists {
		if err := conn.CreateEmptySlot(name); err != nil {
			return err
		}
	}
	evict := p.Role().MustEvict
	if evict {
		if err := dialer.EndOwnStreams(ctx); err != nil {
			return err
		}
	}
	if evict || !own.Exists {
		p.tidyUp(ctx, dialer)
	}
	return p.step(feedback.RoleEvent{Kind: feedback.OnEvicted})
}

// tidyUp drops the fences and permits that earlier generations have left on the upstream. They only take up slots, so
// a failure is merely logged.
func (p *Pair) tidyUp(ctx context.Context, dialer *upstream.Dialer) {
	if p.permitting.Acquire(ctx, 1) != nil {
		return
	}
	defer p.permitting.Release(1)
	conn, err := dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForControl)
	if err == nil {
		defer conn.Close()
		err = dropStale(dialer, conn, p.Role())
	}
	if err != nil {
		p.log.Warn("could not drop the fences of earlier promotions", zap.Error(err))
	}
}

// dropStale drops a server's fences from before a role's generation, and all permits but the role's.
func dropStale(dialer *upstream.Dialer, conn *upstream.Conn, role catalog.Role) error {
	arbiter, err := conn.Arbiter()
	if err != nil || arbiter.Supersedes(role.Generation) {
		return err
	}
	for _, generation := range arbiter.Fences {
		// An old fence may go only once the server has the new one.
		if generation < role.Generation && slices.Contains(arbiter.Fences, role.Generation) {
			err = errors.Join(err, conn.DropSlot(dialer.FenceSlot(generation)))
		}
	}
	for _, number := range arbiter.Permits {
		if number != role.Permit.Number {
			err = errors.Join(err, conn.DropSlot(dialer.PermitSlot(number)))
		}
	}
	return err
}

// noteFence records the outcome of an attempt at the fence, and logs the first failure of a series.
func (p *Pair) noteFence(err error) {
	if err != nil {
		err = fmt.Errorf(
			"the replaced relay may not learn through the upstream that it must stop, so keep it from running: %w", err)
	}
	p.mu.Lock()
	first := err != nil && p.fenceErr == nil
	p.fenceErr = err
	p.mu.Unlock()
	if first {
		p.log.Warn("could not fence off the replaced relay", zap.Error(err))
		p.fenceFailed.Fire()
	}
}
