package auth

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// recheckPatience is how long one slow login may keep the other verdicts waiting.
const recheckPatience = 10 * time.Second

// Prepare gets a verdict on the relay's own role, so that a client with that role can log in during an outage even if
// none has before. previous is the error that ended the relay's last upstream connection, if any. Prepare fails if
// the upstream cannot be reached and no verdict counts.
func (a *Authenticator) Prepare(ctx context.Context, previous error) error {
	if previous != nil {
		a.recheckSoon.Raise() // Rights may have changed while the relay was cut off.
	}
	id, known := a.Gatekeeper().ownIdentity()
	request := plainRequest(id, "")
	if _, counts := a.standing(request.login()); !known || counts {
		return nil
	}
	session, outcome, err := a.attempt(ctx, request, false)
	switch {
	case outcome == feedback.LoginAdmitted:
		a.admit(request, session, false)
		return a.save()
	case upstream.Denied(err):
		return nil // The relay itself may get in, by a certificate that clients are not lent.
	}
	return err
}

// Run rechecks the stored verdicts with the upstream until ctx ends.
func (a *Authenticator) Run(ctx context.Context) {
	var saver sync.WaitGroup
	saver.Go(func() { a.keepSaved(ctx) })
	defer func() {
		saver.Wait()
		a.logFailure(a.save())
		a.writeMu.Lock() // This waits for a write to the catalog, which is closed next.
		defer a.writeMu.Unlock()
		a.end()
	}()
	for {
		began := time.Now()
		a.recheckAll(ctx)
		if !notify.Pause(ctx, a.interval-time.Since(began), a.recheckSoon) {
			return
		}
	}
}

// Pause waits for one recheck interval, or until ctx ends.
func (a *Authenticator) Pause(ctx context.Context) { notify.Pause(ctx, a.interval, nil) }

// recheckAll rechecks every verdict, one at a time, since each login needs a walsender. Suspended verdicts come last,
// in random order and only until the next round is due, so that slow refusals do not delay the verdicts that count.
func (a *Authenticator) recheckAll(ctx context.Context) {
	began := time.Now()
	a.mu.Lock()
	verdicts := slices.SortedFunc(maps.Values(a.verdicts), func(x, y verdict) int {
		return x.Confirmed.Compare(y.Confirmed)
	})
	a.mu.Unlock()
	var suspended []verdict
	for _, v := range verdicts {
		if !v.counts() {
			suspended = append(suspended, v)
			continue
		}
		up := a.review(ctx, v, began)
		if !up {
			return
		}
	}
	for _, i := range rand.Perm(len(suspended)) {
		up := a.review(ctx, suspended[i], began)
		if !up || time.Since(began) > a.interval {
			return
		}
	}
}

// review rechecks a verdict. It suspends one that it has been unable to confirm for too long, and deletes
// one that has been suspended for too long. It changes nothing and returns false if the upstream is down.
func (a *Authenticator) review(ctx context.Context, v verdict, began time.Time) (up bool) {
	lapsed := v.counts() && feedback.LoginLapsed(v.Confirmed, began, a.interval)
	expired := feedback.SuspensionIsFinal(v.Suspended, began)
	outcome := feedback.LoginUndecided
	if id, known := a.identity(v); known {
		outcome = a.recheck(ctx, plainRequest(id, v.Database))
	} else if (lapsed || expired) && !a.upstreamAnswers(ctx, outagePatience) {
		outcome = feedback.LoginUnanswered
	}
	if outcome == feedback.LoginUnanswered || ctx.Err() != nil {
		return false
	}
	unconfirmed := func(now verdict) bool { return now.LoginKey == v.LoginKey && now.Confirmed.Equal(v.Confirmed) }
	switch {
	case outcome == feedback.LoginAdmitted:
	case expired:
		a.forget(unconfirmed)
	case lapsed:
		suspended := a.suspend(unconfirmed)
		if suspended {
			a.Log.Warn("a role could not be confirmed with the upstream, so it cannot log in during an outage until it is",
				zap.String("role", v.Role), zap.String("database", v.Database))
		}
	}
	return true
}

// identity returns the identity with which a verdict can be rechecked. For a role that the users file lists with only
// a verifier, it is unknown until a client has proved the password to this process.
func (a *Authenticator) identity(v verdict) (id Identity, known bool) {
	g := a.Gatekeeper()
	for _, id := range []Identity{v.identity, g.vouchedFor(v.Role)} {
		if id.Dialer != nil && id.credential == v.Credential {
			return id, true
		}
	}
	id = g.byPassword(v.Role)
	if g.accounts[v.Role].password != "" && id.credential == v.Credential {
		return id, true
	}
	// A key that was proved for one database serves for the role's others.
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, other := range a.verdicts {
		if other.Role == v.Role && other.Credential == v.Credential && other.identity.Dialer != nil {
			return other.identity, true
		}
	}
	return Identity{}, false
}

// recheck confirms, suspends or deletes one verdict. It leaves the stored settings as they are: they
// are those that the role's consumers stream with, and need in order to drain their feeds.
func (a *Authenticator) recheck(ctx context.Context, request Request) feedback.LoginOutcome {
	ctx, cancel := context.WithTimeout(ctx, recheckPatience)
	defer cancel()
	session, outcome, err := a.attempt(ctx, request, true)
	if refusal, is := errors.AsType[*protocol.Error](err); is && outcome == feedback.LoginRefused {
		a.refuse(request.login(), refusal)
	} else if outcome == feedback.LoginAdmitted {
		a.admit(request, session, false)
	}
	return outcome
}

// noteConfig records the Session.ConfigLoaded of a new session, and wakes AwaitReload if it has changed.
func (a *Authenticator) noteConfig(loaded string) {
	if loaded == "" {
		return
	}
	before := a.configLoaded.Swap(&loaded)
	if before == nil || *before != loaded {
		a.reloaded.Fire()
	}
}

// AwaitReload waits until a session on the upstream has a Session.ConfigLoaded other than loaded, and returns the new
// value. It returns "" once ctx has ended.
func (a *Authenticator) AwaitReload(ctx context.Context, loaded string) string {
	for ctx.Err() == nil {
		fired := a.reloaded.Next()
		if latest := a.configLoaded.Load(); latest != nil && *latest != loaded {
			return *latest
		}
		select {
		case <-fired:
		case <-ctx.Done():
		}
	}
	return ""
}
