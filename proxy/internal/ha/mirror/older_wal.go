package mirror

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

// olderStep is how much older WAL is added at a time, and so how much a failure costs.
const olderStep = 64 << 20

// lacking returns the parts of the first relay's remnants that a log neither has nor is going to get from its stream.
func lacking(view *wal.View, st state) (spans feedback.Spans) {
	for _, remnant := range st.Remnants.Within(feedback.Span{To: view.Start()}) {
		spans = append(spans, view.Remnants().Gaps(remnant)...)
	}
	return spans
}

// startsLate reports whether the first relay's WAL log reaches further back, as it does after an adoption.
func startsLate(view *wal.View, st state) bool {
	return view.Started() && st.WAL.End != 0 && st.WAL.Start < view.Start()
}

// keepOlderWAL fetches the WAL that the first relay has from before this mirror's start, until ctx ends.
func (m *Mirror) keepOlderWAL(ctx context.Context) {
	for notify.Pause(ctx, retryPause, nil) {
		if err := m.fetchOlderWAL(ctx); err != nil && ctx.Err() == nil {
			m.log.Debug("could not fetch older WAL", zap.Error(err))
		}
	}
}

func (m *Mirror) fetchOlderWAL(ctx context.Context) (err error) {
	for log := m.spool.WAL(); err == nil && m.greeted.Load() && !m.spool.Cramped(); {
		m.mu.Lock()
		view, st := log.View(), m.last
		m.mu.Unlock()
		switch spans := lacking(view, st); {
		case startsLate(view, st):
			err = m.fetchSpan(ctx, feedback.StepBack(view.Start(), st.WAL.Start, view.SegmentSize(), olderStep), log.Prepend)
		case len(spans) > 0:
			span := feedback.Span{From: spans[0].From, To: min(spans[0].To, spans[0].From+olderStep)}
			err = m.fetchSpan(ctx, span, log.AddRemnant)
		default:
			return nil
		}
	}
	return err
}

func (m *Mirror) fetchSpan(ctx context.Context, span feedback.Span, add func(feedback.Span, wal.Fetch) error) error {
	conn, err := m.dialer.first.Dial(ctx, upstream.ForBackfill)
	if err != nil {
		return err
	}
	defer conn.Close()
	return add(span, conn.Fetcher(m.spool.WAL().View(), span.To))
}
