package session

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/serve/overlay"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// firstContactWait is how long a client waits for a new relay to reach its upstream.
const firstContactWait = 5 * time.Second

var errLoginTimeout error = protocol.Fatalf(protocol.QueryCanceled, "canceling authentication due to timeout")

// start takes a connection up to its first ReadyForQuery.
func (s *session) start(ctx context.Context) error {
	gatekeeper := s.Auth.Gatekeeper()
	ctx, cancel := context.WithTimeoutCause(ctx, gatekeeper.Timeout, errLoginTimeout)
	defer cancel()
	defer s.conn.BindReads(ctx, 0)()
	packet, err := readStartup(ctx, s.conn, gatekeeper.TLS)
	if err != nil {
		return err
	}
	if request, is := packet.(protocol.CancelRequest); is {
		s.cancel(ctx, request)
		return errSaidGoodbye
	}
	startup, _ := packet.(protocol.StartupMessage)
	if s.request, err = readRequest(startup.Parameters); err != nil {
		return err
	}
	if s.Probed(s.applicationName, s.target.Database) {
		return errSaidGoodbye
	}
	s.client.Role, s.client.ApplicationName = s.role, s.applicationName
	s.peer = upstream.Peer(s.settings[upstream.PeerSetting])
	s.client.IsRelay, s.client.IsStandIn = s.peer.IsRelay(), s.peer == upstream.StandInPeer
	if s.peer != "" {
		s.client.Host = ""
	}
	s.log = s.log.With(zap.String("application_name", s.applicationName))
	rule, err := gatekeeper.Rule(ctx, s.conn, s.role, s.target.Database)
	if err != nil {
		return err
	}
	if s.client.ID, err = s.register(s); err != nil {
		return err
	}
	if err := s.awaitFirstContact(ctx); err != nil {
		return err
	}
	keyLen, err := s.negotiate(startup)
	if err != nil {
		return err
	}
	identity, err := gatekeeper.Authenticate(s.conn, rule, s.role)
	if err != nil {
		return err
	}
	s.dialer = identity.Dialer.To(upstream.Target{Mode: s.target.Mode, Database: s.target.Database})
	s.login = auth.Request{Identity: identity, Target: s.target, Settings: s.settings}
	s.tunnel.Client, s.tunnel.Dial = s.conn, s.dialTunnel
	s.tunnel.Reported = func(name, value string) { s.parameters[name] = value }
	pid, err := s.admit(ctx)
	if err != nil {
		return err
	}
	s.conn.SetLimit(maxMessage)
	if s.target.Mode != upstream.Physical {
		s.conn.SetLimit(protocol.MaxMessageSize)
		s.overlay = overlay.New(s.Overlay, &s.storedCode, overlay.Session{
			Client: &s.client, Dialer: s.dialer, Target: s.target, Parameters: s.parameters, Attach: s.attachForSQL,
		})
		s.tunnel.Filter = s.overlay
	}
	return s.greet(pid, keyLen)
}

// admit has the upstream confirm the login. It sets the session's parameters, and
// returns the process ID that the client is told.
func (s *session) admit(ctx context.Context) (pid uint32, err error) {
	switch {
	case s.target.Mode == upstream.Ordinary:
		conn, err := s.tunnel.Connect(ctx)
		if refusal, ok := errors.AsType[*protocol.Error](err); ok && refusal.Code != protocol.ConnectionFailure {
			return 0, refusal
		} else if err != nil {
			return 0, err
		}
		s.parameters = maps.Clone(conn.Parameters())
		s.client.Backend = conn.PID()
		return conn.PID(), nil
	case s.target.Mode == upstream.Physical && !s.Cluster.Physical():
		return 0, slots.ErrNotPhysical
	}
	if s.begun, err = s.Auth.Confirm(ctx, s.login); err != nil {
		return 0, err
	}
	s.parameters = maps.Clone(s.begun.Parameters)
	s.parameters["application_name"] = s.applicationName
	if s.client.IsRelay {
		s.parameters[upstream.PeerSetting] = string(upstream.RelayPeer)
	}
	now := time.Now()
	s.activity.Store(&overlay.Process{Client: &s.client, Database: s.target.Database, Start: now, StateChange: now})
	return s.client.ID, nil
}

// awaitFirstContact waits up to firstContactWait for the relay to have reached its upstream once, and to know that
// its mirror has not replaced it. A mirror need not wait for the latter, since it may be the one that brings the
// answer.
func (s *session) awaitFirstContact(ctx context.Context) error {
	for patience := time.After(firstContactWait); ; {
		refusal := s.MayServe()
		switch {
		case s.Cluster.Identity().SystemID == 0:
			refusal = protocol.Fatalf(protocol.CannotConnectNow, "the database system is starting up").
				WithDetail("The relay has not reached its upstream yet.").WithHint("The relay's log and walrelay status say why.")
		case refusal == nil || s.target.Mode != upstream.Ordinary && s.peer == upstream.MirrorPeer:
			return nil
		case errors.Is(refusal, pair.ErrOutOfTouch): // The client is better off with its next host.
			return refusal
		}
		select {
		case <-time.After(firstContactWait / 250):
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-patience:
			return refusal
		}
	}
}

func (s *session) majorVersion() int { return s.Cluster.MajorVersion() }

// negotiate offers the protocol versions that the upstream does, and returns the
// length of the cancel key that goes with the result.
func (s *session) negotiate(startup protocol.StartupMessage) (keyLen int, err error) {
	minor, keyLen := uint16(0), 4
	if s.majorVersion() >= 18 {
		minor = min(startup.MinorVersion, 2)
	}
	if minor >= 2 {
		keyLen = 32
	}
	if minor < startup.MinorVersion || len(startup.Extensions) > 0 {
		// Despite its name, PostgreSQL puts the whole version into this field.
		err = s.conn.Send(&pgproto3.NegotiateProtocolVersion{
			NewestMinorProtocol: 3<<16 | uint32(minor), UnrecognizedOptions: startup.Extensions,
		})
	}
	return keyLen, err
}

func (s *session) greet(pid uint32, keyLen int) error {
	key := make([]byte, keyLen)
	_, _ = rand.Read(key) // It never fails.
	s.allowCancel(s, pid, key)

	out := protocol.Append(nil, &pgproto3.AuthenticationOk{})
	for _, name := range slices.Sorted(maps.Keys(s.parameters)) {
		out = protocol.Append(out, &pgproto3.ParameterStatus{Name: name, Value: s.parameters[name]})
	}
	return s.finish(protocol.Append(out, &pgproto3.BackendKeyData{ProcessID: pid, SecretKey: key}), nil)
}
