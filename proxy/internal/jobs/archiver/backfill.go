package archiver

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/archive"
	"github.com/walrelay/walrelay/spool/wal"
)

// A full spool gives up WAL that the archive lacks, rather than stop a consumer. The archive's slot keeps that WAL on
// the upstream, and it is fetched from there once the store is back.

// backfillPause is how long the upstream is left alone after it has failed to send such WAL.
const backfillPause = 5 * time.Second

// walHole returns the first hole in a manifest's WAL that the upstream may be able to fill.
func (a *Archiver) walHole(m *archive.Manifest) (hole feedback.Span, found bool) {
	a.mu.Lock()
	floor := a.floors[0]
	a.mu.Unlock()
	spans := m.Logs[0].Index.Spans().Within(feedback.Span{From: floor, To: protocol.MaxLSN})
	if len(spans) < 2 {
		return hole, false
	}
	return spans.Gaps(feedback.Span{From: spans[0].From, To: spans[len(spans)-1].To}).Next(m.WAL.Abandoned)
}

// mayBackfill reports whether the upstream may be asked for old WAL now.
func (a *Archiver) mayBackfill() bool {
	return time.Since(a.backfilledAt) >= backfillPause && a.Cluster.Diverged() == nil
}

// backfill uploads the next part of a hole. It fails only if the store does.
func (a *Archiver) backfill(ctx context.Context) error {
	m, view := a.writer.Manifest(), a.Spool.WAL().View()
	hole, found := a.walHole(m)
	if !found || !a.mayBackfill() || m.Logs[0].History.Tip() != view.History().Tip() {
		return nil
	}
	draft := a.writer.Draft(ctx)
	err := a.fetchHole(ctx, draft, view, hole)
	failed, ofUpstream := errors.AsType[fetchError](err)
	switch {
	case ofUpstream && protocol.CodeOf(failed.error) == protocol.UndefinedFile:
		a.Log.Warn("the archive lacks WAL that the upstream no longer has",
			zap.Stringer("from", hole.From), zap.Stringer("to", hole.To))
		draft.WAL.Abandoned = hole.To
	case ofUpstream:
		a.Log.Debug("could not fetch WAL that the archive lacks", zap.Error(err))
		a.backfilledAt = time.Now()
		draft.Abandon()
		return nil
	case err != nil:
		draft.Abandon()
		return err
	}
	a.wake.Raise()
	return a.reached(draft.Commit())
}

// fetchError is a failure of the upstream, and not of the store.
type fetchError struct{ error }

func (a *Archiver) fetchHole(ctx context.Context, draft *archive.Draft, view *wal.View, hole feedback.Span) error {
	conn, err := a.Control.Physical(ctx)
	if err != nil {
		return fetchError{err}
	}
	defer conn.Close()
	// Retention goes by the time, so this WAL must not be younger than what follows it.
	following, err := a.reader.Glance(0, archive.Key{LSN: hole.To}, false)
	if err != nil {
		return fetchError{err}
	}
	receivedAt := func(protocol.LSN) (time.Time, error) { return following.Entry.First, nil }
	fetch := conn.Fetcher(view, hole.To)
	for i := 0; i < piecesPerStep && hole.From < hole.To; i++ {
		piece, err := wal.PackFetched(hole, a.Memory.ArchivePiece(), receivedAt, fetch)
		if err != nil {
			return fetchError{err}
		}
		hole.From = piece.Entry().To.LSN
		if err := draft.Add(0, piece); err != nil {
			return err
		}
		a.gotOn()
	}
	return nil
}
