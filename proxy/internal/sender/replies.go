package sender

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// errCopyDone says that the consumer has ended its side of the stream in good order.
var errCopyDone = errors.New("the consumer ended the stream")

// ErrTimeout says that the consumer fell silent. It is not told.
var ErrTimeout = errors.New("terminating the connection due to replication timeout")

// readReplies takes in the consumer's messages, and returns why they ended.
func (st *stream) readReplies(ctx context.Context) error {
	err := st.readUntilEnd(ctx)
	if ctx.Err() == nil && !errors.Is(err, errCopyDone) {
		// The connection is over, and the writing side may be stuck.
		st.Conn.LimitWrites(100 * time.Millisecond)
	}
	return err
}

func (st *stream) readUntilEnd(ctx context.Context) error {
	defer st.Conn.BindReads(ctx, st.Timeout/2)()
	for pinged := false; ; {
		m, err := st.Conn.Next()
		silent := errors.Is(err, wire.ErrSilent)
		switch {
		case silent && pinged:
			return ErrTimeout
		case silent:
			st.pingOwed.Store(true)
			st.wakeWriter()
		case err != nil:
			return err
		default:
			if err := st.handle(m); err != nil {
				return err
			}
		}
		pinged = silent
	}
}

func (st *stream) handle(m protocol.Message) error {
	switch m.Type {
	case protocol.MsgCopyData:
		return st.handleFeedback(m.Body)
	case protocol.MsgCopyDone:
		return errCopyDone
	case protocol.MsgTerminate:
		return io.EOF
	default:
		return protocol.Fatalf(protocol.ProtocolViolation, "invalid standby message type %q", byte(m.Type))
	}
}

func (st *stream) handleFeedback(body []byte) error {
	switch kind := protocol.StreamKind(body); kind {
	case protocol.KindStandbyStatus:
		status, err := protocol.ParseStandbyStatus(body)
		if err == nil {
			err = st.Progress.Report(status)
		}
		if err == nil && status.ReplyRequested {
			st.answersOwed.Add(1)
			st.wakeWriter()
		}
		return err
	case protocol.KindHotStandbyFeedback:
		horizon, err := protocol.ParseHorizon(body)
		if err != nil {
			return err
		}
		return st.Progress.ReportHorizon(horizon)
	default:
		return protocol.Fatalf(protocol.ProtocolViolation, "unexpected message type %q", kind)
	}
}

func (st *stream) wakeWriter() {
	select {
	case st.wake <- struct{}{}:
	default:
	}
}
