package auth

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// outagePatience is how long a login with a verdict waits for a silent upstream. For as long again afterwards, such
	// logins do not wait at all.
	outagePatience = 2 * time.Second
	// slowLogin is how long a client's login may take before the relay tries its own, to see if the upstream is up.
	slowLogin = outagePatience / 4
)

// Request describes the replication connection that a client asks for.
type Request struct {
	Identity Identity
	// Target has the start-up parameters as they came, and no database for physical replication.
	Target upstream.Target
	// Settings are those parameters and the ones within "options", by lower-case name.
	Settings map[string]string
}

func (r Request) login() catalog.LoginKey {
	return catalog.LoginKey{Role: r.Identity.Dialer.Role(), Database: r.Target.Database, Credential: r.Identity.credential}
}

// plainRequest returns a request that has no settings.
func plainRequest(id Identity, database string) Request {
	if database == "" {
		return Request{Identity: id, Target: upstream.Target{Mode: upstream.Physical}}
	}
	return Request{Identity: id, Target: upstream.Target{Mode: upstream.Logical, Database: database}}
}

// Confirm has the upstream admit a client, and returns the state in which the client's session begins there. In an
// outage it goes by the stored verdict.
func (a *Authenticator) Confirm(ctx context.Context, request Request) (Session, error) {
	return a.share(ctx, "confirm", request, a.confirm)
}

// Preview returns the state in which a new session of the client would begin. It stores nothing, and needs the
// upstream.
func (a *Authenticator) Preview(ctx context.Context, request Request) (Session, error) {
	return a.share(ctx, "preview", request, func(ctx context.Context, request Request) (Session, error) {
		session, err := a.probe(ctx, request)
		return session, cmp.Or(err, session.Unknown)
	})
}

// share calls ask once for all callers that have the same purpose and request at the same time, so that they use one
// upstream connection. The call goes on if one of them gives up.
func (a *Authenticator) share(
	ctx context.Context, purpose string, request Request, ask func(context.Context, Request) (Session, error),
) (Session, error) {
	key := fmt.Sprintf("%s %q %q", purpose, request.login(), request.Target.Settings)
	results := a.asking.DoChan(key, func() (any, error) {
		ctx, cancel := context.WithTimeout(a.lifetime, a.Gatekeeper().Timeout)
		defer cancel()
		return ask(ctx, request)
	})
	select {
	case result := <-results:
		session, _ := result.Val.(Session)
		return session, result.Err
	case <-ctx.Done():
		return Session{}, context.Cause(ctx)
	}
}

func (a *Authenticator) confirm(ctx context.Context, request Request) (Session, error) {
	old, stored := a.verdict(request.login())
	counts := stored && old.counts()
	if until := a.silentUntil.Load(); counts && until != nil && time.Now().Before(*until) {
		return old.session(request), nil
	}
	session, outcome, err := a.attempt(ctx, request, counts)
	switch outcome {
	case feedback.LoginAdmitted:
		changed := a.admit(request, session, true)
		if changed {
			if err := a.save(); err != nil {
				return Session{}, err
			}
		}
		if stored && request.Target.Database != "" && session.untold() {
			known := old.session(request)
			known.DecodingRefused = known.DecodingRefused || session.DecodingRefused
			return known, nil
		}
		return session, nil
	case feedback.LoginRefused:
		refusal, _ := errors.AsType[*protocol.Error](err)
		return Session{}, errors.Join(refusal, a.refuseRequest(ctx, request, refusal))
	case feedback.LoginUnanswered:
		// The verdict may have been suspended during the wait.
		old, counts = a.standing(request.login())
		if counts {
			return old.session(request), nil
		}
	case feedback.LoginUndecided:
		// An upstream that is full is not down, so only a recent verdict will do.
		old, counts = a.standing(request.login())
		full := protocol.CodeOf(err) == protocol.TooManyConnections
		if counts && full && !feedback.LoginLapsed(old.Confirmed, time.Now(), a.interval) {
			return old.session(request), nil
		}
	}
	return Session{}, protocol.Fatalf(protocol.CannotConnectNow,
		"cannot confirm role %q with the upstream", request.login().Role).
		WithDetail("The relay has no verdict that it may go by, and %v.", err)
}

