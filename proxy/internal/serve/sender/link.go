package sender

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// link is what physical and logical streams share: the copy in both directions.
type link struct {
	Consumer
	// The reading side asks for keepalives through these.
	answersOwed atomic.Int64
	pingOwed    atomic.Bool
	wake        notify.Signal
}

func newLink(consumer Consumer) *link { return &link{Consumer: consumer, wake: notify.NewSignal()} }

// run calls send while it reads the consumer's replies. If send returns nil, the
// relay's side of the copy is over. run returns nil once both are.
func (l *link) run(ctx context.Context, send func(context.Context) error) error {
	if err := l.Conn.Send(&pgproto3.CopyBothResponse{}); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	var reader sync.WaitGroup
	reader.Go(func() { stop(l.readReplies(ctx)) })
	defer reader.Wait()
	defer stop(nil)
	// Only the reading side has a timeout, so once that is over a stuck write needs its own.
	written := make(chan struct{})
	defer close(written)
	context.AfterFunc(ctx, func() {
		select {
		case <-time.After(cmp.Or(l.Timeout, time.Minute)):
			l.Conn.Close()
		case <-written:
		}
	})

	err := send(ctx)
	if cause := context.Cause(ctx); cause != nil {
		err = cause
	}
	if err == nil || errors.Is(err, errCopyDone) {
		if err := l.Conn.Send(&pgproto3.CopyDone{}); err != nil {
			return err
		}
		<-ctx.Done()
		err = context.Cause(ctx)
	}
	if errors.Is(err, errCopyDone) {
		return nil
	}
	return err
}

// sendKeepalives gives each reply request an answer of its own: a relay downstream counts them.
func (l *link) sendKeepalives(sent protocol.LSN) error {
	for owed := l.answersOwed.Swap(0); owed > 0; owed-- {
		if err := l.Conn.Write(protocol.Keepalive{Sent: sent}.Append(nil, time.Now())); err != nil {
			return err
		}
	}
	if l.pingOwed.Swap(false) {
		return l.Conn.Write(protocol.Keepalive{Sent: sent, ReplyRequested: true}.Append(nil, time.Now()))
	}
	return nil
}
