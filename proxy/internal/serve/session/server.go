// Package session speaks to clients as a PostgreSQL walsender does: start-up,
// replication commands, SQL, and cancel requests.
//
// What a consumer needs in order to stream is answered from the relay, so that it works in an outage.
// The rest is forwarded as the client's own role. A session has an upstream session only while a
// command needs one, or once SQL may have left state there. In that case the two sessions end together.
//
// An error that has an SQLSTATE and is not fatal ends a command. Any other error ends the session,
// and never affects another session.
package session

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/jobs/attach"
	"github.com/walrelay/walrelay/proxy/internal/jobs/baseline"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/place"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/serve/overlay"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/wal"
)

// firstID is above any real process ID. A session's ID shows in pg_stat_replication, and
// pg_terminate_backend must not hit one of the upstream's processes by it. The IDs go on from a random one, so that
// they do not meet those of an earlier run, or of another relay in a cascade.
const firstID = 1_000_000_000

var (
	errShutdown error = protocol.Fatalf(protocol.AdminShutdown, "terminating connection due to administrator command")
	errCanceled error = protocol.Errorf(protocol.QueryCanceled, "canceling statement due to user request")
)

// MirrorTalk answers the commands that a mirror sends on one connection.
type MirrorTalk interface {
	// Takes reports whether a query is a mirror's command.
	Takes(text string) bool
	// Run runs such a command for a client with that role, and returns the messages that complete it.
	Run(ctx context.Context, consumer sender.Consumer, role, text string) ([]byte, error)
}

// Options are a Server's collaborators.
type Options struct {
	Auth    *auth.Authenticator
	Cluster *cluster.Cluster
	WAL     *wal.Log
	Feeds   *feeds.Set
	Guard   *guard.Guard
	Sender  *sender.Sender
	// Descriptors has the file descriptors that are left for clients.
	Descriptors *descriptors.Budget
	Memory      feedback.MemoryBudget
	// HasArchive says that an archive takes its share of that.
	HasArchive bool
	// Overlay is what the overlay of forwarded SQL needs.
	Overlay overlay.Relay

	// These look up the relay's slots, and act on them.
	Slots     *slots.Table
	Commands  slots.Commands
	Copies    slots.TableCopies
	Attacher  attach.Attacher
	Mover     *move.Mover
	Placer    *place.Placer
	Present   present.Waiter
	Baselines *baseline.Taker

	// Probed reports whether a client is one that a resync has had a subscriber start, to see where it leads.
	Probed func(applicationName, database string) bool
	// MayServe fails while the relay does not know whether its mirror has replaced it.
	MayServe func() error
	// InTouch is the part of MayServe that can fail while a stream runs. It is cheap.
	InTouch       func() error
	NewMirrorTalk func() MirrorTalk
	Log           *zap.Logger
}

// Server runs a session for each connection.
type Server struct {
	Options
	storedCode overlay.StoredCode
	// sockets counts the open connections, also those that have not sent a start-up packet. Its limit is higher than
	// that of the sessions, so that a full relay still takes cancel requests.
	sockets atomic.Int32
	config  atomic.Pointer[config.Consumer]

	mu       sync.Mutex
	sessions map[uint32]*session
	// cancelKeys has the sessions that have logged in, by the process ID and key that they were told.
	cancelKeys map[string]*session
	lastID     uint32
}

// NewServer returns a server that is not serving yet.
func NewServer(options Options, settings config.Consumer) *Server {
	srv := &Server{
		Options: options, sessions: map[uint32]*session{}, cancelKeys: map[string]*session{}, lastID: rand.Uint32N(firstID),
	}
	srv.Overlay.Processes = processes{srv}
	srv.Apply(settings)
	return srv
}

// Apply changes the settings of the connections and streams to come.
func (srv *Server) Apply(settings config.Consumer) { srv.config.Store(&settings) }

