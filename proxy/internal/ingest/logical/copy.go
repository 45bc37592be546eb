package logical

import (
	"cmp"
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// A mirror asks the first relay for a reply every copyPing, and gives up after copySilence without a word.
const copyPing, copySilence = 4 * time.Second, 10 * time.Second

// Copy appends another relay's stream of a feed to a mirror's log, with the times at which
// that relay received the items, and reports what is durable. It returns when the stream fails.
func Copy(
	ctx context.Context, conn *upstream.Conn, stream *upstream.Stream, log *feedlog.Log, selection protocol.Selection,
) error {
	if err := log.CheckEnd(); err != nil {
		return err
	}
	conn.Divide(log.BufferSize(), selection.Plugin.Divisible())
	c := &copier{stream: stream, log: log, packer: newPacker(log.Writer())}
	c.packer.opaque.dialect = selection.Dialect()
	reporter := ingest.NewReporter(conn, c, copyPing)
	err := ingest.Stream{Conn: conn, Sink: c, Reporter: reporter, Silence: copySilence}.Receive(ctx)
	return cmp.Or(c.packer.Close(), err)
}

// copier is the ingest.Sink and the ingest.Claims of a mirror's copy of a feed, on which nothing has a claim.
type copier struct {
	stream *upstream.Stream
	log    *feedlog.Log
	packer *packer
}

func (c *copier) Next(context.Context) (upstream.Event, error) { return c.stream.Next() }

func (c *copier) Data(m protocol.XLogData) error {
	if !c.packer.open {
		c.packer.Stamp(m.Time)
	}
	return c.packer.add(m)
}

func (c *copier) Keepalive(m protocol.Keepalive) error {
	if c.packer.open || m.Sent <= c.packer.End() {
		return nil
	}
	c.packer.Stamp(time.Time{})
	return c.packer.Advance(m.Sent)
}

func (c *copier) Dry(context.Context) error {
	if c.packer.End() <= c.Durable() {
		return nil
	}
	return c.packer.Commit()
}

func (c *copier) Durable() protocol.LSN { return c.log.View().End }

func (c *copier) Read() (feedback.Summary, ingest.Changes) {
	return feedback.Summary{}, ingest.Changes{}
}

func (c *copier) Status(feedback.Summary, bool) protocol.StandbyStatus {
	end := c.Durable()
	return protocol.StandbyStatus{Write: end, Flush: end}
}
