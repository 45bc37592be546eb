package sender

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

// Among more than restAbove streams, the replies that nothing waits for are read only every replyRest. A standby
// answers each commit, and reading each answer at once would take a fifth of the CPU.
const restAbove, replyRest = 32, 100 * time.Millisecond

// errCopyDone says that the consumer has ended its side of the stream in good order.
var errCopyDone = errors.New("the consumer ended the stream")

// ErrTimeout says that the consumer fell silent. The connection is closed without an error message.
var ErrTimeout = errors.New("terminating the connection due to replication timeout")

// readReplies handles the consumer's messages until they end, and returns the reason.
func (l *link) readReplies(ctx context.Context) error {
	err := l.readUntilEnd(ctx)
	if ctx.Err() == nil && !errors.Is(err, errCopyDone) {
		// The connection is over, and the writing side may be stuck.
		l.Conn.LimitWrites(100 * time.Millisecond)
	}
	return err
}

func (l *link) readUntilEnd(ctx context.Context) error {
	defer l.Conn.BindReads(ctx, l.Timeout/2)()
	for pinged := false; ; {
		m, err := l.Conn.Next()
		silent := errors.Is(err, wire.ErrSilent)
		switch {
		case silent && pinged:
			return ErrTimeout
		case silent:
			l.ping()
		case err != nil:
			return err
		default:
			if err := l.handle(m); err != nil {
				return err
			}
		}
		pinged = silent
		if !l.Conn.Ready() && l.mayRest != nil && l.mayRest() {
			notify.Pause(ctx, replyRest, nil)
		}
	}
}

func (l *link) handle(m protocol.Message) error {
	switch m.Type {
	case protocol.MsgCopyData:
		return l.handleFeedback(m.Body)
	case protocol.MsgCopyDone:
		return errCopyDone
	case protocol.MsgTerminate:
		return io.EOF
	default:
		return protocol.Fatalf(protocol.ProtocolViolation, "invalid standby message type %q", byte(m.Type))
	}
}

func (l *link) handleFeedback(body []byte) error {
	kind := protocol.StreamKind(body)
	if kind == protocol.KindPrimaryStatusRequest && l.Inquirer != nil {
		return l.handleStatusRequest(body)
	}
	switch kind {
	case protocol.KindStandbyStatus:
		status, err := protocol.ParseStandbyStatus(body)
		if err == nil {
			err = l.Progress.Report(status)
		}
		if err == nil && l.onStatus != nil && l.onStatus(status) {
			l.wake.Raise()
		}
		if err == nil && status.ReplyRequested {
			l.answersOwed.Add(1)
			l.wake.Raise()
		}
		return err
	case protocol.KindHotStandbyFeedback:
		horizon, err := protocol.ParseHorizon(body)
		if err != nil {
			return err
		}
		return l.Progress.ReportHorizon(horizon)
	default:
		return protocol.Fatalf(protocol.ProtocolViolation, "unexpected message type %q", kind)
	}
}
