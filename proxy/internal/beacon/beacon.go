// Package beacon wakes any number of goroutines at once.
package beacon

import "sync"

// Beacon is ready to use when zero, and safe for concurrent use.
type Beacon struct {
	mu sync.Mutex
	// next is nil while nobody waits.
	next chan struct{}
}

// Next returns a channel that the next Fire closes. Take it before looking at the state that it tells of.
func (b *Beacon) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Fire wakes all who wait.
func (b *Beacon) Fire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}
