package sender

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	// maxBackfills bounds the upstream's connections, and the memory, that backfills take.
	maxBackfills = 8
	// A burst asks the upstream to stop at burstSize, and keeps what is already on its
	// way up to burstLimit.
	burstSize  = 4 << 20
	burstLimit = 8 << 20
)

// backfill fetches WAL from before the spool's start. It uses no slot, and fetches in
// bursts that end before the consumer gets a byte: a walsender that waited for a slow
// consumer would block the upstream's shutdown.
type backfill struct {
	conn *upstream.Conn
	buf  []byte
	// unsent is the end of buf, from the stream's position on.
	unsent []byte
}

// sendFromUpstream sends one message of WAL from before limit.
func (st *stream) sendFromUpstream(ctx context.Context, view *spool.View, limit protocol.LSN) error {
	if st.backfill == nil {
		if !st.backfills.TryAcquire(1) {
			return protocol.Errorf(protocol.TooManyConnections, "too many consumers need WAL from before the spool's start").
				WithHint("The relay fetches it for %d at a time. Try again.", maxBackfills)
		}
		st.backfill = &backfill{}
	}
	b := st.backfill
	if len(b.unsent) == 0 {
		first := b.conn == nil
		if err := b.fetch(ctx, st.Dialer, view, st.pos, limit); protocol.CodeOf(err) == protocol.UndefinedFile {
			return st.removed(view).WithDetail("The spool starts at %s, and the upstream no longer has it either.", view.Start())
		} else if err != nil {
			return protocol.Errorf(protocol.UndefinedFile, "requested WAL segment %s is not in the spool",
				view.SegmentSize().FileName(st.timeline.ID, st.pos)).
				WithDetail("The spool starts at %s, and fetching from the upstream failed: %v.", view.Start(), err)
		}
		if first {
			st.Log.Info("fetching WAL from the upstream until the consumer reaches the spool",
				zap.Stringer("lsn", st.pos), zap.Stringer("spool_start", view.Start()))
		}
	}
	n := protocol.CutWAL(st.pos, int(min(uint64(len(b.unsent)), limit.Since(st.pos))))
	data := b.unsent[:n]
	b.unsent = b.unsent[n:]
	return st.send(data, view.End())
}

func (st *stream) endBackfill() {
	if b := st.backfill; b != nil {
		if b.conn != nil {
			b.conn.Close()
		}
		st.backfill = nil
		st.backfills.Release(1)
	}
}

// fetch fills unsent with at least one byte of [pos, limit).
func (b *backfill) fetch(ctx context.Context, dialer *upstream.Dialer, view *spool.View, pos, limit protocol.LSN) (err error) {
	if b.conn == nil {
		if b.conn, err = dialer.Dial(ctx, upstream.ForBackfill); err != nil {
			return err
		}
	}
	if err := b.conn.Verify(view.SystemID(), view.History(), limit); err != nil {
		return err
	}
	stream, err := b.conn.Start("", pos, upstream.TimelineFor(view.History(), view.SegmentSize(), pos))
	if err != nil {
		return err
	}
	if b.buf, err = readBurst(stream, b.buf[:0], pos, min(limit.Since(pos), burstLimit)); err != nil {
		return err
	}
	if b.unsent = b.buf; len(b.buf) == 0 {
		return fmt.Errorf("it sent nothing at %s", pos)
	}
	return stream.Finish()
}

// readBurst appends whole messages, of which the last may be cut at most bytes.
func readBurst(stream *upstream.Stream, buf []byte, pos protocol.LSN, most uint64) ([]byte, error) {
	for full := false; ; {
		event, err := stream.Next()
		if errors.Is(err, upstream.ErrStreamEnd) {
			return buf, nil
		}
		if err != nil {
			return buf, err
		}
		if event.IsKeepalive || full {
			continue
		}
		if event.WAL.Start != pos+protocol.LSN(len(buf)) {
			return buf, fmt.Errorf("it sent WAL at %s out of order", event.WAL.Start)
		}
		room := most - uint64(len(buf))
		if full = uint64(len(event.WAL.Data)) >= room; !full || most < burstLimit {
			buf = append(buf, event.WAL.Data[:min(uint64(len(event.WAL.Data)), room)]...)
		}
		if full || len(buf) >= burstSize {
			if err := stream.Stop(); err != nil {
				return buf, err
			}
		}
	}
}
