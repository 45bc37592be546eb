package session

import (
	"context"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/serve/overlay"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

const (
	// maxShownCommand is where PostgreSQL cuts the query in pg_stat_activity by default.
	maxShownCommand = 1023
	// terminatePatience bounds the wait for a session that has been told to end. That takes farewellTime if its client
	// does not read.
	terminatePatience = 5 * time.Second
)

// errTerminated has the words of errShutdown. It is another value because a stream does not end in good order on it.
var errTerminated error = protocol.Fatalf(protocol.AdminShutdown,
	"terminating connection due to administrator command")

// processes is the overlay.Processes of a server.
type processes struct{ srv *Server }

func (p processes) List() (list []overlay.Process) {
	p.srv.mu.Lock()
	defer p.srv.mu.Unlock()
	for _, s := range p.srv.sessions {
		if process, shown := s.process(); shown {
			list = append(list, process)
		}
	}
	return list
}

func (p processes) Find(pid uint32) (_ overlay.Process, found bool) {
	if s := p.session(pid); s != nil {
		return s.process()
	}
	return overlay.Process{}, false
}

func (p processes) Terminate(ctx context.Context, pid uint32, by *slots.Client) {
	s := p.session(pid)
	if s == nil {
		return
	}
	p.srv.Log.Info("a client terminates a replication connection",
		zap.Stringer("client", by), zap.String("role", by.Role), zap.Stringer("target", &s.client))
	s.client.Terminate(errTerminated)
	select {
	case <-s.over:
	case <-time.After(terminatePatience):
	case <-ctx.Done():
	}
}

func (p processes) Cancel(ctx context.Context, pid uint32) {
	if s := p.session(pid); s != nil {
		s.interrupt(ctx)
	}
}

func (p processes) session(pid uint32) *session {
	p.srv.mu.Lock()
	defer p.srv.mu.Unlock()
	return p.srv.sessions[pid]
}

// process describes the session. shown is false unless it is a replication session that has logged in. It is safe for
// concurrent use.
func (s *session) process() (process overlay.Process, shown bool) {
	activity := s.activity.Load()
	if activity == nil {
		return process, false
	}
	return *activity, true
}

// showCommand has pg_stat_activity show a replication command until the returned function is called.
func (s *session) showCommand(text string) (ended func()) {
	running := *s.activity.Load()
	running.Command = strings.Map(func(r rune) rune {
		if r > '~' { // The viewer's database may lack that character.
			return '?'
		}
		return r
	}, strings.Clone(text[:min(len(text), maxShownCommand)]))
	now := time.Now()
	running.Active, running.CommandStart, running.StateChange = true, now, now
	s.activity.Store(&running)
	return func() {
		idle := running
		idle.Active, idle.StateChange = false, time.Now()
		s.activity.Store(&idle)
	}
}
