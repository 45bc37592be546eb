package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/serve/overlay"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/serve/tunnel"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

const (
	readBufferSize = 8 << 10
	// maxLoginMessage and maxMessage limit a message's body before login, and after it
	// on a connection that takes no SQL.
	maxLoginMessage = 8 << 10
	maxMessage      = 1 << 20
	// farewellTime is how long a client that is being ended has to take its last messages.
	farewellTime = time.Second
)

// session is one client's connection. Apart from cancel requests it runs on one goroutine.
type session struct {
	*Server
	conn *wire.Conn
	log  *zap.Logger

	// These are set at start-up.
	request
	client slots.Client
	// peer is set if the client has identified itself as a relay.
	peer upstream.Peer
	// dialer has the client's rights, and none of its settings.
	dialer *upstream.Dialer
	login  auth.Request
	tunnel tunnel.Tunnel
	// overlay is nil for physical replication.
	overlay   *overlay.Overlay
	cancelKey string

	// begun is the state in which a replication client's upstream session begins, as of the last Auth.Confirm.
	begun auth.Session
	// parameters are the ParameterStatus values that the client has.
	parameters map[string]string
	// emptyPath says that the relay has answered secureSearchPath, which each upstream session must then run.
	emptyPath bool
	// hasTemporary says that the client may own temporary slots in the relay.
	hasTemporary bool
	// ranSQL says that the upstream session has run the client's SQL. hasState says that the client could notice if that
	// session were closed.
	ranSQL, hasState bool
	// hasUpstreamSlot says that the client has created a temporary slot in its upstream session by a replication command.
	hasUpstreamSlot bool
	// knowsBackend says that the client has asked for the process ID of its upstream session.
	knowsBackend bool
	// copying says that the client's last command has begun a logical or a tunnelled stream.
	copying bool
	// lost says why the upstream session ended during a stream that went on. The client's session ends after that stream.
	lost error

	// copy is set if the session is a subscriber's table copy.
	copy *copyWatcher

	// mirror answers the client's commands if the client is a mirror.
	mirror MirrorTalk

	// activity is what pg_stat_activity shows of a replication session. It is nil until the client has logged in.
	activity atomic.Pointer[overlay.Process]
	// over is closed once the session has let go of its slots.
	over chan struct{}

	cancelMu sync.Mutex
	// cancelCommand is nil between commands.
	cancelCommand context.CancelCauseFunc
}

// serve runs a connection from its first byte to its end.
func serve(serving context.Context, srv *Server, socket net.Conn) {
	ctx, terminate := context.WithCancelCause(serving)
	s := &session{
		Server: srv, conn: wire.New(socket, readBufferSize, maxLoginMessage),
		client: slots.Client{Address: clientAddress(socket), Host: hostOf(clientAddress(socket)), Terminate: terminate},
		log:    srv.Log.With(zap.String("client", clientAddress(socket))),
		mirror: srv.NewMirrorTalk(), over: make(chan struct{}),
	}
	defer terminate(nil)
	defer s.conn.Close()
	defer context.AfterFunc(ctx, func() { s.conn.LimitWrites(farewellTime) })()
	defer s.conn.BindReads(ctx, 0)()
	err := s.run(ctx)
	// Other clients than PostgreSQL's own may take the end of a stream as final, and reconnect only after an error.
	if errors.As(err, &slots.ReconnectError{}) && s.copying && s.emptyPath {
		s.completeStream(serving, protocol.Describe(err))
	}
	s.farewell(err)
}

// completeStream ends the client's stream in good order. A subscriber then starts a new worker, whereas any error would
// disable a subscription with disable_on_error. The client may have much to apply before it answers.
func (s *session) completeStream(ctx context.Context, cause *protocol.Error) {
	patience := cmp.Or(s.timeout(), time.Minute)
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	defer context.AfterFunc(ctx, func() { s.conn.LimitWrites(farewellTime) })()
	defer s.conn.BindReads(ctx, 0)()
	s.conn.LimitWrites(patience)
	notice := &pgproto3.NoticeResponse{
		Severity: "WARNING", SeverityUnlocalized: "WARNING", Code: string(cause.Code), Message: cause.Message,
		Detail: cause.Detail,
	}
	if s.conn.Send(notice, &pgproto3.CopyDone{}) != nil {
		return
	}
	for {
		m, err := s.conn.Next()
		if err != nil {
			return
		}
		if m.Type == protocol.MsgCopyDone {
			_ = s.finish(protocol.AppendComplete(nil, "START_REPLICATION"), nil) // The session ends anyway.
			return
		}
	}
}

func (s *session) run(ctx context.Context) (err error) {
	defer func() {
		// A library's decoder must not let one client's bytes end the others' streams.
		if cause := recover(); cause != nil {
			s.log.Error("a session panicked", zap.String("cause", fmt.Sprint(cause)), zap.ByteString("stack", debug.Stack()))
			err = protocol.Fatalf(protocol.InternalError, "internal error in the relay")
		}
		s.tunnel.Close()
		s.copy.end()
		s.Commands.DropTemporary(&s.client)
		s.unregister(s)
		close(s.over)
	}()
	if err := s.start(ctx); err != nil {
		return err
	}
	if s.target.Mode == upstream.Ordinary {
		defer s.overlay.Close()
		return s.tunnel.Pipe(ctx)
	}
	for {
		m, err := s.nextMessage(ctx)
		if err == nil {
			err = s.handle(ctx, m)
		}
		if err != nil {
			return err
		}
	}
}

