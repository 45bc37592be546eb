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
	"github.com/walrelay/walrelay/spool"
)

const (
	// outagePatience is how long a role with a verdict waits for a silent upstream,
	// and how long after that nobody does.
	outagePatience = 2 * time.Second
	// slowLogin is the part of that time after which the relay tries a login of its own.
	slowLogin = outagePatience / 4
)

// Request is a client's wish for a replication connection.
type Request struct {
	Identity Identity
	// Target has the start-up parameters as they came, and no database for physical replication.
	Target upstream.Target
	// Settings are those parameters and the ones within "options", by lower-case name.
	Settings map[string]string
}

func (r Request) login() spool.LoginKey {
	return spool.LoginKey{Role: r.Identity.Dialer.Role(), Database: r.Target.Database, Credential: r.Identity.credential}
}

// plainRequest returns a request that has no settings.
func plainRequest(id Identity, database string) Request {
	if database == "" {
		return Request{Identity: id, Target: upstream.Target{Mode: upstream.Physical}}
	}
	return Request{Identity: id, Target: upstream.Target{Mode: upstream.Logical, Database: database}}
}

// Confirm has the upstream admit a client, and returns what its session there begins with.
// In an outage it goes by the stored verdict.
func (a *Authenticator) Confirm(ctx context.Context, request Request) (Session, error) {
	return a.share(ctx, "confirm", request, a.confirm)
}

// Preview returns what a new session of a client would begin with. It stores nothing, and needs the upstream.
func (a *Authenticator) Preview(ctx context.Context, request Request) (Session, error) {
	return a.share(ctx, "preview", request, func(ctx context.Context, request Request) (Session, error) {
		session, err := a.probe(ctx, request)
		return session, cmp.Or(err, session.Unknown)
	})
}

// share lets all who ask the same at the same time use one upstream connection, which does not end with any one of them.
func (a *Authenticator) share(ctx context.Context, purpose string, request Request, ask func(context.Context, Request) (Session, error)) (Session, error) {
	results := a.asking.DoChan(fmt.Sprintf("%s %q %q", purpose, request.login(), request.Target.Settings), func() (any, error) {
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
		if a.admit(request, session, true) {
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
		if old, counts = a.standing(request.login()); counts {
			return old.session(request), nil
		}
	case feedback.LoginUndecided:
		// An upstream that is full is not down, so only a recent verdict will do.
		old, counts = a.standing(request.login())
		if counts && protocol.CodeOf(err) == protocol.TooManyConnections && !feedback.VerdictLapsed(old.Confirmed, time.Now(), a.interval) {
			return old.session(request), nil
		}
	}
	return Session{}, protocol.Fatalf(protocol.CannotConnectNow, "cannot confirm role %q with the upstream", request.login().Role).
		WithDetail("The relay has no verdict that it may go by, and %v.", err)
}

// attempt logs in as the client. If a verdict is at stake, the upstream counts as down only if it does not answer
// the relay either. A login trigger can raise any error, auth_delay makes a refusal slow, and a relay says
// "cannot connect now" of a role whose verdict does not count.
func (a *Authenticator) attempt(ctx context.Context, request Request, atStake bool) (Session, feedback.LoginOutcome, error) {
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
	switch {
	case outcome != feedback.LoginUnanswered || !atStake:
	case watching && <-silent:
		a.silentUntil.Store(new(time.Now().Add(outagePatience)))
	case ctx.Err() != nil:
		outcome = feedback.LoginUndecided
	case a.upstreamAnswers(ctx, outagePatience):
		// It may have come up just now, so the client has a second chance.
		if session, err = a.probe(ctx, request); err == nil {
			return session, feedback.LoginAdmitted, nil
		}
		if outcome = feedback.JudgeLogin(protocol.CodeOf(err)); outcome == feedback.LoginUnanswered {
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

// probe opens the session that the client asks for, and looks at it.
func (a *Authenticator) probe(ctx context.Context, request Request) (Session, error) {
	conn, err := request.Identity.Dialer.To(request.Target).Dial(ctx, upstream.ForLogin)
	if err != nil {
		return Session{}, err
	}
	defer conn.Close()
	session := Session{Profile: spool.Profile{Given: relevant(request.Settings), Parameters: conn.Parameters()}}
	if request.Target.Database == "" {
		return session, nil
	}
	rows, err := conn.Query(SessionQuery)
	if err == nil {
		session, err = session.With(rows)
	}
	if err == nil && session.pluginsUnseen {
		session.DecodingRefused, session.Unknown = a.plugins.refused(conn, session)
		session.pluginsUntold = session.Unknown != nil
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

// refuseRequest is refuse for a client's login. Its fault may lie with the settings, which says
// nothing of the role's other clients, so a login without them decides.
func (a *Authenticator) refuseRequest(ctx context.Context, request Request, refusal *protocol.Error) error {
	who := request.login()
	_, counted := a.standing(who)
	settingsMayBeAtFault := len(request.Target.Settings) > 0 && refusal.Code != protocol.InvalidPassword
	if !settingsMayBeAtFault || counted && a.recheck(ctx, plainRequest(request.Identity, who.Database)) == feedback.LoginUnanswered {
		a.refuse(who, refusal)
	}
	if _, counts := a.standing(who); counted && !counts {
		return a.save()
	}
	return nil
}

// refuse suspends the verdicts that a refusal speaks against, or deletes them if it is final.
func (a *Authenticator) refuse(who spool.LoginKey, refusal *protocol.Error) {
	// A wrong password is wrong for every database.
	everywhere := refusal.Code == protocol.InvalidPassword && who.Credential != noCredential
	if everywhere && a.Gatekeeper().users[who.Role].verifier != nil {
		a.Log.Warn("a role's verifier in auth.users_file is not the upstream's; copy it again, and reload", zap.String("role", who.Role))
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
		a.Log.Warn("the upstream no longer admits a role", zap.String("role", who.Role), zap.String("database", who.Database), zap.Error(refusal))
	}
}
