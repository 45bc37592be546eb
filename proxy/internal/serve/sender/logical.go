package sender

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
)

const (
	// maxWriteSize is how much of a backlog goes into one write, unless there are many streams.
	maxWriteSize = 64 << 10
	// maxUncut is the longest message that is never divided between two writes.
	maxUncut = 2 << 10
	// slowestConsumer is the rate, in bytes a second, at which a consumer must read to be safe from its timeout. A
	// subscriber answers only when it reaches a keepalive, and the socket buffers megabytes. So a keepalive goes among
	// the data after as many bytes as such a consumer reads in one timeout.
	slowestConsumer = 64 << 10
	// omittedSize is what an omitted item counts towards a write's size, so that keepalives go on among many of them.
	omittedSize = 256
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
	reader     *queue.Reader
	items      itemWriter
	follower   follower
	dispatcher dispatcher
	// The stream has a turn in the pool, except while it writes or waits. Then the pool may release its reader.
	pool *memory.Pool
	// itemEnd is where the item that is being sent ends.
	itemEnd protocol.LSN
	// keepAlive is flush, bound once to save an allocation for each item. It keeps the consumer from timing out while
	// a large item is read for the gate.
	keepAlive queue.KeepAlive
	// awaitStore is what the reader calls while the archive's store has yet to answer.
	awaitStore archive.Waiter
	// tally is the latest count of an item's changes that the gate asked for.
	tally gates.Tally
	// entered says that the gate has let the stream into the source.
	entered bool
	// itemGap says how the item at the position examined may differ from what a direct slot would send.
	examined protocol.LSN
	itemGap  feedback.Gap

	// pos is where the items that are yet to be sent, whole or in part, begin. It was began at first.
	pos, began protocol.LSN
	// announced is the position in the last keepalive, and unpinged counts the bytes sent since the last ping.
	announced protocol.LSN
	unpinged  int
}

// StreamLogical sends the items from pos on until the consumer ends the stream, and
// returns the messages that complete the command. If ctx ends it returns the cause.
func (s *Sender) StreamLogical(
	ctx context.Context, consumer Consumer, router Router, gate *gates.Gate, pos protocol.LSN,
	streaming protocol.Streaming,
) (reply []byte, err error) {
	st := &logicalStream{
		link: newLink(consumer), router: router, gate: gate, guard: s.guard, pos: pos, began: pos, items: newItemWriter(),
		pool: s.pool, follower: follower{streaming: streaming, joined: map[*feedlog.Stage]streamedTables{}},
	}
	st.items.shapes.known = gate.Shapes
	gate.Apply.Note(feedback.ApplyNotRequested)
	defer gate.Apply.Note("")
	if consumer.CopyFree != nil {
		st.allowParallel(gate)
		defer st.endParallel()
	}
	defer func() {
		for stage := range st.follower.joined {
			stage.Leave()
		}
	}()
	return st.stream(ctx)
}

func (st *logicalStream) stream(ctx context.Context) (reply []byte, err error) {
	if err := st.run(ctx, st.send); err != nil {
		return nil, err
	}
	return protocol.AppendComplete(protocol.AppendComplete(nil, "COPY 0"), "START_REPLICATION"), nil
}

func (st *logicalStream) send(ctx context.Context) error {
	st.keepAlive, st.items.opaque.omit = st.flush, st.Omit
	st.awaitStore = st.storeWaiter(ctx, st.speakUp)
	st.loan = st.pool.Join(func() {
		st.reader.Release()
		st.items.groups.release()
	})
	defer st.loan.Close()
	st.loan.Resume()
	for ctx.Err() == nil || st.inMessage() {
		if err := st.step(ctx); err != nil {
			if st.inMessage() {
				st.Conn.Close() // Nothing can follow half a message.
			} else if flushErr := st.flush(); flushErr != nil {
				return flushErr
			}
			return err
		}
	}
	return context.Cause(ctx)
}

// inMessage reports whether the consumer has been sent only a part of a message.
func (st *logicalStream) inMessage() bool { return st.reader != nil && st.reader.InMessage() }

