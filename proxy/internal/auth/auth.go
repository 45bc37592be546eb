// Package auth logs clients in.
//
// The relay applies its host rules and checks the password itself, and then has the upstream confirm the role,
// so that a client never gains rights that it lacks there. The verdict is stored, and
// stands in while the upstream is down.
package auth

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Options are an Authenticator's settings and collaborators.
type Options struct {
	Dialer  *upstream.Dialer
	Catalog *spool.Catalog
	Log     *zap.Logger
}

// Authenticator is safe for concurrent use.
type Authenticator struct {
	Options
	key        []byte
	gatekeeper atomic.Pointer[Gatekeeper]
	asking     singleflight.Group

	mu       sync.Mutex
	verdicts map[spool.LoginKey]verdict
}

// New loads the stored verdicts.
func New(options Options, policy *Policy) (*Authenticator, error) {
	logins, err := options.Catalog.Logins()
	if err != nil {
		return nil, err
	}
	a := &Authenticator{Options: options, verdicts: map[spool.LoginKey]verdict{}}
	for _, stored := range logins {
		a.verdicts[stored.LoginKey] = verdict{parameters: stored.Parameters}
	}
	if a.key, err = options.Catalog.SaltKey(); err != nil {
		return nil, err
	}
	return a, a.Apply(policy)
}

// Apply puts a policy in force for the logins to come.
func (a *Authenticator) Apply(policy *Policy) error {
	g, err := newGatekeeper(policy, a.Dialer, a.key)
	if err != nil {
		return err
	}
	a.gatekeeper.Store(g)
	return a.forget(func(who spool.LoginKey) bool { return !g.knows(who.Role, who.Credential) })
}

// Gatekeeper returns the policy in force.
func (a *Authenticator) Gatekeeper() *Gatekeeper { return a.gatekeeper.Load() }

// Confirm has the upstream admit a client for logical replication in a database, or
// without one for physical replication. It returns the ParameterStatus values of such
// a session, which must not be changed.
func (a *Authenticator) Confirm(ctx context.Context, id Identity, database string) (map[string]string, error) {
	if v, _ := a.verdict(id.login(database)); time.Now().Before(v.freshUntil) {
		return v.parameters, nil
	}
	parameters, err := a.askOnce(ctx, id, database)
	if err == nil || refused(err) || ctx.Err() != nil {
		return parameters, err
	}
	return nil, protocol.Fatalf(protocol.CannotConnectNow, "cannot confirm role %q with the upstream", id.Dialer.Role()).
		WithDetail("The relay has no verdict that it may go by, and %v.", err)
}
