package pair

import (
	"context"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	fenceRetry = 2 * time.Second
	// generationsAhead is how many later marks are looked for. A promoted standby has only the newest.
	generationsAhead = 4
)

// Run fails once the relay is replaced, or found to be outdated. Meanwhile it tries again what Claim could not do.
func (p *Pair) Run(ctx context.Context, dialer *upstream.Dialer) error {
	serving, stop := notify.Until(ctx, p.ended, nil)
	defer stop()
	for p.awaitUnfenced(serving) && notify.Pause(serving, fenceRetry, nil) {
		if conn, err := dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(serving, upstream.ForControl); err == nil {
			p.fence(serving, dialer, conn)
			conn.Close()
		}
	}
	return refusal(p.Role())
}

// awaitUnfenced waits until the last fence has failed, and reports whether ctx goes on.
func (p *Pair) awaitUnfenced(ctx context.Context) bool {
	failed := p.fenceFailed.Next()
	p.mu.Lock()
	fenced := p.unfenced == nil
	p.mu.Unlock()
	if fenced {
		select {
		case <-failed:
		case <-ctx.Done():
		}
	}
	return ctx.Err() == nil
}

// Marked reports whether Claim has succeeded since the start, or is not needed.
func (p *Pair) Marked() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.marked
}

func mark(name protocol.SlotName, generation uint32) protocol.SlotName {
	return protocol.SlotName(fmt.Sprintf("%s_g%d", name, generation))
}

// Check makes sure that the upstream has no mark of a successor.
func (p *Pair) Check(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	role := p.Role()
	if !role.Mirrored {
		return nil
	}
	for i := range uint32(generationsAhead) {
		if next, err := conn.InspectSlot(ctx, mark(dialer.Name(), role.Generation+1+i)); err != nil {
			return err
		} else if next.Exists {
			return p.Replace()
		}
	}
	return nil
}

// Claim is Check, and then fences off the relay before, if there was one.
func (p *Pair) Claim(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error {
	if err := p.Check(ctx, dialer, conn); err != nil {
		return err
	}
	if p.Role().Generation > 0 {
		p.fence(ctx, dialer, conn)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sure, p.marked = true, true
	return nil
}

// fence leaves this generation's mark, and once ends the streams of the relay before, which
// would keep the slots. A failure is no reason not to serve.
func (p *Pair) fence(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) {
	name := mark(dialer.Name(), p.Role().Generation)
	own, err := conn.InspectSlot(ctx, name)
	if err == nil && !own.Exists {
		err = conn.CreateFence(name)
	}
	if err == nil && !p.Role().Alone {
		if err = dialer.EndOwnStreams(ctx); err == nil {
			p.roleMu.Lock()
			p.role.Alone = true
			err = p.catalog.PutRole(p.role)
			p.roleMu.Unlock()
		}
	}
	if err != nil {
		err = fmt.Errorf("the replaced relay may not learn through the upstream that it must stop, so keep it from running: %w", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err != nil && p.unfenced == nil {
		p.log.Warn("could not fence off the replaced relay", zap.Error(err))
		p.fenceFailed.Fire()
	}
	p.unfenced = err
}
