package logical

import (
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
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
	rest feedback.Overlap
	// define is given the Type and Relation messages, which the upstream will not send again on this connection.
	define func(protocol.Output, []byte)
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
	for inItem := false; differs == 0; {
		event, err := c.next()
		if err != nil {
			return 0, err
		}
		if event.WAL.Continued {
			continue
		}
		var out protocol.Output
		if !event.IsKeepalive {
			if out, err = protocol.ParseOutput(event.WAL.Data); err != nil {
				return 0, unusable("%v at %s", err, event.WAL.Start)
			}
		}
		switch {
		case !inItem && max(event.Keepalive.Sent, out.Position) >= c.rest.End:
			c.conn.Unread()
			return c.rest.Lacks(), nil
		case event.Keepalive.ReplyRequested:
			c.report(false)
		case out.Position != 0:
			inItem = true
			c.rest, differs = c.rest.Take(queue.Fingerprint(out.Position, event.WAL.Data))
		case out.Kind == protocol.OutType, out.Kind == protocol.OutRelation:
			c.define(out, event.WAL.Data)
		}
		inItem = inItem && out.End == 0
	}
	return differs, nil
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
