package feedlog

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// maxEvents is how many events a log keeps for readers that are behind.
const maxEvents = 1 << 14

// Event is a step of a streamed transaction, for the readers that follow those while they run. It is a block of the
// stage's messages, or a message that ends a subtransaction or the transaction. A commit that makes an item is no
// event.
type Event struct {
	Stage *Stage
	// After places the event among the items: it follows those before that position, and precedes the others.
	// None of its messages has a later LSN.
	After protocol.LSN
	// Message is set unless the event is a block. It came with FirstLSN.
	Message []byte
	// A block has the stage's frames from From to To. Its changes lie from FirstLSN to LastLSN.
	From, To          int64
	FirstLSN, LastLSN protocol.LSN
}

// First reports whether the event is its transaction's first block.
func (e Event) First() bool { return e.Message == nil && e.From == 0 }

// EventID numbers the events of an open log.
type EventID uint64

// stages is a log's streamed transactions and their events.
type stages struct {
	// size is the bytes of their files.
	size atomic.Int64

	mu sync.Mutex
	// used has the stages that have users.
	used map[*Stage]struct{}
	// events begins with number first.
	events []Event
	first  EventID
}

// stageCount makes the names of the stages' files, which a log that is opened again must not repeat.
var stageCount atomic.Uint64

// NewStage begins a streamed transaction, which the caller must end. It is for the user of the log's Writer.
func (l *Log) NewStage(xid protocol.XID) *Stage {
	env := l.dir.env
	path := env.Volume.PathJoin(env.Dir, store.IncomingDir, fmt.Sprintf("stage-%d-%d", l.id, stageCount.Add(1)))
	s := &Stage{XID: xid, log: l, path: path, users: 1, open: true}
	l.stages.mu.Lock()
	defer l.stages.mu.Unlock()
	if l.stages.used == nil {
		l.stages.used = map[*Stage]struct{}{}
	}
	l.stages.used[s] = struct{}{}
	return s
}

// Committing says where the transaction commits. Call it before its item is written.
func (s *Stage) Committing(pos protocol.LSN) { s.commit.Store(uint64(pos)) }

// End says that the writer is done with the stage. Its file stays for the readers that have joined.
func (s *Stage) End() {
	all := &s.log.stages
	all.mu.Lock()
	defer all.mu.Unlock()
	s.open = false
	all.leaveLocked(s)
}

// Join keeps the stage and its events for a reader, until that calls Leave. It fails once the stage has ended.
func (s *Stage) Join() bool {
	s.log.stages.mu.Lock()
	defer s.log.stages.mu.Unlock()
	if s.open {
		s.users++
	}
	return s.open
}

// Leave undoes Join.
func (s *Stage) Leave() {
	s.log.stages.mu.Lock()
	defer s.log.stages.mu.Unlock()
	s.log.stages.leaveLocked(s)
}

func (all *stages) leaveLocked(s *Stage) {
	s.users--
	if s.users == 0 {
		all.removeLocked(s)
	}
}

// removeLocked removes a stage's file, and the oldest events as far as nobody has a use for them.
func (all *stages) removeLocked(s *Stage) {
	delete(all.used, s)
	if size := s.size.Swap(0); size > 0 {
		_ = s.log.db.Volume.Remove(s.path) // The next start removes what is left.
		all.size.Add(-size)
	}
	n := slices.IndexFunc(all.events, func(e Event) bool {
		_, used := all.used[e.Stage]
		return used
	})
	if n < 0 {
		n = len(all.events)
	}
	all.forgetLocked(n)
}

func (all *stages) forgetLocked(n int) {
	clear(all.events[:n])
	all.events, all.first = all.events[n:], all.first+EventID(n)
}

// LoseStages gives up every stage, as when the upstream's connection has ended.
func (l *Log) LoseStages() {
	all := &l.stages
	all.mu.Lock()
	some := len(all.used) > 0
	for s := range all.used {
		s.open = false
		s.lost.Store(true)
		all.removeLocked(s)
	}
	all.mu.Unlock()
	if some {
		l.publish(func(*View) {})
	}
}

// Announce adds an event, which the next view has. Call it before any later item is committed.
func (l *Log) Announce(e Event) {
	all := &l.stages
	all.mu.Lock()
	all.events = append(all.events, e)
	all.forgetLocked(max(0, len(all.events)-maxEvents))
	next := all.first + EventID(len(all.events))
	all.mu.Unlock()
	l.publish(func(v *View) { v.Events = next })
}

// Event returns the first event from a number on that the log still has, and its number. A reader that has joined a
// stage misses events only if it is too far behind.
func (l *Log) Event(from EventID) (e Event, id EventID, found bool) {
	all := &l.stages
	all.mu.Lock()
	defer all.mu.Unlock()
	id = max(from, all.first)
	found = id-all.first < EventID(len(all.events))
	if found {
		e = all.events[id-all.first]
	}
	return e, id, found
}

// Staged returns the bytes on disk of the log's streamed transactions.
func (l *Log) Staged() uint64 { return uint64(l.stages.size.Load()) }
