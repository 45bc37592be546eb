package notify

import (
	"context"
	"sync"
)

// Locks has a lock for each key. A wait for a lock can be cancelled. The zero value is ready to use, and is safe for
// concurrent use.
type Locks[Key comparable] struct {
	mu sync.Mutex
	// locked has a channel for each key that is locked. The channel is closed when the key is unlocked.
	locked map[Key]chan struct{}
}

// Lock waits for a key's lock until ctx ends.
func (l *Locks[Key]) Lock(ctx context.Context, key Key) (unlock func(), err error) {
	for {
		unlock, freed := l.try(key)
		if unlock != nil {
			return unlock, nil
		}
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// TryLock is Lock without the wait. It returns nil if the key is locked.
func (l *Locks[Key]) TryLock(key Key) (unlock func()) {
	unlock, _ = l.try(key)
	return unlock
}

func (l *Locks[Key]) try(key Key) (unlock func(), freed <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if other := l.locked[key]; other != nil {
		return nil, other
	}
	if l.locked == nil {
		l.locked = map[Key]chan struct{}{}
	}
	own := make(chan struct{})
	l.locked[key] = own
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.locked, key)
		close(own)
	}, nil
}
