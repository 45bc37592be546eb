package feeds

import (
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/beacon"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// reporter is everything that goes up a feed's stream. A failed write closes the
// connection, which the intake notices.
type reporter struct {
	feed *Feed
	conn *upstream.Conn

	mu       sync.Mutex
	summary  feedback.Summary
	reported protocol.StandbyStatus
}

// run passes on the slots' progress, and pings.
func (p *reporter) run(ctx context.Context) {
	set := p.feed.set
	ticker := time.NewTicker(set.Receiver.PingInterval())
	defer ticker.Stop()
	for ping := true; ; {
		guardChanged, mirrorMoved := set.Guard.Changed(), set.Pair.Moved()
		summary := p.feed.summary()
		p.mu.Lock()
		p.summary = summary
		p.sendLocked(ping, false)
		p.mu.Unlock()
		beacon.Rest(ctx, summary.Claims)
		select {
		case <-p.feed.claimsChanged:
			ping = false
		case <-guardChanged:
			ping = false
		case <-mirrorMoved:
			ping = false
		case <-ticker.C:
			ping = true
		case <-ctx.Done():
			return
		}
	}
}

// summary returns the claims on the feed, and how far the failover guard and the mirror let it be acknowledged.
func (f *Feed) summary() feedback.Summary {
	record := f.Record()
	return f.set.Claims.FeedSummary(f.ID).HoldAt(min(f.set.Guard.State().Limit(record.History), f.set.Pair.HoldFeed(record)))
}

// acknowledge reports the positions if they have changed.
func (p *reporter) acknowledge() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sendLocked(false, false)
}

// answer replies to the upstream's request.
func (p *reporter) answer() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sendLocked(false, true)
}

func (p *reporter) sendLocked(ping, answering bool) {
	f := p.feed
	mode, durable := f.set.Config.Ack, f.Log().View().End
	summary := p.summary
	// A standby's position can lie within a record, and so past the fork if it is promoted.
	if summary.Hold != nil {
		summary.Hold = new(f.Log().Floor(*summary.Hold))
	}
	status := summary.Status(mode, durable, false)
	if status == p.reported && !ping && !answering {
		return
	}
	p.reported = status
	f.update(func(s *Status) { s.Acknowledged = max(s.Acknowledged, status.Flush) })
	status = summary.Status(mode, durable, answering)
	status.ReplyRequested = ping
	_ = p.conn.Write(status.Append(nil, time.Now()))
}
