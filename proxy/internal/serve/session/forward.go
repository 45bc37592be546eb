package session

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/serve/tunnel"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// dialTunnel opens the client's upstream session. It verifies that the upstream is still the relay's cluster, so that
// the client cannot get answers or a base backup from another one.
func (s *session) dialTunnel(ctx context.Context) (*upstream.Conn, error) {
	if err := s.Cluster.Diverged(); err != nil {
		return nil, err
	}
	conn, err := s.dialer.To(s.target).DialTunnel(ctx, s.applicationName)
	if err != nil {
		return nil, err
	}
	verify := s.Cluster.Verify
	if s.target.Mode == upstream.Ordinary {
		verify = s.Cluster.VerifySession
	}
	err = verify(conn)
	if err == nil && s.emptyPath {
		_, err = conn.Query(secureSearchPath)
	}
	if err == nil && s.target.Mode != upstream.Ordinary {
		err = s.report(conn.Parameters())
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// forward has the upstream run a command. It keeps an upstream session only if there was one before.
func (s *session) forward(ctx context.Context, text string) error {
	if !s.tunnel.Open() {
		defer s.tunnel.Close()
	}
	return s.tunnel.Forward(ctx, text)
}

// forwardForSlot forwards a command on a slot that the relay does not have.
func (s *session) forwardForSlot(ctx context.Context, name protocol.SlotName, text string) error {
	if s.client.IsRelay { // The primary would take that relay's reports for a standby's.
		if err := s.conn.Send(&pgproto3.ParameterStatus{Name: upstream.ForwardedParameter, Value: "on"}); err != nil {
			return err
		}
	}
	err := s.forward(ctx, text)
	if unreachable(err) {
		return slots.Unchecked(name, err)
	}
	return err
}

// forwardStream tunnels a stream whose slot stays on the upstream. why is the slots.ErrNotHere that says so.
func (s *session) forwardStream(ctx context.Context, f move.Forwarding, why error, text string) error {
	// An error without a reason comes from a slot that has been released or dropped since the stream found it.
	f.Stay.Reason = feedback.StayReleased
	if stays, is := errors.AsType[slots.StaysError](why); is {
		f.Stay.Stay = stays.Stay
	}
	f.Client, f.Dialer = &s.client, s.dialer.To(upstream.Target{Mode: upstream.Logical, Database: f.Database})
	f.Run = func(began func()) (*protocol.Error, error) {
		s.tunnel.Streaming = func() {
			s.copying = true
			began()
		}
		defer func() { s.tunnel.Streaming = nil }()
		err := s.forwardForSlot(ctx, f.Slot, text)
		refused, _ := errors.AsType[tunnel.RefusedError](err)
		return refused.Refusal, err
	}
	return s.Mover.Forward(ctx, f)
}

func unreachable(err error) bool {
	_, is := errors.AsType[tunnel.UnreachableError](err)
	return is
}

// secureSearchPath is how PostgreSQL's own clients begin a session.
const secureSearchPath = "SELECT pg_catalog.set_config('search_path', '', false);"

// runSQL forwards SQL, and keeps the upstream session open afterwards. The queries that a subscriber or a downstream
// relay sends before it streams are answered by the relay itself, because they must work in an outage.
func (s *session) runSQL(ctx context.Context, text string) ([]byte, error) {
	if s.target.Mode == upstream.Physical {
		return nil, protocol.Errorf(protocol.FeatureNotSupported,
			"cannot execute SQL commands in WAL sender for physical replication")
	}
	if !s.tunnel.Open() && text == secureSearchPath {
		s.emptyPath = true
		reply := result("SELECT 1", textField("set_config", ""))
		if s.parameters["search_path"] != "" { // PostgreSQL 18 reports it.
			s.parameters["search_path"], reply = "", protocol.Append(reply, &pgproto3.ParameterStatus{Name: "search_path"})
		}
		return reply, nil
	}
	if s.client.IsRelay && s.target.Mode == upstream.Logical && upstream.IsPlacement(text) {
		return s.place(ctx, text)
	}
	if text == auth.SessionQuery {
		return s.answerSessionQuery(ctx)
	}
	if name, asked := upstream.InspectedSlot(text); asked && !s.tunnel.Open() {
		if info, found := s.Slots.Find(name); found && info.Logical != nil {
			// A downstream relay would take a slot over by copying it, and the copy has no gate. So a gated slot is reported
			// as not usable, which makes that relay tunnel it.
			return result("SELECT 1", upstream.LogicalSlot{
				Usable: info.Logical.Database == s.target.Database && !info.Temporary && !info.Invalidated && !info.Gated(),
				Active: info.User != nil, Failover: info.Logical.Failover, Confirmed: info.Shown(), Plugin: info.Logical.Plugin,
				TwoPhase: info.Logical.TwoPhaseAt != 0, TwoPhaseAt: info.Logical.TwoPhaseAt,
			}.Row(text)...), nil
		}
	}
	if _, err := s.tunnel.Connect(ctx); err != nil {
		return nil, err
	}
	s.ranSQL = true
	s.knowsBackend = s.knowsBackend || !s.client.IsRelay && backendPID.MatchString(text)
	s.hasState = s.hasState || mayLeaveState(text, s.parameters["standard_conforming_strings"] != "off")
	return nil, s.tunnel.Forward(ctx, text)
}
