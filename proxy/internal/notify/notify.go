// Package notify has the relay's ways to wake a goroutine, and to wait for that.
//
// A Broadcast wakes all who took its channel before it fired, so each takes the channel first and
// looks at the state second. A Signal has one reader, and keeps its value until that comes.
// Waking never blocks, so it may be done under any lock.
package notify

import (
	"context"
	"sync"
	"time"
)

// Broadcast is ready to use when zero, and safe for concurrent use.
type Broadcast struct {
	mu sync.Mutex
	// next is nil while nobody waits.
	next chan struct{}
}

// Next returns a channel that the next Fire closes. Take it before looking at the state that it tells of.
func (b *Broadcast) Next() <-chan struct{} {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next == nil {
		b.next = make(chan struct{})
	}
	return b.next
}

// Fire wakes all who wait.
func (b *Broadcast) Fire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.next != nil {
		close(b.next)
		b.next = nil
	}
}

// Signal has a value if it was raised since it was last received from. A nil one never has.
type Signal chan struct{}

// NewSignal returns one without a value.
func NewSignal() Signal { return make(Signal, 1) }

// Raise gives it a value, unless it has one.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Pause waits for the time or for wake, and reports whether ctx goes on.
func Pause(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	select {
	case <-time.After(d):
	case <-wake:
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

// Until returns a context that also ends, with that cause, once fired is closed. stop must be called.
func Until(ctx context.Context, fired <-chan struct{}, cause error) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		select {
		case <-fired:
			cancel(cause)
		case <-ctx.Done():
		}
	})
	return ctx, func() {
		cancel(nil)
		watcher.Wait()
	}
}

// Rest comes after a pass over so many claims, each of which may ask for the next pass, and keeps the cost
// from growing with their square. Up to 32 claims get no rest, and none get more than 10 ms.
func Rest(ctx context.Context, claims int) {
	if claims > 32 {
		Pause(ctx, min(time.Duration(claims)*10*time.Microsecond, 10*time.Millisecond), nil)
	}
}
