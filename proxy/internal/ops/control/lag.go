package control

import (
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// progressOf returns a consumer's positions with its lag, which counts from the upstream's position. info is zero for a
// consumer without a slot.
func (s *Server) progressOf(info slots.Info, flushed, replayed protocol.LSN, horizon protocol.Horizon) admin.Progress {
	upstreamEnd := max(s.Cluster.Status().UpstreamEnd, s.Spool.WAL().View().End())
	if info.Logical == nil {
		return progress(flushed, replayed, upstreamEnd, horizon)
	}
	feed := s.Feeds.Get(info.Logical.Feed)
	if feed == nil {
		return progress(flushed, replayed, 0, horizon)
	}
	_, end := feed.Range()
	p := netOfDelay(progress(flushed, replayed, end, horizon), info.Queue)
	unspooled := upstreamEnd.Since(max(end, flushed))
	// A salvaged feed is not meant to go on.
	if flushed == 0 || unspooled == 0 || feed.Record().Phase != feedback.FeedReceiving {
		return p
	}
	var delay time.Duration
	if info.Queue != nil {
		delay = info.Queue.DelayInForce()
	}
	return withUnspooled(p, unspooled, starvedFor(feed), delay)
}

func progress(flushed, replayed, end protocol.LSN, horizon protocol.Horizon) admin.Progress {
	p := admin.Progress{
		FlushLSN: flushed, ReplayLSN: replayed, Xmin: horizon.Xmin.XID(), CatalogXmin: horizon.CatalogXmin.XID(),
	}
	if flushed != 0 {
		p.LagBytes = end.Since(flushed)
	}
	return p
}

// starvedFor returns how long ago a feed that is not streaming last got anything. It returns zero for any other feed.
func starvedFor(feed *feeds.Feed) (age time.Duration) {
	if status := feed.Status(); status.State == feedback.StreamRunning && status.Failure == nil {
		return 0
	}
	_ = feed.WithLog(func(log *feedlog.Log) error { // The age of a log that cannot be read stays unknown.
		if view := log.View(); view.Start < view.End {
			if received, err := log.ReceivedAt(view.End - 1); err == nil {
				age = time.Since(clock.Past(received))
			}
		}
		return nil
	})
	return age
}

// withUnspooled adds to a logical slot's lag the WAL that the upstream has beyond the slot's feed. That WAL is no older
// than starved, so it counts as delayed until the slot's delay has passed.
func withUnspooled(p admin.Progress, unspooled uint64, starved, delay time.Duration) admin.Progress {
	if starved < delay {
		p.DelayedBytes += unspooled
		return p
	}
	p.LagBytes += unspooled
	p.Lag = max(p.Lag, admin.Duration((starved - delay).Round(time.Millisecond)))
	return p
}
