package cluster

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// ForKey returns a dialer for commands about a feed's key: in its database, and in the
// encoding of its publications' names.
func ForKey(dialer *upstream.Dialer, key catalog.FeedKey) *upstream.Dialer {
	settings := maps.Clone(key.Settings)
	maps.DeleteFunc(settings, func(name, _ string) bool { return name != "client_encoding" })
	return dialer.To(upstream.Target{Mode: upstream.Logical, Database: key.Database, Settings: settings})
}

// walsenderPatience bounds a job's wait for another's connection, since that job may be waiting for a feed of its.
const walsenderPatience = 5 * time.Second

// Control opens the connections on which jobs run commands. Each leads to the cluster that the spool came from. Jobs
// run side by side, so a job that finds the upstream out of walsenders waits for another job's connection to close. A
// job must therefore have only one connection at a time. Control is safe for concurrent use.
type Control struct {
	cluster *Cluster
	closed  notify.Broadcast

	mu sync.Mutex
	// open counts the connections that are open or being opened.
	open int
}

// NewControl returns a Control for a cluster.
func NewControl(cluster *Cluster) *Control { return &Control{cluster: cluster} }

// Conn is a connection from Control.
type Conn struct {
	*upstream.Conn
	control *Control
}

// Close closes the connection. It must be called once.
func (c *Conn) Close() {
	c.Conn.Close()
	c.control.count(-1)
	c.control.closed.Fire()
}

// Physical opens a physical replication connection.
func (c *Control) Physical(ctx context.Context) (*Conn, error) { return c.dial(ctx, c.cluster.dialer) }

// Logical opens a logical replication connection for commands about a feed's key, in the key's database.
func (c *Control) Logical(ctx context.Context, key catalog.FeedKey) (*Conn, error) {
	return c.dial(ctx, ForKey(c.cluster.dialer, key))
}

func (c *Control) count(change int) (open int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.open += change
	return c.open
}

func (c *Control) dial(ctx context.Context, dialer *upstream.Dialer) (*Conn, error) {
	for timeout := time.After(walsenderPatience); ; {
		closed := c.closed.Next()
		c.count(+1)
		opened, err := dialer.Dial(ctx, upstream.ForControl)
		if err == nil {
			return c.verify(&Conn{Conn: opened, control: c})
		}
		others := c.count(-1)
		if others == 0 || protocol.CodeOf(err) != protocol.TooManyConnections {
			c.closed.Fire() // Another job may be waiting for this one.
			return nil, err
		}
		select {
		case <-closed:
		case <-timeout:
			return nil, err
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (c *Control) verify(conn *Conn) (*Conn, error) {
	if err := c.cluster.Verify(conn.Conn); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}
