package logical

import (
	"context"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// This file has what a feed of an opaque plugin does otherwise. Its messages tell where an item lies only at its end.

// opaqueFraming finds the items among one connection's messages.
type opaqueFraming struct {
	// dialect is nil for pgoutput.
	dialect protocol.Dialect
	// header is that of the latest item, as far as it is known.
	header protocol.ItemHeader
}

// take describes a message that is no further piece of another.
func (f *opaqueFraming) take(m protocol.XLogData) (err error) {
	if f.header.End != 0 {
		f.header = protocol.ItemHeader{}
	}
	if f.header, err = f.dialect.Describe(f.header, m.Start, m.Data); err != nil {
		return unusable("%v at %s", err, m.Start)
	}
	return nil
}

// inTransaction reports whether a transaction has begun, and has had no commit.
func (f *opaqueFraming) inTransaction() bool { return f.header.Transaction && f.header.End == 0 }

// item returns the latest item's header for the log. from is a boundary of a WAL record, from which a stream has it.
func (f *opaqueFraming) item(from protocol.LSN) feedlog.Item {
	h := f.header
	item := feedlog.Item{
		Kind: feedlog.ItemMessage, Position: h.Position, End: h.End, FirstLSN: from,
		XID: h.XID, Committed: h.Committed, Empty: h.Empty,
	}
	if h.Transaction {
		item.Kind = feedlog.ItemTransaction
	}
	return item
}

// addOpaque is add for a message that is no further piece of another.
func (p *packer) addOpaque(m protocol.XLogData) error {
	if err := p.opaque.take(m); err != nil {
		return err
	}
	p.open, p.sent, p.item = true, m.Time, p.opaque.item(p.End())
	if p.item.End != 0 {
		if p.item.Position < p.End() {
			return unusable("an item out of order, which ends at %s", p.item.End)
		}
		p.date(p.item.Position)
	}
	if !p.item.Committed.IsZero() {
		p.committed = p.item.Committed
	}
	return p.addData(len(m.Data)+m.Missing, m)
}

// compareOpaque is comparison.run, but may read any part of the first item past the overlap.
func (c *comparison) compareOpaque(ctx context.Context, dialect protocol.Dialect) (differs protocol.LSN, err error) {
	defer c.conn.BindReads(ctx, c.source.Cluster.PingInterval())()
	for framing := (opaqueFraming{dialect: dialect}); differs == 0; {
		event, err := c.next()
		switch {
		case err != nil:
			return 0, err
		case event.WAL.Continued:
			continue
		case event.IsKeepalive && event.Keepalive.Sent >= c.rest.End:
			return c.rest.Lacks(), nil
		case event.IsKeepalive:
			if event.Keepalive.ReplyRequested {
				c.report(false)
			}
			continue
		}
		if err := framing.take(event.WAL); err != nil {
			return 0, err
		}
		// A transaction commits after each of its records.
		if item := framing.item(0); item.Position >= c.rest.End || framing.inTransaction() && event.WAL.Start >= c.rest.End {
			return c.rest.Lacks(), nil
		} else if item.End != 0 {
			c.rest, differs = c.rest.Take(queue.FingerprintOf(item, event.WAL.Data))
		}
	}
	return differs, nil
}

// compareBeforehand compares the overlap of an opaque plugin's feed on a stream of its own, since that may have to read
// an item that belongs into the log. So it does with an overlap that would spoil the connection. It returns what is
// left for the feed's stream to compare, which is otherwise the whole overlap.
func (s *source) compareBeforehand(
	ctx context.Context, checked server, overlap feedback.Overlap,
) (feedback.Overlap, error) {
	if overlap.Empty() || !s.feed.Key().Plugin.Opaque() && overlap.From > s.spoilsAt {
		return overlap, nil
	}
	if err := s.compareAlone(ctx, checked, overlap, s.feed.Key().Selection); err != nil {
		return overlap, err
	}
	return feedback.Overlap{From: overlap.End, End: overlap.End}, s.awaitIdleSlot(ctx)
}

// awaitIdleSlot gives a walsender whose connection was closed the time to let go of the feed's upstream slot.
func (s *source) awaitIdleSlot(ctx context.Context) error {
	conn, err := s.dialControl(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	for began := time.Now(); ; notify.Pause(ctx, slotInterval, nil) {
		slot, err := conn.InspectLogicalSlot(s.feed.Slot)
		if err != nil || !slot.Active || time.Since(began) > slotPatience {
			return err
		}
	}
}

// isNews reports whether a notice is to replace the warning that a feed shows. A plugin may warn of each row that it
// leaves out, and its first warning stands for all. Its remarks have the class of successful completion.
func isNews(notice *protocol.Error, shown string) bool {
	return !strings.HasPrefix(string(notice.Code), "00") && (shown == "" || awaitsStandby(shown))
}
