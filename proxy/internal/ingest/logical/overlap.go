package logical

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// overlap returns what an upstream slot at confirmed must send again, to show that its server has the feed's history.
func (s *source) overlap(ctx context.Context, confirmed protocol.LSN) (feedback.Overlap, error) {
	log := s.feed.Log()
	end := log.View().End
	tail, err := s.feed.Tail(ctx, log, confirmed, end)
	return feedback.NewOverlap(tail, confirmed, end), err
}

// comparison reads an overlap from the beginning of a stream. It stores and acknowledges nothing.
type comparison struct {
	source *source
	conn   *upstream.Conn
	stream *upstream.Stream
	// rest is what has not arrived yet.
	rest   feedback.Overlap
	stager *stager
	// packer, if set, is given the definitions, which the upstream will not send again on this connection.
	packer *packer
	// hasCommit is a witness of the server.
	hasCommit func(feedback.Fingerprint) bool

	inItem bool
	// late is the position of a late PREPARE that the overlap has had, or zero.
	late protocol.LSN
	// differs is the position at which the upstream's history differs from the feed's, once that is found.
	differs protocol.LSN
}

// run returns the position at which the upstream's history differs from the feed's, or zero.
// It leaves the first message past the overlap unread.
func (c *comparison) run(ctx context.Context) (differs protocol.LSN, err error) {
	if c.rest.Empty() {
		return 0, nil
	}
	if dialect := c.source.feed.Key().Dialect(); dialect != nil {
		return c.compareOpaque(ctx, dialect)
	}
	defer c.conn.BindReads(ctx, c.source.Cluster.PingInterval())()
	for c.differs == 0 {
		event, err := c.next()
		switch {
		case err != nil:
			return 0, err
		case !c.inItem && c.stager.current == nil && c.isPast(event):
			c.conn.Unread()
			c.passTo(c.rest.End)
			return c.rest.Lacks(), nil
		case event.Keepalive.ReplyRequested:
			c.report(false)
		case !event.IsKeepalive:
			if err := c.stager.take(event.WAL, c); err != nil {
				return 0, err
			}
		}
	}
	return c.differs, nil
}

// isPast reports whether an event between items lies past the overlap. A late PREPARE does not tell where its item
// lies. If no item is due and it lies within the overlap all the same, the packer refuses it.
func (c *comparison) isPast(event upstream.Event) bool {
	if t, err := protocol.ParseTwoPhase(event.WAL.Data); err == nil && !event.IsKeepalive && !event.WAL.Continued {
		return t.Position >= c.rest.End || t.Position < c.rest.From && c.rest.Lacks() == 0
	}
	return positionOf(event) >= c.rest.End
}

// positionOf returns the position before which an event between items shows that all have been sent, or zero.
func positionOf(event upstream.Event) protocol.LSN {
	if event.IsKeepalive || event.WAL.Continued {
		return event.Keepalive.Sent
	}
	if control, err := protocol.ParseStreamControl(event.WAL.Data); err == nil {
		return cmp.Or(control.Position, event.WAL.Start)
	}
	out, _ := protocol.ParseOutput(event.WAL.Data) // A wrong message is refused when it is taken in.
	return out.Position
}

func (c *comparison) whole(m protocol.XLogData) error {
	if m.Continued {
		return nil
	}
	out, err := protocol.ParseOutput(m.Data)
	switch {
	case err != nil:
		return unusable("%v at %s", err, m.Start)
	case out.Kind.TwoPhase():
		return c.twoPhase(m)
	case out.Position != 0:
		c.inItem = true
		c.take(queue.Fingerprint(out.Position, m.Data), m.Start)
	case c.packer != nil && (out.Kind == protocol.OutType || out.Kind == protocol.OutRelation):
		c.packer.learn(out, m.Data)
	}
	c.inItem = c.inItem && out.End == 0
	return nil
}

// twoPhase compares an item of a prepared transaction at its last message. That of a late PREPARE is the commit.
func (c *comparison) twoPhase(m protocol.XLogData) error {
	t, err := protocol.ParseTwoPhase(m.Data)
	if err != nil {
		return unusable("%v at %s", err, m.Start)
	}
	if t.Position < c.rest.From {
		c.late = t.Position
	}
	c.inItem = t.Kind == protocol.OutBeginPrepare || t.Position < c.rest.From
	if !c.inItem {
		c.rest, c.differs = c.rest.Take(
			queue.FingerprintOf(feedlog.Item{Position: t.Position, XID: t.XID, Committed: t.Time}, nil))
	}
	return nil
}

func (c *comparison) relearn(d definition) {
	if c.packer != nil {
		c.packer.relearn(d)
	}
}

// next reads an event. It asks a silent upstream how far it has come, since that may have nothing to send for long.
func (c *comparison) next() (upstream.Event, error) {
	var silentSince time.Time
	for {
		event, err := c.stream.Next()
		if !errors.Is(err, upstream.ErrStalled) {
			return event, err
		}
		if silentSince.IsZero() {
			silentSince = time.Now()
		} else if time.Since(silentSince) >= c.source.silence() {
			return event, err
		}
		c.report(true)
	}
}

// report claims no position. A failed write closes the connection, which the next read notices.
func (c *comparison) report(askForReply bool) {
	_ = c.conn.Write(protocol.StandbyStatus{ReplyRequested: askForReply}.Append(nil, time.Now()))
}
