package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"strconv"
	"time"
)

// forCheck is the purpose of the connections that only look at a server.
const forCheck Purpose = "_check"

// DialToInspect opens a connection that Usage does not count.
func (d *Dialer) DialToInspect(ctx context.Context, mode Mode, database string) (*Conn, error) {
	target := Target{Mode: mode, Database: database}
	if mode != Physical {
		target.Settings = map[string]string{"search_path": ""}
	}
	return d.To(target).Dial(ctx, forCheck)
}

// Transport says how a connection is protected.
type Transport struct {
	// Local is for a Unix socket or a loopback address.
	Local bool
	// Verified says that the server's Chain had to lead to a trusted authority.
	Verified bool
	// Chain is empty without TLS.
	Chain []*x509.Certificate
}

// Transport describes the connection.
func (c *Conn) Transport() Transport {
	address, overTCP := c.hijacked.Conn.RemoteAddr().(*net.TCPAddr)
	t := Transport{Local: !overTCP || address.IP.IsLoopback()}
	secured, is := c.hijacked.Conn.(*tls.Conn)
	if !is {
		return t
	}
	state := secured.ConnectionState()
	if t.Chain = state.PeerCertificates; len(state.VerifiedChains) > 0 {
		t.Chain, t.Verified = state.VerifiedChains[0], true
	}
	for _, attempt := range attempts(c.server.only(c.dialer.config())) {
		// That is how pgconn does verify-ca.
		t.Verified = t.Verified || attempt.TLSConfig != nil && attempt.TLSConfig.VerifyPeerCertificate != nil
	}
	return t
}

// Usage is what a server has given out, and what it knows of the session.
type Usage struct {
	// Slots and Senders are PostgreSQL's own, also when it is asked through a relay.
	Slots, Senders int
	// Relayed says that a relay answered. It is known only in Logical mode.
	Relayed bool
	// ClientAddress is empty on a Unix socket.
	ClientAddress          string
	Superuser, Replication bool
	// PasswordExpires is zero for never.
	PasswordExpires time.Time
}

// Usage needs a connection from DialToInspect that takes SQL.
func (c *Conn) Usage() (Usage, error) {
	row, err := c.queryRow(fmt.Sprintf(`SELECT (SELECT count(*) FROM pg_get_replication_slots()),
		(SELECT count(*) FROM pg_stat_get_wal_senders() JOIN pg_stat_activity USING (pid) WHERE application_name <> '%s%s'),
		pg_backend_pid(), host(inet_client_addr()), rolsuper, rolreplication,
		CASE WHEN isfinite(rolvaliduntil) THEN date_part('epoch', rolvaliduntil)::bigint END
		FROM pg_roles WHERE rolname = session_user`, c.dialer.name, forCheck), 7)
	if err != nil {
		return Usage{}, err
	}
	u := Usage{Relayed: row[2] != fmt.Sprint(c.PID()), ClientAddress: row[3], Superuser: row[4] == "t", Replication: row[5] == "t"}
	u.Slots, _ = strconv.Atoi(row[0])
	u.Senders, _ = strconv.Atoi(row[1])
	if seconds, err := strconv.ParseInt(row[6], 10, 64); err == nil {
		u.PasswordExpires = time.Unix(seconds, 0)
	}
	return u, nil
}
