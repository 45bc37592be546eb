package overlay

import (
	"maps"
	"slices"
	"sync"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// maxPrepared is how many of a session's prepared statements can be rewritten at a time.
	maxPrepared = 4096
	// maxUnanswered bounds the messages that are remembered until the server has answered them.
	maxUnanswered = 1 << 16
)

// prepared is a rewritten statement.
type prepared struct {
	usage
	// changes are its calls that can read from the relay, and types those of the client's parameters.
	changes []changesCall
	types   []uint32
	// deallocated says that the client has sent a DEALLOCATE for it, which may have failed.
	deallocated bool
}

// sent is a message that has gone to the server, and whose answer tells which prepared statements exist.
type sent struct {
	// kind is MsgParse, MsgClose, MsgSync, MsgQuery for all else that ends in ReadyForQuery, or MsgBind.
	kind protocol.MessageType
	// name is the name of the message's statement, if named is set. statement is nil unless a Parse was rewritten.
	name      string
	named     bool
	statement *prepared
	// calls says that the message leads to a call of a slot function.
	calls bool
	// hidden is set on the Close that begins a hidden statement.
	hidden *hidden
}

func (s sent) endsBatch() bool { return s.kind == protocol.MsgSync || s.kind == protocol.MsgQuery }

// statements tracks which of a session's prepared statements are rewritten. A Parse or a Close counts once the server
// has completed it. In a pipeline, find has to guess the outcome of those that are unanswered. After a wrong guess
// the server refuses the Bind for its number of parameters, so the client never gets a wrong result.
type statements struct {
	mu         sync.Mutex
	rewritten  map[string]*prepared
	unanswered []sent
	// failed says that the server has reported an error in the batch that it is answering.
	failed bool
	// running is the hidden statement that the server is answering, or nil. Only Response uses it.
	running *hidden
}

func (s *statements) send(m sent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.unanswered) == maxUnanswered {
		s.unanswered = s.unanswered[1:]
	}
	s.unanswered = append(s.unanswered, m)
}

// endCopy forgets the Syncs that came just before the end of a COPY's data, because the server ignores them.
func (s *statements) endCopy() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for n := len(s.unanswered); n > 0 && s.unanswered[n-1].kind == protocol.MsgSync; n-- {
		s.unanswered = s.unanswered[:n-1]
	}
}

// complete records a ParseComplete or a CloseComplete, which answers the oldest unanswered message of that kind.
func (s *statements) complete(kind protocol.MessageType) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.IndexFunc(s.unanswered, func(m sent) bool { return m.kind == kind })
	if i < 0 {
		return
	}
	switch m := s.unanswered[i]; {
	case m.hidden != nil:
		s.running = m.hidden
	case m.statement != nil:
		s.rewritten[m.name] = m.statement
	case m.named:
		delete(s.rewritten, m.name)
	}
	s.unanswered = s.unanswered[i+1:]
}

// ready records a ReadyForQuery. The batch's messages that are still unanswered have failed or were skipped.
func (s *statements) ready() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unanswered, s.failed = s.unanswered[slices.IndexFunc(s.unanswered, sent.endsBatch)+1:], false
}

// find returns the statement that a Bind of this name would execute if it were sent now. rewritten is
// false if that statement is not a rewritten one.
func (s *statements) find(name string) (_ prepared, rewritten bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	statement := s.rewritten[name]
	exists := statement != nil && !statement.deallocated
	batch := 0
	for i, m := range s.unanswered {
		if m.endsBatch() {
			batch = i + 1
		}
	}
	for i, m := range s.unanswered {
		// A Parse of a name that exists fails. If that is in the Bind's own batch, the Bind is skipped.
		if m.named && m.name == name && (m.kind == protocol.MsgClose || !exists || name == "" || i >= batch) {
			statement, exists = m.statement, m.kind == protocol.MsgParse
		}
	}
	if statement == nil {
		return prepared{}, false
	}
	return *statement, true
}

// calling reports whether a call of a slot function has been sent and may not have run yet.
func (s *statements) calling() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(s.unanswered, func(m sent) bool { return m.calls })
}

// full reports whether there is no room for another named statement.
func (s *statements) full() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	room := maxPrepared
	for _, m := range s.unanswered {
		if m.statement != nil && m.name != "" {
			room--
		}
	}
	if s.rewritten[""] != nil {
		room++
	}
	if len(s.rewritten) >= room {
		maps.DeleteFunc(s.rewritten, func(_ string, p *prepared) bool { return p.deallocated })
	}
	return len(s.rewritten) >= room
}

func (s *statements) deallocate(name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if statement := s.rewritten[name]; statement != nil {
		statement.deallocated = true
	}
}

// deallocateAll records the completion of DEALLOCATE ALL or DISCARD ALL, which spare the unnamed statement.
func (s *statements) deallocateAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.rewritten, func(name string, _ *prepared) bool { return name != "" })
}
