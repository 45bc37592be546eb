package notify

import (
	"context"
	"time"
)

const (
	// busyInterval is a Pacer's longest pause if there has been work or news within quietAfter. Otherwise the longest
	// pause is quietInterval, since each pass wakes an idle process.
	busyInterval              = 250 * time.Millisecond
	quietAfter, quietInterval = 10 * time.Second, 2 * time.Second
	// minInterval is a Pacer's shortest pause. It bounds the cost of news that keeps coming.
	minInterval = 5 * time.Millisecond
)

// Pacer spaces out the passes of a loop that looks for work. It is ready to use when zero.
type Pacer struct{ active time.Time }

// Wait returns when the next pass is due: soon after either channel has news, or after a pause, or when
// ctx ends. busy says that the last pass found work.
func (p *Pacer) Wait(ctx context.Context, busy bool, news, otherNews <-chan struct{}) {
	if busy || p.active.IsZero() {
		p.active = time.Now()
	}
	interval := busyInterval
	if time.Since(p.active) > quietAfter {
		interval = quietInterval
	}
	Pause(ctx, minInterval, nil)
	select {
	case <-time.After(interval):
	case <-news:
		p.active = time.Now()
	case <-otherNews:
		p.active = time.Now()
	case <-ctx.Done():
	}
}
