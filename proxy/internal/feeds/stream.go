package feeds

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	minBackoff = 100 * time.Millisecond
	maxBackoff = 5 * time.Second
	// minSilence is how long a walsender may go without a word, whatever its own
	// timeout: it reads no message while it restores or cleans up a spilled transaction.
	minSilence = time.Minute
)

func (f *Feed) start() {
	ctx, cancel := context.WithCancel(f.set.lifetime)
	var running sync.WaitGroup
	running.Go(func() { f.run(ctx) })
	f.stop = func() {
		cancel()
		running.Wait()
	}
}

// run streams and reconnects until ctx ends.
func (f *Feed) run(ctx context.Context) {
	for backoff := minBackoff; ; backoff = min(2*backoff, maxBackoff) {
		if f.set.Room.Full() {
			f.noteProblem(receiver.ErrSpoolFull)
			f.set.Room.Wait(ctx)
		}
		_, before := f.Range()
		err := f.connectAndStream(ctx)
		if ctx.Err() != nil {
			return
		}
		if _, end := f.Range(); end > before {
			backoff = minBackoff
		}
		f.noteProblem(err)
		select {
		case <-time.After(backoff):
		case <-ctx.Done():
			return
		}
	}
}

// noteProblem records why streaming ended, and logs it unless it is a repeat.
func (f *Feed) noteProblem(err error) {
	problem := protocol.Describe(err)
	f.update(func(s *Status) {
		level, last := zap.WarnLevel, s.Problem
		if s.State, s.Problem = receiver.Connecting, problem; errors.Is(err, receiver.ErrSpoolFull) {
			s.State = receiver.Paused
		}
		if !protocol.CodeOf(err).Transient() {
			level, last, s.Failure = zap.ErrorLevel, s.Failure, problem
		}
		if last == nil || last.Message != problem.Message {
			f.logger.Log(level, "a feed is not streaming", zap.Error(err), zap.String("detail", problem.Detail))
		}
	})
}

func (f *Feed) connectAndStream(ctx context.Context) error {
	conn, err := f.set.DialerFor(f.Key).Dial(ctx, upstream.ForFeed(f.ID))
	if err != nil {
		return err
	}
	defer conn.Close()
	present, err := f.check(conn)
	if err != nil {
		return err
	}
	// Always from the spool's own end: after a crash the slot can be further back.
	stream, err := conn.StartLogical(f.Slot, f.Log().View().End, f.Key.Selection)
	if err != nil {
		return err
	}
	stream.OnNotice = f.noteWarning
	f.update(func(s *Status) {
		if s.State, s.Problem, s.Warning = receiver.Streaming, nil, ""; s.Failure == nil {
			f.logger.Info("a feed is streaming", zap.Stringer("lsn", f.Log().View().End))
		}
	})
	err = f.receive(ctx, conn, stream, present)
	if errors.Is(err, upstream.ErrStalled) && f.set.Receiver.SenderTimeout() == 0 {
		_ = conn.Cancel(ctx) // Or our old walsender would keep the slot for ever.
	}
	return err
}

// noteWarning shows what PostgreSQL 18 says instead of failing on a missing publication.
func (f *Feed) noteWarning(notice *protocol.Error) {
	f.update(func(s *Status) {
		if s.Warning != notice.Message {
			s.Warning = notice.Message
			f.logger.Warn("the upstream warns on a feed", zap.String("warning", notice.Message))
		}
	})
}

// check makes sure, before every START, that the upstream slot continues the log. It
// returns how far the upstream's WAL reaches.
func (f *Feed) check(conn *upstream.Conn) (protocol.LSN, error) {
	record, end := f.Record(), f.Log().View().End
	identity, err := conn.Identify()
	if err != nil {
		return 0, err
	}
	history, err := conn.History(identity.Timeline)
	if err != nil {
		return 0, err
	}
	slot, err := conn.InspectLogicalSlot(f.Slot)
	switch err := cmp.Or(err, f.set.Receiver.Diverged()); {
	case err != nil:
		return 0, err
	case identity.SystemID != record.SystemID:
		return 0, f.broken("the upstream is another database system than the feed came from")
	case history.Fork(record.History) < end:
		return 0, f.broken("the upstream's timeline %d forked at %s, before the feed's end %s", identity.Timeline, history.Fork(record.History), end)
	case identity.Flushed < end:
		return 0, protocol.Errorf(protocol.CannotConnectNow, "the upstream's WAL ends before the feed's end %s", end)
	case !slot.Exists:
		return 0, f.broken("the feed's upstream slot %q does not exist", f.Slot)
	// PostgreSQL would go on from the slot's position without a word.
	case slot.Confirmed > end:
		return 0, f.broken("gap in the feed: it ends at %s, and its upstream slot %q is at %s", end, f.Slot, slot.Confirmed)
	}
	f.update(func(s *Status) { s.Acknowledged = max(s.Acknowledged, slot.Confirmed) })
	if !slices.Equal(history, record.History) {
		err = f.store(func(r *spool.Feed) { r.History = history })
	}
	if err == nil && slot.Usable && !slot.Failover {
		err = conn.SetFailover(f.Slot, true)
	}
	return identity.Flushed, err
}

func (f *Feed) broken(format string, args ...any) error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, args...).
		WithHint("If this is the right upstream, the changes after the feed's end are lost to it. " +
			"Let its consumers drain the spool, then drop their slots and copy their tables again.")
}

// receive runs a stream with its reporter, and leaves every whole item durable.
func (f *Feed) receive(ctx context.Context, conn *upstream.Conn, stream *upstream.Stream, present protocol.LSN) error {
	defer conn.BindReads(ctx, cmp.Or(f.set.Config.Timeout, max(f.set.Receiver.SenderTimeout(), minSilence)))()
	ctx, cancel := context.WithCancel(ctx)
	reporter := &reporter{feed: f, conn: conn, summary: f.set.Claims.FeedSummary(f.ID)}
	var reporting sync.WaitGroup
	reporting.Go(func() { reporter.run(ctx) })
	in := &intake{feed: f, conn: conn, stream: stream, reporter: reporter, packer: newPacker(f.Log().Writer()), present: present}

	err := in.run(ctx)
	cancel()
	unstick := time.AfterFunc(time.Second, conn.Conn.Close) // The reporter may be stuck writing.
	reporting.Wait()
	unstick.Stop()
	return cmp.Or(in.packer.Close(), err)
}
