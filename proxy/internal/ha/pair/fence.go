package pair

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// fenceRetry is the pause between attempts to fence off the predecessor.
const fenceRetry = 2 * time.Second

// Run fails once the relay is replaced, or found to be outdated. Until then it tries again to fence off the
// predecessor whenever Claim could not.
func (p *Pair) Run(ctx context.Context, dialer *upstream.Dialer) error {
	serving, stop := notify.Until(ctx, p.ended, nil)
	defer stop()
	logical := dialer.To(upstream.Target{Mode: upstream.Logical})
	for p.awaitFenceFailure(serving) && notify.Pause(serving, fenceRetry, nil) {
		conn, err := logical.Dial(serving, upstream.ForControl)
		if err == nil {
			p.noteFence(p.fence(serving, dialer, conn))
			conn.Close()
		}
	}
	return p.endCause()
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

// Claimed reports whether Claim has succeeded since the start, or is not needed.
func (p *Pair) Claimed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.claimed
}

// fenceName returns the name of a generation's fence, for a relay of the given name.
func fenceName(relay protocol.SlotName, generation uint32) protocol.SlotName {
	return protocol.SlotName(fmt.Sprintf("%s_g%d", relay, generation))
}

// Check looks for a successor's fence on the upstream. If there is one, it durably ends the relay's service, and
// returns ErrReplaced.
func (p *Pair) Check(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	for _, generation := range p.Role().SuccessorFences() {
		fence, err := conn.InspectSlot(ctx, fenceName(dialer.Name(), generation))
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
	if p.Role().Promoted() {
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

// fence creates this generation's fence if the upstream lacks it. After a promotion it also ends the predecessor's
// streams, which would keep the slots busy. The fence comes first, so the predecessor finds it when it reconnects.
func (p *Pair) fence(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	name := fenceName(dialer.Name(), p.Role().Generation)
	own, err := conn.InspectSlot(ctx, name)
	if err != nil {
		return err
	}
	if !own.Exists {
		if err := conn.CreateEmptySlot(name); err != nil {
			return err
		}
	}
	if !p.Role().MustEvict {
		return nil
	}
	if err := dialer.EndOwnStreams(ctx); err != nil {
		return err
	}
	return p.step(feedback.RoleEvent{Kind: feedback.OnEvicted})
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
