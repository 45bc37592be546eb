package logical

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// streaming returns how the next connection to a server of that version is to ask for open transactions.
func (s *source) streaming(major int) protocol.Streaming {
	record := s.feed.Record()
	facts := feedback.Staging{
		Major: major, Opaque: record.Key.Plugin.Opaque(), Parked: record.Parked, Failed: s.stagingFailed,
	}
	return facts.Streaming()
}

// resumeStaging runs beside a stream that was asked for at a time. If that reads whole transactions because a streamed
// one has failed, it waits until the feed has caught up, and some time later has it reconnect.
func (s *source) resumeStaging(ctx context.Context, in *intake, reporter *ingest.Reporter, asked time.Time) {
	if !s.stagingFailed {
		return
	}
	for view := s.feed.Log().View(); view.End < in.present; view = s.feed.Log().View() {
		select {
		case <-view.Changed():
		case <-ctx.Done():
			return
		}
	}
	s.stagingFailed = false
	if s.streaming(in.conn.MajorVersion()) == protocol.StreamingOff {
		return
	}
	s.spell = s.spell.Next(time.Now(), time.Since(asked), s.Config.Margin)
	if notify.Pause(ctx, s.spell.Length, nil) {
		s.log.Info("the feed reconnects, to take in transactions while they run again")
		in.pausing.Store(true)
		reporter.Ping() // Its answer wakes a stream that is idle.
	}
}

// afterStaging returns the error of a connection that has had streamed transactions. If those may be the cause, the
// next connection asks for whole ones. A row filter can fail on a row that is rolled back later, for example.
func (s *source) afterStaging(ctx context.Context, cause error) error {
	_, oversize := errors.AsType[*oversizeError](cause)
	refused := !protocol.CodeOf(cause).Transient() && !errors.Is(cause, errPaused) && !isParked(cause)
	switch {
	case ctx.Err() != nil:
		return cause
	case ingest.NoRoom(cause):
		s.stagingFailed = true
		return cause
	case !oversize && !refused && !errors.Is(cause, errCannotStage):
		return cause
	}
	s.stagingFailed = true
	s.log.Info("the feed goes on with whole transactions for a while", zap.Error(cause))
	for s.feed.ItemRoom().Refused && ctx.Err() == nil { // That refusal counted the stages.
		notify.Pause(ctx, itemRoomInterval, nil)
	}
	return cmp.Or(context.Cause(ctx), errPaused)
}

// checkStageRoom fails if retention has found no room for the staged transactions.
func (in *intake) checkStageRoom() error {
	if in.feed.ItemRoom().Refused && in.feed.Log().Staged() > 0 {
		return fmt.Errorf("%w: the spool's volume has no room for it", errCannotStage)
	}
	return nil
}

// announce lets live consumers have an event. They may confirm any LSN that they are sent, so the log first reaches it.
func (in *intake) announce(e feedlog.Event) error {
	if in.packer.open {
		return unusable("a streamed transaction within another, at %s", e.After)
	}
	if e.After > in.packer.End() {
		if err := in.packer.reach(e.After); err != nil {
			return err
		}
	}
	e.After = in.packer.End()
	in.feed.Log().Announce(e)
	return in.commit()
}
