package upstream

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgconn"
)

// server is one of a connection string's hosts, at one of its addresses.
type server struct {
	host string
	port uint16
	// ip is empty for a Unix socket, or if any of the host's addresses will do.
	ip string
}

// anchor is the server that the relay streams from, or nil between streams. Every other connection goes there too:
// an xmin holder or a slot on another host would protect nothing.
type anchor struct {
	atomic.Pointer[server]
	// chosen is the server to use between streams, for a dialer that follows the primary.
	chosen atomic.Pointer[server]
}

// Follows reports whether the relay is to find the primary among several hosts.
func (d *Dialer) Follows() bool { return d.follows }

// Hosts returns a dialer for each host of the connection string. Each accepts a primary or a standby, and logs in as
// the relay's role.
func (d *Dialer) Hosts() (hosts []*Dialer) {
	for _, attempt := range attempts(d.source.Load().Config) {
		host := server{host: attempt.Host, port: attempt.Port}
		listed := slices.ContainsFunc(hosts, func(other *Dialer) bool { return *other.host == host })
		if !listed && (d.host == nil || *d.host == host) {
			dialer := &Dialer{
				source: d.source, host: &host, name: d.name, anchor: new(anchor), target: d.target,
				roomMaker: new(atomic.Pointer[RoomMaker]), // The relay's feeds may be on another host.
			}
			hosts = append(hosts, dialer)
		}
	}
	return hosts
}

// Choose makes all new connections go to one of the dialers from Hosts, and reports whether that is a change.
func (d *Dialer) Choose(host *Dialer) (changed bool) {
	before := d.anchor.chosen.Swap(host.host)
	return before == nil || *before != *host.host
}

// Chosen returns the Address of the host that was chosen last, if any.
func (d *Dialer) Chosen() (address string) {
	if chosen := d.anchor.chosen.Load(); chosen != nil {
		_, address = pgconn.NetworkAddress(chosen.host, chosen.port)
	}
	return address
}

// Address returns the host and port that the connection was made to, as the connection string has them.
func (c *Conn) Address() string {
	_, address := pgconn.NetworkAddress(c.server.host, c.server.port)
	return address
}

// attempts lists the connections that pgconn would try in turn: each host with TLS, without it, or both, by sslmode.
func attempts(config *pgconn.Config) []*pgconn.FallbackConfig {
	first := &pgconn.FallbackConfig{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}
	return append([]*pgconn.FallbackConfig{first}, config.Fallbacks...)
}

// only returns a copy of config that leads to this server alone.
func (s server) only(config *pgconn.Config) *pgconn.Config {
	config = onlyHost(config, s.host, s.port)
	if s.ip != "" {
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{s.ip}, nil }
	}
	return config
}

// Anchor leads all of the dialer's connections to this connection's server, until release is called.
func (c *Conn) Anchor() (release func()) {
	c.dialer.anchor.Store(&c.server)
	return func() { c.dialer.anchor.CompareAndSwap(&c.server, nil) }
}
