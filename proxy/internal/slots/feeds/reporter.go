package feeds

import (
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// marginInterval is how often a feed that waits for a consumer looks whether the margin has run out.
const marginInterval = 500 * time.Millisecond

// reporter is everything that goes up a feed's stream. A failed write closes the
// connection, which the intake notices.
type reporter struct {
	feed *Feed
	conn *upstream.Conn
	// marginDue is raised a while after the margin has held a report back.
	marginDue notify.Signal

	mu      sync.Mutex
	summary feedback.Summary
	// expired is the position up to which the feed is known to be older than the margin. timing says that marginDue is to come.
	timing   bool
	expired  protocol.LSN
	reported protocol.StandbyStatus
}

// run passes on the slots' progress, and pings.
func (p *reporter) run(ctx context.Context) {
	set := p.feed.set
	ticker := time.NewTicker(set.Receiver.PingInterval())
	defer ticker.Stop()
	var surveying sync.WaitGroup
	defer surveying.Wait()
	surveying.Go(func() { p.feed.keepSurveying(ctx) })
	for ping := true; ; {
		guardChanged, mirrorMoved := set.Guard.Changed(), set.Pair.Moved()
		summary := p.feed.summary()
		p.mu.Lock()
		p.summary = summary
		p.sendLocked(ping, false)
		p.mu.Unlock()
		notify.Rest(ctx, summary.Claims)
		select {
		case <-p.marginDue:
			p.expire(summary.Decodable.Value)
			ping = false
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

// expire lets the margin run out for a consumer at a position, if that was received long enough ago.
func (p *reporter) expire(wanted protocol.LSN) {
	log, limit := p.feed.Log(), clock.Ago(p.feed.set.Config.Margin)
	view, expired := log.View(), protocol.LSN(0)
	if wanted = max(wanted, view.Start, p.feed.Status().Acknowledged); wanted < view.End {
		if received, err := log.ReceivedAt(wanted); err != nil || received.Before(limit) {
			expired, _ = log.ReceivedBefore(limit) // It gives what it knows, and damage is reported elsewhere.
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.expired, p.timing = max(p.expired, expired), false
}

// summary returns the claims on the feed, and how far the failover guard and the mirror let it be acknowledged.
func (f *Feed) summary() feedback.Summary {
	record, summary := f.Record(), f.set.Claims.FeedSummary(f.ID)
	switch {
	case f.Votes(): // Commits would wait for the slowest consumer.
		summary.Decodable.Value, summary.Pinned.Value = 0, 0
	case f.set.Config.Margin == 0:
		summary.Decodable.Value = 0
	case summary.Claims == 0 && record.KeepUntil.IsZero(): // It is about to get its first slot.
		summary.Decodable.Value = record.Begin
	}
	return summary.HoldAt(min(f.set.Guard.State().Limit(record.History), f.set.Pair.HoldFeed(record)))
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
	summary.Margin = feedback.Margin{
		Wanted: summary.Decodable.Value, Pinned: summary.Pinned.Value, Expired: p.expired, Acknowledged: f.Status().Acknowledged,
	}.Limit(durable)
	if summary.Margin < durable && !p.timing {
		p.timing = true
		time.AfterFunc(marginInterval, p.marginDue.Raise)
	}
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
