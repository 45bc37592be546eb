package sender

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/protocol"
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

// Source is the feed that a logical stream reads, for the items before Until.
type Source struct {
	Log   *spool.FeedLog
	Until protocol.LSN
	// Has is the feed's key, and Wants the consumer's. If they differ in their
	// publications, only changes to the Published tables are sent.
	Has, Wants spool.FeedKey
	Published  protocol.Published
	// Failure is what the consumer gets once it has all that the log has.
	Failure *protocol.Error
}

// Router says which feed a slot is served from.
type Router interface {
	Source(pos protocol.LSN) (Source, error)
	// Rerouted has a value whenever Source may have changed.
	Rerouted() <-chan struct{}
}

// logicalStream is the writing side of one logical START_REPLICATION.
type logicalStream struct {
	*link
	router Router
	source Source
	// reader is nil when the source must be looked up.
	reader *spool.FeedReader
	items  itemWriter

	// pos is where the items that are yet to be sent, whole or in part, begin.
	pos protocol.LSN
	// announced is the position in the last keepalive, and unpinged the bytes since the last ping.
	announced protocol.LSN
	unpinged  int
}

// StreamLogical sends the items from pos on until the consumer ends the stream, and
// returns the messages that complete the command. If ctx ends it returns the cause.
func (s *Sender) StreamLogical(ctx context.Context, consumer Consumer, router Router, pos protocol.LSN) (reply []byte, err error) {
	st := &logicalStream{link: newLink(consumer), router: router, pos: pos, items: newItemWriter()}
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
	for read := 0; read < writeSize; {
		entry, found, err := st.reader.Next(view)
		// The log may be trimmed past what this stream was only skipping.
		if errors.Is(err, spool.ErrMissing) && st.reader.Reached() < st.source.Log.View().Start && st.items.skipOnly() {
			st.reader = nil
			return nil
		}
		if err != nil {
			return err
		}
		if !found {
			return st.caughtUp(ctx, view)
		}
		if read += len(entry.Data); !st.items.open {
			if begun, err := st.begin(entry); !begun {
				return err
			}
		}
		end, err := st.items.add(entry)
		if err != nil {
			return err
		}
		st.pos = max(st.pos, end)
	}
	return st.flush()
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
	st.reader, err = st.source.Log.Reader(st.pos)
	return err
}

// begin opens the item that starts with entry, unless that belongs to the next source.
func (st *logicalStream) begin(entry spool.Entry) (begun bool, err error) {
	first, err := protocol.ParseOutput(entry.Data)
	switch {
	case err != nil:
		return false, err
	case first.Position == 0:
		return false, errors.New("an item in a feed's log has no beginning")
	case first.Position >= st.source.Until:
		st.pos, st.reader = max(st.pos, st.source.Until), nil
		return false, nil
	}
	st.items.begin(first, st.reader.Peek(), first.Position < st.pos)
	return true, nil
}

func (st *logicalStream) caughtUp(ctx context.Context, view *spool.FeedView) error {
	if st.pos = max(st.pos, min(st.reader.Reached(), st.source.Until)); st.pos >= st.source.Until {
		return nil
	}
	// This is how a consumer's position moves while there is nothing for it.
	if sent := st.sent(); sent > st.announced {
		st.announced, st.items.out = sent, protocol.Keepalive{Sent: sent}.Append(st.items.out, st.items.now)
	}
	if err := st.flush(); err != nil {
		return err
	}
	if st.source.Failure != nil {
		failure := *st.source.Failure
		failure.Fatal = false
		return &failure
	}
	select {
	case <-view.Changed():
	case <-st.router.Rerouted():
		st.reader = nil
	case <-st.wake:
	case <-ctx.Done():
	}
	return nil
}

// sent is what a keepalive may say. A consumer confirms that, so it must pass no item
// that is still to come, nor what the relay has.
func (st *logicalStream) sent() protocol.LSN {
	if st.source.Log == nil {
		return 0
	}
	return min(st.pos, st.source.Log.View().End)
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
