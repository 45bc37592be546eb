package upstream

import (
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
type anchor = atomic.Pointer[server]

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
	if anchored := d.anchor.Load(); anchored != nil {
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
	ours := slices.DeleteFunc(attempts(config), func(a *pgconn.FallbackConfig) bool { return a.Host != s.host || a.Port != s.port })
	config = config.Copy()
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
