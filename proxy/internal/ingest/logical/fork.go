package logical

import (
	"cmp"
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// follow moves the feed to a newer history. What it has past the fork becomes a feed of its
// own. The cut is recorded first and the history last, so that a crash repeats the steps between.
//
// If the feed came from that very server while it was promoted, all that it has is on the new history.
func (s *source) follow(ctx context.Context, history protocol.History, sameServer bool) error {
	record := s.feed.Record()
	start, end := s.feed.Range()
	fork := history.Fork(record.History)
	switch {
	case history.Tip() <= record.History.Tip():
		return nil // The check of continuity names what is wrong.
	case sameServer:
		fork = end
	case fork < start:
		return s.retreat(ctx, history, fork)
	}
	unlock, err := s.feed.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	cut, err := s.cutLog(ctx, fork, end)
	if err != nil {
		return err
	}
	if err := s.Forks.CutFeed(ctx, s.feed.ID, cut); err != nil {
		return err
	}
	_, end = s.feed.Range()
	s.feed.Update(func(status *feeds.Status) { status.Acknowledged = min(status.Acknowledged, end) })
	defer s.feed.EndHistory()
	return s.feed.Store(func(r *catalog.Feed) {
		r.History, r.Cut, r.SetAsideAt, r.WALEnds = history, feedback.Cut{}, 0, r.WALEnds.Before(fork)
		if r.Sharing != nil {
			r.EditShares(func(sharing *catalog.Sharing) {
				for i := range sharing.Shares {
					sharing.Shares[i].Lost = 0
				}
			})
		}
		if cut.At != 0 && !r.Trimmed.Before(cut.At) { // A crash came between the record and its trim.
			r.Trimmed = feedback.Tail{}
		}
	})
}

// followWithoutRoom takes the feed through a promotion that it or another feed has begun to follow, though the spool is
// full. Its slots may be refused until then, and so could never make room.
func (s *source) followWithoutRoom(ctx context.Context) error {
	tip := s.feed.Record().History.Tip()
	ahead := func(f *feeds.Feed) bool {
		record := f.Record()
		return record.Cut.At != 0 || record.History.Tip() > tip
	}
	if !slices.ContainsFunc(s.Feeds.Receiving(), ahead) {
		return nil
	}
	_, err := s.check(ctx)
	return err
}

// cutLog cuts the log, which ends at end, back to a fork. It returns the cut, or zero if the log has nothing past that.
func (s *source) cutLog(ctx context.Context, fork, end protocol.LSN) (feedback.Cut, error) {
	s.cutting.Lock()
	defer s.cutting.Unlock()
	cut, err := s.recordCut(ctx, fork, end)
	if err != nil || cut.At == 0 {
		return cut, err
	}
	if err := s.setAside(ctx, s.feed, cut.At); err != nil {
		return cut, err
	}
	return cut, s.feed.Log().Cut(cut.At)
}

// recordCut durably notes that the log, which ends at end, is to be cut back to a fork. It returns the
// cut, which may be that of an earlier attempt, or zero if the log has nothing past the fork.
func (s *source) recordCut(ctx context.Context, fork, end protocol.LSN) (feedback.Cut, error) {
	cut := s.feed.Record().Cut
	if fork >= end || cut.At != 0 && fork >= cut.At {
		return cut, nil
	}
	lost, err := s.feed.Log().FirstItem(ctx, fork)
	if err == nil && lost < end {
		err = s.Feeds.CheckRoomAside()
	}
	if err == nil {
		err = s.recordLosses(ctx, fork)
	}
	if err != nil {
		return cut, err
	}
	cut = feedback.Fork{Cut: cut}.With(feedback.Cut{At: fork, End: end, Lost: lost}, 0, 0).Cut
	return cut, s.feed.Store(func(r *catalog.Feed) { r.Cut = cut })
}

// recordLosses notes where each share's key first has an item past a fork. That is for its slots, and for the shares
// that slots have gone on to, since those may be traced only after this log is cut.
func (s *source) recordLosses(ctx context.Context, fork protocol.LSN) error {
	if s.feed.Plain() {
		return nil
	}
	traces, err := s.trace(ctx, fork)
	if err != nil {
		return err
	}
	return s.feed.Store(func(r *catalog.Feed) {
		r.Handovers = slices.Clone(r.Handovers)
		for i, handover := range r.Handovers {
			_, end := s.feed.Share(handover.Share).Range()
			r.Handovers[i].Cut = feedback.Cut{At: fork, End: end, Lost: cmp.Or(traces[handover.Share].Lost, fork)}
		}
		if r.Sharing == nil {
			return
		}
		r.EditShares(func(sharing *catalog.Sharing) {
			for i, share := range sharing.Shares {
				sharing.Shares[i].Lost = min(cmp.Or(traces[share.ID].Lost, fork), cmp.Or(share.Lost, protocol.MaxLSN))
			}
		})
	})
}

// trace follows each of the feed's shares back to a fork. It sets aside what the feeds on the way have past that, since
// a retired one follows no promotion.
func (s *source) trace(ctx context.Context, fork protocol.LSN) (map[feedback.ShareID]feeds.Trace, error) {
	traces := map[feedback.ShareID]feeds.Trace{}
	for _, share := range s.feed.Shares() {
		t, err := share.Trace(ctx, fork)
		if err != nil {
			return nil, err
		}
		for _, earlier := range t.Earlier {
			if err := s.setAside(ctx, earlier, fork); err != nil {
				return nil, err
			}
		}
		traces[share.Ref().Share] = t
	}
	return traces, nil
}

// setAside keeps a feed's items past a fork for an operator: they may be the only copy of acknowledged commits.
func (s *source) setAside(ctx context.Context, feed *feeds.Feed, fork protocol.LSN) error {
	from := feed.Record()
	if from.SetAsideAt == fork {
		return nil
	}
	return feed.WithLog(func(log *feedlog.Log) error {
		begin := max(fork, log.View().Start)
		if first, err := log.FirstItem(ctx, begin); err != nil || first == protocol.MaxLSN {
			return err
		}
		if err := s.Feeds.CheckRoomAside(); err != nil {
			return err
		}
		var pins feeds.Pins
		defer pins.Release()
		aside, err := s.Feeds.Add(ctx, &pins, feeds.Addition{
			Record: catalog.Feed{Key: from.Key, SystemID: from.SystemID, History: from.History, Encoding: from.Encoding},
			Event:  feedback.FeedImport, Aside: true,
		})
		if err != nil {
			return err
		}
		if err := aside.CreateLog(begin); err != nil {
			return err
		}
		if err := log.CopyTo(ctx, aside.Log()); err != nil {
			return err
		}
		s.log.Warn("the new primary lacks transactions that the feed had; "+
			"they are set aside, and walrelay queue list shows them",
			zap.String("set_aside_as", string(aside.Slot)), zap.Stringer("fork", fork))
		if err := aside.Step(feedback.FeedPutAside, func(r *catalog.Feed) { r.Begin = begin }); err != nil {
			return err
		}
		return feed.Store(func(r *catalog.Feed) { r.SetAsideAt = fork })
	})
}
