package tunnel

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// patience bounds each read, so that a broken tunnel fails its test instead of hanging it.
const patience = 10 * time.Second

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// scene is a tunnel whose client and upstream the test plays. The sockets buffer what either sends ahead of time.
type scene struct {
	*Tunnel
	client, server *wire.Conn
	// canceled gets a value for each cancel request that reaches the upstream.
	canceled chan struct{}
	reported []string
}

func newScene(t *testing.T) *scene {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	wrap := func(socket net.Conn) *wire.Conn {
		conn := wire.New(socket, 1024, 1<<20)
		conn.BindReads(context.Background(), patience)
		t.Cleanup(conn.Close)
		return conn
	}
	far, err := net.Dial("tcp", listener.Addr().String())
	must(t, err)
	near, err := listener.Accept()
	must(t, err)

	port := listener.Addr().(*net.TCPAddr).Port
	dialer, err := upstream.NewDialer(fmt.Sprintf("host=127.0.0.1 port=%d user=u sslmode=disable", port), "walrelay")
	must(t, err)
	s := &scene{client: wrap(far), canceled: make(chan struct{}, 1)}
	s.Tunnel = &Tunnel{
		Client:   wrap(near),
		Dial:     func(ctx context.Context) (*upstream.Conn, error) { return dialer.DialTunnel(ctx, "") },
		Reported: func(name, value string) { s.reported = append(s.reported, name+"="+value) },
	}
	sessions := make(chan net.Conn, 1)
	go s.accept(listener, sessions)
	conn, err := s.Connect(t.Context())
	must(t, err)
	t.Cleanup(s.Close)
	// The login may have ended with a ping, so a marker tells the server where the test's own messages begin.
	must(t, conn.Send(&pgproto3.Sync{}))
	s.server = wrap(<-sessions)
	return s
}

// accept admits sessions and hands over their sockets, and notes cancel requests.
func (s *scene) accept(listener net.Listener, sessions chan<- net.Conn) {
	for socket, err := listener.Accept(); err == nil; socket, err = listener.Accept() {
		backend := pgproto3.NewBackend(socket, socket)
		m, _ := backend.ReceiveStartupMessage()
		if _, is := m.(*pgproto3.CancelRequest); is {
			s.canceled <- struct{}{}
			_ = socket.Close()
			continue
		}
		backend.Send(&pgproto3.AuthenticationOk{})
		backend.Send(&pgproto3.BackendKeyData{ProcessID: 1, SecretKey: []byte("four")})
		for ping := true; ping; _, ping = m.(*pgproto3.Query) {
			backend.Send(ready('I'))
			_ = backend.Flush()
			m, _ = backend.Receive()
		}
		sessions <- socket
	}
}

func ready(status byte) *pgproto3.ReadyForQuery { return &pgproto3.ReadyForQuery{TxStatus: status} }

func refusal(severity, code string) *pgproto3.ErrorResponse {
	return &pgproto3.ErrorResponse{Severity: severity, SeverityUnlocalized: severity, Code: code, Message: "no"}
}

// expectTypes reads messages of the given types, such as "CZ" for CommandComplete and ReadyForQuery.
func expectTypes(t *testing.T, conn *wire.Conn, types string) {
	t.Helper()
	for _, want := range []byte(types) {
		if m, err := conn.Next(); err != nil || byte(m.Type) != want {
			t.Fatalf("got %q, %v; want %q of %q", byte(m.Type), err, want, types)
		}
	}
}

// expectClientGot checks that the client was sent messages of the given types, and nothing else.
func (s *scene) expectClientGot(t *testing.T, types string) {
	t.Helper()
	must(t, s.Client.Send(&pgproto3.NoData{}))
	expectTypes(t, s.client, types+"n")
}

func (s *scene) expectEnded(t *testing.T, err error, code protocol.SQLState) {
	t.Helper()
	if err == nil || protocol.CodeOf(err) != code || !protocol.Describe(err).Fatal || s.Open() {
		t.Errorf("got %v, want a fatal %s; the session is open: %t", err, code, s.Open())
	}
}

