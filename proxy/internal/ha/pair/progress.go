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

// copyProgress is how far the named mirror has come.
type copyProgress struct {
	// lastSeen is the time of its last poll. version is the catalog that it had then, and promoteAfter its setting.
	lastSeen     time.Time
	version      catalog.Version
	promoteAfter time.Duration
	// wal is how far it has flushed WAL. It stays zero until it reaches walFloor, the spool's end when the relay began
	// to wait for it: a lower flush would move the upstream slot back.
	wal, walFloor protocol.LSN
	// walFrom is where its copy of the WAL log starts, or zero if that is not known.
	walFrom protocol.LSN
	feeds   map[feedback.FeedID]feedCopy
}

func (c *copyProgress) connected() bool { return time.Since(c.lastSeen) < GoneAfter }

// noProgress returns the progress of a mirror that has not reported yet.
func (p *Pair) noProgress() copyProgress {
	return copyProgress{walFloor: p.wal.View().End(), feeds: map[feedback.FeedID]feedCopy{}}
}

// Moved returns a channel that is closed once the named mirror has reported more.
func (p *Pair) Moved() <-chan struct{} { return p.moved.Next() }

// report applies a mirror's report under the lock, if that mirror is the named one.
func (p *Pair) report(mirror protocol.SlotName, apply func(*copyProgress)) {
	if mirror != p.terms.Load().mirror || mirror == "" { // Every physical consumer's report comes by here.
		return
	}
	p.mu.Lock()
	if mirror == p.terms.Load().mirror {
		apply(&p.copy)
	}
	p.mu.Unlock()
	p.moved.Fire()
}

// ReportWAL records the position of a physical slot, if that is the named mirror's slot.
func (p *Pair) ReportWAL(slot protocol.SlotName, flushed protocol.LSN) {
	p.report(slot, func(c *copyProgress) {
		if flushed >= c.walFloor {
			c.wal = max(c.wal, flushed)
		}
	})
}

// CutBack moves the mirror's position in the WAL back to a fork.
func (p *Pair) CutBack(fork protocol.LSN) {
	p.report(p.terms.Load().mirror, func(c *copyProgress) { c.wal, c.walFloor = min(c.wal, fork), min(c.walFloor, fork) })
}

// ReportFeed records how far a mirror has a feed, on the history of the given timeline.
func (p *Pair) ReportFeed(
	mirror protocol.SlotName, id feedback.FeedID, timeline protocol.TimelineID, end protocol.LSN,
) {
	p.report(mirror, func(c *copyProgress) {
		if timeline >= c.feeds[id].timeline {
			c.feeds[id] = feedCopy{timeline: timeline, end: end}
		}
	})
}

// WALCeiling returns the ceiling that the named mirror puts on acknowledgements of WAL: the end of the WAL that it has
// flushed. There is no ceiling unless the relay waits for a mirror.
func (p *Pair) WALCeiling() protocol.LSN {
	if !p.terms.Load().waits {
		return protocol.MaxLSN
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// Until the mirror has polled, the slot of its name could be that of a relay further down.
	if p.copy.lastSeen.IsZero() || p.InTouch() != nil {
		return 0
	}
	return p.copy.wal
}

// FeedCeiling returns the ceiling that the named mirror puts on acknowledgements of a feed: the end of its copy of that
// feed. There is no ceiling unless the relay waits for a mirror.
func (p *Pair) FeedCeiling(feed catalog.Feed) protocol.LSN {
	if !p.terms.Load().waits {
		return protocol.MaxLSN
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.copy.feeds[feed.ID]; c.timeline == feed.History.Tip() && p.InTouch() == nil {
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
		return p.copy.version.Includes(version)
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
		return p.copy.walFrom != 0 && p.copy.walFrom <= pos
	})
}

// await returns once done reports true. It fails at once if the named mirror is not connected.
func (p *Pair) await(ctx context.Context, done func() bool) error {
	if err := p.awaitHello(ctx); err != nil {
		return err
	}
	for timeout := time.After(awaitTimeout); ; {
		moved, terms := p.Moved(), p.terms.Load()
		if !terms.waits || done() && p.InTouch() == nil {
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
			"the mirror %q has not confirmed the relay's state", terms.mirror).
			WithHint("Start the mirror, or take mirror.wait_for out of this relay's settings and reload.")
	}
}

// connected reports whether the named mirror has polled lately.
func (p *Pair) connected() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.copy.connected()
}
