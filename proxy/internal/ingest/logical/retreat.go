package logical

import (
	"context"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// retreat is follow for a feed that began past the fork. Such a feed cannot go on. Slots that came to it for the sake
// of sharing go back to the feed that they had at the fork, and leave that one again if they must.
//
// It returns nil if a slot has to stay. The check of continuity then fails the feed.
func (s *source) retreat(ctx context.Context, history protocol.History, fork protocol.LSN) error {
	unlock, err := s.feed.Lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	traces, err := s.abandon(ctx, fork)
	if err != nil {
		return err
	}
	traced := false
	for id, t := range traces {
		if t.Origin == nil || !t.Origin.Healthy() {
			continue
		}
		traced = true
		if err := s.giveBack(ctx, s.feed.Share(id), t, history, fork); err != nil {
			return err
		}
	}
	if !traced || s.Forks.EndsIn(s.feed.ID) {
		return nil
	}
	if err := s.feed.KeepUntil(time.Time{}); err != nil {
		return err
	}
	return protocol.Errorf(protocol.CannotConnectNow,
		"the feed began past the fork at %s, and its slots have gone back to their earlier feed", fork)
}

// abandon traces the feed's shares. If any leads back to the fork, it sets aside what the promotion has lost.
func (s *source) abandon(ctx context.Context, fork protocol.LSN) (map[feedback.ShareID]feeds.Trace, error) {
	s.cutting.Lock()
	defer s.cutting.Unlock()
	traces, err := s.trace(ctx, fork)
	for _, t := range traces {
		if err == nil && t.Origin != nil {
			err = s.setAside(ctx, s.feed, fork)
		}
	}
	return traces, err
}

// giveBack has a share's slots go on from its origin, once that has followed the promotion. It does nothing if the
// origin's upstream slot has passed the place where they would have to leave it again.
func (s *source) giveBack(
	ctx context.Context, share *feeds.Share, t feeds.Trace, history protocol.History, fork protocol.LSN,
) error {
	origin := t.Origin
	unlock := origin.TryLock()
	if unlock != nil {
		defer unlock()
	}
	record := origin.Record()
	// After the relay's start, only the origin's check tells where its upstream slot stands.
	acknowledged := origin.Status().Acknowledged
	followed := acknowledged != 0 && slices.Equal(record.History, history)
	if _, end := origin.Feed.Range(); unlock == nil || !followed || record.Sharing.Past(end) {
		return protocol.Errorf(protocol.CannotConnectNow,
			"the feed began past the fork at %s, and waits for the feed %q to follow the promotion", fork, origin.Slot)
	}
	if entry := origin.Entry(); !entry.Open() {
		if acknowledged > entry.Until {
			return nil
		}
		if err := origin.EditShare(func(entry *catalog.Share) { entry.Held = true }); err != nil {
			return err
		}
	}
	if keep := s.feed.Record().KeepUntil; keep.After(record.KeepUntil) {
		if err := origin.KeepUntil(keep); err != nil {
			return err
		}
	}
	_, end := s.feed.Range()
	return s.Forks.TakeBack(ctx, share.Ref(), origin.Ref(), feedback.Cut{At: fork, End: end, Lost: t.Lost})
}