func TestForwardPassesAllButReadyForQuery(t *testing.T) {
	s := newScene(t)
	large := &pgproto3.DataRow{Values: [][]byte{make([]byte, batchSize)}}
	must(t, s.server.Send(
		&pgproto3.ParameterStatus{Name: "TimeZone", Value: "UTC"}, large, &pgproto3.CommandComplete{}, ready('T')))
	must(t, s.Forward(t.Context(), "BEGIN"))
	expectTypes(t, s.server, "Q")
	s.expectClientGot(t, "SDC")
	if s.Status() != 'T' || strings.Join(s.reported, " ") != "TimeZone=UTC" {
		t.Errorf("the status is %c, and %q were reported", s.Status(), s.reported)
	}

	must(t, s.server.Send(refusal("ERROR", "42601"), ready('E')))
	refused, is := errors.AsType[RefusedError](s.Forward(t.Context(), "nonsense"))
	if !is || refused.Refusal.Code != "42601" || !s.Open() || s.Status() != 'E' {
		t.Errorf("got %+v; the status is %c", refused.Refusal, s.Status())
	}
	s.expectClientGot(t, "E")
}

func TestAPipelinedCommandDoesNotBypassTheRelay(t *testing.T) {
	s := newScene(t)
	must(t, s.client.Send(&pgproto3.CopyData{}, &pgproto3.CopyDone{}, &pgproto3.Query{String: "next"}))
	forwarded := make(chan error, 1)
	go func() { forwarded <- s.Forward(t.Context(), "COPY") }()
	expectTypes(t, s.server, "Qdc")
	must(t, s.server.Send(ready('I')))
	must(t, <-forwarded)
	expectTypes(t, s.Client, "Q")
	s.Close()
	expectTypes(t, s.server, "X")
}

func TestAnAbandonedCommandIsCanceledAndEndsTheSession(t *testing.T) {
	s := newScene(t)
	ctx, giveUp := context.WithCancelCause(t.Context())
	forwarded := make(chan error, 1)
	go func() { forwarded <- s.Forward(ctx, "SELECT") }()
	expectTypes(t, s.server, "Q")
	giveUp(protocol.Errorf(protocol.QueryCanceled, "enough"))
	s.expectEnded(t, <-forwarded, protocol.QueryCanceled)
	if len(s.canceled) != 1 {
		t.Error("the command was left running on the upstream")
	}
}

func TestALostUpstreamEndsTheSession(t *testing.T) {
	s := newScene(t)
	s.server.Close()
	s.expectEnded(t, s.Forward(t.Context(), "SELECT"), protocol.ConnectionFailure)
}

func TestTheClientSeesOnlyNotificationsOfTheRelaysOwnQuery(t *testing.T) {
	s := newScene(t)
	must(t, s.server.Send(&pgproto3.NoticeResponse{}, &pgproto3.DataRow{Values: [][]byte{[]byte("a"), nil}},
		&pgproto3.NotificationResponse{}, &pgproto3.CommandComplete{}, ready('I')))
	rows, err := s.Query(t.Context(), "SELECT")
	if got := fmt.Sprintf("%q", rows); err != nil || got != `[["a" ""]]` {
		t.Errorf("got %s, %v", got, err)
	}
	s.expectClientGot(t, "A")
}

func TestAWatchPassesNotificationsOnAndEndsWithTheSession(t *testing.T) {
	s := newScene(t)
	watched, stop := s.Watch(t.Context(), false)
	must(t, s.server.Send(&pgproto3.NotificationResponse{}))
	expectTypes(t, s.client, "A")
	must(t, s.server.Send(refusal("FATAL", string(protocol.AdminShutdown))))
	<-watched.Done()
	s.expectEnded(t, stop(), protocol.AdminShutdown)
}

func TestNotificationsWaitDuringAStreamUpToALimit(t *testing.T) {
	s := newScene(t)
	watched, stop := s.Watch(t.Context(), true)
	notification := &pgproto3.NotificationResponse{Payload: strings.Repeat("x", maxPendingBytes/2)}
	must(t, s.server.Send(notification, notification))
	<-watched.Done()
	s.expectEnded(t, stop(), protocol.ConfigurationLimitExceeded)
	s.expectClientGot(t, "")
}

func TestOnlyAnOutageMakesTheUpstreamUnreachable(t *testing.T) {
	for code, want := range map[protocol.SQLState]bool{
		protocol.ConnectionFailure: true, protocol.CannotConnectNow: true,
		protocol.InvalidPassword: false, protocol.InvalidCatalogName: false,
	} {
		fail := func(context.Context) (*upstream.Conn, error) { return nil, protocol.Errorf(code, "no") }
		err := (&Tunnel{Dial: fail}).Forward(t.Context(), "SELECT")
		if _, got := errors.AsType[UnreachableError](err); got != want || protocol.CodeOf(err) != code {
			t.Errorf("%s: got %#v", code, err)
		}
	}
}
