package sender

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
)

const (
	// writeSize is how much of a backlog goes into one write.
	writeSize = 64 << 10
	// slowestConsumer is the bytes a second that a consumer must take to be safe from
	// its timeout. A subscriber answers only when it reaches a keepalive, and the socket
	// holds megabytes, so keepalives go among the data at that spacing.
	slowestConsumer = 64 << 10
)

// Router says which feed a slot is served from.
type Router interface {
	Source(pos protocol.LSN) (*queue.Source, error)
	// Rerouted has a value whenever Source may have changed.
	Rerouted() <-chan struct{}
}

// logicalStream is the writing side of one logical START_REPLICATION.
type logicalStream struct {
	*link
	router Router
	gate   slotGate
	guard  failoverGuard
	source *queue.Source
	// reader is nil when the source must be looked up.
	reader *spool.FeedReader
	items  itemWriter
	// tally is the last one that the gate asked for.
	tally gates.Tally
	// entered says that the gate has let the stream into the source. itemGap is what the item at examined may have wrong.
	entered  bool
	examined protocol.LSN
	itemGap  feedback.Gap

	// pos is where the items that are yet to be sent, whole or in part, begin.
	pos protocol.LSN
	// announced is the position in the last keepalive, and unpinged the bytes since the last ping.
	announced protocol.LSN
	unpinged  int
}

// StreamLogical sends the items from pos on until the consumer ends the stream, and
// returns the messages that complete the command. If ctx ends it returns the cause.
func (s *Sender) StreamLogical(ctx context.Context, consumer Consumer, router Router, gate *gates.Gate, pos protocol.LSN) (reply []byte, err error) {
	return (&logicalStream{link: newLink(consumer), router: router, gate: gate, guard: s.guard, pos: pos, items: newItemWriter()}).stream(ctx)
}

func (st *logicalStream) stream(ctx context.Context) (reply []byte, err error) {
	if err := st.run(ctx, st.send); err != nil {
		return nil, err
	}
	return protocol.AppendComplete(protocol.AppendComplete(nil, "COPY 0"), "START_REPLICATION"), nil
}

func (st *logicalStream) send(ctx context.Context) error {
	for ctx.Err() == nil || st.items.inMessage() {
		if err := st.step(ctx); err != nil {
			if st.items.inMessage() {
				st.Conn.Close() // Nothing can follow half a message.
			} else if flushErr := st.flush(); flushErr != nil {
				return flushErr
			}
			return err
		}
	}
	return context.Cause(ctx)
}

// step sends about one write's worth, or waits for it.
func (st *logicalStream) step(ctx context.Context) error {
	if err := st.route(); err != nil {
		return err
	}
	view := st.source.Log.View()
	st.items.now = time.Now()
	if !st.entered {
		var err error
		if st.entered, err = st.enterLeg(ctx); !st.entered {
			return err
		}
	}
	// Definitions lie outside the entries, so the output has a limit of its own.
	for read := 0; read < writeSize && len(st.items.out) < 4*writeSize; {
		if !st.items.open {
			if begun, err := st.begin(ctx, view); !begun {
				return st.unlessTrimmed(err)
			}
		}
		entry, found, err := st.reader.Next(view)
		if !found {
			return st.unlessTrimmed(cmp.Or(err, spool.ErrMissing))
		}
		read += len(entry.Data)
		end, err := st.items.add(entry)
		if err != nil {
			return err
		}
		st.pos = max(st.pos, end)
	}
	defer yield()
	return st.flush()
}

// unlessTrimmed forgives that the log was trimmed past what this stream was only skipping.
func (st *logicalStream) unlessTrimmed(err error) error {
	if errors.Is(err, spool.ErrMissing) && st.reader.Reached() < st.source.Log.View().Start && st.items.skipOnly() {
		st.reader = nil
		return nil
	}
	return err
}

