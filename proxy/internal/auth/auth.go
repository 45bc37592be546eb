// Package auth logs clients in.
//
// The relay checks the password itself, and then has the upstream confirm the role,
// so that a client never gains rights that it lacks there. The verdict is stored, and
// stands in while the upstream is down.
package auth

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
	"github.com/walrelay/walrelay/spool"
)

// Options are an Authenticator's settings and collaborators.
type Options struct {
	Method  config.AuthMethod
	Dialer  *upstream.Dialer
	Catalog *spool.Catalog
	Log     *zap.Logger
}

// Authenticator is safe for concurrent use.
type Authenticator struct {
	Options
	verifier *verifier
	asking   singleflight.Group

	mu       sync.Mutex
	verdicts map[login]verdict
}

// CheckMethod refuses a method that would let nobody in.
func CheckMethod(method config.AuthMethod, dialer *upstream.Dialer) error {
	if method == config.SCRAM && dialer.Password() == "" {
		return protocol.Errorf(protocol.InvalidParameterValue,
			"no password is known for the upstream role %q, so clients cannot be authenticated", dialer.Role()).
			WithHint("Give one in the connection string, PGPASSWORD or the password file, or admit local clients without one by --auth trust.")
	}
	return nil
}

// New loads the stored verdicts. The options must have passed CheckMethod.
func New(options Options) (*Authenticator, error) {
	logins, err := options.Catalog.Logins()
	if err != nil {
		return nil, err
	}
	a := &Authenticator{Options: options, verdicts: map[login]verdict{}}
	for _, stored := range logins {
		a.verdicts[login{role: stored.Role, database: stored.Database}] = verdict{parameters: stored.Parameters}
	}
	if options.Method == config.SCRAM {
		a.verifier, err = newVerifier(options.Dialer.Role(), options.Dialer.Password())
	}
	return a, err
}

// Authenticate runs the password exchange, if any, up to but without AuthenticationOk.
// It returns a dialer that has the client's rights. The upstream must still admit the
// client, by Confirm or by a connection from that dialer.
func (a *Authenticator) Authenticate(conn *wire.Conn, role string) (*upstream.Dialer, error) {
	if a.Method == config.SCRAM {
		if err := a.verifier.exchange(conn, role); err != nil {
			return nil, err
		}
	}
	return a.dialerFor(role), nil
}

// Confirm has the upstream admit a role for logical replication in a database, or
// without one for physical replication. It returns the ParameterStatus values of such
// a session, which must not be changed.
func (a *Authenticator) Confirm(ctx context.Context, role, database string) (map[string]string, error) {
	who := login{role: role, database: database}
	if v, _ := a.verdict(who); time.Now().Before(v.freshUntil) {
		return v.parameters, nil
	}
	parameters, err := a.askOnce(ctx, who)
	if err == nil || refused(err) || ctx.Err() != nil {
		return parameters, err
	}
	return nil, protocol.Fatalf(protocol.CannotConnectNow, "cannot confirm role %q with the upstream", role).
		WithDetail("The relay has no verdict that it may go by, and %v.", err)
}

// dialerFor lends the relay's own credentials only under trust, and only to its own role.
func (a *Authenticator) dialerFor(role string) *upstream.Dialer {
	switch {
	case a.Method == config.SCRAM:
		return a.Dialer.As(role, a.Dialer.Password())
	case role == a.Dialer.Role():
		return a.Dialer
	}
	return a.Dialer.As(role, "")
}
