package logical

import (
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
)

// marginInterval is how often a feed that waits for a consumer looks whether the margin has run out.
const marginInterval = 500 * time.Millisecond

// streamClaims says what goes up one stream of a feed.
type streamClaims struct {
	*source
	// votes reports whether commits on the upstream may wait for the stream from a slot.
	votes func(protocol.SlotName) bool
	// waitsFor returns whom the upstream waits for.
	waitsFor func() feedback.Synchrony
	// timing says that the margin has held a report back, and marginDue that this was marginInterval ago.
	timing, marginDue atomic.Bool
	// keepsMargin says that the feed waited for its consumers as of the last Read.
	keepsMargin atomic.Bool
	// expired is the position up to which the feed is known to be older than the margin.
	expired atomic.Uint64
}

// Read returns the claims on the feed, and how far the failover guard, the mirror and the archive let it be
// acknowledged.
func (c *streamClaims) Read() (feedback.Summary, ingest.Changes) {
	changes := ingest.Changes{
		Slots: c.feed.ClaimsChanged, Guard: c.Guard.Changed(), Mirror: c.Mirror.Moved(), Archive: c.Archive.Moved(),
	}
	record, summary := c.feed.Record(), c.Claims.FeedSummary(c.feed.ID)
	votes := c.votes(c.feed.Slot)
	c.keepsMargin.Store(!votes && c.Config.Margin != 0)
	switch {
	case votes: // Commits would wait for the slowest consumer.
		summary.Decodable.Value, summary.Pinned.Value = 0, 0
	case c.Config.Margin == 0:
		summary.Decodable.Value = 0
	case summary.Claims == 0 && record.KeepUntil.IsZero(): // It is about to get its first slot.
		summary.Decodable.Value = record.Begin
	}
	summary.Pinned.Lower(c.heirsEnd(&record, votes), "")
	summary.Pinned.Lower(record.HeldAt(), "")
	due := c.marginDue.Swap(false)
	if due {
		c.expire(summary.Decodable.Value)
		c.timing.Store(false)
	}
	ceiling := min(c.Guard.State().Limit(record.History), c.Mirror.FeedCeiling(record), c.Archive.FeedCeiling(record))
	return summary.WithCeiling(ceiling), changes
}

// expire lets the margin run out for a consumer at a position, if that was received long enough ago.
//
// It does not run out for a synchronous consumer. Beyond the margin a change of publications waits for the locks of
// their tables, or for a table's copy, and both wait for the commits that wait for that consumer.
func (c *streamClaims) expire(wanted protocol.LSN) {
	log, limit := c.feed.Log(), clock.Ago(c.Config.Margin)
	view := log.View()
	wanted = max(wanted, view.Start, c.feed.Status().Acknowledged)
	if wanted >= view.End {
		return
	}
	if received, err := log.ReceivedAt(wanted); err != nil || received.Before(limit) {
		expired, _ := log.ReceivedBefore(limit) // It gives what it knows, and damage is reported elsewhere.
		if awaited := c.Claims.AwaitedOn(c.feed.ID, c.waitsFor().Standbys); awaited != 0 {
			expired = min(expired, awaited)
		}
		c.expired.Store(max(c.expired.Load(), uint64(expired)))
	}
}

// Status also notes in the feed how far its upstream slot may move, before the upstream can hear of that.
func (c *streamClaims) Status(summary feedback.Summary, answering bool) protocol.StandbyStatus {
	log := c.feed.Log()
	durable := log.View().End
	summary.Margin = feedback.Margin{
		Wanted: summary.Decodable.Value, Pinned: summary.Pinned.Value,
		Expired: protocol.LSN(c.expired.Load()), Acknowledged: c.feed.Status().Acknowledged,
	}.Limit(durable)
	if summary.Margin < durable && !c.timing.Load() {
		c.timing.Store(true)
		time.AfterFunc(marginInterval, func() {
			c.marginDue.Store(true)
			c.feed.ClaimsChanged.Raise()
		})
	}
	// A standby's position can lie within a record, and so past the fork if it is promoted.
	if summary.Ceiling != nil {
		summary.Ceiling = new(log.Floor(*summary.Ceiling))
	}
	acknowledged := c.feed.Status().Acknowledged
	pace := feedback.SlotPace{
		Wanted: max(summary.Status(c.Config.Ack, durable, false).Flush, acknowledged), Margin: c.keepsMargin.Load(),
	}
	summary.Margin = min(summary.Margin, max(c.Claims.Promised(c.feed.ID, pace), acknowledged, 1))
	status := summary.Status(c.Config.Ack, durable, answering)
	status.Flush = c.feed.Boundary(status.Flush)
	c.feed.Update(func(s *feeds.Status) { s.Acknowledged = max(s.Acknowledged, status.Flush) })
	return status
}
