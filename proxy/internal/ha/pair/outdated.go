package pair

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool"
)

// hearingTime is how long after its start a relay waits for its mirror before it serves without
// having heard from it. A mirror that is running calls five times a second.
const hearingTime = 2 * time.Second

// ErrOutdated ends a relay whose mirror has a newer state, and keeps it from starting.
var ErrOutdated error = protocol.Fatalf(protocol.CannotConnectNow,
	"the first relay's data directory is an older copy of what its mirror has, and must not serve").
	WithDetail("The mirror keeps its state.").
	WithHint("Run walrelay mirror promote on the mirror, or start the first relay on its latest directory. " +
		"To give the newer state up instead, stop the mirror, empty its directory, and start the first relay once without mirror.wait_for.")

// Hear takes in the stamp of a mirror's catalog. If that has writes which this directory never had,
// it durably ends this relay's service, and returns ErrOutdated.
func (p *Pair) Hear(mirror protocol.SlotName, copied feedback.Stamp) error {
	latest, err := p.catalog.Stamp()
	if err != nil {
		return err
	}
	if p.ancestry.With(latest).Lacks(copied, p.Role().Generation) {
		return p.end(func(r *spool.Role) { r.Outdated = true })
	}
	if p.Mirror == "" || mirror == p.Mirror {
		p.mu.Lock()
		p.hearingUntil = time.Time{}
		p.mu.Unlock()
	}
	return nil
}

// hearingLeft returns how much longer the relay waits for its mirror to show its state, or zero.
func (p *Pair) hearingLeft() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	return max(0, time.Until(p.hearingUntil))
}

// awaitHearing returns once that wait is over, and fails if the relay must not go on.
func (p *Pair) awaitHearing(ctx context.Context) error {
	const poll = 20 * time.Millisecond
	for p.hearingLeft() > 0 {
		if !notify.Pause(ctx, poll, nil) {
			return context.Cause(ctx)
		}
	}
	return refusal(p.Role())
}
