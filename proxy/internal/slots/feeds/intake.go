package feeds

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// idleDelay is the least time between two idle positions. Each costs a sync, and a
// primary that writes only to other tables sends thousands a second.
const idleDelay = 50 * time.Millisecond

// A walsender sends each message by itself, which takes half its time if they go out one by one. If the
// relay's receive buffer is full, they gather in its own instead. So a backlog is read in bursts.
const (
	receiveBuffer = 64 << 10
	burstPause    = 15 * time.Millisecond
	// A backlog brings busyMessages within a pause, of transactions that are at least backlogAge and backlogWAL old.
	busyMessages = 256
	backlogAge   = 100 * time.Millisecond
	backlogWAL   = 1 << 20
	// Within a burst the buffer is full again after refillWait, and one sync in burstSync will do.
	refillWait = time.Millisecond
	burstSync  = 10 * time.Millisecond
)

// intake is the path of changes from the socket to the log, on one goroutine.
type intake struct {
	feed     *Feed
	conn     *upstream.Conn
	stream   *upstream.Stream
	packer   *packer
	reporter *reporter
	// present is where the upstream's WAL ended when the stream began.
	present protocol.LSN
	// announced is the log's end when the set was last told of it.
	announced protocol.LSN

	// idle is the position of the last keepalive, and idleAt when one was last recorded.
	idle   protocol.LSN
	idleAt time.Time

	// messages counts those since windowBegan.
	messages    int
	windowBegan time.Time
	committedAt time.Time
}

func (in *intake) run(ctx context.Context) error {
	in.conn.NarrowIfNear(receiveBuffer)
	for {
		event, err := in.next(ctx)
		switch {
		case err != nil:
			return err
		case event.IsKeepalive:
			err = in.keepalive(event.Keepalive)
		default:
			err = in.packer.add(event.WAL)
		}
		if in.messages++; err == nil && !in.conn.Ready() && !in.refilled(ctx) {
			err, in.committedAt = in.commit(), time.Now()
			in.pace()
		}
		if err != nil {
			return err
		}
	}
}

// inBurst takes a large read to mean that a burst goes on.
func (in *intake) inBurst() bool { return in.conn.LastRead() >= receiveBuffer/4 }

// refilled reports whether a burst has brought a further message. Otherwise each receive buffer would cost a sync.
func (in *intake) refilled(ctx context.Context) bool {
	if !in.inBurst() || time.Since(in.committedAt) >= burstSync {
		return false
	}
	defer in.conn.BindReads(ctx, refillWait)()
	if _, err := in.conn.Next(); err != nil {
		return false // If the connection has failed, the next read says so.
	}
	in.conn.Unread()
	return true
}

// pace pauses after each burst of a backlog.
func (in *intake) pace() {
	if in.inBurst() {
		return
	}
	passed := time.Since(in.windowBegan)
	busy := in.messages >= busyMessages*max(1, int(passed/burstPause))
	if busy || passed >= burstPause {
		in.messages, in.windowBegan = 0, time.Now()
	}
	// Age alone will not do: a subscriber passes on its origin's commit times.
	if busy && in.packer.sent.Sub(in.packer.committed) >= backlogAge && max(in.present, in.feed.set.Spool.WAL().View().End()) > in.packer.End()+backlogWAL {
		time.Sleep(burstPause)
	}
}

// next reads an event. If none comes soon while an idle position waits, it repeats that.
func (in *intake) next(ctx context.Context) (upstream.Event, error) {
	if !in.idlePending() || in.conn.Ready() {
		return in.stream.Next()
	}
	defer in.conn.BindReads(ctx, idleDelay)()
	event, err := in.stream.Next()
	if errors.Is(err, upstream.ErrStalled) {
		return upstream.Event{IsKeepalive: true, Keepalive: protocol.Keepalive{Sent: in.idle}}, nil
	}
	return event, err
}

func (in *intake) idlePending() bool { return in.idle > in.packer.End() && !in.packer.open }

func (in *intake) keepalive(m protocol.Keepalive) error {
	in.idle = max(in.idle, m.Sent)
	if in.idlePending() && (m.ReplyRequested || time.Since(in.idleAt) >= idleDelay) {
		in.idleAt = time.Now()
		if err := in.packer.Advance(in.idle); err != nil {
			return err
		}
	}
	if !m.ReplyRequested {
		return nil
	}
	if err := in.commit(); err != nil {
		return err
	}
	in.reporter.answer()
	return nil
}

// commit is called when input has run dry. The log may have committed by itself before.
func (in *intake) commit() error {
	f := in.feed
	if in.packer.End() > f.Log().View().End {
		if err := in.packer.Commit(); err != nil {
			return err
		}
	}
	if end := f.Log().View().End; end > in.announced {
		in.announced = end
		f.set.grown.Fire()
	}
	in.reporter.acknowledge()
	// An earlier failure is over once an item gets through, or all the WAL of that time is decoded.
	if in.present != 0 && (in.idle >= in.present || in.packer.items > 0) {
		in.present = 0
		f.update(func(s *Status) { s.Failure = nil })
	}
	return f.set.Room.Full()
}