// Serve accepts clients until ctx ends. Then it closes the listener, ends every
// session that came by it, and waits for them.
func (srv *Server) Serve(ctx context.Context, listener net.Listener) {
	sessionsCtx, endSessions := context.WithCancelCause(context.WithoutCancel(ctx))
	var sessions sync.WaitGroup
	defer sessions.Wait()
	defer endSessions(errShutdown)
	accept(ctx, listener, srv.Log, func(socket net.Conn) {
		refusal := srv.takeSocket()
		if refusal != nil {
			_, _ = socket.Write(refusal.Append(nil)) // It fits the empty socket's buffer.
			_ = socket.Close()
			return
		}
		sessions.Go(func() {
			defer srv.sockets.Add(-1)
			defer srv.Descriptors.ReleaseSocket()
			serve(sessionsCtx, srv, socket)
		})
	})
}

// EndAll ends every session, in a way that has its client connect again.
func (srv *Server) EndAll(cause *protocol.Error) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	for _, s := range srv.sessions {
		s.client.Terminate(slots.Reconnect(new(*cause))) // Reconnect changes the hint.
	}
}

// takeSocket counts a new connection, or returns the error for its client.
func (srv *Server) takeSocket() (refusal *protocol.Error) {
	sockets := int(srv.sockets.Add(1))
	if sockets > 2*srv.config.Load().MaxConnections+16 {
		refusal = srv.tooMany()
	} else {
		refusal = srv.Descriptors.TakeSocket(srv.Feeds.Count())
	}
	if refusal != nil {
		srv.sockets.Add(-1)
	}
	return refusal
}

func (srv *Server) tooMany() *protocol.Error {
	return protocol.Fatalf(protocol.TooManyConnections, "sorry, too many clients already").
		WithHint("The relay's consumer.max_connections is %d.", srv.config.Load().MaxConnections)
}

// register adds a session to the server and returns a unique ID for it, unless there are too many sessions.
func (srv *Server) register(s *session) (id uint32, err error) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if len(srv.sessions) >= srv.config.Load().MaxConnections {
		return 0, srv.tooMany()
	}
	users := feedback.MemoryUsers{Feeds: srv.Feeds.Serving(), Sessions: len(srv.sessions) + 1, Archive: srv.HasArchive}
	if err := memory.CheckSessions(srv.Memory, users); err != nil {
		return 0, err
	}
	if err := srv.Descriptors.TakeSession(srv.Feeds.Count()); err != nil {
		return 0, err
	}
	for {
		srv.lastID = (srv.lastID + 1) % firstID
		if id := firstID + srv.lastID; srv.sessions[id] == nil {
			srv.sessions[id] = s
			return id, nil
		}
	}
}

func (srv *Server) unregister(s *session) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	if srv.sessions[s.client.ID] != nil {
		srv.Descriptors.ReleaseSession()
	}
	delete(srv.sessions, s.client.ID)
	delete(srv.cancelKeys, s.cancelKey)
}

func cancelKey(pid uint32, secret []byte) string { return fmt.Sprintf("%d/%x", pid, secret) }

func (srv *Server) allowCancel(s *session, pid uint32, secret []byte) {
	srv.mu.Lock()
	defer srv.mu.Unlock()
	s.cancelKey = cancelKey(pid, secret)
	srv.cancelKeys[s.cancelKey] = s
}

func (srv *Server) cancel(ctx context.Context, request protocol.CancelRequest) {
	srv.mu.Lock()
	s := srv.cancelKeys[cancelKey(request.ProcessID, request.SecretKey)]
	srv.mu.Unlock()
	if s != nil {
		s.interrupt(ctx)
	}
}

// interrupt cancels the session's command, if it has one. It is safe for concurrent use.
func (s *session) interrupt(ctx context.Context) {
	forwarded := s.tunnel.Cancel(ctx)
	if s.target.Mode == upstream.Ordinary {
		s.overlay.Cancel()
	}
	if forwarded {
		return
	}
	s.cancelMu.Lock()
	defer s.cancelMu.Unlock()
	if s.cancelCommand != nil {
		s.cancelCommand(errCanceled)
	}
}
