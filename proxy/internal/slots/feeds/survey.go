package feeds

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// surveyInterval is how often a feed that moves looks at the upstream's catalog. A slot's restart_lsn moves about as often.
const surveyInterval = 15 * time.Second

// keepSurveying surveys the upstream until ctx ends, except while the feed stands still.
func (f *Feed) keepSurveying(ctx context.Context) {
	var surveyed [2]protocol.LSN
	for more := true; more; more = notify.Pause(ctx, surveyInterval, nil) {
		_, end := f.Range()
		now := [2]protocol.LSN{end, f.Status().Acknowledged}
		if now == surveyed {
			continue
		}
		if err := f.dialAndSurvey(ctx); err != nil {
			f.logger.Debug("could not survey the upstream for a feed", zap.Error(err))
			continue
		}
		surveyed = now
	}
}

func (f *Feed) dialAndSurvey(ctx context.Context) error {
	if err := f.CompleteKey(ctx); err != nil {
		return err
	}
	conn, err := f.set.ControlDialer(f.Key()).Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := f.set.Receiver.Verify(conn); err != nil {
		return err
	}
	if err := f.readVotes(conn); err != nil {
		return err
	}
	return f.Survey(conn)
}

// Votes reports whether commits on the upstream may wait for the feed's acknowledgements. Then it holds none back for a consumer.
func (f *Feed) Votes() bool { return f.votes.Load() }

func (f *Feed) readVotes(conn *upstream.Conn) error {
	standbys, err := conn.Show("synchronous_standby_names")
	if err != nil {
		return err
	}
	if votes := upstream.Lists(standbys, "*") || upstream.Lists(standbys, string(f.Slot)); f.votes.Swap(votes) != votes {
		f.ClaimsChanged()
	}
	return nil
}

// Survey records what the feed's stream does not tell: the state of its publications, and its upstream slot's restart_lsn.
func (f *Feed) Survey(conn *upstream.Conn) error {
	f.surveyMu.Lock()
	defer f.surveyMu.Unlock()
	record := f.Record()
	look, err := conn.LookAtPublications(f.Key().Publications, record.Census)
	if err != nil {
		return err
	}
	sample, catalogXmin, err := conn.SampleSlot(f.Slot)
	if err != nil {
		return err
	}
	census, restarts := record.Census.With(look), record.Restarts
	if record.Census.WholeSince == 0 {
		census = feedback.NewCensus(look, feedback.CensusHorizon{Position: sample.Confirmed, Xmin: catalogXmin})
	}
	if start, _ := f.Range(); sample != (feedback.Restart{}) {
		restarts = restarts.With(sample, start)
	}
	if census.Equal(record.Census) && slices.Equal(restarts, record.Restarts) {
		return nil
	}
	return f.store(func(r *spool.Feed) { r.Census, r.Restarts = census, restarts })
}

// CompleteKey fixes the settings that a feed's key leaves open, at the values that its stream gets from the relay's role.
// Only a key from format 1, or from a salvage, leaves any open.
func (f *Feed) CompleteKey(ctx context.Context) error {
	partial := f.Key()
	if len(partial.Settings) == len(feedback.ShapingSettings) {
		return nil
	}
	conn, err := f.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := f.set.Receiver.Verify(conn); err != nil {
		return err
	}
	key := partial
	key.Settings = map[string]string{}
	for _, name := range feedback.ShapingSettings {
		if key.Settings[name], err = conn.Show(name); err != nil {
			return err
		}
	}
	return f.store(func(r *spool.Feed) { r.Key, r.PartialKey = key, &partial })
}
