package feeds

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// copyPing is the silence after which a mirror asks for a reply. After as much again it gives up.
const copyPing = 5 * time.Second

// Copy appends another relay's stream of a feed to a mirror's log, with the times at which
// that received the items, and reports what is durable. It returns when the stream fails.
func Copy(ctx context.Context, conn *upstream.Conn, stream *upstream.Stream, log *spool.FeedLog) (err error) {
	if err := log.CheckEnd(); err != nil {
		return err
	}
	defer conn.BindReads(ctx, copyPing)()
	p := newPacker(log.Writer())
	defer func() { err = cmp.Or(p.Close(), err) }()
	for reported, asked, pinged := protocol.LSN(0), false, false; ; {
		if !conn.Ready() && p.End() > log.View().End {
			if err := p.Commit(); err != nil {
				return err
			}
		}
		if end := log.View().End; end > reported || asked || pinged {
			status := protocol.StandbyStatus{Write: end, Flush: end, ReplyRequested: pinged}
			if err := conn.Write(status.Append(nil, time.Now())); err != nil {
				return err
			}
			reported = end
		}
		event, err := stream.Next()
		if pinged = errors.Is(err, upstream.ErrStalled) && !pinged; pinged {
			continue
		}
		switch asked = event.Keepalive.ReplyRequested; {
		case err != nil:
		case !event.IsKeepalive:
			if !p.open {
				p.Stamp(event.WAL.Time)
			}
			err = p.add(event.WAL)
		case !p.open && event.Keepalive.Sent > p.End():
			p.Stamp(time.Time{})
			err = p.Advance(event.Keepalive.Sent)
		}
		if err != nil {
			return err
		}
	}
}
