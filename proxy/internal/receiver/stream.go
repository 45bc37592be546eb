package receiver

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// streamTimeline checks the upstream and streams until a timeline ends.
func (r *Receiver) streamTimeline(ctx context.Context, conn *upstream.Conn, newConnection bool) error {
	if !r.wal.View().Started() {
		if err := r.beginLog(ctx, conn); err != nil {
			return err
		}
	}
	tip := r.wal.View().History().Tip()
	if err := r.check(ctx, conn); err != nil {
		return err
	}
	in := &intake{receiver: r, conn: conn, newServer: newConnection && r.wal.View().History().Tip() != tip}
	// The wide overlap reaches into a segment that the upstream may have removed.
	err := r.attempt(ctx, in, true)
	if protocol.CodeOf(err) == protocol.UndefinedFile && !in.trusted {
		err = r.attempt(ctx, in, false)
	}
	switch {
	case errors.Is(err, upstream.ErrStreamEnd):
		return in.stream.Finish()
	case protocol.CodeOf(err) != protocol.UndefinedFile:
		return err
	case in.recreated:
		// A slot that cannot be streamed from would only fill the upstream's disk.
		if err := conn.DropSlot(r.Dialer.Name()); err != nil {
			return err
		}
	}
	return r.gap(r.wal.View(), err)
}

func (r *Receiver) attempt(ctx context.Context, in *intake, wide bool) (err error) {
	if in.overlap, err = readOverlap(r.wal.View(), wide); err != nil {
		return err
	}
	var recreated bool
	if in.stream, recreated, err = r.start(ctx, in.conn, in.overlap.from); err != nil {
		return err
	}
	in.recreated = in.recreated || recreated
	return r.receive(ctx, in, recreated)
}

// receive runs a stream with its helpers, and leaves all that arrived durable.
func (r *Receiver) receive(ctx context.Context, in *intake, newSlot bool) error {
	conn := in.conn
	defer conn.BindReads(ctx, r.timeout())()
	ctx, cancel := context.WithCancel(ctx)
	horizon := feedback.UnknownHorizon()
	if newSlot {
		horizon = feedback.UpstreamHorizon{}
	}
	in.writer, in.reporter = r.wal.Writer(), newReporter(ctx, r, conn, horizon)

	var helpers sync.WaitGroup
	helpers.Go(in.reporter.reportPositions)
	helpers.Go(in.reporter.reportHorizon)
	if conn.HasSynchronizedSlots() {
		helpers.Go(func() { r.watchSettings(ctx) })
	}
	err := in.run()
	r.reporter.Store(nil)
	cancel()
	// A helper may be stuck writing to a stalled link.
	unstick := time.AfterFunc(time.Second, conn.Conn.Close)
	helpers.Wait()
	unstick.Stop()
	if closeErr := in.writer.Close(); closeErr != nil {
		return closeErr
	}
	return err
}

// intake is the path of WAL from the socket to the spool. It runs on one goroutine,
// which also commits and acknowledges: a hand-over would add to every commit's latency.
type intake struct {
	receiver  *Receiver
	conn      *upstream.Conn
	stream    *upstream.Stream
	writer    *spool.WALWriter
	reporter  *reporter
	recreated bool
	// newServer says that there was a promotion since the last connection.
	newServer bool

	// overlap is what must still arrive before new WAL does.
	overlap overlap
	// trusted says that the upstream has been seen to continue the spool.
	trusted bool
}

func (in *intake) run() error {
	for {
		event, err := in.stream.Next()
		if err != nil {
			return err
		}
		if event.IsKeepalive {
			err = in.keepalive(event.Keepalive)
		} else {
			err = in.data(event.WAL)
		}
		if err == nil && !in.conn.Ready() {
			err = in.writer.Idle()
		}
		if err != nil {
			return err
		}
		in.reporter.acknowledge()
		if err := in.receiver.Room.Full(); err != nil {
			return err
		}
	}
}

func (in *intake) data(m protocol.XLogData) error {
	in.receiver.upstreamEnd.Store(uint64(m.ServerEnd))
	if !in.overlap.consume(&m) {
		return in.receiver.diverged("the upstream's WAL before %s differs from the spool's, on the same timeline", in.overlap.end)
	}
	if !in.overlap.done() {
		return nil
	}
	in.trust()
	return in.writer.Append(m, time.Now())
}

func (in *intake) keepalive(m protocol.Keepalive) error {
	// With nothing to compare, it is enough that the upstream has nothing to send. It
	// may answer before it has looked for the WAL, though.
	if in.overlap.done() && m.Sent >= protocol.LSN(in.receiver.upstreamEnd.Load()) {
		in.trust()
	}
	if !m.ReplyRequested {
		in.reporter.answered()
		return nil
	}
	if err := in.writer.Commit(); err != nil {
		return err
	}
	in.reporter.answer()
	return nil
}

func (in *intake) trust() {
	if in.trusted {
		return
	}
	in.trusted = true
	r, view := in.receiver, in.receiver.wal.View()
	if in.recreated {
		r.Log.Warn("the upstream slot was missing or invalidated, and was created again; WAL continues without a gap",
			zap.String("slot", string(r.Dialer.Name())))
	} else if in.newServer {
		r.Log.Info("the promoted server already had the upstream slot; unless that is a copy, make sure that no other relay has this name",
			zap.String("slot", string(r.Dialer.Name())))
	}
	in.reporter.trust()
	r.reporter.Store(in.reporter)
	r.update(func(s *Status) { s.State, s.Problem = Streaming, nil })
	r.Log.Info("streaming from the upstream", zap.Stringer("address", in.conn.RemoteAddr()),
		zap.Stringer("lsn", view.End()), zap.Uint32("timeline", uint32(view.Timeline())))
}