// step sends about one write's worth of items, or waits until there may be something to send.
func (st *logicalStream) step(ctx context.Context) error {
	if err := st.route(); err != nil {
		return err
	}
	st.reader.Refresh()
	st.refreshTerms()
	st.items.now = time.Now()
	if !st.entered {
		entered, err := st.enterSource(ctx)
		if !entered {
			return err
		}
		st.entered = true
	}
	size := min(st.writeSize(), maxWriteSize)
	for read := 0; read < size && len(st.items.out) < size; {
		if !st.reader.InItem() {
			admitted, err := st.begin(ctx)
			if !admitted {
				return st.unlessTrimmed(err)
			}
			if !st.reader.InItem() {
				read += omittedSize
				continue
			}
		}
		part, err := st.reader.Next()
		if err != nil {
			return err
		}
		if len(part.Data) > maxUncut && !part.Omitted {
			st.reader.Shorten(max(size-len(st.items.out), maxUncut))
		}
		read += len(part.Data)
		if err := st.items.add(part, st.reader); err != nil {
			return err
		}
		if !st.reader.InItem() {
			st.pos = max(st.pos, st.itemEnd)
			st.endItem()
		}
		// Among long messages nearly every write ends within one, where the stream can neither answer nor end.
		if part.Kind == queue.PartContinuation && !st.inMessage() && (st.owesKeepalive() || ctx.Err() != nil) {
			break
		}
	}
	if cap(st.items.out) > 2*size { // There were fewer streams, or there was a long definition.
		st.items.out = slices.Clone(st.items.out)
	}
	return st.flushThen(yield)
}

// unlessTrimmed returns err, which arose between two items, unless its cause is that the log was trimmed past the
// reader. The reader can be behind the stream's position, so in that case the stream looks its position up again.
func (st *logicalStream) unlessTrimmed(err error) error {
	if errors.Is(err, damage.ErrMissing) && st.reader.Reached() < st.source.Log.View().Start {
		st.reader = nil
		return nil
	}
	return err
}

// route looks up the source for the stream's position, if it may have changed. It keeps to one log within an item.
func (st *logicalStream) route() (err error) {
	if st.reader != nil && (st.reader.InItem() || st.pos < st.source.Until && len(st.router.Rerouted()) == 0) {
		return nil
	}
	select {
	case <-st.router.Rerouted():
	default:
	}
	st.drain() // Another feed may write the same key in another way.
	st.source, err = st.router.Source(st.pos)
	if err != nil {
		return err
	}
	st.follow()
	st.items.reset(st.source)
	st.tally, st.entered, st.examined = gates.Tally{}, false, 0
	st.reader, err = st.source.Waiting(st.awaitStore).Reader(st.pos)
	return err
}

// begin opens the next item, or passes over it if the gate omits it. If there is no item yet, or the gate or the
// failover guard keeps it back, begin waits for a change and returns false.
func (st *logicalStream) begin(ctx context.Context) (admitted bool, err error) {
	head, found, err := st.reader.Head()
	// The limit is read once, or an item could overtake an event that an older limit has kept back.
	forwarded, limit := false, st.limit()
	if err == nil {
		forwarded, err = st.forward(cmp.Or(head.Position, st.reader.Reached()), limit)
	}
	switch {
	case err != nil, forwarded:
		return false, err
	case !found:
		return false, st.caughtUp(ctx, st.reader.View().Changed())
	case head.Position >= st.source.Until:
		st.pos, st.reader = max(st.pos, st.source.Until), nil
		return false, nil
	}
	if head.Position >= st.pos && head.End > limit {
		return false, st.waitAtGuard(ctx, head)
	}
	waited, err := st.awaitReport(ctx)
	if waited {
		return false, err
	}
	verdict, err := st.admit(ctx, head)
	switch {
	case err != nil:
		return false, err
	case st.commitJoined(head, verdict), verdict.Action == feedback.Omit:
		st.reader.Pass()
		st.pos = max(st.pos, head.End)
	case verdict.Action.Closed():
		return false, st.waitAtGate(ctx, head, verdict)
	default:
		if !head.Empty {
			st.stamp = time.Time{}
		}
		st.dispatch(head, verdict)
		st.reader.Open(verdict.Skip)
		st.items.begin(head.Received)
		st.itemEnd = head.End
	}
	return true, nil
}

