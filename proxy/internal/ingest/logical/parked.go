package logical

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// parkedCheckInterval is how often a parked feed that has no room checks the upstream.
	parkedCheckInterval = ingest.MaxBackoff
	// parkedInterval is how often it looks whether it has room again.
	parkedInterval = 100 * time.Millisecond
)

// errParked ends the stream of a parked feed that has no room.
var errParked error = protocol.Errorf(protocol.ConfigurationLimitExceeded,
	"the feed is parked until its slots have made room").
	WithDetail("The upstream keeps their further changes, and the WAL that has those.").
	WithHint("Let their consumers catch up, drop those slots, or raise the limit.")

// isParked reports whether a stream ended for errParked.
func isParked(err error) bool { return errors.Is(err, errParked) }

// awaitRoom returns once a parked feed has room, or ctx ends. Meanwhile it goes on checking the upstream, so that the
// feed follows a promotion. It also returns if the upstream slot is unusable: only a stream gets the upstream's reason.
func (s *source) awaitRoom(ctx context.Context) error {
	var checkedAt time.Time
	for s.feed.Waits() {
		if time.Since(checkedAt) >= parkedCheckInterval {
			_ = s.noteProblem(errParked)
			checked, err := s.check(ctx)
			if err != nil || !checked.slot.Usable {
				return err
			}
			if err := s.noteWALEnd(checked); err != nil {
				return err
			}
			checkedAt = time.Now()
		}
		if !notify.Pause(ctx, parkedInterval, nil) {
			return context.Cause(ctx)
		}
	}
	return nil
}

// noteWALEnd records how far the upstream has come, if the feed is parked.
func (s *source) noteWALEnd(checked server) error {
	record := s.feed.Record()
	_, end := s.feed.Range()
	seen := feedback.WALEnd{Position: checked.Flushed, At: time.Now()}
	if !record.Parked || seen.Position <= max(end, record.WALEnds.Last()) {
		return nil
	}
	return s.feed.Store(func(r *catalog.Feed) {
		if r.Parked {
			r.WALEnds = r.WALEnds.With(seen, end)
		}
	})
}
