// Package cluster is what the relay knows of its upstream: which cluster that is, which of its hosts is
// the primary, its settings, and whether its WAL continues the spool's. It is the only writer of the
// catalog's record of the upstream.
//
// The WAL stream finds these things out and records them here. Every other part asks the Cluster, and not the stream.
package cluster

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/wal"
)

// Role says whether the relay is still the one that may use its names on the upstream.
type Role interface {
	// Claim is called on each connection before anything is changed there.
	Claim(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error
	// Claimed reports whether Claim has succeeded.
	Claimed() bool
	// Unreached is called when Claim could not be tried.
	Unreached()
}

// Options are a Cluster's settings and collaborators.
type Options struct {
	Config  config.Upstream
	Dialer  *upstream.Dialer
	Catalog *catalog.Catalog
	WAL     *wal.Log
	Role    Role
	Log     *zap.Logger
}

// Cluster has the facts about the upstream, and the status of the relay's WAL stream. It is safe for concurrent use.
type Cluster struct {
	config  config.Upstream
	dialer  *upstream.Dialer
	catalog *catalog.Catalog
	wal     *wal.Log
	role    Role
	log     *zap.Logger

	// storeMu orders the changes of record.
	storeMu sync.Mutex
	record  atomic.Pointer[catalog.Upstream]
	// end is how far the upstream's WAL was last known to reach.
	end atomic.Uint64

	// synchrony is nil until the upstream's settings have been read.
	synchrony        atomic.Pointer[Synchrony]
	synchronyChanged notify.Broadcast

	// hasPrimary says that the last survey of the hosts found exactly one primary.
	hasPrimary atomic.Bool
	// standbySlots has the slot that each address used as a standby.
	standbySlots                        sync.Map
	interrupted, progressed, lookWanted notify.Broadcast
	// deadEnd fires under mu.
	deadEnd notify.Broadcast

	mu     sync.Mutex
	status Status
}

// Open loads what the catalog has of the upstream. It connects to nothing.
func Open(o Options) (*Cluster, error) {
	record, err := o.Catalog.Upstream()
	if err != nil {
		return nil, err
	}
	if name := o.Dialer.Name(); record.Slot != "" && record.Slot != name {
		return nil, protocol.Errorf(protocol.InvalidParameterValue,
			"the data directory belongs to the relay named %q, not %q", record.Slot, name).
			WithHint("Start it with --name %s, or give this relay a directory of its own.", record.Slot)
	}
	c := &Cluster{config: o.Config, dialer: o.Dialer, catalog: o.Catalog, wal: o.WAL, role: o.Role, log: o.Log}
	c.record.Store(&record)
	c.status = Status{
		State: feedback.StreamConnecting, Since: time.Now(), Address: o.Dialer.Address(), DeadEnd: record.DeadEnd,
	}
	if view := o.WAL.View(); o.Config.Physical && view.Started() && record.End > view.End() {
		c.NoteEnd(record.End)
	}
	return c, nil
}

// Physical reports whether the relay takes WAL from the upstream, or only logical changes.
func (c *Cluster) Physical() bool { return c.config.Physical }

// Record returns what the catalog has of the upstream.
func (c *Cluster) Record() catalog.Upstream { return *c.record.Load() }

// Store durably changes the record of the upstream.
func (c *Cluster) Store(change func(*catalog.Upstream)) error {
	c.storeMu.Lock()
	defer c.storeMu.Unlock()
	record := c.Record()
	change(&record)
	if err := c.catalog.PutUpstream(record); err != nil {
		return err
	}
	c.record.Store(&record)
	return nil
}

// Claim makes sure, before anything is changed on a connection's server, that no mirror has replaced this relay.
func (c *Cluster) Claim(ctx context.Context, conn *upstream.Conn) error {
	return c.role.Claim(ctx, c.dialer, conn)
}