// route looks the source up if that is due. It keeps to one log within an item.
func (st *logicalStream) route() (err error) {
	if st.reader != nil && (st.items.open || st.pos < st.source.Until && len(st.router.Rerouted()) == 0) {
		return nil
	}
	select {
	case <-st.router.Rerouted():
	default:
	}
	if st.source, err = st.router.Source(st.pos); err != nil {
		return err
	}
	st.items.reset(st.source)
	st.tally, st.entered, st.examined = gates.Tally{}, false, 0
	st.reader, err = st.source.Log.Reader(st.pos)
	return err
}

// begin opens the next item. If there is none yet, or the gate is closed, it waits instead.
func (st *logicalStream) begin(ctx context.Context, view *spool.FeedView) (begun bool, err error) {
	head, found, err := st.source.Head(st.reader, view)
	switch {
	case err != nil:
		return false, err
	case !found:
		return false, st.caughtUp(ctx, view)
	case head.Position >= st.source.Until:
		st.pos, st.reader = max(st.pos, st.source.Until), nil
		return false, nil
	}
	if head.Position >= st.pos && head.End > st.limit() {
		return false, st.waitAtGuard(ctx, head)
	}
	verdict, err := st.admit(ctx, head, view)
	if err != nil {
		return false, err
	}
	if verdict.Action.Closed() {
		return false, st.waitAtGate(ctx, head, verdict)
	}
	st.items.begin(verdict, head.Received)
	return true, nil
}

func (st *logicalStream) caughtUp(ctx context.Context, view *spool.FeedView) error {
	if st.pos = max(st.pos, min(st.reader.Reached(), st.source.Until)); st.pos >= st.source.Until {
		return nil
	}
	if err := st.announce(); err != nil {
		return err
	}
	if st.source.Failure != nil && st.source.Until == protocol.MaxLSN {
		return st.failure()
	}
	st.wait(ctx, view.Changed(), nil)
	return nil
}

func (st *logicalStream) failure() error {
	failure := *st.source.Failure
	failure.Fatal = false
	return &failure
}

// announce flushes, with a keepalive if that is news. This is how a consumer's position
// moves while there is nothing for it.
func (st *logicalStream) announce() error {
	if sent := st.sent(); sent > st.announced {
		st.announced, st.items.out = sent, protocol.Keepalive{Sent: sent}.Append(st.items.out, st.items.now)
	}
	return st.flush()
}

// wait returns once there may be something to do. Either channel may be nil.
func (st *logicalStream) wait(ctx context.Context, grown <-chan struct{}, due <-chan time.Time) {
	// The guard may have let a keepalive go further.
	var guarded <-chan struct{}
	if st.announced < min(st.pos, st.source.Log.View().End) {
		if guarded = st.guard.Changed(); st.sent() > st.announced {
			return
		}
	}
	select {
	case <-guarded:
	case <-grown:
	case <-due:
	case <-st.gate.Changed():
		st.pingOwed.Store(true)
	case <-st.router.Rerouted():
		st.reader = nil
	case <-st.wake:
	case <-ctx.Done():
	}
}

// sent is what a keepalive may say. A consumer confirms that, so it must pass no item
// that is still to come, nor what the relay has, nor the failover guard.
func (st *logicalStream) sent() protocol.LSN {
	if st.source == nil {
		return 0
	}
	return min(st.pos, st.source.Log.View().End, st.limit())
}

func (st *logicalStream) flush() error {
	if out := st.items.out; len(out) > 0 {
		st.items.out, st.unpinged = out[:0], st.unpinged+len(out)
		if err := st.Conn.Write(out); err != nil {
			return err
		}
	}
	st.Progress.Sent(st.pos)
	if st.items.inMessage() {
		return nil
	}
	if st.Timeout > 0 && float64(st.unpinged) >= slowestConsumer*st.Timeout.Seconds() {
		st.unpinged = 0
		st.pingOwed.Store(true)
	}
	return st.sendKeepalives(st.sent())
}
