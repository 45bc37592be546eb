package upstream

// This file has all that the relay assumes of pgconn beyond its documentation. Each function says why there is no
// supported way. pgconn_internals_test.go fails if an upgrade changes any of these behaviours.

import (
	"context"
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

// parseFailure returns why pgconn refused a connection string, without that string. The reason has no exported field,
// and pgconn's own masking of passwords is only a best effort.
func parseFailure(err *pgconn.ParseConfigError) string {
	bare := *err
	bare.ConnString = ""
	return strings.TrimPrefix(bare.Error(), "cannot parse ``: ")
}

// lastAttempt returns the error of the last attempt of a failed connection, which is the one that had no fallback.
// pgconn has no list of attempts: it joins their errors in order.
func lastAttempt(err error) error {
	var joined interface{ Unwrap() []error }
	if errors.As(err, &joined) {
		all := joined.Unwrap()
		return all[len(all)-1]
	}
	return err
}

// lastAttemptText returns the message of the last attempt of a failed connection. pgconn gives each attempt a line.
func lastAttemptText(err error) string {
	if failure, is := errors.AsType[*pgconn.ConnectError](err); is {
		err = failure.Unwrap() // This leaves out the names of the role and the database.
	}
	text := err.Error()
	return strings.TrimSpace(text[strings.LastIndexByte(text, '\n')+1:])
}

// verifiesChainOnly reports whether an attempt checks the server's chain but not its name, as sslmode=verify-ca does,
// and sslmode=require with a root certificate. pgconn does not tell the sslmode that it has settled on. It makes that
// check in a callback, which it sets for no other mode.
func verifiesChainOnly(attempt *pgconn.FallbackConfig) bool {
	return attempt.TLSConfig != nil && attempt.TLSConfig.VerifyPeerCertificate != nil
}

// onlyHost returns a copy of config that has the attempts on one of its hosts alone. pgconn cannot select a host.
//
// A config finds its client certificate by the address of each tls.Config. So the attempts must be those of the copy,
// and must be moved without being cloned.
func onlyHost(config *pgconn.Config, host string, port uint16) *pgconn.Config {
	config = config.Copy()
	kept := slices.DeleteFunc(attempts(config), func(a *pgconn.FallbackConfig) bool {
		return a.Host != host || a.Port != port
	})
	config.Host, config.Port, config.TLSConfig, config.Fallbacks = host, port, kept[0].TLSConfig, kept[1:]
	return config
}

// logInBeneath has a copy of login authenticate each connection that is made with config. pgconn cannot log in by SCRAM
// keys, and has no hook for a method of authentication.
//
// The socket that pgconn gets runs the exchange when it is first read. That relies on pgconn having written the
// start-up message by then. pgconn sees a server that asks for nothing, so its own demands on the server are lifted:
// login enforces them instead.
func logInBeneath(config *pgconn.Config, login keyedLogin) {
	config.ChannelBinding, config.RequireAuth = "disable", ""
	config.AfterNetConnect = func(_ context.Context, _ *pgconn.Config, socket net.Conn) (net.Conn, error) {
		wrapped := login
		wrapped.Conn = socket
		return &wrapped, nil
	}
}

// takeSocket takes a connection over from pgconn, or closes it.
//
// After a slow write pgconn may still be reading in the background, and Hijack requires SyncConn to end that. SyncConn
// sends an empty query, which a physical replication connection rejects. The rejection ends the background read all
// the same, so a further call succeeds.
func takeSocket(ctx context.Context, conn *pgconn.PgConn) (*pgconn.HijackedConn, error) {
	err := conn.SyncConn(ctx)
	for retries := 0; err != nil && !conn.IsClosed() && retries < 3; retries++ {
		err = conn.SyncConn(ctx)
	}
	if err != nil {
		return nil, errors.Join(conn.Close(ctx), err)
	}
	hijacked, err := conn.Hijack()
	if err != nil {
		return nil, err
	}
	if keyed, is := hijacked.Conn.(*keyedLogin); is {
		hijacked.Conn = keyed.Conn
	}
	return hijacked, nil
}
