package physical

import (
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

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
		return in.receiver.otherWAL(in.overlap.end)
	}
	if !in.overlap.done() {
		return nil
	}
	// An upstream relay that can get no further sends the overlap too, and then its error. Only more WAL or a keepalive shows that it goes on.
	if len(m.Data) == 0 && !in.trusted && in.receiver.atDeadEnd() {
		in.reporter.ping()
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
	r.update(func(s *Status) { s.State, s.Problem, s.DeadEnd = Streaming, nil, nil })
	r.storeShortfall()
	r.Log.Info("streaming from the upstream", zap.Stringer("address", in.conn.RemoteAddr()),
		zap.Stringer("lsn", view.End()), zap.Uint32("timeline", uint32(view.Timeline())))
}
