// Package descriptors shares the process's file descriptors out among the spool, the feeds and the clients, so that
// opening a file never fails for want of one. The sums are feedback.Descriptors'.
package descriptors

import (
	"math"
	"sync"
	"syscall"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Hint tells an operator how to raise the limit. It takes the limit that is needed.
const Hint = "Raise the relay's limit on open files (LimitNOFILE, or ulimit -n) to at least %d, and restart it."

// Limit returns how many descriptors this process may have. The Go runtime has raised that to the hard limit.
func Limit() int {
	limit := syscall.Rlimit{Cur: math.MaxInt32}
	_ = syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) // It fails only for an unknown resource.
	return int(min(limit.Cur, math.MaxInt32))
}

// CheckSpool fails if a limit does not cover a spool with that many feeds, and one client.
func CheckSpool(limit, feeds int) error {
	wanted := feedback.Descriptors{Limit: limit, Feeds: feeds, Sockets: 1, Sessions: 1}
	if wanted.Fits() {
		return nil
	}
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"the limit of %d open files is too low for a spool with %d feeds", limit, feeds).
		WithHint(Hint, wanted.WithConsumers().Needed())
}

// Budget counts the clients' descriptors. It does not know the feeds, so each call is told their number. It is safe
// for concurrent use.
type Budget struct {
	limit int

	mu                sync.Mutex
	sockets, sessions int
}

// NewBudget returns a budget of limit descriptors, with no clients.
func NewBudget(limit int) *Budget { return &Budget{limit: limit} }

func (b *Budget) useLocked(feeds int) feedback.Descriptors {
	return feedback.Descriptors{Limit: b.limit, Feeds: feeds, Sockets: b.sockets, Sessions: b.sessions}
}

// TakeSocket counts a client's new connection until ReleaseSocket, or returns the error for that client.
func (b *Budget) TakeSocket(feeds int) *protocol.Error {
	b.mu.Lock()
	defer b.mu.Unlock()
	wanted := b.useLocked(feeds)
	wanted.Sockets++
	if !wanted.FitsWithSpares() {
		return tooMany(wanted)
	}
	b.sockets++
	return nil
}

// ReleaseSocket undoes a TakeSocket that succeeded.
func (b *Budget) ReleaseSocket() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sockets--
}

// TakeSession counts a connection as a session until ReleaseSession, or returns the error for its client.
func (b *Budget) TakeSession(feeds int) *protocol.Error {
	b.mu.Lock()
	defer b.mu.Unlock()
	wanted := b.useLocked(feeds)
	wanted.Sessions++
	if !wanted.Fits() {
		return tooMany(wanted)
	}
	b.sessions++
	return nil
}

// ReleaseSession undoes a TakeSession that succeeded.
func (b *Budget) ReleaseSession() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.sessions--
}

// Sessions returns how many sessions there are.
func (b *Budget) Sessions() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.sessions
}

// CheckFeeds fails unless that many feeds fit beside the clients.
func (b *Budget) CheckFeeds(feeds int) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	wanted := b.useLocked(feeds).WithConsumers()
	if wanted.Fits() {
		return nil
	}
	return protocol.Errorf(protocol.ConfigurationLimitExceeded,
		"the relay's limit of %d open files leaves no room for another feed", b.limit).
		WithDetail("It has %d feeds and %d sessions.", feeds-1, b.sessions).WithHint(Hint, wanted.Needed())
}

func tooMany(wanted feedback.Descriptors) *protocol.Error {
	return protocol.Fatalf(protocol.TooManyConnections, "sorry, too many clients already").
		WithDetail("The relay's limit of %d open files leaves room for %d sessions.", wanted.Limit, wanted.MaxSessions()).
		WithHint("Raise that limit. walrelay check says how far.")
}
