package mirror

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/wal"
)

// remnantStep is how much of a remnant is added at a time, and so how much a failure costs.
const remnantStep = 64 << 20

// lacking returns the parts of the first relay's remnants that a log neither has nor is going to get from its stream.
func lacking(view *wal.View, st state) (spans feedback.Spans) {
	for _, remnant := range st.Remnants.Within(feedback.Span{To: view.Start()}) {
		spans = append(spans, view.Remnants().Gaps(remnant)...)
	}
	return spans
}

// keepRemnants fetches what the first relay kept for its parked slots before this mirror began, until ctx ends.
func (m *Mirror) keepRemnants(ctx context.Context) {
	for notify.Pause(ctx, retryPause, nil) {
		if err := m.fetchRemnants(ctx); err != nil && ctx.Err() == nil {
			m.log.Debug("could not fetch the WAL of a parked slot", zap.Error(err))
		}
	}
}

func (m *Mirror) fetchRemnants(ctx context.Context) error {
	for {
		m.mu.Lock()
		view := m.spool.WAL().View()
		spans := lacking(view, m.last)
		m.mu.Unlock()
		if len(spans) == 0 || !m.greeted.Load() || m.spool.Cramped() {
			return nil
		}
		span := feedback.Span{From: spans[0].From, To: min(spans[0].To, spans[0].From+remnantStep)}
		if err := m.fetchRemnant(ctx, view, span); err != nil {
			return err
		}
	}
}

func (m *Mirror) fetchRemnant(ctx context.Context, view *wal.View, span feedback.Span) error {
	conn, err := m.dialer.first.Dial(ctx, upstream.ForBackfill)
	if err != nil {
		return err
	}
	defer conn.Close()
	var buf []byte
	return m.spool.WAL().AddRemnant(span, func(pos protocol.LSN) (_ []byte, err error) {
		buf, err = conn.FetchWAL(buf, view, pos, span.To)
		return buf, err
	})
}
