package tunnel

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
)

const (
	// pingInterval is how often an upstream session gets an empty query while its client streams from the spool. A
	// direct session would not be idle then, so the upstream's idle timeouts must not end this one.
	pingInterval = 2 * time.Second
	// maxSilentIntervals is how many intervals a ping may go unanswered before the session counts as lost.
	maxSilentIntervals = 7
	// maxPendingBytes bounds the notifications that wait for the end of a stream.
	maxPendingBytes = 1 << 20
)

// Watch reads from an idle upstream session until stop is called. If that session ends, so does the returned context,
// and stop returns the error that ends the client's session.
//
// While the client streams, notifications are kept for the end of the stream, as PostgreSQL keeps them.
func (t *Tunnel) Watch(ctx context.Context, streaming bool) (_ context.Context, stop func() error) {
	if t.conn == nil {
		return ctx, func() error { return nil }
	}
	watched, end := context.WithCancelCause(ctx)
	var failure error
	var watcher sync.WaitGroup
	watcher.Go(func() {
		failure = t.watch(watched, streaming)
		if failure != nil {
			t.conn.Conn.Close() // The stream may go on for long, and must not keep a walsender that it cannot use.
			end(failure)
		}
	})
	return watched, func() error {
		end(nil)
		watcher.Wait()
		if failure != nil {
			t.Close()
			return failure
		}
		return t.deliver(ctx)
	}
}

// watch reads and pings the idle session. It returns nil once ctx has ended, if the session is ready for a command.
func (t *Tunnel) watch(ctx context.Context, streaming bool) error {
	silence := time.Duration(0)
	if streaming {
		silence = pingInterval
	}
	defer t.conn.BindReads(ctx, silence)()
	// unanswered counts the intervals since a ping that has no answer yet.
	for unanswered := 0; ; {
		m, err := t.conn.Next()
		switch {
		case err != nil && ctx.Err() != nil && unanswered == 0:
			return nil
		case err != nil && ctx.Err() != nil:
			return t.finishPing(ctx)
		case errors.Is(err, wire.ErrSilent):
			unanswered++
			err = t.ping(unanswered)
		case err != nil:
			err = lost(err)
		case m.Type == protocol.MsgErrorResponse:
			ending := protocol.ParseError(m.Body)
			ending.Fatal = true
			err = ending
		case m.Type == protocol.MsgReadyForQuery:
			unanswered = 0
		default:
			err = t.setAside(m)
			if err == nil && !streaming {
				err = t.deliver(ctx)
			}
		}
		if err != nil {
			return err
		}
	}
}

// ping acts on that many intervals of silence. It sends an empty query after the first, and gives the session up
// after maxSilentIntervals.
func (t *Tunnel) ping(intervals int) error {
	if intervals > maxSilentIntervals {
		return lost(upstream.ErrStalled)
	}
	if intervals > 1 {
		return nil
	}
	if err := t.conn.Send(&pgproto3.Query{}); err != nil {
		return lost(err)
	}
	return nil
}

// finishPing reads the answer to a ping, which the next command must not get.
func (t *Tunnel) finishPing(ctx context.Context) error {
	defer t.conn.BindReads(context.WithoutCancel(ctx), pingInterval)()
	if _, _, err := t.readRows(); err != nil {
		return lost(err)
	}
	return nil
}

// setAside keeps a message for deliver, if it is of a type that a server sends unasked.
func (t *Tunnel) setAside(m protocol.Message) error {
	const notification protocol.MessageType = 'A'
	if m.Type != notification && m.Type != protocol.MsgParameterStatus && m.Type != protocol.MsgNoticeResponse {
		return nil
	}
	t.pendingBytes += len(m.Body)
	if t.pendingBytes > maxPendingBytes {
		return protocol.Fatalf(protocol.ConfigurationLimitExceeded, "too many notifications wait for the end of the stream").
			WithHint("Run LISTEN on a connection that does not stream.")
	}
	t.pending = append(t.pending, protocol.Message{Type: m.Type, Body: append([]byte{}, m.Body...)})
	return nil
}

// deliver sends the client the messages that were set aside.
func (t *Tunnel) deliver(ctx context.Context) error {
	pending, out := t.pending, batch{to: t.Client}
	t.pending, t.pendingBytes = nil, 0
	for _, m := range pending {
		if m, keep := t.response(ctx, m); keep {
			if err := out.add(m); err != nil {
				return err
			}
		}
	}
	return out.flush()
}
