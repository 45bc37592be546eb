package logical

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// errPaused ends a stream so that its slot can be moved. The next stream begins at once.
var errPaused = errors.New("the stream has paused")

const (
	// withheldInterval is how often a stream looks whether its slot lags because it abstains.
	withheldInterval = time.Second
	// A walsender that has been told to go has let go of its slot within slotPatience.
	slotPatience = 5 * time.Second
	slotInterval = 10 * time.Millisecond
)

// slotMover moves the upstream slot of a feed whose stream abstains. Mostly it has the stream acknowledge a position
// before which no commit waits. If that position stands still, it ends the stream and advances the slot by SQL.
type slotMover struct {
	*source
	in         *intake
	abstention *ingest.Abstention
	reporter   *ingest.Reporter

	// conn is set once the stream has been asked to pause, so that the slot can be advanced to the position to.
	conn *upstream.Conn
	to   protocol.LSN
}

// run runs beside the stream. ctx outlasts the stream, and streaming does not.
func (m *slotMover) run(ctx, streaming context.Context) {
	defer m.warn(nil)
	began, movedAt := time.Now(), time.Now()
	for m.conn == nil && notify.Pause(streaming, withheldInterval, nil) {
		withheld := m.abstention.Withheld()
		if withheld.Wanted <= withheld.Moved {
			movedAt = time.Now()
			m.warn(nil)
			continue
		}
		settled, err := m.settled.position(streaming, m.in.conn.RemoteAddr().String(), began, m.dialControl)
		switch to := m.feed.Log().Floor(min(settled, withheld.Wanted)); {
		case streaming.Err() != nil:
		case err != nil:
			m.warn(err)
		case to > withheld.Moved:
			m.reporter.Interject(protocol.StandbyStatus{Flush: to})
			m.abstention.NoteMoved(to)
			movedAt = time.Now()
			m.warn(nil)
		case withheld.Stuck(time.Since(movedAt), m.lastPause):
			movedAt = time.Now()
			m.warn(m.pause(ctx, streaming, withheld.Wanted))
		}
	}
}

// warn shows in the feed's status why its slot cannot be moved, and logs that if it is news.
func (m *slotMover) warn(failure error) {
	var problem *protocol.Error
	if failure != nil {
		problem = protocol.Describe(failure)
	}
	before := m.feed.Update(func(status *feeds.Status) { status.Unmoved = problem })
	if problem != nil && before.Unmoved == nil {
		m.log.Warn("could not move a feed's upstream slot, which holds WAL meanwhile", zap.Error(failure))
	}
}

// pause asks the stream to end, so that finish can advance the slot to a position.
func (m *slotMover) pause(ctx, streaming context.Context, to protocol.LSN) error {
	conn, err := m.dialControl(ctx)
	if err != nil {
		return err
	}
	// A stream that still answers shows that the new connection has reached the server whose history was checked.
	select {
	case <-m.reporter.Ping():
	case <-streaming.Done():
	}
	if notify.Fired(streaming.Done()) || conn.RemoteAddr().String() != m.in.conn.RemoteAddr().String() {
		conn.Close()
		return nil
	}
	m.conn, m.to = conn, to
	m.in.pausing.Store(true)
	m.reporter.Ping() // Its answer wakes a stream that is idle.
	return nil
}

// finish comes after the stream has ended with that cause. It advances the slot if the stream has paused for that.
func (m *slotMover) finish(ctx context.Context, cause error) {
	if m.conn == nil {
		return
	}
	defer m.conn.Close()
	if !errors.Is(cause, errPaused) {
		return
	}
	m.in.conn.Close()
	for began := time.Now(); ; {
		_, err := m.conn.AdvanceLogicalSlot(ctx, m.feed.Slot, m.to)
		m.lastPause = time.Since(began)
		if protocol.CodeOf(err) != protocol.ObjectInUse || m.lastPause > slotPatience {
			m.warn(err)
			return
		}
		notify.Pause(ctx, slotInterval, nil)
	}
}
