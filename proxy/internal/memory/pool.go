package memory

import (
	"sync"
	"sync/atomic"

	"github.com/walrelay/walrelay/feedback"
)

// Pool is the memory in which streams hold what they have read from the spool.
//
// A stream reads and copies during a turn, of which there are only so many at a time. It ends its turn before it
// waits for anything that a consumer controls, and parks what it has read. If too much is parked, those that have
// waited longest lose theirs, and read it again later. So a stream waits only for streams that are at work.
//
// A Pool is safe for concurrent use.
type Pool struct {
	budget feedback.MemoryBudget
	// turns has a value for each turn that is being taken.
	turns   chan struct{}
	streams atomic.Int64

	mu sync.Mutex
	// ring is the head of a circular list of the loans that have parked bytes, the oldest first. parked is their sum.
	ring   Loan
	parked int
}

// NewPool returns the pool of a budget.
func NewPool(budget feedback.MemoryBudget) *Pool {
	p := &Pool{budget: budget, turns: make(chan struct{}, budget.Turns())}
	p.ring.next, p.ring.previous = &p.ring, &p.ring
	return p
}

// Streams returns how many streams have joined the pool.
func (p *Pool) Streams() int { return int(p.streams.Load()) }

// Loan is one stream's use of a pool. Only one goroutine may call its methods.
type Loan struct {
	pool    *Pool
	release func()
	hasTurn bool
	// listed says that the loan was put into the pool's ring, from which another stream may have removed it.
	listed bool

	// These are under the pool's mutex. The links are nil outside the ring.
	previous, next *Loan
	parked         int
}

// Join adds a stream, which has no turn yet. release must drop what the stream has parked. Another stream's goroutine
// calls it, between Park and Resume, and it must not block. It may be nil if the stream never parks a byte.
func (p *Pool) Join(release func()) *Loan {
	p.streams.Add(1)
	return &Loan{pool: p, release: release}
}

// WriteSize returns how many bytes the stream may hold for a write.
func (l *Loan) WriteSize() int { return l.pool.budget.WriteSize(l.pool.Streams()) }

// Resume waits for a turn. The stream then has what it parked, unless that was released.
func (l *Loan) Resume() {
	l.pool.turns <- struct{}{}
	l.hasTurn = true
	l.unlist()
}

// Park ends the stream's turn. It has that many bytes that release would drop, and may not touch them until Resume.
func (l *Loan) Park(bytes int) {
	p := l.pool
	if bytes > 0 {
		p.mu.Lock()
		l.listed, l.parked, l.previous, l.next = true, bytes, p.ring.previous, &p.ring
		l.previous.next, p.ring.previous = l, l
		for p.parked += bytes; p.parked > p.budget.Parked(); {
			oldest := p.ring.next
			oldest.unlistLocked()
			oldest.release()
		}
		p.mu.Unlock()
	}
	l.hasTurn = false
	<-p.turns
}

// Close removes the stream from the pool, whether it has a turn or not.
func (l *Loan) Close() {
	l.unlist()
	if l.hasTurn {
		l.Park(0)
	}
	l.pool.streams.Add(-1)
}

func (l *Loan) unlist() {
	if l.listed {
		l.pool.mu.Lock()
		defer l.pool.mu.Unlock()
		l.listed = false
		l.unlistLocked()
	}
}

func (l *Loan) unlistLocked() {
	if l.next != nil {
		l.previous.next, l.next.previous = l.next, l.previous
		l.previous, l.next = nil, nil
		l.pool.parked -= l.parked
	}
}
