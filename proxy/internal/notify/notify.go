// Package notify has the relay's ways to wake a goroutine, and to wait for that.
//
// A Broadcast wakes every goroutine that took its channel before it fired, so a waiter takes the channel first and
// looks at the state second. A Signal has one reader, and stays raised until that reader receives from it.
// Waking never blocks, so it may be done under any lock.
package notify

import (
	"context"
	"sync"
	"time"
)

// Broadcast wakes any number of goroutines at once. The zero value is ready to use, and is safe for concurrent use.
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

// Signal wakes one goroutine. It has a value if it was raised since the last receive. A nil Signal never has one.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise wakes the signal's reader. It does nothing if the signal is raised already.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Pause waits until d has passed, wake is ready or ctx ends. It returns false if ctx has ended.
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

// Rest pauses a loop after a pass over that many claims. Each claim may ask for another pass, so without a pause the
// cost would grow with the square of their number. There is no pause for up to 32 claims, and the longest is 10 ms.
func Rest(ctx context.Context, claims int) {
	if claims > 32 {
		Pause(ctx, min(time.Duration(claims)*10*time.Microsecond, 10*time.Millisecond), nil)
	}
}
