package sender

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

// backfill fetches WAL from before the spool's start. It uses no slot, and fetches in
// bursts that end before the consumer gets a byte: a walsender that waited for a slow
// consumer would block the upstream's shutdown.
type backfill struct {
	conn *upstream.Conn
	buf  []byte
	// unsent is the part of buf from the stream's position on.
	unsent []byte
}

// sendFromUpstream sends one message of WAL from before limit.
func (st *physicalStream) sendFromUpstream(ctx context.Context, view *wal.View, limit protocol.LSN) error {
	if st.backfill == nil {
		acquired := st.backfills.TryAcquire(1)
		if !acquired {
			return protocol.Errorf(protocol.TooManyConnections, "too many consumers need WAL from before the spool's start").
				WithHint("The relay fetches it for %d at a time. Try again.", st.budget.Backfills())
		}
		st.backfill = &backfill{}
	}
	b := st.backfill
	if len(b.unsent) == 0 {
		// A restored server has the spool's timelines, and may have other WAL before the spool's start.
		if cause := st.upstream().DeadEnd; cause != nil && cause.Code != protocol.UndefinedFile {
			return st.removed(view).
				WithDetail("The spool starts at %s, and the relay is halted: %s.", view.Start(), cause.Message)
		}
		first := b.conn == nil
		err := b.fetch(ctx, st.Dialer, view, st.pos, limit)
		if protocol.CodeOf(err) == protocol.UndefinedFile {
			return st.removed(view).WithDetail("The spool starts at %s, and the upstream no longer has it either.", view.Start())
		}
		if err != nil {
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

func (st *physicalStream) endBackfill() {
	if b := st.backfill; b != nil {
		if b.conn != nil {
			b.conn.Close()
		}
		st.backfill = nil
		st.backfills.Release(1)
	}
}

// fetch fills unsent with at least one byte of [pos, limit).
func (b *backfill) fetch(
	ctx context.Context, dialer *upstream.Dialer, view *wal.View, pos, limit protocol.LSN,
) (err error) {
	if b.conn == nil {
		if b.conn, err = dialer.Dial(ctx, upstream.ForBackfill); err != nil {
			return err
		}
	}
	b.buf, err = b.conn.FetchWAL(b.buf, view, pos, limit)
	b.unsent = b.buf
	return err
}
