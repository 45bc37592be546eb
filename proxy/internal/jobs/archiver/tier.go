package archiver

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
	"github.com/walrelay/walrelay/spool/wal"
)

// hurryAfter is how many pieces' worth of a log the archive may lack before the next round begins early.
const hurryAfter = 2

// archived returns what the archive has of a log, and is going to keep.
func (a *Archiver) archived(s source) feedback.Spans {
	// The floors are read first: they are lifted only once the manifest is without what they hide.
	a.mu.Lock()
	floor := max(a.floors[s.id], a.removing[s.id])
	a.mu.Unlock()
	m := a.reader.Manifest()
	if m == nil {
		return a.Spool.Cold()[s.id].Within(feedback.Span{From: floor, To: s.cached})
	}
	index := m.Logs[s.id].Index
	if s.end.Since(index.End()) >= hurryAfter*a.Memory.ArchivePiece() {
		a.wake.Raise()
	}
	return index.Spans().Within(feedback.Span{From: floor, To: a.validTo(m, s)}).Without(a.mendable(s)...)
}

// ArchivedWAL returns the whole segments that the archive has of a view's history.
func (a *Archiver) ArchivedWAL(view *wal.View) feedback.Spans {
	return a.archived(walSource(view)).WholeSegments(view.SegmentSize())
}

// ArchivedFeed returns what the archive has of a feed's log.
func (a *Archiver) ArchivedFeed(record catalog.Feed, log *feedlog.Log) feedback.Spans {
	return a.archived(feedSource(record, log))
}

// ReceivedBefore returns a position up to which the archive's part of a log was received before a time, or zero. It
// does not wait for the store. The WAL log's number is zero.
func (a *Archiver) ReceivedBefore(id feedback.FeedID, limit time.Time) protocol.LSN {
	return a.reader.ReceivedBefore(id, limit, false)
}

// Forget lets the archive give up each log before a position, from the next restore point on. It keeps the map.
func (a *Archiver) Forget(floors map[feedback.FeedID]protocol.LSN) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.floors = floors
}

// SizeOf returns about how many bytes a span of a log takes in the archive.
func (a *Archiver) SizeOf(id feedback.FeedID, span feedback.Span) uint64 {
	if !a.Enabled() || a.reader.Manifest() == nil {
		return 0
	}
	return a.reader.Manifest().Logs[id].Index.SizeOf(span)
}

// RefillWAL replaces a damaged range of the spool's WAL from the archive. It reports whether that has all of the range.
func (a *Archiver) RefillWAL(ctx context.Context, d damage.Range) (has bool, err error) {
	log := a.Spool.WAL()
	view := log.View()
	if !a.Enabled() || (feedback.Tier{Archived: a.archived(walSource(view))}).Beyond(d.From) < d.To {
		return false, nil
	}
	buf := make([]byte, protocol.MaxWALPayload)
	return true, log.Refill(ctx, d, func(pos protocol.LSN) ([]byte, error) {
		return view.ReadArchived(a.reader, pos, buf)
	})
}

// ExtendWAL appends to the WAL log what the archive has past its end, as after damage, or a mirror's promotion. The
// upstream may no longer have that. The log must have no writer. full reports whether the spool has no room.
func (a *Archiver) ExtendWAL(ctx context.Context, full func() error) error {
	view := a.Spool.WAL().View()
	if !a.Enabled() || !view.Started() {
		return nil
	}
	end := feedback.Tier{Archived: a.archived(walSource(view))}.Beyond(view.End())
	return a.Spool.WAL().Extend(a.reader, end, func() error {
		if err := context.Cause(ctx); err != nil {
			return err
		}
		return full()
	})
}
