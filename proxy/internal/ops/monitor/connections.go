package monitor

import (
	"net"
	"net/http"
	"slices"
	"sync"
)

const maxConnections = 64

// connections keeps an HTTP server within maxConnections. A connection beyond that limit closes the one that has waited
// longest for a request, so that silent clients cannot keep a probe out. If all the others are busy, the new connection
// itself is closed.
type connections struct {
	// served counts a connection until its goroutine is done with it.
	served sync.WaitGroup

	mu sync.Mutex
	// busy are the connections that are being answered, and waiting are the others, oldest first.
	busy, waiting []net.Conn
}

// track is the server's ConnState hook.
func (c *connections) track(conn net.Conn, state http.ConnState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	counted := remove(&c.busy, conn)
	if !counted {
		counted = remove(&c.waiting, conn)
	}
	switch {
	case state == http.StateNew:
		c.served.Add(1)
		c.waiting = append(c.waiting, conn)
		if len(c.busy)+len(c.waiting) > maxConnections {
			_ = c.waiting[0].Close() // The connection is gone even if Close fails.
			c.waiting = slices.Delete(c.waiting, 0, 1)
		}
	case state == http.StateClosed:
		c.served.Done()
	case counted && state == http.StateActive:
		c.busy = append(c.busy, conn)
	case counted:
		c.waiting = append(c.waiting, conn)
	}
}

func remove(list *[]net.Conn, conn net.Conn) (found bool) {
	i := slices.Index(*list, conn)
	if i >= 0 {
		*list = slices.Delete(*list, i, i+1)
	}
	return i >= 0
}
