package pair

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// touchInterval is how often the relay looks whether it has lost touch, or regained it.
const touchInterval = 100 * time.Millisecond

// ErrOutOfTouch is the refusal of a running relay whose mirror may have taken over. Its SQLSTATE makes libpq try the
// next host.
var ErrOutOfTouch = protocol.Fatalf(protocol.CannotConnectNow,
	"the relay reaches neither the primary nor its mirror, which may have taken over").
	WithHint("If both are gone for good, restart it without mirror.wait_for and mirror.promote_after.")

// InTouch fails while the relay's mirror may have promoted itself. It goes by the clock, so it is right from the first
// moment after a freeze. It takes no lock.
func (p *Pair) InTouch() error {
	permit, heard := p.terms.Load().permit, time.Duration(p.heard.Load())
	switch {
	case !permit.Binds():
		return nil
	case heard == 0:
		return errUnsure
	case permit.Lapsed(time.Since(p.began) - heard):
		return ErrOutOfTouch
	}
	return nil
}

// noteHeard records that the primary or the mirror has seen the relay alive since a time, and no takeover had begun.
func (p *Pair) noteHeard(since time.Time) {
	for next := int64(since.Sub(p.began)); ; {
		before := p.heard.Load()
		if next <= before || p.heard.CompareAndSwap(before, next) {
			return
		}
	}
}

// watchTouch ends the consumers' sessions whenever the relay loses touch, so that they look for its successor. It
// returns when ctx ends.
func (p *Pair) watchTouch(ctx context.Context, endSessions func(cause *protocol.Error)) {
	for had := false; notify.Pause(ctx, touchInterval, nil); {
		has := p.InTouch() == nil
		if has == had {
			continue
		}
		had = has
		p.moved.Fire()
		if !has {
			endSessions(ErrOutOfTouch)
		}
	}
}
