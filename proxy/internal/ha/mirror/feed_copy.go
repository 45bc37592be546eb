package mirror

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// passingFailures is how often in a row a feed's stream may fail before that is reported. The stream fails whenever
// the feed ends, forks or changes its keys, until the copied catalog shows the change.
const passingFailures = 10

// feedCopy is the mirror's log of one feed.
type feedCopy struct {
	log *feedlog.Log
	// selection is that of the feed's key.
	selection protocol.Selection
	// regroupings is that of the feed's record.
	regroupings uint64
	// stop ends the stream that fills the log, and waits for it. It is nil if there is no such stream.
	stop func()
	// stuck is set between the attempts of a stream that keeps failing.
	stuck atomic.Pointer[stuckCopy]
}

// stuckCopy says why a log does not grow past end.
type stuckCopy struct {
	end   protocol.LSN
	cause string
}

// halt ends the stream that fills the log, if there is one.
func (c *feedCopy) halt() {
	if c.stop != nil {
		c.stop()
		c.stop = nil
	}
}

// problem says why the log is stuck before the end of the first relay's log. It is empty if it is not.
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
		r.Feed = &feedRequest{ID: id, Timeline: m.role.Copy.Histories[id].Tip(), Regroupings: c.regroupings}
		ctx, cancel := context.WithCancel(ctx)
		var running sync.WaitGroup
		c.stop = func() {
			cancel()
			running.Wait()
		}
		running.Go(func() { m.keepCopying(ctx, r, c) })
	}
}

// keepCopying fills a feed's log until ctx ends.
func (m *Mirror) keepCopying(ctx context.Context, r request, c *feedCopy) {
	var (
		// failures counts the attempts since the log last grew.
		failures int
		logged   stuckCopy
	)
	attempt := func(ctx context.Context) (grew bool, err error) {
		before := c.log.View().End
		err = m.copyFeed(ctx, r, c)
		failures++
		if c.log.View().End != before {
			failures = 0
		}
		return failures == 0, err
	}
	failed := func(cause error) error {
		level := zap.DebugLevel
		if failures > passingFailures {
			text := fmt.Sprintf("feed %d is not being copied: %s", r.Feed.ID, protocol.Describe(cause).Message)
			stuck := stuckCopy{end: c.log.View().End, cause: text}
			c.stuck.Store(&stuck)
			if stuck != logged {
				level, logged = zap.WarnLevel, stuck
			}
		}
		m.log.Log(level, "not copying a feed", zap.Uint32("feed", uint32(r.Feed.ID)), zap.Error(cause))
		return nil
	}
	// No failure of a copy ends the loop.
	_ = ingest.Loop{Attempt: attempt, Failed: failed, MaxPause: func() time.Duration { return retryPause }}.Run(ctx)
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
	return logical.Copy(ctx, conn, stream, c.log, c.selection)
}
