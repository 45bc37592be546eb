package physical

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

// intake is the path of WAL from the socket to the spool. It is an ingest.Sink.
type intake struct {
	receiver *Receiver
	conn     *upstream.Conn
	stream   *upstream.Stream
	writer   *wal.Writer
	claims   *streamClaims
	reporter *ingest.Reporter
	// recreated says that the upstream slot had to be created again.
	recreated bool
	// newServer says that there was a promotion since the last connection.
	newServer bool

	// overlap is what must still arrive before new WAL does.
	overlap overlap
	// trusted says that the upstream has been seen to continue the spool.
	trusted bool
	// received is where the WAL that has arrived ends.
	received protocol.LSN
}

func (in *intake) Next(context.Context) (upstream.Event, error) { return in.stream.Next() }

func (in *intake) Dry(context.Context) error { return in.writer.Idle() }

func (in *intake) Durable() protocol.LSN { return in.receiver.WAL.View().End() }

func (in *intake) Data(m protocol.XLogData) error {
	r := in.receiver
	r.Cluster.NoteEnd(m.ServerEnd)
	if m.Start < in.received { // The stream was started again by acknowledgeUnseen.
		repeated := min(in.received-m.Start, protocol.LSN(len(m.Data)))
		m.Start, m.Data = m.Start+repeated, m.Data[repeated:]
		if len(m.Data) == 0 {
			return nil
		}
	}
	in.received = m.Start + protocol.LSN(len(m.Data))
	matches := in.overlap.consume(&m)
	if !matches {
		return r.checker.otherWAL(in.overlap.end)
	}
	if !in.overlap.done() {
		return nil
	}
	// An upstream relay that can get no further sends the overlap too, and then its error.
	// Only more WAL or a keepalive shows that it goes on.
	if len(m.Data) == 0 && !in.trusted && in.atDeadEnd() {
		in.reporter.Ping()
		return nil
	}
	in.trust()
	return in.writer.Append(m, time.Now())
}

func (in *intake) atDeadEnd() bool { return in.receiver.Cluster.Status().DeadEnd != nil }

func (in *intake) Keepalive(m protocol.Keepalive) error {
	// With nothing to compare, it is enough that the upstream has nothing to send. It
	// may answer before it has looked for the WAL, though.
	if !in.trusted && in.overlap.done() && m.Sent >= in.receiver.Cluster.Status().UpstreamEnd {
		in.trust()
	}
	if m.ReplyRequested {
		return in.writer.Commit()
	}
	return nil
}

// acknowledgeUnseen moves the upstream slot while the stream abstains. It runs beside the stream.
func (in *intake) acknowledgeUnseen(flushed protocol.LSN) {
	view := in.receiver.WAL.View()
	// A failed write closes the connection, which the reading side notices.
	_ = in.stream.AcknowledgeUnseen(in.receiver.Dialer.Name(), view.End(), view.Timeline(), flushed)
}

// trust notes that the upstream continues the spool, and lets positions be reported from now on.
func (in *intake) trust() {
	if in.trusted {
		return
	}
	in.trusted = true
	r, view := in.receiver, in.receiver.WAL.View()
	slot := zap.String("slot", string(r.Dialer.Name()))
	if in.recreated {
		r.Log.Warn("the upstream slot was missing or invalidated, and was created again; WAL continues without a gap", slot)
	} else if in.newServer {
		r.Log.Info("the promoted server already had the upstream slot; "+
			"unless that is a copy, make sure that no other relay has this name", slot)
	}
	in.claims.trusted.Store(true)
	r.horizon.Store(in.claims.horizon)
	r.Cluster.NoteContinues(feedback.StreamRunning)
	in.reporter.Acknowledge()
	r.Log.Info("streaming from the upstream", zap.Stringer("address", in.conn.RemoteAddr()),
		zap.Stringer("lsn", view.End()), zap.Uint32("timeline", uint32(view.Timeline())))
}
