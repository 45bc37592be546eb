package upkeep

import (
	"context"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// turns has the jobs that may be about to create a feed. Each feed takes a slot on the
// upstream, so a job waits for one whose feed it could join, and for no other.
type turns struct {
	mu     sync.Mutex
	active []*turn
}

type turn struct {
	key      catalog.FeedKey
	position protocol.LSN
	// done is closed when the job has its feed, or has failed.
	done chan struct{}
}

// AwaitTurn comes before a job that needs a feed with a key from a position on. It waits for the jobs with that key
// that began before it, at that position or an earlier one. Unless it fails, end must be called once the job
// has its feed. A second call of end does nothing.
func (c *Creator) AwaitTurn(ctx context.Context, key catalog.FeedKey, position protocol.LSN) (end func(), err error) {
	s := &c.turns
	own := &turn{key: key, position: position, done: make(chan struct{})}
	s.mu.Lock()
	earlier := slices.Clone(s.active)
	s.active = append(s.active, own)
	s.mu.Unlock()
	end = sync.OnceFunc(func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.active = slices.DeleteFunc(s.active, func(other *turn) bool { return other == own })
		close(own.done)
	})
	for _, other := range earlier {
		if !other.key.Equal(key) || other.position > position {
			continue
		}
		select {
		case <-other.done:
		case <-ctx.Done():
			end()
			return nil, context.Cause(ctx)
		}
	}
	return end, nil
}
