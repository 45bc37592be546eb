package auth

import (
	"context"
	"errors"
	"fmt"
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

func (id Identity) login(database string) spool.LoginKey {
	return spool.LoginKey{Role: id.Dialer.Role(), Database: database, Credential: id.credential}
}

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
	id, known := a.Gatekeeper().ownIdentity()
	if _, stored := a.verdict(id.login("")); !known || stored && !upstream.Denied(previous) {
		return nil
	}
	if _, err := a.askOnce(ctx, id, ""); !upstream.Denied(err) {
		return err
	}
	return nil // The relay itself may get in, by a certificate that clients are not lent.
}

// askOnce lets all who log in as a role at the same time share one upstream connection.
// A login's context ends only at its timeout or at shutdown, so sharing that is harmless.
func (a *Authenticator) askOnce(ctx context.Context, id Identity, database string) (map[string]string, error) {
	who := id.login(database)
	result, err, _ := a.asking.Do(fmt.Sprintf("%q", who), func() (any, error) { return a.ask(ctx, id.Dialer, who) })
	parameters, _ := result.(map[string]string)
	return parameters, err
}

func (a *Authenticator) ask(ctx context.Context, dialer *upstream.Dialer, who spool.LoginKey) (map[string]string, error) {
	old, stored := a.verdict(who)
	if stored {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, outagePatience)
		defer cancel()
	}
	if who.Database != "" {
		dialer = dialer.To(upstream.Target{Mode: upstream.Logical, Database: who.Database})
	}
	conn, err := dialer.Dial(ctx, upstream.ForLogin)
	switch {
	case err == nil:
		conn.Close()
		parameters := conn.Parameters()
		if !maps.Equal(parameters, old.parameters) {
			if err := a.Catalog.PutLogin(spool.Login{LoginKey: who, Parameters: parameters}); err != nil {
				return nil, err
			}
		}
		a.remember(who, parameters, verdictLifetime)
		return parameters, nil
	case refused(err):
		refusal, _ := errors.AsType[*protocol.Error](err)
		if stored {
			a.Log.Warn("the upstream no longer admits a role", zap.String("role", who.Role), zap.String("database", who.Database))
		}
		if refusal.Code == protocol.InvalidPassword && a.Gatekeeper().users[who.Role].verifier != nil && who.Credential != noCredential {
			a.Log.Warn("a role's verifier in auth.users_file is not the upstream's; copy it again, and reload", zap.String("role", who.Role))
		}
		// A wrong password is wrong for every database.
		everywhere := refusal.Code == protocol.InvalidPassword && who.Credential != noCredential
		return nil, errors.Join(refusal, a.forget(func(other spool.LoginKey) bool {
			return other == who || everywhere && other.Role == who.Role && other.Credential == who.Credential
		}))
	// An upstream that is full, or asks for another kind of login, is not down: new WAL would flow to a role that may have lost its rights.
	case stored && protocol.CodeOf(err) != protocol.TooManyConnections && protocol.CodeOf(err) != protocol.UnableToConnect:
		a.remember(who, old.parameters, outagePatience)
		return old.parameters, nil
	}
	return nil, err
}

func (a *Authenticator) verdict(who spool.LoginKey) (v verdict, stored bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	v, stored = a.verdicts[who]
	return v, stored
}

func (a *Authenticator) remember(who spool.LoginKey, parameters map[string]string, lifetime time.Duration) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.verdicts[who] = verdict{parameters: parameters, freshUntil: time.Now().Add(lifetime)}
}

func (a *Authenticator) forget(void func(spool.LoginKey) bool) (err error) {
	var gone []spool.LoginKey
	a.mu.Lock()
	for who := range a.verdicts {
		if void(who) {
			gone = append(gone, who)
			delete(a.verdicts, who)
		}
	}
	a.mu.Unlock()
	for _, who := range gone {
		err = errors.Join(err, a.Catalog.DeleteLogin(who))
	}
	return err
}
