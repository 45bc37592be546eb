package session

import (
	"context"
	"crypto/rand"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// loginTimeout is PostgreSQL's default authentication_timeout.
	loginTimeout = time.Minute
	// firstContactWait is how long a client waits for a new relay to reach its upstream.
	firstContactWait = 5 * time.Second
)

var errLoginTimeout error = protocol.Fatalf(protocol.QueryCanceled, "canceling authentication due to timeout")

// start takes a connection up to its first ReadyForQuery.
func (s *session) start(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, loginTimeout, errLoginTimeout)
	defer cancel()
	defer s.conn.BindReads(ctx, 0)()
	startup, err := s.readStartup()
	if err != nil {
		return err
	}
	request, err := readRequest(startup.Parameters)
	if err != nil {
		return err
	}
	s.client.ApplicationName, s.ownTimeout = request.applicationName, request.timeout
	s.log = s.log.With(zap.String("application_name", request.applicationName))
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
	if s.identity, err = s.Auth.Login(ctx, s.conn, request.role); err != nil {
		return err
	}
	// Only after the password, as a refusal by the upstream would come.
	if !request.physical {
		return protocol.Fatalf(protocol.FeatureNotSupported, "the relay serves physical replication connections only").
			WithHint("Connect with replication=true, or send SQL and logical replication to the upstream.")
	}
	s.conn.SetLimit(maxMessage)
	return s.greet(request, keyLen)
}

// readStartup declines encryption, each kind once, and acts on a cancel request.
func (s *session) readStartup() (protocol.StartupMessage, error) {
	for declined := 0; ; declined++ {
		packet, err := s.conn.NextStartup()
		if err != nil {
			return protocol.StartupMessage{}, err
		}
		switch packet := packet.(type) {
		case protocol.StartupMessage:
			return packet, nil
		case protocol.CancelRequest:
			s.cancel(packet)
			return protocol.StartupMessage{}, errSaidGoodbye
		}
		if declined == 2 {
			return protocol.StartupMessage{}, protocol.Fatalf(protocol.ProtocolViolation, "encryption was already declined")
		}
		if err := s.conn.Write([]byte{'N'}); err != nil {
			return protocol.StartupMessage{}, err
		}
	}
}

func (s *session) awaitFirstContact(ctx context.Context) error {
	patience := time.After(firstContactWait)
	for view := s.WAL.View(); !view.Started(); view = s.WAL.View() {
		select {
		case <-view.Changed():
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-patience:
			return protocol.Fatalf(protocol.CannotConnectNow, "the database system is starting up").
				WithDetail("The relay has not reached its upstream yet.").WithHint("The relay's log and walrelay status say why.")
		}
	}
	return nil
}

func (s *session) majorVersion() int {
	version, _ := s.Receiver.Setting("server_version")
	return upstream.MajorVersion(version)
}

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

func (s *session) greet(request request, keyLen int) error {
	s.parameters = maps.Clone(s.identity.Parameters)
	s.parameters["application_name"] = request.applicationName
	if request.clientEncoding != "" {
		s.parameters["client_encoding"] = request.clientEncoding
	}
	key := make([]byte, keyLen)
	_, _ = rand.Read(key) // It never fails.
	s.cancelMu.Lock()
	s.cancelKey = key
	s.cancelMu.Unlock()

	out := protocol.Append(nil, &pgproto3.AuthenticationOk{})
	for _, name := range slices.Sorted(maps.Keys(s.parameters)) {
		out = protocol.Append(out, &pgproto3.ParameterStatus{Name: name, Value: s.parameters[name]})
	}
	return s.finish(protocol.Append(out, &pgproto3.BackendKeyData{ProcessID: s.client.ID, SecretKey: key}), nil)
}