// errSaidGoodbye ends a session whose client has had its last message.
var errSaidGoodbye = errors.New("the session is over")

// farewell tells the log and the client why the session ends.
func (s *session) farewell(err error) {
	switch {
	case wire.Gone(err), errors.Is(err, errSaidGoodbye), errors.As(err, &tunnel.RefusedError{}):
	case errors.Is(err, sender.ErrTimeout):
		s.log.Warn("disconnecting a silent consumer", zap.Duration("timeout", s.timeout()))
	case errors.As(err, &handshakeError{}):
		s.log.Warn("could not accept TLS", zap.Error(err))
	default:
		fatal := protocol.Describe(err)
		fatal.Fatal = true
		if refusal, is := errors.AsType[auth.RefusalError](err); is {
			s.log.Warn("refusing a login", append(errorFields(fatal), zap.String("cause", refusal.Cause))...)
		} else if !errors.Is(err, errShutdown) {
			s.log.Warn("ending a connection", errorFields(fatal)...)
		}
		s.conn.LimitWrites(farewellTime)
		_ = s.conn.Write(fatal.Append(nil))
	}
}

// handle acts on one message from the client. It returns an error only if the session must end.
func (s *session) handle(ctx context.Context, m protocol.Message) error {
	switch m.Type {
	case protocol.MsgQuery:
		text, err := m.Text()
		if err != nil {
			return err
		}
		return s.finish(s.runCommand(ctx, text))
	case protocol.MsgParse, protocol.MsgBind, protocol.MsgDescribe, protocol.MsgExecute, protocol.MsgClose:
		return s.refuseExtended()
	case protocol.MsgFunctionCall:
		return s.finish(nil, protocol.Errorf(protocol.ProtocolViolation,
			"fastpath function calls not supported in a replication connection"))
	case protocol.MsgSync:
		return s.finish(nil, nil)
	case protocol.MsgCopyData:
		return s.compressIfAsked(m.Body)
	case protocol.MsgFlush, protocol.MsgCopyDone, protocol.MsgCopyFail:
		return nil // A client may still be copying after an error.
	case protocol.MsgTerminate:
		return io.EOF
	default:
		return protocol.Fatalf(protocol.ProtocolViolation, "invalid frontend message type %d", m.Type)
	}
}

// runCommand runs a command that a cancel request can interrupt.
func (s *session) runCommand(ctx context.Context, text string) (reply []byte, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	s.setCancel(cancel)
	defer s.setCancel(nil)
	s.copying = false
	if s.mirror.Takes(text) {
		consumer := sender.Consumer{Conn: s.conn, Timeout: s.timeout(), Log: s.log}
		return s.endStream(s.mirror.Run(ctx, consumer, s.role, text))
	}
	if err := s.MayServe(); err != nil {
		return nil, err
	}
	command, err := protocol.ParseCommand(text)
	if err != nil {
		return nil, err
	}
	if _, isSQL := command.(protocol.SQL); !isSQL { // The upstream shows SQL itself.
		defer s.showCommand(text)()
	}
	return s.execute(ctx, command, text)
}

func (s *session) setCancel(cancel context.CancelCauseFunc) {
	s.cancelMu.Lock()
	defer s.cancelMu.Unlock()
	s.cancelCommand = cancel
}

// finish sends a command's reply, its error if any, and ReadyForQuery. An error that ends the session is returned
// instead.
func (s *session) finish(reply []byte, err error) error {
	if refused, ok := errors.AsType[tunnel.RefusedError](err); ok && !refused.Refusal.Fatal {
		s.dropTemporary()
	} else if err != nil {
		refusal := protocol.Describe(err)
		if protocol.CodeOf(err) == "" || refusal.Fatal {
			return err
		}
		s.log.Info("refused a command", errorFields(refusal)...)
		s.dropTemporary() // As PostgreSQL does.
		reply = refusal.Append(reply)
	}
	return s.conn.Write(protocol.Append(reply, &pgproto3.ReadyForQuery{TxStatus: s.tunnel.Status()}))
}

// refuseExtended fails an extended query, and ignores the rest of it.
func (s *session) refuseExtended() error {
	s.dropTemporary()
	refusal := protocol.Errorf(protocol.ProtocolViolation,
		"extended query protocol not supported in a replication connection")
	if err := s.conn.Write(refusal.Append(nil)); err != nil {
		return err
	}
	for {
		m, err := s.conn.Next()
		if err != nil {
			return err
		}
		if m.Type == protocol.MsgSync || m.Type == protocol.MsgTerminate {
			s.conn.Unread()
			return nil
		}
	}
}

func (s *session) dropTemporary() {
	if s.hasTemporary {
		s.Commands.DropTemporary(&s.client)
		s.hasTemporary = false
	}
}

// timeout returns the session's wal_sender_timeout.
func (s *session) timeout() time.Duration {
	if s.request.timeout != nil {
		return *s.request.timeout
	}
	if own := s.config.Load().Timeout; own != 0 {
		return own
	}
	return s.Cluster.SenderTimeout()
}

// maxLoggedText keeps a client from filling the log with its own text.
const maxLoggedText = 1 << 10

func errorFields(e *protocol.Error) []zap.Field {
	message := e.Message[:min(len(e.Message), maxLoggedText)]
	fields := []zap.Field{zap.String("code", string(e.Code)), zap.String("error", message)}
	if e.Detail != "" {
		fields = append(fields, zap.String("detail", e.Detail[:min(len(e.Detail), maxLoggedText)]))
	}
	return fields
}
