package place

import (
	"cmp"
	"context"
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/catalog"
)

// walPosition returns the LSN of a point in the WAL. The zero point gives the WAL's end, and a time gives the start of
// the segment that was being received then.
func (p *Placer) walPosition(at admin.Point) (protocol.LSN, error) {
	view := p.WAL.View()
	if !view.Started() {
		return 0, slots.ErrNoWAL
	}
	start, end, size := view.Start(), view.End(), view.SegmentSize()
	if at == (admin.Point{}) || at.LSN >= start && at.LSN <= end {
		return cmp.Or(at.LSN, end), nil
	}
	if start == end {
		return 0, slots.OutsideSpool(at, start, end, time.Time{})
	}
	since, err := view.ReceivedAt(start)
	if err == nil && (at.LSN != 0 || at.Time.Before(since) || at.Time.After(time.Now())) {
		return 0, slots.OutsideSpool(at, start, end, since)
	}
	segment := func(i int) protocol.LSN { return max(start, size.Floor(start)+protocol.LSN(i)*protocol.LSN(size)) }
	later := sort.Search(int((end-1-size.Floor(start))/protocol.LSN(size))+1, func(i int) bool {
		received, readErr := view.ReceivedAt(segment(i))
		err = cmp.Or(err, readErr)
		return received.After(at.Time)
	})
	return segment(max(later-1, 0)), err
}

// placeOnFeed finds the wanted feed, or one of the wanted publications, that has the point wanted.At. It returns a
// subscription to that feed and the point's LSN. Of several feeds it takes the one that suits the most consumers; a
// consumer with other options moves to another feed when it first streams.
func (p *Placer) placeOnFeed(
	ctx context.Context, pins *feeds.Pins, wanted admin.NewSlot,
) (*catalog.Subscription, protocol.LSN, error) {
	database, at := wanted.Database, wanted.At
	publications := slices.Compact(slices.Sorted(slices.Values(wanted.Publications)))
	candidates := slices.DeleteFunc(p.Feeds.Open(), func(f *feeds.Share) bool {
		if wanted.Feed != "" {
			return f.Slot != wanted.Feed
		}
		return f.Key().Database != database || !slices.Equal(f.Key().Publications, publications)
	})
	if wanted.Feed != "" && len(candidates) > 1 {
		return nil, 0, protocol.Errorf(protocol.InvalidParameterValue, "the feed %q serves several keys", wanted.Feed).
			WithHint("Name its database and the publications instead.")
	}
	if len(candidates) == 0 && wanted.Feed != "" {
		return nil, 0, protocol.Errorf(protocol.UndefinedObject, "the relay receives no feed %q", wanted.Feed).
			WithHint("Run walrelay feed list.")
	}
	if len(candidates) == 0 {
		return nil, 0, protocol.Errorf(protocol.UndefinedObject,
			"the relay has no feed of the publications %q in the database %q", strings.Join(publications, ","), database).
			WithHint("Run walrelay feed list. A feed begins when a consumer first streams those publications through the relay.")
	}
	slices.SortStableFunc(candidates, feeds.ByDrawbacks)
	var refusal error
	for _, feed := range candidates {
		if err := pins.Add(ctx, feed.Feed); err != nil {
			return nil, 0, err
		}
		// The feed may have been merged into another, or have ended, before it was pinned.
		if feed.Record().Phase != feedback.FeedReceiving || !feed.Entry().Open() {
			return p.placeOnFeed(ctx, pins, wanted)
		}
		route, err := p.pinPast(ctx, pins, feed.Ref().Route())
		if err != nil {
			return nil, 0, err
		}
		locate, start, end := slots.Along(p.Feeds, route)
		if feed.Record().Parked && at == (admin.Point{}) {
			return nil, 0, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"the feed %q is parked, so it ends in the past, at %s", feed.Slot, end).
				WithHint("Give a position with --at, or create the slot by SQL through the relay.")
		}
		pos, err := feedPosition(ctx, locate, start, end, at)
		if err == nil {
			key := feed.Key()
			return &catalog.Subscription{
				Database: key.Database, Plugin: key.Plugin, Route: route.From(pos), Gate: catalog.NewGateID(),
			}, pos, nil
		}
		refusal = cmp.Or(refusal, err)
	}
	return nil, 0, refusal
}

// pinPast returns a route with the legs that reach back through earlier feeds with its key, and pins those.
func (p *Placer) pinPast(ctx context.Context, pins *feeds.Pins, route feedback.Route) (feedback.Route, error) {
	for {
		past := p.Feeds.Past(route)
		added, err := p.Feeds.PinAll(ctx, pins, past.Feeds())
		// An earlier feed may have been deleted before it was pinned.
		if err != nil || !added && slices.Equal(p.Feeds.Past(route).Legs, past.Legs) {
			return past, err
		}
	}
}

// feedPosition returns the LSN of a point within [start, end] of a feed. The zero point gives end, and a time gives the
// first item that committed then or later.
func feedPosition(
	ctx context.Context, locate queue.Locator, start, end protocol.LSN, at admin.Point,
) (protocol.LSN, error) {
	if at == (admin.Point{}) {
		return end, nil
	}
	if at.LSN >= start && at.LSN <= end {
		return beforeItemAt(ctx, locate, start, at.LSN)
	}
	since, err := queue.CompleteSince(ctx, locate, start)
	if err != nil {
		return 0, err
	}
	if at.LSN != 0 || at.Time.Before(since) || at.Time.After(time.Now()) {
		return 0, slots.OutsideSpool(at, start, end, since)
	}
	head, found, err := queue.NewScanner(locate, start, end).
		Find(ctx, func(h queue.Head) bool { return !h.Committed.Before(at.Time) })
	if err != nil {
		return 0, err
	}
	// The scanner silently skips items that are trimmed while it runs, so check that the time is still covered.
	if source, err := locate(start); err != nil {
		return 0, err
	} else if trimmed := source.Start(source.Log.View()); trimmed > start && source.Until > trimmed {
		since, err = queue.CompleteSince(ctx, locate, trimmed)
		if err != nil || at.Time.Before(since) {
			return 0, cmp.Or(err, slots.OutsideSpool(at, trimmed, end, since))
		}
	}
	if !found {
		return end, nil
	}
	return max(head.Before(), start), nil
}

// beforeItemAt returns pos, unless that is the position of an opaque plugin's item. PostgreSQL must not be given such a
// position, so the result is then an earlier one with the same items after it.
func beforeItemAt(ctx context.Context, locate queue.Locator, start, pos protocol.LSN) (protocol.LSN, error) {
	if source, err := locate(pos); err != nil || !source.Has.Plugin.Opaque() {
		return pos, err
	}
	head, found, err := queue.NewScanner(locate, pos, pos+1).Next(ctx)
	if !found {
		return pos, err
	}
	return max(head.Before(), start), nil
}