// attempt logs in to the upstream as the client, and judges the outcome. atStake says that a stored verdict would
// count if the upstream were down.
//
// In that case the upstream counts as down only if it does not answer the relay's own login either. A client's login
// can look like an outage for other reasons: a login trigger can raise any error, auth_delay makes a refusal slow,
// and an upstream relay says "cannot connect now" of a role whose verdict does not count.
func (a *Authenticator) attempt(
	ctx context.Context, request Request, atStake bool,
) (Session, feedback.LoginOutcome, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silent := make(chan bool, 1)
	watch := time.AfterFunc(slowLogin, func() {
		down := atStake && !a.upstreamAnswers(ctx, outagePatience-slowLogin)
		silent <- down
		if down {
			cancel(upstream.ErrStalled)
		}
	})
	session, err := a.probe(ctx, request)
	watching := !watch.Stop()
	if err == nil {
		return session, feedback.LoginAdmitted, nil
	}
	outcome := feedback.JudgeLogin(protocol.CodeOf(err))
	if outcome != feedback.LoginUnanswered || !atStake {
		return Session{}, outcome, err
	}
	foundDown := false
	if watching {
		foundDown = <-silent
	}
	switch {
	case foundDown:
		a.silentUntil.Store(new(time.Now().Add(outagePatience)))
	case ctx.Err() != nil:
		outcome = feedback.LoginUndecided
	case a.upstreamAnswers(ctx, outagePatience):
		// The upstream may have come up just now, so the client gets a second try.
		session, err = a.probe(ctx, request)
		if err == nil {
			return session, feedback.LoginAdmitted, nil
		}
		outcome = feedback.JudgeLogin(protocol.CodeOf(err))
		if outcome == feedback.LoginUnanswered {
			outcome = feedback.LoginUndecided
		}
	}
	return Session{}, outcome, err
}

// upstreamAnswers reports whether the upstream judges a login of the relay's own in time. A refusal
// counts: only a live server refuses. The login is for physical replication, which fires no trigger.
func (a *Authenticator) upstreamAnswers(ctx context.Context, patience time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := a.Dialer.Dial(ctx, upstream.ForLogin)
	if err == nil {
		conn.Close()
		return true
	}
	return ctx.Err() == nil && feedback.JudgeLogin(protocol.CodeOf(err)) != feedback.LoginUnanswered
}

// probe opens the session that the client asks for, reads its settings, and closes it.
func (a *Authenticator) probe(ctx context.Context, request Request) (Session, error) {
	conn, err := request.Identity.Dialer.To(request.Target).Dial(ctx, upstream.ForLogin)
	if err != nil {
		return Session{}, err
	}
	defer conn.Close()
	session := Session{Profile: catalog.Profile{Given: relevant(request.Settings), Parameters: conn.Parameters()}}
	if request.Target.Database == "" {
		return session, nil
	}
	rows, err := conn.Query(SessionQuery)
	if err == nil {
		session, err = session.With(rows)
	}
	if err == nil && session.pluginsUnseen {
		session.DecodingRefused, session.Unknown = a.plugins.refused(conn, session, protocol.Pgoutput)
		session.pluginsUntold = session.Unknown != nil
		session.OpaquePlugins, err = a.plugins.allowedOpaque(conn, session)
		if err != nil {
			return Session{}, err
		}
	}
	switch {
	case ctx.Err() != nil:
		return Session{}, upstream.ErrStalled
	case err != nil:
		session.Unknown = fmt.Errorf("could not read the session's settings on the upstream: %w", err)
	}
	a.noteConfig(session.ConfigLoaded)
	return session, nil
}

// refuseRequest applies the upstream's refusal of a client's login to the stored verdicts. The client's start-up
// settings may be the cause, which would say nothing of the role's other clients. So if it has any, a login without
// them decides.
func (a *Authenticator) refuseRequest(ctx context.Context, request Request, refusal *protocol.Error) error {
	who := request.login()
	// PostgreSQL looks at these only once it has accepted the password.
	if refusal.Code == protocol.InsufficientPrivilege || refusal.Code == protocol.InvalidCatalogName {
		a.noteRightPassword(who)
	}
	_, counted := a.standing(who)
	settingsMayBeAtFault := len(request.Target.Settings) > 0 && refusal.Code != protocol.InvalidPassword
	refusalStands := !settingsMayBeAtFault
	if settingsMayBeAtFault && counted {
		// recheck updates the verdict itself, unless it gets no answer.
		outcome := a.recheck(ctx, plainRequest(request.Identity, who.Database))
		refusalStands = outcome == feedback.LoginUnanswered
	}
	if refusalStands {
		a.refuse(who, refusal)
	}
	if _, counts := a.standing(who); counted && !counts {
		return a.save()
	}
	return nil
}

// refuse suspends the verdicts that a refusal contradicts, or deletes them if the refusal is final.
func (a *Authenticator) refuse(who catalog.LoginKey, refusal *protocol.Error) {
	// A wrong password is wrong for every database.
	everywhere := refusal.Code == protocol.InvalidPassword && who.Credential != noCredential
	if everywhere {
		a.noteWrongPassword(who)
	}
	_, counted := a.standing(who)
	refused := func(v verdict) bool {
		return v.LoginKey == who || everywhere && v.Role == who.Role && v.Credential == who.Credential
	}
	if feedback.RefusalIsFinal(refusal.Code) {
		a.forget(refused)
	} else {
		a.suspend(refused)
	}
	if counted {
		a.Log.Warn("the upstream no longer admits a role",
			zap.String("role", who.Role), zap.String("database", who.Database), zap.Error(refusal))
	}
}
