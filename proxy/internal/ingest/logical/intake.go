package logical

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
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

// intake is the path of changes from the socket to the log. It is an ingest.Sink.
type intake struct {
	feed   *feeds.Feed
	wal    *wal.Log
	conn   *upstream.Conn
	stream *upstream.Stream
	packer *packer
	stager *stager
	// present is where the upstream's WAL ended when the stream began.
	present protocol.LSN
	// awaited is Options.Awaited. Then no idle position is put off, since a commit to another table may wait for it.
	awaited func() bool
	// spoiledBy is the source's.
	spoiledBy func(ctx context.Context, prepared, item protocol.LSN) bool
	// pausing asks for the stream to end between two transactions.
	pausing atomic.Bool
	// working says that the stream has got anywhere, and caughtUp what the feed's status was last told.
	working, caughtUp bool
	// warned says that the upstream may have sent a warning since the stream last went on.
	warned bool
	// announced is the log's end when the set was last told of it.
	announced protocol.LSN

	// idle is the position of the last keepalive, and idleAt when one was last recorded.
	idle   protocol.LSN
	idleAt time.Time

	// messages counts those since windowBegan.
	messages    int
	windowBegan time.Time
	committedAt time.Time
	// paceDue says that a commit has come since the last read, and has been acknowledged.
	paceDue bool
}

func (in *intake) Data(m protocol.XLogData) error {
	if err := in.checkStageRoom(); err != nil {
		return err
	}
	in.noteProgress()
	return in.stager.take(m, in)
}

func (in *intake) whole(m protocol.XLogData) error {
	if err := in.checkItemRoom(); err != nil {
		return err
	}
	return in.packer.add(m)
}

func (in *intake) relearn(d definition) { in.packer.relearn(d) }

// noteProgress withdraws a warning that the stream waits for a standby.
func (in *intake) noteProgress() {
	if !in.warned {
		return
	}
	in.warned = false
	in.feed.Update(func(s *feeds.Status) {
		if awaitsStandby(s.Warning) {
			s.Warning = ""
		}
	})
}

func (in *intake) Durable() protocol.LSN { return in.feed.Log().View().End }

func (in *intake) Dry(ctx context.Context) error {
	more := in.refilled(ctx)
	if more {
		return nil
	}
	err := in.commit()
	in.committedAt, in.paceDue = time.Now(), true
	return err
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
	old := in.packer.sent.Sub(in.packer.committed) >= backlogAge
	if busy && old && max(in.present, in.wal.View().End()) > in.packer.End()+backlogWAL {
		time.Sleep(burstPause)
	}
}

// Next reads an event. If none comes soon while an idle position waits, it repeats the keepalive that had it.
func (in *intake) Next(ctx context.Context) (upstream.Event, error) {
	if item := &in.packer.item; item.Prepared != 0 && !in.packer.open {
		prepared := item.Prepared
		item.Prepared = 0 // The log has the item.
		if in.spoiledBy(ctx, prepared, item.Position) {
			return upstream.Event{}, cmp.Or(in.commit(), errSpoiled)
		}
	}
	if !in.packer.open && in.feed.Waits() {
		return upstream.Event{}, errParked
	}
	if in.pausing.Load() && !in.packer.open {
		return upstream.Event{}, cmp.Or(in.commit(), errPaused)
	}
	if in.paceDue {
		in.paceDue = false
		in.pace()
	}
	in.messages++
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

func (in *intake) Keepalive(m protocol.Keepalive) error {
	if m.Sent > max(in.idle, in.packer.End()) {
		in.noteProgress()
	}
	in.idle = max(in.idle, m.Sent)
	if in.idlePending() && (m.ReplyRequested || time.Since(in.idleAt) >= idleDelay || in.awaited()) {
		in.idleAt = time.Now()
		if err := in.packer.reach(in.idle); err != nil {
			return err
		}
	}
	if !m.ReplyRequested {
		return nil
	}
	return in.commit()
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
		f.Grew()
	}
	// An earlier failure is over once an item gets through, or all the WAL of that time is decoded.
	if !in.working && (in.idle >= in.present || in.packer.items > 0) {
		in.working = true
		f.Update(func(s *feeds.Status) { s.Failure = nil })
	}
	reached := max(in.idle, in.packer.End())
	if caughtUp := reached >= in.present && reached+backlogWAL >= in.wal.View().End(); caughtUp != in.caughtUp {
		in.caughtUp = caughtUp
		f.Update(func(s *feeds.Status) { s.CaughtUp = caughtUp })
	}
	return nil
}
