package overlay

import (
	"cmp"
	"context"
	"errors"
	"sync"

	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// sideline has the dialers that can open a second session on the upstream, in order of preference. The relay uses
// that session for checks whose answers the client must not be able to forge.
type sideline []*upstream.Dialer

// query runs SQL through the first dialer that works. If none does, it returns the first dialer's error.
func (s sideline) query(ctx context.Context, sql string) (rows [][]string, firstErr error) {
	for _, dialer := range s {
		conn, err := dialer.Dial(ctx, upstream.ForLogin)
		if err == nil {
			rows, err = conn.Query(sql)
			conn.Close()
		}
		if err == nil {
			return rows, nil
		}
		firstErr = cmp.Or(firstErr, err)
	}
	return nil, firstErr
}

// rightsCache keeps a role's rights for one query, since PostgreSQL checks them in each.
// The relay must do the checks itself: a client can read the rewritten query, and forge a notice.
type rightsCache struct {
	// asClient has only dialers that log in as the client.
	asClient sideline

	mu sync.Mutex
	// known is nil until the present query has needed the rights.
	known *rights
}

// rights says whether a role may use replication slots, and whether it has pg_read_all_stats.
type rights struct{ replication, statistics bool }

func (c *rightsCache) get(ctx context.Context) (rights, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.known != nil {
		return *c.known, nil
	}
	rows, err := c.asClient.query(ctx,
		`SELECT rolreplication OR rolsuper, pg_catalog.pg_has_role(oid, 'pg_read_all_stats', 'USAGE')
		FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) session_user`)
	if err != nil || len(rows) != 1 {
		return rights{}, cmp.Or(err, errors.New("the role does not exist"))
	}
	c.known = &rights{replication: rows[0][0] == "t", statistics: rows[0][1] == "t"}
	return *c.known, nil
}

func (c *rightsCache) forget() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.known = nil
}
