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
	// pingInterval is how often a session that is held during a stream gets an empty query. A direct
	// session would not be idle then, so the upstream's timeouts for idle ones must not end it.
	pingInterval = 2 * time.Second
	// maxSilentIntervals is how many intervals a ping may go unanswered before the session counts as lost.
	maxSilentIntervals = 7
	// maxHeldBytes bounds the notifications that wait for the end of a stream.
	maxHeldBytes = 1 << 20
)

// Watch reads an upstream session that runs no command, until stop is called. The context that
// it returns ends if the session does. stop then returns the error that ends the client's session.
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
		if failure = t.watch(watched, streaming); failure != nil {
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

// watch returns nil once ctx has ended, if the session is ready for a command.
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
			if err = t.hold(m); err == nil && !streaming {
				err = t.deliver(ctx)
			}
		}
		if err != nil {
			return err
		}
	}
}

// ping is called after so many intervals of silence.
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

// hold keeps a message for deliver, if it is one that a server sends unasked.
func (t *Tunnel) hold(m protocol.Message) error {
	const notification protocol.MessageType = 'A'
	if m.Type != notification && m.Type != protocol.MsgParameterStatus && m.Type != protocol.MsgNoticeResponse {
		return nil
	}
	if t.heldBytes += len(m.Body); t.heldBytes > maxHeldBytes {
		return protocol.Fatalf(protocol.ConfigurationLimitExceeded, "too many notifications wait for the end of the stream").
			WithHint("Run LISTEN on a connection that does not stream.")
	}
	t.held = append(t.held, protocol.Message{Type: m.Type, Body: append([]byte{}, m.Body...)})
	return nil
}

// deliver sends the client the messages that were held.
func (t *Tunnel) deliver(ctx context.Context) error {
	held, out := t.held, batch{to: t.Client}
	t.held, t.heldBytes = nil, 0
	for _, m := range held {
		if m, keep := t.response(ctx, m); keep {
			if err := out.add(m); err != nil {
				return err
			}
		}
	}
	return out.flush()
}
