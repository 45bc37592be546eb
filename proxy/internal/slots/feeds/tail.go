package feeds

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// The search for a log's last item goes back in steps of WAL that double from minTailStep to maxTailStep.
const minTailStep, maxTailStep = 8 << 10, 16 << 20

// maxArchivedTail is how far back that search goes in the archive.
const maxArchivedTail = 1 << 30

// Tail returns how the feed's part before end ends. It looks no further back than floor, nor past damage,
// since the upstream would fill up while the feed waited for what it may never get back.
func (f *Feed) Tail(ctx context.Context, log *feedlog.Log, floor, end protocol.LSN) (feedback.Tail, error) {
	tail := feedback.Tail{From: end}
	for step := protocol.LSN(minTailStep); len(tail.Items) == 0 && tail.From > floor; step = min(2*step, maxTailStep) {
		start := log.View().Cached
		if tail.From <= start {
			if trimmed := f.Record().Trimmed; trimmed.Before(start) {
				return trimmed, nil
			}
			break
		}
		from := max(start, log.Floor(tail.From-min(step, tail.From-start)))
		earlier, err := queue.ReadTail(ctx, log, f.Key().Plugin, from, tail.From)
		switch {
		case err == nil:
			tail = earlier
		case log.View().Cached > start: // It was trimmed meanwhile.
		case damage.Is(err):
			return tail, nil
		default:
			return tail, err
		}
	}
	return tail, nil
}

// Trim trims the spool's part of the feed's log, which the caller keeps open. It first records the last items that
// are to go, since the log may have no others by which to recognize the upstream's history.
func (f *Feed) Trim(ctx context.Context, log *feedlog.Log, pos protocol.LSN) error {
	view, record := log.View(), f.Record()
	pos = min(pos, view.End-1)
	if pos <= view.Cached {
		return nil
	}
	start := log.Floor(pos)
	if record.Phase != feedback.FeedReceiving || start <= view.Cached {
		return log.Trim(pos)
	}
	tail, err := f.Tail(ctx, log, 0, start)
	if err == nil && !tail.Equal(record.Trimmed) {
		err = f.Store(func(r *catalog.Feed) { r.Trimmed = tail })
	}
	if err != nil {
		return err
	}
	return log.Trim(start)
}

// SkipTo has the feed's log go on at pos, up to where the archive has it. The caller keeps the log open. None of
// its last items is known until RecallTail has run.
func (f *Feed) SkipTo(log *feedlog.Log, pos protocol.LSN) error {
	if err := f.Store(func(r *catalog.Feed) { r.Trimmed = feedback.Tail{From: pos} }); err != nil {
		return err
	}
	return log.SkipTo(pos)
}

// RecallTail comes after SkipTo, while the log still has no writer. It reads the last items from the archive, and so
// waits for the store.
func (f *Feed) RecallTail(ctx context.Context, log *feedlog.Log) error {
	if f.Record().Phase != feedback.FeedReceiving {
		return nil
	}
	pos := log.View().End
	start := max(log.View().Start, pos-min(pos, maxArchivedTail))
	for step, end := protocol.LSN(minTailStep), pos; end > start; step = min(2*step, maxTailStep) {
		from := end - min(step, end-start)
		tail, err := queue.ReadTail(ctx, log, f.Key().Plugin, from, end)
		if err != nil {
			return nil //nolint:nilerr // The feed can do without, and the archive's damage is reported by itself.
		}
		if len(tail.Items) > 0 {
			return f.Store(func(r *catalog.Feed) { r.Trimmed = tail })
		}
		end = from
	}
	return nil
}
