package pair

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// helloTime is how long after its start a relay waits for its mirror's hello before it serves without one.
// A running mirror that has no connection calls five times a second.
const helloTime = 2 * time.Second

// Hello is what a mirror says of its copy in the handshake.
type Hello struct {
	Name       protocol.SlotName
	Lineage    uint64
	Generation uint32
	Stamp      feedback.Stamp
}

// Greet handles the hello of a mirror that has this relay's version of the protocol. It fails if the mirror must not
// copy this relay. If the mirror's catalog has writes which this directory never had, Greet durably ends the relay's
// service, and returns ErrOutdated.
func (p *Pair) Greet(mirror Hello) error {
	latest, err := p.catalog.Stamp()
	if err != nil {
		return err
	}
	err = p.step(feedback.RoleEvent{
		Kind: feedback.OnHello, Lineage: mirror.Lineage, Generation: mirror.Generation,
		Newer: p.ancestry.With(latest).Lacks(mirror.Stamp, p.Role().Generation),
	})
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.refused, mirror.Name)
	if named := p.terms.Load().mirror; named == "" || mirror.Name == named {
		p.helloDeadline = time.Time{}
	}
	return nil
}

// awaitsHello reports whether the relay has just started, and still waits for its mirror's hello.
func (p *Pair) awaitsHello() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Now().Before(p.helloDeadline)
}

// awaitHello returns once the wait for the mirror's hello is over. It fails if the relay must exit.
func (p *Pair) awaitHello(ctx context.Context) error {
	const poll = 20 * time.Millisecond
	for p.awaitsHello() {
		if !notify.Pause(ctx, poll, nil) {
			return context.Cause(ctx)
		}
	}
	return p.endCause()
}

// refusedMirror is the last refusal of a mirror that has another version of the protocol.
type refusedMirror struct {
	cause *protocol.Error
	at    time.Time
}

func (r refusedMirror) lapsed() bool { return time.Since(r.at) >= GoneAfter }

// NoteOtherVersion has the log and the status say why a mirror was refused. Such a mirror counts as absent. It calls
// again and again, so only the first refusal of a series is logged.
func (p *Pair) NoteOtherVersion(mirror protocol.SlotName, cause *protocol.Error) {
	p.mu.Lock()
	maps.DeleteFunc(p.refused, func(_ protocol.SlotName, r refusedMirror) bool { return r.lapsed() })
	_, logged := p.refused[mirror]
	p.refused[mirror] = refusedMirror{cause: cause, at: time.Now()}
	p.mu.Unlock()
	if !logged {
		p.log.Warn("refusing a mirror", zap.Error(cause), zap.String("hint", cause.Hint))
	}
}

// versionProblemLocked returns why a mirror was lately refused for its version, or nil if none was.
func (p *Pair) versionProblemLocked() error {
	for _, name := range slices.Sorted(maps.Keys(p.refused)) {
		if last := p.refused[name]; !last.lapsed() {
			return fmt.Errorf("%w. %s", last.cause, last.cause.Hint)
		}
	}
	return nil
}
