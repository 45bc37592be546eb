package receiver

import (
	"bytes"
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

// overlapSize is how much of the spool's end is fetched again and compared. That
// catches what no history file shows: a primary that was restored from a copy, and has
// written other WAL at the same positions of the same timeline.
const overlapSize = 8 << 10

// streamTimeline checks the upstream and streams until a timeline ends.
func (r *Receiver) streamTimeline(ctx context.Context, conn *upstream.Conn) error {
	if !r.wal.View().Started() {
		if err := r.beginLog(ctx, conn); err != nil {
			return err
		}
	}
	if err := r.check(conn); err != nil {
		return err
	}
	view := r.wal.View()
	overlap, err := readOverlap(view)
	if err != nil {
		return err
	}
	stream, recreated, err := r.start(ctx, conn, view.End()-protocol.LSN(len(overlap)))
	if err != nil {
		return err
	}

	err = r.receive(ctx, conn, &intake{receiver: r, stream: stream, overlap: overlap, recreated: recreated})
	switch {
	case errors.Is(err, upstream.ErrStreamEnd):
		return stream.Finish()
	case protocol.CodeOf(err) != protocol.UndefinedFile:
		return err
	case recreated:
		// A slot that cannot be streamed from would only fill the upstream's disk.
		if err := conn.DropSlot(r.Dialer.Name()); err != nil {
			return err
		}
	}
	return r.gap(r.wal.View(), err)
}

// readOverlap returns the spool's last bytes. It stays within the last segment,
// which is all that the upstream slot is sure to hold.
func readOverlap(view *spool.View) (overlap []byte, err error) {
	end := view.End()
	pos := max(view.SegmentSize().Floor(end), end-min(end, overlapSize))
	for buf := make([]byte, protocol.MaxWALPayload); pos < end; {
		data, err := view.Read(pos, buf)
		if err != nil {
			return nil, err
		}
		overlap, pos = append(overlap, data...), pos+protocol.LSN(len(data))
	}
	return overlap, nil
}

// receive runs a stream with its helpers, and leaves all that arrived durable.
func (r *Receiver) receive(ctx context.Context, conn *upstream.Conn, in *intake) error {
	defer conn.BindReads(ctx, r.timeout())()
	ctx, cancel := context.WithCancel(ctx)
	horizon := feedback.UnknownHorizon()
	if in.recreated {
		horizon = feedback.UpstreamHorizon{}
	}
	in.conn, in.writer, in.reporter = conn, r.wal.Writer(), newReporter(ctx, r, conn, horizon)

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

	// overlap is what must still arrive before new WAL does.
	overlap []byte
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
		if in.receiver.Room.Full() {
			return errSpoolFull
		}
	}
}

func (in *intake) data(m protocol.XLogData) error {
	in.receiver.upstreamEnd.Store(uint64(m.ServerEnd))
	if len(in.overlap) > 0 {
		n := min(len(in.overlap), len(m.Data))
		if !bytes.Equal(m.Data[:n], in.overlap[:n]) {
			return in.receiver.diverged("the upstream's WAL before %s differs from the spool's, on the same timeline",
				in.receiver.wal.View().End())
		}
		in.overlap, m.Start, m.Data = in.overlap[n:], m.Start+protocol.LSN(n), m.Data[n:]
		if len(in.overlap) > 0 {
			return nil
		}
	}
	in.trust()
	return in.writer.Append(m, time.Now())
}

func (in *intake) keepalive(m protocol.Keepalive) error {
	// With nothing to compare, it is enough that the upstream has nothing to send. It
	// may answer before it has looked for the WAL, though.
	if len(in.overlap) == 0 && m.Sent >= protocol.LSN(in.receiver.upstreamEnd.Load()) {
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
	}
	in.reporter.trust()
	r.reporter.Store(in.reporter)
	r.update(func(s *Status) { s.State, s.Problem = Streaming, nil })
	r.Log.Info("streaming from the upstream", zap.Stringer("address", in.conn.RemoteAddr()),
		zap.Stringer("lsn", view.End()), zap.Uint32("timeline", uint32(view.Timeline())))
}
