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
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// link is the CopyBoth exchange with a consumer, which physical and logical streams have in common.
type link struct {
	Consumer
	// The reading side asks the writing side for keepalives through these fields. answersOwed counts the consumer's
	// unanswered requests for a reply, and pingOwed asks for a keepalive that requests one.
	answersOwed atomic.Int64
	pingOwed    atomic.Bool
	wake        notify.Signal
	exchange    statusExchange
	// onStatus, if set, is given each of the consumer's reports. It says whether to wake the writing side.
	onStatus func(protocol.StandbyStatus) (wake bool)
	// mayRest, if set, reports whether the reading side may leave the next replies unread for a moment.
	mayRest func() bool
	// loan is the writing side's use of the memory that all streams share.
	loan *memory.Loan
	// stamp, unless it is zero, takes the place of the time in keepalives. See gates.Barrier.
	stamp time.Time
}

func newLink(consumer Consumer) *link {
	l := &link{Consumer: consumer, wake: notify.NewSignal()}
	l.exchange.requested, l.exchange.answers = notify.NewSignal(), make(chan statusAnswer, 1)
	if l.OnPrompt != nil {
		l.OnPrompt(l.ping)
	}
	return l
}

// ping has the writing side send a keepalive that requests a reply.
func (l *link) ping() {
	l.pingOwed.Store(true)
	l.wake.Raise()
}

// run calls send, and reads the consumer's replies meanwhile. When send returns nil, the relay ends its side of the
// copy. run returns nil once both sides have ended in good order.
func (l *link) run(ctx context.Context, send func(context.Context) error) error {
	if err := l.Conn.Send(&pgproto3.CopyBothResponse{}); err != nil {
		return err
	}
	ctx, stop := context.WithCancelCause(ctx)
	var reader sync.WaitGroup
	reader.Go(func() { stop(l.readReplies(ctx)) })
	if l.Inquirer != nil {
		reader.Go(func() { stop(l.fetchStatuses(ctx)) })
	}
	defer reader.Wait()
	defer stop(nil)
	// Only the reading side has a timeout. Once reading has ended, a write that is stuck needs a timeout of its own.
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

// writeSize returns how much the stream may hold for a write, and lets its socket hold a few such writes. The kernel
// would take megabytes for each consumer that does not read, and then slow down every socket of the machine.
func (l *link) writeSize() int {
	size := l.loan.WriteSize()
	l.Conn.LimitUnsent(4 * size)
	return size
}

// sendKeepalives sends the keepalives that are owed. Each request for a reply gets an answer of its own, because a
// downstream relay counts them.
func (l *link) sendKeepalives(sent protocol.LSN) error {
	now := cmp.Or(l.stamp, time.Now())
	for owed := l.answersOwed.Swap(0); owed > 0; owed-- {
		if err := l.Conn.Write(protocol.Keepalive{Sent: sent}.Append(nil, now)); err != nil {
			return err
		}
	}
	pingOwed := l.pingOwed.Swap(false)
	if pingOwed {
		return l.Conn.Write(protocol.Keepalive{Sent: sent, ReplyRequested: true}.Append(nil, now))
	}
	return nil
}
