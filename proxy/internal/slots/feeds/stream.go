package feeds

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/notify"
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
		if full := f.set.Room.Full(); full != nil {
			f.noteProblem(full)
			f.set.Room.Wait(ctx)
		}
		_, before := f.Range()
		progressed := f.set.Receiver.Progressed()
		err := f.untilInterrupted(ctx)
		if ctx.Err() != nil {
			return
		}
		if _, end := f.Range(); end > before {
			backoff = minBackoff
		}
		f.noteProblem(err)
		select {
		case <-time.After(backoff):
		case <-progressed:
			backoff = minBackoff
		case <-ctx.Done():
			return
		}
	}
}

var errInterrupted error = protocol.Errorf(protocol.CannotConnectNow, "the upstream may be another server, or on another timeline")

// untilInterrupted uses one connection, for as long as the receiver stays with that server.
func (f *Feed) untilInterrupted(ctx context.Context) error {
	ctx, stop := notify.Until(ctx, f.set.Receiver.Interrupted(), errInterrupted)
	defer stop()
	err := f.connectAndStream(ctx)
	return cmp.Or(context.Cause(ctx), err)
}

// noteProblem records why streaming ended, and logs it unless it is a repeat.
func (f *Feed) noteProblem(err error) {
	problem := protocol.Describe(err)
	f.update(func(s *Status) {
		level, last := zap.WarnLevel, s.Problem
		if s.State, s.Problem = physical.Connecting, problem; physical.NoRoom(err) {
			s.State = physical.Paused
		}
		if protocol.CodeOf(err) == protocol.CannotConnectNow { // The receiver warns of whatever lasts.
			level = zap.InfoLevel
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
	checked, err := f.check(ctx)
	if err != nil {
		return err
	}
	overlap, err := f.overlap(ctx, checked.slot.Confirmed)
	if err != nil {
		return err
	}
	conn, present, err := f.dialChecked(ctx, checked)
	if err != nil {
		return err
	}
	defer conn.Close()
	if encoding := conn.Parameters()["client_encoding"]; encoding != f.Record().Encoding {
		if err := f.store(func(r *spool.Feed) { r.Encoding = encoding }); err != nil {
			return err
		}
	}
	// Never from the slot's own position: after a crash that can be much further back.
	stream, err := conn.StartLogical(f.Slot, overlap.From, f.Key().Selection)
	if err != nil {
		return err
	}
	stream.OnNotice = f.noteWarning
	f.update(func(s *Status) {
		s.Warning = ""
		if !overlap.Empty() && s.Failure == nil {
			s.Problem = protocol.Errorf(protocol.CannotConnectNow, "the upstream has yet to show that it has the feed's changes before %s", overlap.End)
		}
	})
	packer := newPacker(f.Log().Writer())
	differs, err := (&comparison{feed: f, conn: conn, stream: stream, rest: overlap, define: packer.learn}).run(ctx)
	switch {
	case differs != 0:
		conn.Close()
		err = f.judge(ctx, checked, differs)
	case err == nil:
		err = f.receive(ctx, conn, stream, packer, present)
	}
	closeErr := packer.Close()
	f.set.Receiver.CancelIfStalled(ctx, conn, err)
	return cmp.Or(closeErr, err)
}

// dial opens a session with the consumers' settings. Those include a search_path, so no SQL may run in it.
func (f *Feed) dial(ctx context.Context) (*upstream.Conn, error) {
	key := f.Key()
	return f.set.Dialer.To(upstream.Target{Mode: upstream.Logical, Database: key.Database, Settings: key.Settings}).Dial(ctx, upstream.ForFeed(f.ID))
}

// dialChecked opens a connection for a stream to the server that was checked, and returns where that one's WAL ends.
func (f *Feed) dialChecked(ctx context.Context, checked server) (*upstream.Conn, protocol.LSN, error) {
	conn, err := f.dial(ctx)
	if err != nil {
		return nil, 0, err
	}
	identity, err := conn.Identify()
	if err == nil && (identity.SystemID != checked.SystemID || identity.Timeline != checked.Timeline ||
		conn.RemoteAddr().String() != checked.address || conn.Primary() && identity.Flushed < checked.Flushed) {
		err = errors.New("the upstream changed after it was checked")
	}
	if err != nil {
		conn.Close()
		return nil, 0, err
	}
	return conn, identity.Flushed, nil
}

// silence returns how long a feed's walsender may go without a word.
func (f *Feed) silence() time.Duration {
	return cmp.Or(f.set.Config.Timeout, max(f.set.Receiver.SenderTimeout(), minSilence))
}

// noteWarning shows what PostgreSQL 18 says instead of failing on a missing publication.
func (f *Feed) noteWarning(notice *protocol.Error) {
	if f.Log().View().End < f.Record().QuietUntil {
		return
	}
	f.update(func(s *Status) {
		if s.Warning != notice.Message {
			s.Warning = notice.Message
			f.logger.Warn("the upstream warns on a feed", zap.String("warning", notice.Message))
		}
	})
}

// receive runs a stream that has shown the feed's history, with its reporter.
func (f *Feed) receive(ctx context.Context, conn *upstream.Conn, stream *upstream.Stream, packer *packer, present protocol.LSN) error {
	if err := f.converge(); err != nil {
		return err
	}
	defer f.proof.begin()()
	f.update(func(s *Status) {
		s.State, s.Problem = physical.Streaming, nil
		if s.Failure == nil {
			f.logger.Info("a feed is streaming", zap.Stringer("lsn", f.Log().View().End))
		}
	})
	defer conn.BindReads(ctx, f.silence())()
	ctx, cancel := context.WithCancel(ctx)
	reporter := &reporter{feed: f, conn: conn, marginDue: notify.NewSignal(), summary: f.summary()}
	var reporting sync.WaitGroup
	reporting.Go(func() { reporter.run(ctx) })
	in := &intake{feed: f, conn: conn, stream: stream, reporter: reporter, packer: packer, present: present}

	err := in.run(ctx)
	cancel()
	conn.AwaitWriters(&reporting)
	return err
}
