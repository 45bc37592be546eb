package auth

import (
	"context"
	"errors"
	"maps"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	// verdictLifetime is how long a login goes without asking the upstream again.
	verdictLifetime = time.Minute
	// outagePatience is how long a role with a verdict waits for a silent upstream,
	// and how long after that nobody does.
	outagePatience = 2 * time.Second
)

// verdict says that the upstream admitted a role.
type verdict struct {
	parameters map[string]string
	freshUntil time.Time
}

// Prepare gets a verdict on the relay's own role, so that it can log in during an
// outage even if it has not before. previous is the error of the relay's last
// connection. Prepare fails if the upstream cannot be reached and there is no verdict.
func (a *Authenticator) Prepare(ctx context.Context, previous error) error {
	role := a.Dialer.Role()
	if _, stored := a.verdict(role); stored && !upstream.Denied(previous) {
		return nil
	}
	if _, err := a.askOnce(ctx, role); !upstream.Denied(err) {
		return err
	}
	return nil // The relay itself may get in, by a certificate that clients are not lent.
}

func (a *Authenticator) confirm(ctx context.Context, role string) (map[string]string, error) {
	if v, _ := a.verdict(role); time.Now().Before(v.freshUntil) {
		return v.parameters, nil
	}
	return a.askOnce(ctx, role)
}

// askOnce lets all who log in as a role at the same time share one upstream connection.
// A login's context ends only at its timeout or at shutdown, so sharing that is harmless.
func (a *Authenticator) askOnce(ctx context.Context, role string) (map[string]string, error) {
	result, err, _ := a.asking.Do(role, func() (any, error) { return a.ask(ctx, role) })
	parameters, _ := result.(map[string]string)
	return parameters, err
}

func (a *Authenticator) ask(ctx context.Context, role string) (map[string]string, error) {
	old, stored := a.verdict(role)
	if stored {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, outagePatience)
		defer cancel()
	}
	conn, err := a.dialerFor(role).Dial(ctx, upstream.ForLogin)
	switch {
	case err == nil:
		conn.Close()
		parameters := conn.Parameters()
		if !maps.Equal(parameters, old.parameters) {
			if err := a.Catalog.PutLogin(spool.Login{Role: role, Parameters: parameters}); err != nil {
				return nil, err
			}
		}
		a.remember(role, parameters, verdictLifetime)
		return parameters, nil
	case upstream.Denied(err):
		refusal, _ := errors.AsType[*protocol.Error](err)
		if stored {
			return nil, errors.Join(refusal, a.forget(role))
		}
		return nil, refusal
	// A full upstream is not down: new WAL would flow to a role that may have lost its rights.
	case stored && protocol.CodeOf(err) != protocol.TooManyConnections:
		a.remember(role, old.parameters, outagePatience)
		return old.parameters, nil
	}
	return nil, err
}

func (a *Authenticator) verdict(role string) (v verdict, stored bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	v, stored = a.verdicts[role]
	return v, stored
}

func (a *Authenticator) remember(role string, parameters map[string]string, lifetime time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.verdicts[role] = verdict{parameters: parameters, freshUntil: time.Now().Add(lifetime)}
}

func (a *Authenticator) forget(role string) error {
	a.Log.Warn("the upstream no longer admits a role", zap.String("role", role))
	a.mu.Lock()
	delete(a.verdicts, role)
	a.mu.Unlock()
	return a.Catalog.DeleteLogin(role)
}
