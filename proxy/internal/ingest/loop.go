// Package ingest has what every stream into the spool shares: WAL, a feed, and a mirror's copy of a feed.
//
// A Loop connects and backs off. Each attempt checks the server, starts a stream and hands it to Receive, which
// reads it into a Sink. Beside that runs a Reporter, which is the only way that a position goes up a stream.
// Nothing is reported before it is durable.
package ingest

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// The pause between two attempts doubles from MinBackoff to MaxBackoff.
const (
	MinBackoff = 100 * time.Millisecond
	MaxBackoff = 5 * time.Second
)

// Loop keeps a stream going, whatever happens to the other end.
type Loop struct {
	// Attempt connects, checks and receives, until that fails. If the stream got anywhere, the next pause is short.
	Attempt func(ctx context.Context) (gotAnywhere bool, err error)
	// Failed is told why an attempt ended. If it returns an error, so does Run.
	Failed func(cause error) error
	// MaxPause, if set, returns the longest pause for now, in place of MaxBackoff.
	MaxPause func() time.Duration
	// Hope, if set, is called before each attempt. If its channel is closed, the next attempt comes at once.
	Hope func() <-chan struct{}
}

// Run makes attempts until ctx ends, and then returns nil.
func (l Loop) Run(ctx context.Context) error {
	pause := MinBackoff
	for {
		var hope <-chan struct{}
		if l.Hope != nil {
			hope = l.Hope()
		}
		gotAnywhere, cause := l.Attempt(ctx)
		if ctx.Err() != nil {
			return nil //nolint:nilerr // The relay was told to stop.
		}
		if err := l.Failed(cause); err != nil {
			return err
		}
		if gotAnywhere {
			pause = MinBackoff
		}
		if !notify.Pause(ctx, pause, hope) {
			return nil
		}
		if notify.Fired(hope) {
			pause = MinBackoff
		}
		pause = min(2*pause, l.maxPause())
	}
}

func (l Loop) maxPause() time.Duration {
	if l.MaxPause != nil {
		return l.MaxPause()
	}
	return MaxBackoff
}
