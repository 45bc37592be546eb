package upstream

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"

	"github.com/jackc/pgx/v5/pgconn"
)

// server is one of a connection string's hosts, at one of its addresses.
type server struct {
	host string
	port uint16
	// ip is empty for a Unix socket, or for any address.
	ip string
}

// anchor is the server that the relay streams from, if it does. Every other
// connection goes there too: a guard or a slot on another host would protect nothing.
type anchor struct {
	atomic.Pointer[server]
	// chosen stands in between streams, for a dialer that follows the primary.
	chosen atomic.Pointer[server]
}

// Follows reports whether the relay is to find the primary among several hosts.
func (d *Dialer) Follows() bool { return d.follows }

// Hosts returns a dialer for each host, primary or standby. They log in as the relay.
func (d *Dialer) Hosts() (hosts []*Dialer) {
	for _, attempt := range attempts(d.source.Load()) {
		host := &Dialer{source: d.source, host: &server{host: attempt.Host, port: attempt.Port}, name: d.name, anchor: new(anchor), target: d.target}
		if (d.host == nil || *d.host == *host.host) && !slices.ContainsFunc(hosts, func(other *Dialer) bool { return *other.host == *host.host }) {
			hosts = append(hosts, host)
		}
	}
	return hosts
}

// Choose leads all connections to one of Hosts, and reports whether that is a change.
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

// attempts lists a config's hosts, each with and without TLS as sslmode has it.
func attempts(config *pgconn.Config) []*pgconn.FallbackConfig {
	return append([]*pgconn.FallbackConfig{{Host: config.Host, Port: config.Port, TLSConfig: config.TLSConfig}}, config.Fallbacks...)
}

// loginAnywhere tries the anchored server alone, or else each host in turn.
func (d *Dialer) loginAnywhere(ctx context.Context, config *pgconn.Config) (hijacked *pgconn.HijackedConn, reached server, err error) {
	var servers []server
	for _, attempt := range attempts(config) {
		servers = append(servers, server{host: attempt.Host, port: attempt.Port})
	}
	if anchored := cmp.Or(d.anchor.Load(), d.anchor.chosen.Load()); anchored != nil {
		servers = []server{*anchored}
	}
	for _, reached = range slices.Compact(servers) {
		hijacked, err = login(ctx, reached.only(config))
		if err == nil {
			if address, ok := hijacked.Conn.RemoteAddr().(*net.TCPAddr); ok {
				reached.ip = address.AddrPort().Addr().Unmap().String()
			}
			break
		}
		// As in libpq, a refused login ends the search.
		if refusal, refused := errors.AsType[*pgconn.PgError](err); refused && refusal.Code[:min(2, len(refusal.Code))] == "28" {
			break
		}
	}
	return hijacked, reached, err
}

func (s server) only(config *pgconn.Config) *pgconn.Config {
	config = config.Copy() // First: a config finds its client certificate by the address of its own TLS settings.
	ours := slices.DeleteFunc(attempts(config), func(a *pgconn.FallbackConfig) bool { return a.Host != s.host || a.Port != s.port })
	config.Host, config.Port, config.TLSConfig, config.Fallbacks = s.host, s.port, ours[0].TLSConfig, ours[1:]
	if s.ip != "" {
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{s.ip}, nil }
	}
	return config
}

// Anchor leads all connections to this one's server, until release is called.
func (c *Conn) Anchor() (release func()) {
	c.dialer.anchor.Store(&c.server)
	return func() { c.dialer.anchor.CompareAndSwap(&c.server, nil) }
}
