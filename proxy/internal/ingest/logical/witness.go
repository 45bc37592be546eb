package logical

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/protocol/walrec"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// What PostgreSQL sends of a transaction that was open while its publication changed depends on what the walsender has
// decoded before. So an overlap can lack a transaction, or have a further one, although the server has the feed's
// history. This file tells those from a fork, by the server's WAL.

// witnessPatience is how long a server may take to send a commit's record.
const witnessPatience = 10 * time.Second

// take compares the next item, whose first message has that LSN.
func (c *comparison) take(item feedback.Fingerprint, first protocol.LSN) {
	c.passTo(item.Position)
	if !c.rest.MayHaveOmitted(item, first) || !c.hasCommit(item) {
		c.rest, c.differs = c.rest.Take(item)
	}
}

// passTo takes a transaction that has not come before a position as having come, if the server has committed it.
func (c *comparison) passTo(pos protocol.LSN) {
	if due, overdue := c.rest.Overdue(pos); overdue && c.hasCommit(due) {
		c.rest, _ = c.rest.Take(due)
	}
}

// witness returns a function that reports whether a server's WAL has a transaction's commit, at that position and time.
// The commit of a prepared transaction does not count, since such a one outlasts a restore.
func (s *source) witness(ctx context.Context, checked server) func(feedback.Fingerprint) bool {
	return func(item feedback.Fingerprint) bool {
		record, major, err := s.fetchRecord(ctx, checked, item.Position)
		if err != nil {
			s.log.Debug("could not read a commit's record on the upstream", zap.Error(err))
			return false
		}
		outcome, _ := record.Event(major).(walrec.Outcome)
		return outcome.Committed && record.XID == item.XID && outcome.Time.UnixMicro() == item.Committed
	}
}

// fetchRecord returns the WAL record that begins at pos on a server, and that server's version.
func (s *source) fetchRecord(
	ctx context.Context, checked server, pos protocol.LSN,
) (_ walrec.Record, major int, err error) {
	layout, err := s.layoutOf(checked)
	if err != nil {
		return walrec.Record{}, 0, err
	}
	ctx, cancel := context.WithTimeout(ctx, witnessPatience)
	defer cancel()
	conn, flushed, err := s.dialChecked(ctx, checked)
	if err != nil {
		return walrec.Record{}, 0, err
	}
	defer conn.Close()
	stream, err := conn.Start("", pos, upstream.TimelineFor(s.feed.Record().History, layout.SegmentSize, pos))
	if err != nil {
		return walrec.Record{}, 0, err
	}
	read := func(from protocol.LSN) ([]byte, error) {
		for from < flushed {
			event, err := stream.Next()
			if err != nil {
				return nil, err
			}
			if m := event.WAL; m.Start <= from && from < m.End() {
				return m.Data[from-m.Start:], nil
			}
		}
		return nil, walrec.ErrEnd
	}
	record, err := walrec.NewReader(layout, read, pos).Next()
	return record, conn.MajorVersion(), err
}
