package store

import (
	"sync"
	"time"
)

// maxAllowanceWait is how long a writer waits for a grant. After that all writers go on without one until the next.
const maxAllowanceWait = 5 * time.Second

// Allowance bounds what the logs write between two trims of the spool, so that the size limit holds however long a
// trim takes. A writer that has used it up waits for the next grant. There is no bound before the first grant. It is
// safe for concurrent use.
type Allowance struct {
	// spent has a value if a writer has begun to wait.
	spent chan struct{}

	mu sync.Mutex
	// left is the bytes that may still be written. The last write can take it below zero.
	left int64
	// renewed is closed by the next Grant or Lift. It is nil while there is no bound.
	renewed chan struct{}
}

func newAllowance() *Allowance { return &Allowance{spent: make(chan struct{}, 1)} }

// Spent has a value when a writer waits for a grant.
func (a *Allowance) Spent() <-chan struct{} { return a.spent }

// Grant lets the logs write that many bytes from now on, in place of what was left.
func (a *Allowance) Grant(bytes uint64) { a.renew(int64(bytes), make(chan struct{})) }

// Lift removes the bound until the next grant.
func (a *Allowance) Lift() { a.renew(0, nil) }

func (a *Allowance) renew(left int64, renewed chan struct{}) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.renewed != nil {
		close(a.renewed)
	}
	a.left, a.renewed = left, renewed
}

// Take returns once bytes may be written.
func (a *Allowance) Take(bytes int) {
	for renewed := a.try(bytes); renewed != nil; renewed = a.try(bytes) {
		select {
		case a.spent <- struct{}{}:
		default:
		}
		select {
		case <-renewed:
		case <-time.After(maxAllowanceWait):
			a.Lift()
		}
	}
}

// try takes bytes and returns nil, or else returns the channel to wait on.
func (a *Allowance) try(bytes int) <-chan struct{} {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.renewed != nil && a.left <= 0 {
		return a.renewed
	}
	a.left -= int64(bytes)
	return nil
}
