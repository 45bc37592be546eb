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

// login is a role, and a database unless it is for physical replication.
type login struct{ role, database string }

// refused also counts a database that takes no connections.
func refused(err error) bool {
	return upstream.Denied(err) || protocol.CodeOf(err) == protocol.ObjectNotInPrerequisiteState
}

// verdict says that the upstream admitted a login.
type verdict struct {
	parameters map[string]string
	freshUntil time.Time
}

// Prepare gets a verdict on the relay's own role, so that it can log in during an
// outage even if it has not before. previous is the error of the relay's last
// connection. Prepare fails if the upstream cannot be reached and there is no verdict.
func (a *Authenticator) Prepare(ctx context.Context, previous error) error {
	who := login{role: a.Dialer.Role()}
	if _, stored := a.verdict(who); stored && !upstream.Denied(previous) {
		return nil
	}
	if _, err := a.askOnce(ctx, who); !upstream.Denied(err) {
		return err
	}
	return nil // The relay itself may get in, by a certificate that clients are not lent.
}

// askOnce lets all who log in as a role at the same time share one upstream connection.
// A login's context ends only at its timeout or at shutdown, so sharing that is harmless.
func (a *Authenticator) askOnce(ctx context.Context, who login) (map[string]string, error) {
	result, err, _ := a.asking.Do(who.role+"\x00"+who.database, func() (any, error) { return a.ask(ctx, who) })
	parameters, _ := result.(map[string]string)
	return parameters, err
}

func (a *Authenticator) ask(ctx context.Context, who login) (map[string]string, error) {
	old, stored := a.verdict(who)
	if stored {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, outagePatience)
		defer cancel()
	}
	dialer := a.dialerFor(who.role)
	if who.database != "" {
		dialer = dialer.To(upstream.Target{Mode: upstream.Logical, Database: who.database})
	}
	conn, err := dialer.Dial(ctx, upstream.ForLogin)
	switch {
	case err == nil:
		conn.Close()
		parameters := conn.Parameters()
		if !maps.Equal(parameters, old.parameters) {
			if err := a.Catalog.PutLogin(spool.Login{Role: who.role, Database: who.database, Parameters: parameters}); err != nil {
				return nil, err
			}
		}
		a.remember(who, parameters, verdictLifetime)
		return parameters, nil
	case refused(err):
		refusal, _ := errors.AsType[*protocol.Error](err)
		if stored {
			return nil, errors.Join(refusal, a.forget(who))
		}
		return nil, refusal
	// A full upstream is not down: new WAL would flow to a role that may have lost its rights.
	case stored && protocol.CodeOf(err) != protocol.TooManyConnections:
		a.remember(who, old.parameters, outagePatience)
		return old.parameters, nil
	}
	return nil, err
}

func (a *Authenticator) verdict(who login) (v verdict, stored bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	v, stored = a.verdicts[who]
	return v, stored
}

func (a *Authenticator) remember(who login, parameters map[string]string, lifetime time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.verdicts[who] = verdict{parameters: parameters, freshUntil: time.Now().Add(lifetime)}
}

func (a *Authenticator) forget(who login) error {
	a.Log.Warn("the upstream no longer admits a role", zap.String("role", who.role), zap.String("database", who.database))
	a.mu.Lock()
	delete(a.verdicts, who)
	a.mu.Unlock()
	return a.Catalog.DeleteLogin(who.role, who.database)
}
