// Package auth logs clients in.
//
// The relay checks the password itself, and then has the upstream confirm the role,
// so that a client never gains rights that it lacks there. The verdict is stored, and
// stands in while the upstream is down.
package auth

import (
	"context"
	"sync"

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
	verdicts map[string]verdict
}

// Identity is a client that has logged in.
type Identity struct {
	// Dialer connects to the upstream with the client's rights.
	Dialer *upstream.Dialer
	// Parameters are the ParameterStatus values that the upstream gives the role. They must not be changed.
	Parameters map[string]string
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
	a := &Authenticator{Options: options, verdicts: map[string]verdict{}}
	for _, login := range logins {
		a.verdicts[login.Role] = verdict{parameters: login.Parameters}
	}
	if options.Method == config.SCRAM {
		a.verifier, err = newVerifier(options.Dialer.Role(), options.Dialer.Password())
	}
	return a, err
}

// Login runs the password exchange, if any, up to but without AuthenticationOk.
func (a *Authenticator) Login(ctx context.Context, conn *wire.Conn, role string) (Identity, error) {
	if a.Method == config.SCRAM {
		if err := a.verifier.exchange(conn, role); err != nil {
			return Identity{}, err
		}
	}
	parameters, err := a.confirm(ctx, role)
	switch {
	case err == nil:
		return Identity{Dialer: a.dialerFor(role), Parameters: parameters}, nil
	case upstream.Denied(err), ctx.Err() != nil:
		return Identity{}, err
	}
	return Identity{}, protocol.Fatalf(protocol.CannotConnectNow, "cannot confirm role %q with the upstream", role).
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
