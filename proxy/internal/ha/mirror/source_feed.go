package mirror

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

var errFeedChanged error = protocol.Errorf(protocol.CannotConnectNow, "the feed has ended, or is on another timeline")

var errRegrouped error = protocol.Errorf(protocol.CannotConnectNow,
	"the feed serves other keys than the mirror's catalog says")

// stream sends a mirror one feed, until the feed ends, or gets another history or other keys.
func (s *Source) stream(
	ctx context.Context, consumer sender.Consumer, mirror protocol.SlotName, r feedRequest,
) ([]byte, error) {
	feed := s.Feeds.Get(r.ID)
	if feed == nil {
		return nil, errFeedChanged
	}
	route := &feedRoute{pair: s.Pair, mirror: mirror, feed: feed, timeline: r.Timeline, regroupings: r.Regroupings}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(feed.History(), func() { cancel(errFeedChanged) })()
	if _, err := route.Source(r.From); err != nil {
		return nil, err
	}
	consumer.Progress = route
	return s.Sender.StreamCopy(ctx, consumer, route, r.From)
}

// feedRoute is the router and the progress of the stream that copies one feed to a mirror.
type feedRoute struct {
	pair     *pair.Pair
	mirror   protocol.SlotName
	feed     *feeds.Feed
	timeline protocol.TimelineID
	// regroupings is the request's.
	regroupings uint64
}

func (r *feedRoute) Source(protocol.LSN) (*queue.Source, error) {
	record, log := r.feed.Record(), r.feed.Log()
	if log == nil || record.History.Tip() != r.timeline || record.Cut.At != 0 || record.Phase == feedback.FeedCreating {
		return nil, errFeedChanged
	}
	return queue.NewRawSource(record, log).Checked(r.checkShares), r.checkShares()
}

// checkShares keeps the mirror's log from passing the beginning or the end of a share that its catalog lacks.
// After a promotion, a slot would get another key's changes there in place of its own.
func (r *feedRoute) checkShares() error {
	if record := r.feed.Record(); record.Regroupings() != r.regroupings {
		return errRegrouped
	}
	return nil
}

func (r *feedRoute) Report(status protocol.StandbyStatus) error {
	r.pair.ReportFeed(r.mirror, r.feed.ID, r.timeline, status.Flush)
	return nil
}

func (*feedRoute) Rerouted() <-chan struct{}            { return nil }
func (*feedRoute) Sent(protocol.LSN)                    {}
func (*feedRoute) ReportHorizon(protocol.Horizon) error { return nil }
