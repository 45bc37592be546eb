// Package sender streams WAL or a feed from the spool to one consumer, as
// PostgreSQL's walsender does.
//
// Each stream has two goroutines. One only writes and the other only reads, so a
// consumer that has stopped reading still times out. Streams share nothing but the
// spool, and hold none of its files while they write.
package sender

import (
	"context"
	"strconv"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/guard"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/wire"
	"github.com/walrelay/walrelay/spool"
)

// Sender is what all streams have in common.
type Sender struct {
	wal       *spool.WAL
	upstream  func() receiver.Status
	backfills *semaphore.Weighted
	guard     *guard.Guard
}

// New returns a sender for a log, which that receiver fills.
func New(wal *spool.WAL, upstream func() receiver.Status, guard *guard.Guard) *Sender {
	return &Sender{guard: guard, wal: wal, upstream: upstream, backfills: semaphore.NewWeighted(maxBackfills)}
}

// Progress is told how a stream goes.
type Progress interface {
	Sent(pos protocol.LSN)
	Report(status protocol.StandbyStatus) error
	ReportHorizon(horizon protocol.Horizon) error
}

// Consumer is the other end of a stream.
type Consumer struct {
	Conn *wire.Conn
	// Dialer logs in as the consumer, for WAL that the spool does not have.
	Dialer   *upstream.Dialer
	Progress Progress
	// Timeout is how long it may stay silent; zero is for ever.
	Timeout time.Duration
	Log     *zap.Logger
}

// Resolve fills in the command's timeline, and checks that the start is on it.
func (s *Sender) Resolve(command protocol.StartPhysical) (protocol.StartPhysical, error) {
	view := s.wal.View()
	if command.Timeline == 0 {
		command.Timeline = view.Timeline()
	}
	_, next, found := view.History().Find(command.Timeline)
	switch {
	case !found:
		return command, notInHistory(command.Timeline)
	case command.Start > next.Begin:
		return command, protocol.Errorf(protocol.InternalError,
			"requested starting point %s on timeline %d is not in this server's history", command.Start, command.Timeline).
			WithDetail("This server's history forked from timeline %d at %s.", command.Timeline, next.Begin)
	}
	return command, nil
}

func notInHistory(timeline protocol.TimelineID) error {
	return protocol.Errorf(protocol.InternalError, "requested timeline %d is not in this server's history", timeline)
}

// Stream runs a resolved START_REPLICATION until either side ends it, and returns
// the messages that complete the command. If ctx ends it returns the cause.
func (s *Sender) Stream(ctx context.Context, consumer Consumer, command protocol.StartPhysical) (reply []byte, err error) {
	timeline, next, found := s.wal.View().History().Find(command.Timeline)
	if !found {
		return nil, notInHistory(command.Timeline)
	}
	if command.Start != next.Begin {
		st := &stream{Sender: s, link: newLink(consumer), timeline: timeline, pos: command.Start}
		if err := st.run(ctx, st.sendTimeline); err != nil {
			return nil, err
		}
		_, next, _ = s.wal.View().History().Find(command.Timeline)
	}
	if next.ID != 0 {
		reply = protocol.AppendRow(reply,
			protocol.NewField("next_tli", protocol.Int8, strconv.FormatUint(uint64(next.ID), 10)),
			protocol.NewField("next_tli_startpos", protocol.Text, next.Begin.String()))
	}
	return protocol.AppendComplete(protocol.AppendComplete(reply, "START_STREAMING"), "START_REPLICATION"), nil
}
