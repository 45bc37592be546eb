package pair

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// awaitTimeout is how long a connected mirror may take to confirm a change.
const awaitTimeout = 5 * time.Second

// feedCopy is how far the mirror has a feed, on the history of a timeline.
type feedCopy struct {
	timeline protocol.TimelineID
	end      protocol.LSN
}

// Moved returns a channel that is closed once the named mirror has reported more.
func (p *Pair) Moved() <-chan struct{} { return p.moved.Next() }

// report applies a mirror's report under the lock, if that mirror is the one in mirror.wait_for.
func (p *Pair) report(mirror protocol.SlotName, apply func()) {
	if mirror != p.Mirror || mirror == "" {
		return
	}
	p.mu.Lock()
	apply()
	p.mu.Unlock()
	p.moved.Fire()
}

// ReportCatalog records the version of the catalog that a mirror has made durable.
func (p *Pair) ReportCatalog(mirror protocol.SlotName, version catalog.Version) {
	p.report(mirror, func() { p.version, p.lastSeen = version, time.Now() })
}

// ReportWAL records the position of a physical slot, if that is the named mirror's slot.
func (p *Pair) ReportWAL(slot protocol.SlotName, flushed protocol.LSN) {
	p.report(slot, func() {
		if flushed >= p.walAtStart {
			p.wal = max(p.wal, flushed)
		}
	})
}

// ReportWALFrom records where a mirror's copy of the WAL log starts.
func (p *Pair) ReportWALFrom(mirror protocol.SlotName, from protocol.LSN) {
	p.report(mirror, func() { p.walFrom = from })
}

// CutBack moves the mirror's position in the WAL back to a fork.
func (p *Pair) CutBack(fork protocol.LSN) {
	p.report(p.Mirror, func() { p.wal, p.walAtStart = min(p.wal, fork), min(p.walAtStart, fork) })
}

// ReportFeed records how far a mirror has a feed, on the history of the given timeline.
func (p *Pair) ReportFeed(
	mirror protocol.SlotName, id feedback.FeedID, timeline protocol.TimelineID, end protocol.LSN,
) {
	p.report(mirror, func() {
		if timeline >= p.feeds[id].timeline {
			p.feeds[id] = feedCopy{timeline: timeline, end: end}
		}
	})
}

// WALCeiling returns the ceiling that the named mirror puts on acknowledgements of WAL: the end of the WAL that it has
// flushed. Without a named mirror there is no ceiling.
func (p *Pair) WALCeiling() protocol.LSN {
	if p.Mirror == "" {
		return protocol.MaxLSN
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// Until the mirror has polled, the slot of its name could be that of a relay further down.
	if p.lastSeen.IsZero() {
		return 0
	}
	return p.wal
}

// FeedCeiling returns the ceiling that the named mirror puts on acknowledgements of a feed: the end of its copy of that
// feed. Without a named mirror there is no ceiling.
func (p *Pair) FeedCeiling(feed catalog.Feed) protocol.LSN {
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

// Await returns once the named mirror, if any, has the catalog as it is now. A step that gives up
// something on the upstream must wait for that, or a promotion could lose it.
func (p *Pair) Await(ctx context.Context) error {
	version, _ := p.catalog.Version()
	return p.await(ctx, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.version.Includes(version)
	})
}

// AwaitFeed is Await, and also waits for a feed's items before a position.
func (p *Pair) AwaitFeed(ctx context.Context, feed catalog.Feed, end protocol.LSN) error {
	if err := p.Await(ctx); err != nil {
		return err
	}
	return p.await(ctx, func() bool { return p.FeedCeiling(feed) >= end })
}

// AwaitWALFrom returns once the named mirror, if any, has a WAL log that reaches back to a position.
func (p *Pair) AwaitWALFrom(ctx context.Context, pos protocol.LSN) error {
	return p.await(ctx, func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.walFrom != 0 && p.walFrom <= pos
	})
}

// await returns once done reports true. It fails at once if the named mirror is not connected.
func (p *Pair) await(ctx context.Context, done func() bool) error {
	if err := p.awaitHello(ctx); err != nil {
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
		if p.connected() {
			select {
			case <-moved:
				continue
			case <-ctx.Done():
				return context.Cause(ctx)
			case <-timeout:
			}
		}
		return protocol.Errorf(protocol.CannotConnectNow,
			"the mirror %q has not confirmed the relay's state", p.Mirror).
			WithHint("Start the mirror, or restart this relay without mirror.wait_for.")
	}
}

// connected reports whether the named mirror has polled lately.
func (p *Pair) connected() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return time.Since(p.lastSeen) < GoneAfter
}