// caughtUp waits for the log to grow past a view whose items have all been read, unless the source ends there.
func (st *logicalStream) caughtUp(ctx context.Context, grown <-chan struct{}) error {
	st.pos = max(st.pos, min(st.reader.Reached(), st.source.Until))
	if st.pos >= st.source.Until {
		return nil
	}
	if err := st.standBefore(st.pos); err != nil {
		return err
	}
	if st.source.Failure != nil && st.source.Until == protocol.MaxLSN {
		return st.failure()
	}
	st.wait(ctx, grown, nil)
	return nil
}

// failure returns the error of the slot's feed, as one that ends the command and not the session.
func (st *logicalStream) failure() error {
	failure := *st.source.Failure
	failure.Fatal = false
	return &failure
}

// announce flushes, and adds a keepalive if the stream's position has moved since the last keepalive. This is how a
// consumer's position moves while there is nothing for it.
func (st *logicalStream) announce() error {
	if sent := st.sent(); sent > st.announced {
		st.announced = sent
		st.items.out = protocol.Keepalive{Sent: sent}.Append(st.items.out, cmp.Or(st.stamp, st.items.now))
	}
	return st.flush()
}

// wait returns once there may be something to do. Either channel may be nil.
func (st *logicalStream) wait(ctx context.Context, grown <-chan struct{}, due <-chan time.Time) {
	// The guard may have let a keepalive go further, or a streamed transaction.
	var guardMoved <-chan struct{}
	guarded := st.follower.guarded
	st.follower.guarded = 0
	if guarded != 0 || st.gate.Barrier() != nil || st.announced < min(st.pos, st.source.Log.View().End) {
		guardMoved = st.guard.Changed()
		if st.sent() > st.announced || guarded != 0 && guarded <= st.limit() {
			return
		}
	}
	st.park()
	rerouted := false
	select {
	case <-guardMoved:
	case <-grown:
	case <-due:
	case <-st.gate.Changed():
		st.pingOwed.Store(true)
	case <-st.router.Rerouted():
		rerouted = true
	case <-st.wake:
	case <-ctx.Done():
	}
	st.loan.Resume()
	if rerouted {
		st.reader = nil
	}
}

// park ends the stream's turn. It may not touch its reader until it has resumed.
func (st *logicalStream) park() {
	held := 0
	if st.reader != nil {
		held = st.reader.Held() + st.items.groups.held()
	}
	st.loan.Park(held)
}

// sent returns the position that a keepalive may report. A consumer confirms that position, so it must not pass an
// item that is still to come or to be committed, the end of the feed, or the failover guard's limit.
func (st *logicalStream) sent() protocol.LSN {
	if st.source == nil {
		return 0
	}
	return min(st.pos, st.items.groups.uncommitted(), st.source.Log.View().End, st.limit())
}

// flush writes the pending output, and then the keepalives that are owed unless a message is unfinished.
func (st *logicalStream) flush() error { return st.flushThen(func() {}) }

// flushThen is flush, and calls last before the stream takes its next turn.
func (st *logicalStream) flushThen(last func()) error {
	inMessage := st.inMessage()
	st.park()
	defer st.loan.Resume()
	defer last()
	if err := st.write(); err != nil {
		return err
	}
	st.Progress.Sent(st.pos)
	if inMessage {
		return nil
	}
	if st.pingDue() {
		st.unpinged = 0
		st.pingOwed.Store(true)
	}
	if err := st.sendStatuses(); err != nil {
		return err
	}
	return st.sendKeepalives(st.sent())
}

// write writes the pending output. The stream must be parked.
func (st *logicalStream) write() error {
	out := st.items.out
	if len(out) == 0 {
		return nil
	}
	st.items.out, st.unpinged = out[:0], st.unpinged+len(out)
	return st.Conn.Write(out)
}

// pingDue reports whether so much has been sent that a keepalive must go among the data.
func (st *logicalStream) pingDue() bool {
	return st.Timeout > 0 && float64(st.unpinged) >= slowestConsumer*st.Timeout.Seconds()
}

func (st *logicalStream) owesKeepalive() bool {
	return st.pingDue() || st.pingOwed.Load() || st.answersOwed.Load() > 0 || len(st.exchange.answers) > 0
}
