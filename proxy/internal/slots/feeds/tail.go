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

// Tail returns how the feed's part before end ends. It looks no further back than floor, nor past damage,
// since the upstream would fill up while the feed waited for what it may never get back.
func (f *Feed) Tail(ctx context.Context, log *feedlog.Log, floor, end protocol.LSN) (feedback.Tail, error) {
	tail := feedback.Tail{From: end}
	for step := protocol.LSN(minTailStep); len(tail.Items) == 0 && tail.From > floor; step = min(2*step, maxTailStep) {
		start := log.View().Start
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
		case log.View().Start > start: // It was trimmed meanwhile.
		case damage.Is(err):
			return tail, nil
		default:
			return tail, err
		}
	}
	return tail, nil
}

// Trim trims the feed's log, which the caller keeps open. It first records the last items that are to
// go, since the log may have no others by which to recognize the upstream's history.
func (f *Feed) Trim(ctx context.Context, log *feedlog.Log, pos protocol.LSN) error {
	view, record := log.View(), f.Record()
	pos = min(pos, view.End-1)
	if pos <= view.Start {
		return nil
	}
	start := log.Floor(pos)
	if record.Phase != feedback.FeedReceiving || start <= view.Start {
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
