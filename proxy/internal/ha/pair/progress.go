package pair

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// Moved is closed once the named mirror has reported more.
func (p *Pair) Moved() <-chan struct{} { return p.moved.Next() }

// report applies what a mirror says, if it is the named one.
func (p *Pair) report(mirror protocol.SlotName, apply func()) {
	if mirror != p.Mirror || mirror == "" {
		return
	}
	p.mu.Lock()
	apply()
	p.mu.Unlock()
	p.moved.Fire()
}

// ReportCatalog takes in the version that a mirror has. So that one has not been promoted.
func (p *Pair) ReportCatalog(mirror protocol.SlotName, version spool.Version) {
	p.report(mirror, func() { p.version, p.lastSeen, p.sure = version, time.Now(), true })
}

// ReportWAL takes in the position of a physical slot, which may be a mirror's.
func (p *Pair) ReportWAL(slot protocol.SlotName, flushed protocol.LSN) {
	p.report(slot, func() {
		if flushed >= p.walAtStart {
			p.wal = max(p.wal, flushed)
		}
	})
}

// CutBack moves the WAL's positions back to a fork.
func (p *Pair) CutBack(fork protocol.LSN) {
	p.report(p.Mirror, func() { p.wal, p.walAtStart = min(p.wal, fork), min(p.walAtStart, fork) })
}

// ReportFeed takes in how far a mirror has a feed, on the history of that timeline.
func (p *Pair) ReportFeed(mirror protocol.SlotName, id feedback.FeedID, timeline protocol.TimelineID, end protocol.LSN) {
	p.report(mirror, func() {
		if timeline >= p.feeds[id].timeline {
			p.feeds[id] = feedCopy{timeline: timeline, end: end}
		}
	})
}

// HoldWAL returns how far WAL may be acknowledged.
func (p *Pair) HoldWAL() protocol.LSN {
	if p.Mirror == "" {
		return protocol.MaxLSN
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.lastSeen.IsZero() { // A relay further down could have a slot of that name.
		return 0
	}
	return p.wal
}

// HoldFeed returns how far a feed may be acknowledged.
func (p *Pair) HoldFeed(feed spool.Feed) protocol.LSN {
	if p.Mirror == "" {
		return protocol.MaxLSN
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.feeds[feed.ID]; c.timeline == feed.History.Tip() {
		return c.end
	}
	return 0
}

// Await returns once the named mirror, if any, has the catalog as it is now. Whatever only
// the upstream could bring back must wait for that.
func (p *Pair) Await(ctx context.Context) error {
	version, _ := p.catalog.Version()
	return p.await(ctx, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.version.Includes(version)
	})
}

// AwaitFeed is Await, and also waits for a feed's items before a position.
func (p *Pair) AwaitFeed(ctx context.Context, feed spool.Feed, end protocol.LSN) error {
	if err := p.Await(ctx); err != nil {
		return err
	}
	return p.await(ctx, func() bool { return p.HoldFeed(feed) >= end })
}

func (p *Pair) await(ctx context.Context, done func() bool) error {
	if err := p.awaitHearing(ctx); err != nil {
		return err
	}
	if p.Mirror == "" {
		return nil
	}
	for timeout := time.After(awaitTimeout); ; {
		moved := p.Moved()
		if done() {
			return nil
		}
		if p.Status().Connected {
			select {
			case <-moved:
				continue
			case <-ctx.Done():
				return context.Cause(ctx)
			case <-timeout:
			}
		}
		return protocol.Errorf(protocol.CannotConnectNow, "the mirror %q has not confirmed the relay's state", p.Mirror).
			WithHint("Start the mirror, or restart this relay without mirror.wait_for.")
	}
}
