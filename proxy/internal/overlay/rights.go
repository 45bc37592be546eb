package overlay

import (
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// rightsLifetime is how long a session goes without asking for its role's rights again.
const rightsLifetime = time.Minute

// rightsCache asks on a connection of its own. The relay must do the checks itself: a
// client can read the rewritten query, and forge a notice.
type rightsCache struct {
	dialer *upstream.Dialer
	// replication says that the session could not have been opened without that right.
	replication bool

	mu         sync.Mutex
	known      rights
	freshUntil time.Time
}

type rights struct{ replication, statistics bool }

func (c *rightsCache) mayReplicate(ctx context.Context) bool {
	return c.replication || c.get(ctx).replication
}

// get returns no rights if the upstream does not tell.
func (c *rightsCache) get(ctx context.Context) rights {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Now().Before(c.freshUntil) {
		return c.known
	}
	conn, err := c.dialer.Dial(ctx, upstream.ForLogin)
	if err != nil {
		return rights{}
	}
	defer conn.Close()
	rows, err := conn.Query(`SELECT rolreplication OR rolsuper, pg_catalog.pg_has_role(oid, 'pg_read_all_stats', 'USAGE')
		FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) session_user`)
	if err != nil || len(rows) != 1 {
		return rights{}
	}
	c.known, c.freshUntil = rights{replication: rows[0][0] == "t", statistics: rows[0][1] == "t"}, time.Now().Add(rightsLifetime)
	return c.known
}
