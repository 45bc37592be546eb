// Package auth logs clients in.
//
// The relay applies its host rules and checks the password itself. Then it has the upstream confirm the role,
// so that a client never gains rights that it lacks there. The upstream's answer, the verdict, is stored with the
// session's settings, and stands in for the upstream during an outage.
//
// While the upstream is up, every stored verdict is rechecked at intervals, so the verdicts that count in an outage
// were still true when it began. A verdict that the upstream does not confirm is suspended: it does not count, and is
// rechecked until the upstream admits the role again.
package auth

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/singleflight"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Options are an Authenticator's settings and collaborators.
type Options struct {
	Dialer  *upstream.Dialer
	Catalog *catalog.Catalog
	// Timeout is upstream.timeout, or zero if that is not set. A short timeout makes rechecks more frequent.
	Timeout time.Duration
	Log     *zap.Logger
}

// Authenticator confirms logins with the upstream, and keeps the verdicts. It is safe for concurrent use.
type Authenticator struct {
	Options
	// lifetime ends when Run does. After that no question is put to the upstream, and nothing is stored.
	lifetime   context.Context
	end        context.CancelFunc
	key        []byte
	interval   time.Duration
	gatekeeper atomic.Pointer[Gatekeeper]
	asking     singleflight.Group
	plugins    pluginTrial
	// silentUntil is the time until which a login with a verdict does not wait for the upstream, which was just found
	// silent. It is nil if that has never happened.
	silentUntil atomic.Pointer[time.Time]
	recheckSoon notify.Signal
	// configLoaded is the latest Session.ConfigLoaded, and reloaded fires when that changes.
	configLoaded atomic.Pointer[string]
	reloaded     notify.Broadcast

	// writeMu is locked during writes to the catalog, so that an older verdict never replaces a newer one. It is taken
	// before mu.
	writeMu  sync.Mutex
	saveSoon notify.Signal

	// mu is never locked during a write to the catalog, which blocks for as long as the volume is full.
	mu       sync.Mutex
	verdicts map[catalog.LoginKey]verdict
	// unsaved has the logins whose record in the catalog is behind verdicts.
	unsaved map[catalog.LoginKey]bool
	// stale has the credential of each role in the users file that the upstream has refused as a wrong password.
	stale map[string]string
}

// New returns an authenticator with the verdicts that the catalog has, and with that policy in force.
func New(options Options, policy *Policy) (*Authenticator, error) {
	logins, err := options.Catalog.Logins()
	if err != nil {
		return nil, err
	}
	a := &Authenticator{
		Options: options, interval: feedback.RecheckInterval(options.Timeout),
		recheckSoon: notify.NewSignal(), saveSoon: notify.NewSignal(),
		verdicts: map[catalog.LoginKey]verdict{}, unsaved: map[catalog.LoginKey]bool{}, stale: map[string]string{},
	}
	a.lifetime, a.end = context.WithCancel(context.Background())
	for _, stored := range logins {
		stored.FromFormat1 = stored.FromFormat1 || stored.Database != "" && len(stored.Profiles) == 0
		a.verdicts[stored.LoginKey] = verdict{Login: stored}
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
	forgot := a.forget(func(v verdict) bool { return !g.knows(v.Role, v.Credential) })
	if forgot {
		return a.save()
	}
	return nil
}

// OwnRole returns the role that the relay itself logs in to the upstream as.
func (a *Authenticator) OwnRole() string { return a.Dialer.Role() }

// Gatekeeper returns the policy in force.
func (a *Authenticator) Gatekeeper() *Gatekeeper { return a.gatekeeper.Load() }
