package logical

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// surveyInterval is how often a feed that moves looks at the upstream's catalog. A slot's restart_lsn moves about as
// often.
const surveyInterval = 15 * time.Second

// keepSurveying surveys the upstream until ctx ends, except while the feed stands still.
func (s *source) keepSurveying(ctx context.Context) {
	var surveyed [2]protocol.LSN
	for more := true; more; more = notify.Pause(ctx, surveyInterval, nil) {
		_, end := s.feed.Range()
		now := [2]protocol.LSN{end, s.feed.Status().Acknowledged}
		if now == surveyed {
			continue
		}
		if err := s.dialAndSurvey(ctx); err != nil {
			s.log.Debug("could not survey the upstream for a feed", zap.Error(err))
			continue
		}
		surveyed = now
	}
}

func (s *source) dialAndSurvey(ctx context.Context) error {
	if err := s.completeKey(ctx); err != nil {
		return err
	}
	conn, err := s.dialControl(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := s.Cluster.Verify(conn); err != nil {
		return err
	}
	return s.survey(ctx, conn)
}

// survey is Streams.Survey.
func (s *source) survey(ctx context.Context, conn *upstream.Conn) error {
	unlock, err := s.surveying.Lock(ctx, s.feed.ID)
	if err != nil {
		return err
	}
	defer unlock()
	record := s.feed.Record()
	var look feedback.Look
	if !record.Key.Plugin.Opaque() {
		if look, err = conn.LookAtPublications(record.Publications(), record.Census); err != nil {
			return err
		}
	}
	sample, catalogXmin, err := conn.SampleSlot(s.feed.Slot)
	if err != nil {
		return err
	}
	census, restarts := record.Census.With(look), record.Restarts
	if record.Key.Plugin.Opaque() {
		census = feedback.Census{}
	} else if record.Census.WholeSince == 0 {
		census = feedback.NewCensus(look, feedback.CensusHorizon{Position: sample.Confirmed, Xmin: catalogXmin})
	}
	if start, _ := s.feed.Range(); sample != (feedback.Restart{}) {
		restarts = restarts.With(sample, start)
	}
	if census.Equal(record.Census) && slices.Equal(restarts, record.Restarts) {
		return nil
	}
	return s.feed.Store(func(r *catalog.Feed) { r.Census, r.Restarts = census, restarts })
}

// completeKey is Streams.CompleteKey.
func (s *source) completeKey(ctx context.Context) error {
	partial := s.feed.Key()
	if len(partial.Settings) == len(feedback.ShapingSettings) {
		return nil
	}
	conn, err := s.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := s.Cluster.Verify(conn); err != nil {
		return err
	}
	key := partial
	key.Settings = map[string]string{}
	for _, name := range feedback.ShapingSettings {
		if key.Settings[name], err = conn.Show(name); err != nil {
			return err
		}
	}
	return s.feed.Store(func(r *catalog.Feed) { r.Key, r.PartialKey = key, &partial })
}
