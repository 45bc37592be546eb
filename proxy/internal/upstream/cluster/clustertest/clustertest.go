// Package clustertest opens a cluster whose server is down, for the tests of what a relay does in an outage.
package clustertest

import (
	"context"
	"os"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// Dialer returns the dialer of a relay with that name. It looks for its server's socket in an empty directory.
func Dialer(t testing.TB, name protocol.SlotName) *upstream.Dialer {
	t.Helper()
	dir, err := os.MkdirTemp("", "down") // The test's own directory can be too long for the path of a socket.
	slotstest.Must(t, err)
	t.Cleanup(func() { slotstest.Must(t, os.Remove(dir)) })
	dialer, err := upstream.NewDialer("host="+dir+" port=5432 user=nobody password=none sslmode=disable", name)
	slotstest.Must(t, err)
	return dialer
}

// Role stands in for the relay's role. The zero one is that of a relay which may serve.
type Role struct {
	// Unclaimed says that the relay does not know yet whether a mirror has replaced it.
	Unclaimed bool
}

// Claim succeeds.
func (Role) Claim(context.Context, *upstream.Dialer, *upstream.Conn) error { return nil }

// Claimed reports whether the relay knows that it was not replaced.
func (t Role) Claimed() bool { return !t.Unclaimed }

// Unreached does nothing.
func (Role) Unreached() {}

// Options returns the options of a relay's cluster.
func Options(t testing.TB, r *slotstest.Relay) cluster.Options {
	t.Helper()
	return cluster.Options{
		Config: r.Config.Upstream, Dialer: Dialer(t, r.Config.Name), Catalog: r.Spool.Catalog(), WAL: r.Spool.WAL(),
		Role: Role{}, Log: r.Log,
	}
}

// Open opens a relay's cluster.
func Open(t testing.TB, r *slotstest.Relay) *cluster.Cluster {
	t.Helper()
	c, err := cluster.Open(Options(t, r))
	slotstest.Must(t, err)
	return c
}
