package logical

import (
	"cmp"
	"context"
	"errors"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// minSilence is how long a walsender may go without a word, whatever its own
// timeout: it reads no message while it restores or cleans up a spilled transaction.
const minSilence = time.Minute

var errInterrupted error = protocol.Errorf(protocol.CannotConnectNow,
	"the upstream may be another server, or on another timeline")

// run streams and reconnects until ctx ends.
func (s *source) run(ctx context.Context) {
	// No failure of a feed ends the loop.
	_ = ingest.Loop{Attempt: s.attempt, Failed: s.noteProblem, Hope: s.Cluster.Progressed}.Run(ctx)
}

// attempt uses one connection, for as long as the relay stays with that server.
func (s *source) attempt(ctx context.Context) (grew bool, err error) {
	if full := s.Room.Full(); full != nil {
		if err := s.followWithoutRoom(ctx); err != nil {
			return false, err
		}
		_ = s.noteProblem(full)
		s.Room.Wait(ctx)
	}
	ctx, stop := notify.Until(ctx, s.Cluster.Interrupted(), errInterrupted)
	defer stop()
	_, before := s.feed.Range()
	err = cmp.Or(s.awaitRoom(ctx), errPaused)
	if s.restarted && errors.Is(err, errPaused) {
		s.restarted, err = false, cmp.Or(s.awaitIdleSlot(ctx), err)
	}
	for errors.Is(err, errPaused) {
		err = s.endShares(s.connectAndStream(ctx))
		if errors.Is(err, errPaused) {
			err = cmp.Or(s.awaitIdleSlot(ctx), err)
		}
	}
	if oversize, is := errors.AsType[*oversizeError](err); is {
		_ = s.noteProblem(oversize)
		s.awaitItemRoom(ctx, oversize.refusal)
		s.stagingFailed = true // Staged, it would need twice the room.
	}
	_, after := s.feed.Range()
	return after > before, cmp.Or(context.Cause(ctx), err)
}

// noteProblem records why streaming ended, and logs it unless it is a repeat. It always returns nil.
func (s *source) noteProblem(cause error) error {
	problem, code := protocol.Describe(cause), protocol.CodeOf(cause)
	before := s.feed.Update(func(status *feeds.Status) {
		status.State, status.Problem, status.CaughtUp = feedback.StreamConnecting, problem, false
		status.Regrouped = time.Time{}
		if _, oversize := errors.AsType[*oversizeError](cause); oversize || ingest.NoRoom(cause) || isParked(cause) {
			status.State = feedback.StreamPaused
		}
		if !code.Transient() {
			status.Failure = problem
		}
	})
	level, last := zap.WarnLevel, before.Problem
	switch {
	case !code.Transient():
		level, last = zap.ErrorLevel, before.Failure
	case isParked(cause): // That comes again and again while its consumers catch up.
		level = zap.DebugLevel
	case code == protocol.CannotConnectNow: // The WAL stream warns of whatever lasts.
		level = zap.InfoLevel
	}
	if last == nil || last.Message != problem.Message {
		s.log.Log(level, "a feed is not streaming", zap.Error(cause), zap.String("detail", problem.Detail))
	}
	return nil
}

func (s *source) connectAndStream(ctx context.Context) error {
	checked, err := s.check(ctx)
	if err != nil {
		return err
	}
	if err := s.noteWALEnd(checked); err != nil {
		return err
	}
	overlap, err := s.overlap(ctx, checked.slot.Confirmed)
	if err == nil {
		overlap, err = s.compareEarlierKeys(ctx, checked, overlap)
	}
	if err == nil {
		overlap, err = s.compareBeforehand(ctx, checked, overlap)
	}
	if err != nil {
		return err
	}
	sifter, err := s.newSifter(ctx, checked)
	defer sifter.close()
	if err != nil {
		return err
	}
	return s.stream(ctx, checked, overlap, sifter)
}

// stream uses one connection to a server, which must first send an overlap again.
func (s *source) stream(ctx context.Context, checked server, overlap feedback.Overlap, sifter *sifter) error {
	conn, present, err := s.dialChecked(ctx, checked)
	if err != nil {
		return err
	}
	defer conn.Close()
	if encoding := conn.Parameters()["client_encoding"]; encoding != s.feed.Record().Encoding {
		if err := s.feed.Store(func(r *catalog.Feed) { r.Encoding = encoding }); err != nil {
			return err
		}
	}
	streaming, asked := s.streaming(conn.MajorVersion()), time.Now()
	// Never from the slot's own position: after a crash that can be much further back.
	stream, err := conn.StartLogical(s.feed.Slot, overlap.From, optionsFor(s.feed.Key(), streaming))
	if err != nil {
		return err
	}
	conn.Divide(s.feed.Log().BufferSize(), s.feed.Key().Plugin.Divisible())
	stream.OnNotice = s.noteWarning
	s.feed.Update(func(status *feeds.Status) {
		status.Warning = ""
		if !overlap.Empty() && status.Failure == nil {
			status.State = feedback.StreamConnecting
			status.Problem = protocol.Errorf(protocol.CannotConnectNow,
				"the upstream has yet to show that it has the feed's changes before %s", overlap.End)
		}
	})
	packer := newPacker(s.feed.Log().Writer())
	packer.walEnds, packer.opaque.dialect = s.feed.Record().WALEnds, s.feed.Key().Dialect()
	stager := s.newStager(ctx, conn, streaming)
	if s.feed.Key().TwoPhaseAt != 0 {
		stager.liveFrom = overlap.End
	}
	compared := comparison{source: s, conn: conn, stream: stream, rest: overlap, stager: stager, packer: packer}
	compared.hasCommit = s.witness(ctx, checked)
	differs, err := compared.run(ctx)
	switch {
	case differs != 0:
		conn.Close()
		err = s.judge(ctx, checked, differs)
	case err == nil && s.spoiledBy(ctx, compared.late, overlap.From):
		err = errSpoiled
	case err == nil:
		in := &intake{
			feed: s.feed, wal: s.WAL, conn: conn, stream: stream, packer: packer, stager: stager, present: present,
			awaited: s.Awaited, spoiledBy: s.spoiledBy,
		}
		stager.announce = in.announce
		if sifter != nil {
			packer.sifter, stager.sifter, sifter.waiting = sifter, sifter, in.commit
		}
		in.warned = true // The comparison may have had a warning.
		stream.OnNotice = func(notice *protocol.Error) {
			s.noteWarning(notice)
			in.warned = true
		}
		err = s.receive(ctx, in, checked, asked)
	}
	stager.close()
	closeErr := packer.Close()
	ingest.CancelIfStalled(ctx, conn, err, s.Cluster.SenderTimeout(), s.log)
	conn.Close()
	err = s.explain(ctx, checked, sifter, err)
	if stager.used && differs == 0 {
		err = s.afterStaging(ctx, err)
	}
	err = sifter.blame(err)
	return cmp.Or(closeErr, err)
}

// optionsFor returns what a feed with a key asks of its upstream.
func optionsFor(key catalog.FeedKey, streaming protocol.Streaming) protocol.OutputOptions {
	return protocol.OutputOptions{Selection: key.Selection, Streaming: streaming, TwoPhase: key.TwoPhaseAt != 0}
}

// dial opens a session with the consumers' settings. Those include a search_path, so no SQL may run in it.
func (s *source) dial(ctx context.Context) (*upstream.Conn, error) {
	key := s.feed.Key()
	target := upstream.Target{Mode: upstream.Logical, Database: key.Database, Settings: key.Settings}
	return s.Dialer.To(target).Dial(ctx, upstream.ForFeed(s.feed.ID))
}

// dialChecked opens a connection for a stream to the server that was checked, and returns where that one's WAL ends.
func (s *source) dialChecked(ctx context.Context, checked server) (*upstream.Conn, protocol.LSN, error) {
	conn, err := s.dial(ctx)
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
func (s *source) silence() time.Duration {
	return cmp.Or(s.Config.Timeout, max(s.Cluster.SenderTimeout(), minSilence))
}

// noteWarning shows what PostgreSQL 18 says instead of failing on a missing publication.
func (s *source) noteWarning(notice *protocol.Error) {
	if s.feed.Key().Plugin.Opaque() && !isNews(notice, s.feed.Status().Warning) {
		return
	}
	if s.feed.Log().View().End < s.feed.Record().QuietUntil {
		return
	}
	news := false
	s.feed.Update(func(status *feeds.Status) {
		// A warning that passes must not replace one that may tell of skipped changes.
		if status.Warning == "" || awaitsStandby(status.Warning) || !awaitsStandby(notice.Message) {
			news, status.Warning = status.Warning != notice.Message, notice.Message
		}
	})
	if news {
		s.log.Warn("the upstream warns on a feed", zap.String("warning", notice.Message))
	}
}

// awaitsStandby reports whether a warning says that the walsender waits for a standby which is away. Such a warning is
// over once the stream goes on.
func awaitsStandby(warning string) bool {
	return strings.Contains(warning, upstream.SynchronizedSlotsSetting)
}

// receive runs a stream that has shown the feed's history, and was asked for at a time.
func (s *source) receive(ctx context.Context, in *intake, checked server, asked time.Time) error {
	if err := s.converge(); err != nil {
		return err
	}
	defer s.feed.Proof.Begin(checked.run)()
	before := s.feed.Update(func(status *feeds.Status) { status.State, status.Problem = feedback.StreamRunning, nil })
	if before.Failure == nil && before.State != feedback.StreamRunning {
		s.log.Info("a feed is streaming", zap.Stringer("lsn", s.feed.Log().View().End))
	}
	in.conn.NarrowIfNear(receiveBuffer)
	claims := &streamClaims{source: s, votes: s.Cluster.Votes, waitsFor: s.Cluster.WaitsFor}
	abstention := ingest.NewAbstention(claims, s.Cluster, func() bool { return s.Cluster.Abstains(in.conn, s.feed.Slot) })
	abstention.NoteMoved(checked.slot.Confirmed)
	reporter := ingest.NewReporter(in.conn, abstention, s.Cluster.PingInterval())
	mover := &slotMover{source: s, in: in, abstention: abstention, reporter: reporter}
	inquirer := newInquirer(in)
	err := ingest.Stream{
		Conn: in.conn, Sink: in, Reporter: reporter, Silence: s.silence(), Room: s.Room,
		Helpers: []func(context.Context){
			s.keepSurveying, inquirer.run, func(streaming context.Context) { mover.run(ctx, streaming) },
			func(streaming context.Context) { s.resumeStaging(streaming, in, reporter, asked) },
		},
		OnPrimaryStatus: inquirer.answered,
	}.Receive(ctx)
	mover.finish(ctx, err)
	return err
}
