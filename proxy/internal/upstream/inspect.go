package upstream

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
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
	// Local says that the connection is to a Unix socket or a loopback address.
	Local bool
	// Verified says that the server's Chain had to lead to a trusted authority.
	Verified bool
	// Chain is empty without TLS.
	Chain []*x509.Certificate
}

// Transport describes how the connection is protected.
func (c *Conn) Transport() Transport {
	address, overTCP := c.hijacked.Conn.RemoteAddr().(*net.TCPAddr)
	t := Transport{Local: !overTCP || address.IP.IsLoopback()}
	secured, is := c.hijacked.Conn.(*tls.Conn)
	if !is {
		return t
	}
	state := secured.ConnectionState()
	t.Chain = state.PeerCertificates
	if len(state.VerifiedChains) > 0 {
		t.Chain, t.Verified = state.VerifiedChains[0], true
	}
	t.Verified = t.Verified || slices.ContainsFunc(attempts(c.server.only(c.dialer.config())), verifiesChainOnly)
	return t
}

// Usage says how many slots and walsenders a server has in use, and what the server knows of this session.
type Usage struct {
	// Slots and Senders count those of PostgreSQL itself, even if it is asked through a relay.
	Slots, Senders int
	// Relayed says that a relay answered. It is known only in Logical mode.
	Relayed bool
	// ClientAddress is empty on a Unix socket.
	ClientAddress          string
	Superuser, Replication bool
	// PasswordExpires is zero if the role's password never expires.
	PasswordExpires time.Time
}

// Usage asks the server for its Usage. The connection must be from DialToInspect, in a mode that takes SQL.
func (c *Conn) Usage() (Usage, error) {
	row, err := c.queryRow(fmt.Sprintf(`SELECT `+slotsInUse+`,
		(SELECT count(*) FROM pg_stat_get_wal_senders() JOIN pg_stat_activity USING (pid)
			WHERE application_name <> '%s%s'),
		pg_backend_pid(), host(inet_client_addr()), rolsuper, rolreplication,
		CASE WHEN isfinite(rolvaliduntil) THEN date_part('epoch', rolvaliduntil)::bigint END
		FROM pg_roles WHERE rolname = session_user`, c.dialer.name, forCheck), 7)
	if err != nil {
		return Usage{}, err
	}
	u := Usage{
		Relayed: row[2] != fmt.Sprint(c.PID()), ClientAddress: row[3],
		Superuser: row[4] == "t", Replication: row[5] == "t",
	}
	u.Slots, _ = strconv.Atoi(row[0])
	u.Senders, _ = strconv.Atoi(row[1])
	if seconds, err := strconv.ParseInt(row[6], 10, 64); err == nil {
		u.PasswordExpires = time.Unix(seconds, 0)
	}
	return u, nil
}
