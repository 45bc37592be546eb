package recovery

import (
	"context"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

// sourceLog is a wal.Source as an upstream.Log.
type sourceLog struct{ source wal.Source }

func (l sourceLog) SystemID() protocol.SystemID       { return l.source.SystemID }
func (l sourceLog) History() protocol.History         { return l.source.History }
func (l sourceLog) SegmentSize() protocol.SegmentSize { return l.source.SegmentSize }

// surveyWAL finds where the spool is to begin: as far back as a physical slot may need, and the upstream still has. No
// slot may keep that WAL, since the lost relay acknowledged what it had spooled. But it stays until a checkpoint.
func (r *Recovery) surveyWAL(ctx context.Context) error {
	conn, err := r.dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	size, err := conn.Show("wal_segment_size")
	if err != nil {
		return err
	}
	if r.source, err = physical.Describe(conn, identity, size); err != nil {
		return err
	}
	segment, wanted := protocol.LSN(r.source.SegmentSize), r.remains.End
	if own := r.left[r.dialer.Name()]; own.Position != 0 {
		wanted = min(wanted, own.Position)
	}
	for _, entry := range r.ledger.Entries {
		if entry.Database == "" && (entry.From != 0 || entry.Named) && entry.Name != r.promoted {
			// A standby that restarts goes back a segment.
			wanted = min(wanted, max(r.remains.Confirmed(entry), 2*segment)-segment)
		}
	}
	r.begin, err = r.oldestSegment(ctx, wanted)
	return err
}

// oldestSegment returns the start of the first segment that the upstream has, from that of a position on.
func (r *Recovery) oldestSegment(ctx context.Context, from protocol.LSN) (protocol.LSN, error) {
	size := r.source.SegmentSize
	low, high := size.Floor(from), size.Floor(r.remains.End)
	for next := low; low < high; next = size.Floor(low + (high-low)/2) {
		switch err := r.fetchByte(ctx, next); {
		case err == nil:
			high = next
		case protocol.CodeOf(err) == protocol.UndefinedFile:
			low = size.Next(next)
		default:
			return 0, err
		}
	}
	return high, nil
}

func (r *Recovery) fetchByte(ctx context.Context, pos protocol.LSN) error {
	conn, err := r.dialer.Dial(ctx, upstream.ForBackfill)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.FetchWAL(nil, sourceLog{r.source}, pos, pos+1)
	return err
}

// holdWAL has the relay's slot for WAL keep all from the spool's beginning on. Then it drops the leftovers that are no
// feed's: those of parked physical slots, of the archive and of the pair. A fence gives way to the new relay's.
func (r *Recovery) holdWAL(ctx context.Context) error {
	dial := r.dialForSQL
	if r.settings.Upstream.Physical {
		dial = func(ctx context.Context) (*upstream.Conn, error) { return r.dialer.Dial(ctx, upstream.ForControl) }
	}
	conn, err := dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer conn.Anchor()()
	if r.settings.Upstream.Physical {
		if err := r.moveOwnSlot(ctx, conn); err != nil {
			return err
		}
	}
	for name := range r.left {
		if _, ofFeed := r.dialer.FeedOf(name); ofFeed || name == r.dialer.Name() && r.settings.Upstream.Physical {
			continue
		}
		if err := conn.DropSlot(name); err != nil {
			return err
		}
	}
	if r.generation() == 0 {
		return nil
	}
	return conn.CreateEmptySlot(r.dialer.FenceSlot(r.generation()))
}

func (r *Recovery) moveOwnSlot(ctx context.Context, conn *upstream.Conn) error {
	name := r.dialer.Name()
	if err := conn.Verify(r.source.SystemID, r.source.History, r.begin); err != nil {
		return err
	}
	if own := r.left[name]; own.Position == 0 || own.Invalidated {
		if err := conn.DropSlot(name); err != nil {
			return err
		}
		if err := conn.CreateSlot(name); err != nil {
			return err
		}
	}
	for {
		if err := conn.MoveSlot(name, r.begin); err != nil {
			return err
		}
		oldest, err := r.oldestSegment(ctx, r.begin)
		if err != nil || oldest == r.begin {
			return err
		}
		r.begin = oldest // A checkpoint came first.
	}
}
