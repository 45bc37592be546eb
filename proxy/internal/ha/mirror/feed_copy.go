package mirror

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// passingFailures is how often in a row a feed's stream may fail unremarked. It does so whenever the feed ends or forks, until the catalog shows that.
const passingFailures = 10

// feedCopy is the mirror's log of one feed.
type feedCopy struct {
	log *spool.FeedLog
	// stop is nil unless a stream fills the log. It ends that, and waits.
	stop func()
	// stuck is set between the attempts of a stream that keeps failing.
	stuck atomic.Pointer[stuckCopy]
}

// stuckCopy says why a log does not grow past end.
type stuckCopy struct {
	end   protocol.LSN
	cause string
}

func (c *feedCopy) halt() {
	if c.stop != nil {
		c.stop()
		c.stop = nil
	}
}

// problem is empty unless the log is stuck before the end of the first relay's.
func (c *feedCopy) problem(theirEnd protocol.LSN) string {
	if stuck := c.stuck.Load(); stuck != nil && stuck.end == c.log.View().End && stuck.end < theirEnd {
		return stuck.cause
	}
	return ""
}

func (m *Mirror) startCopies(ctx context.Context) {
	for id, c := range m.copies {
		if c.stop != nil {
			continue
		}
		r := m.request()
		r.Feed = &feedRequest{ID: id, Timeline: m.role.Copy.Histories[id].Tip()}
		ctx, cancel := context.WithCancel(ctx)
		var running sync.WaitGroup
		c.stop = func() {
			cancel()
			running.Wait()
		}
		running.Go(func() { m.keepCopying(ctx, r, c) })
	}
}

func (m *Mirror) keepCopying(ctx context.Context, r request, c *feedCopy) {
	var logged stuckCopy
	for failures := 0; ctx.Err() == nil; notify.Pause(ctx, retryPause, nil) {
		before := c.log.View().End
		err := m.copyFeed(ctx, r, c)
		if failures++; c.log.View().End != before {
			failures = 0
		}
		level := zap.DebugLevel
		if failures > passingFailures && ctx.Err() == nil {
			stuck := stuckCopy{end: before, cause: fmt.Sprintf("feed %d is not being copied: %s", r.Feed.ID, protocol.Describe(err).Message)}
			if c.stuck.Store(&stuck); stuck != logged {
				level, logged = zap.WarnLevel, stuck
			}
		}
		m.log.Log(level, "not copying a feed", zap.Uint32("feed", uint32(r.Feed.ID)), zap.Error(err))
	}
}

func (m *Mirror) copyFeed(ctx context.Context, r request, c *feedCopy) error {
	conn, err := m.dialer.Dial(ctx, upstream.ForMirror)
	if err != nil {
		return err
	}
	defer conn.Close()
	r.Feed.From = c.log.View().End
	stream, err := conn.StartCommand(r.command())
	if err != nil {
		return err
	}
	c.stuck.Store(nil)
	return feeds.Copy(ctx, conn, stream, c.log)
}
