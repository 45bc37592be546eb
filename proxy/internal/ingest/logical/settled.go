package logical

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// settleInterval is the least time between two visits to the upstream, whatever the number of feeds.
	settleInterval = 3 * time.Second
	// lookGap is the time between a visit's two looks. Most transactions of the first are over by the second.
	lookGap = 50 * time.Millisecond
)

// settledCommits finds out for all feeds how far the upstream's commits have stopped waiting for standbys.
// It is safe for concurrent use.
type settledCommits struct {
	// turn guards the other fields, and is held over the network.
	turn    notify.Locks[struct{}]
	settled feedback.Settled
	// address is the server that was looked at, first at since and last at visited.
	address        string
	since, visited time.Time
}

// position returns a position before which no commit waits, for a stream from the server at an address that began at
// some time. What was seen before that time may have been another server's. dial opens a session on the upstream.
func (c *settledCommits) position(
	ctx context.Context, address string, began time.Time, dial func(context.Context) (*upstream.Conn, error),
) (protocol.LSN, error) {
	unlock, err := c.turn.Lock(ctx, struct{}{})
	if err != nil {
		return 0, err
	}
	defer unlock()
	if c.address != address || c.since.Before(began) {
		c.settled, c.address, c.since = feedback.Settled{}, address, time.Now()
	}
	if time.Since(c.visited) < settleInterval {
		return c.settled.Position, nil
	}
	c.visited = time.Now()
	conn, err := dial(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	if conn.RemoteAddr().String() != address {
		return 0, errInterrupted
	}
	if err := c.look(conn); err != nil {
		return 0, err
	}
	notify.Pause(ctx, lookGap, nil)
	err = c.look(conn)
	return c.settled.Position, err
}

func (c *settledCommits) look(conn *upstream.Conn) error {
	activity, err := conn.Activity()
	if err == nil {
		c.settled = c.settled.See(activity)
	}
	return err
}
