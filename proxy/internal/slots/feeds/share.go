package feeds

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/catalog"
)

// regroupPatience is how long a feed may take to change its keys before their slots count as starved.
const regroupPatience = 10 * time.Second

// Share is a feed as the slots with one key see it. Its own methods stand in for the feed's of the same names.
type Share struct {
	*Feed
	id feedback.ShareID
}

// Share returns one of the feed's shares. A new feed has just that with the number zero.
func (f *Feed) Share(id feedback.ShareID) *Share { return &Share{Feed: f, id: id} }

// Shares returns all of the feed's shares, also those that have ended.
func (f *Feed) Shares() (all []*Share) {
	for _, share := range f.record.Load().Shares() {
		all = append(all, f.Share(share.ID))
	}
	return all
}

// Plain reports whether the feed has had one key, and its slots have not gone on to another. Two such feeds with the
// same key are merged, and the slots of any other are handed over.
func (f *Feed) Plain() bool {
	record := f.record.Load()
	return record.Sharing == nil && len(record.Handovers) == 0
}

// OpenShares returns those that go on.
func (f *Feed) OpenShares() (open []*Share) {
	for _, share := range f.record.Load().OpenShares() {
		open = append(open, f.Share(share.ID))
	}
	return open
}

// Share returns a share, or nil if its feed does not exist.
func (s *Set) Share(ref feedback.ShareRef) *Share {
	if f := s.Get(ref.Feed); f != nil {
		return f.Share(ref.Share)
	}
	return nil
}

// Open returns the shares that go on, of all feeds that are receiving.
func (s *Set) Open() (open []*Share) {
	for _, f := range s.Receiving() {
		open = append(open, f.OpenShares()...)
	}
	return open
}

// Healthy returns the open shares with that key whose feeds have not failed, those that reach back furthest first.
// It leaves out parked feeds, on which a slot would wait for another.
func (s *Set) Healthy(key catalog.FeedKey) []*Share {
	healthy := slices.DeleteFunc(s.Open(), func(share *Share) bool {
		return !share.Serves(key) || !share.Healthy() || share.Record().Parked
	})
	slices.SortStableFunc(healthy, func(a, b *Share) int { return cmp.Compare(a.Cover().Start, b.Cover().Start) })
	return healthy
}

// Ref names the share.
func (s *Share) Ref() feedback.ShareRef { return feedback.ShareRef{Feed: s.ID, Share: s.id} }

// Entry returns what the catalog has of the share.
func (s *Share) Entry() catalog.Share { return s.record.Load().Share(s.id) }

// EditShare durably changes what the catalog has of the share, apart from its range.
func (s *Share) EditShare(edit func(*catalog.Share)) error {
	return s.EditShares(func(sharing *catalog.Sharing) {
		for i := range sharing.Shares {
			if sharing.Shares[i].ID == s.id {
				edit(&sharing.Shares[i])
			}
		}
	})
}

// NoteHandover durably notes where the share's slots go on. A handover from before a cut stays, since the share that it
// leads to may have yet to be traced.
func (s *Share) NoteHandover(h catalog.Handover) error {
	return s.Store(func(r *catalog.Feed) {
		earlier := func(other catalog.Handover) bool {
			return other.Share == s.id && (other.Cut.At == 0 || other.To == h.To)
		}
		r.Handovers = append(slices.DeleteFunc(slices.Clone(r.Handovers), earlier), h)
	})
}

// Key returns what shapes the share's content. It changes only when a key from format 1 is completed.
func (s *Share) Key() catalog.FeedKey { return s.Entry().Key }

// Serves reports whether the share has what a stream with that key asks for.
func (s *Share) Serves(key catalog.FeedKey) bool {
	partial := s.record.Load().PartialKey
	return s.Key().Serves(key) || s.id == 0 && partial != nil && partial.Equal(key)
}

// Range returns the positions that the share covers, or zeros.
func (s *Share) Range() (start, end protocol.LSN) {
	start, end = s.Feed.Range()
	entry := s.Entry() // After the log, since a share's end is stored before the log passes it.
	if end == 0 {
		return 0, 0
	}
	end = min(end, entry.End())
	return min(max(start, entry.From), end), end
}

// Cover returns what the share can offer a slot now.
func (s *Share) Cover() feedback.Cover {
	cover := s.Feed.Cover()
	cover.Start, _ = s.Range()
	return cover
}

// Await returns once the share reaches pos, it stops growing, or ctx ends.
func (s *Share) Await(ctx context.Context, pos protocol.LSN) {
	s.Feed.Await(ctx, min(pos, s.Entry().End()))
}

// Starved reports whether the share gets no changes. A moment in which its feed regroups does not count.
func (s *Share) Starved() bool {
	status := s.Status()
	flows := status.State == feedback.StreamRunning && s.Entry().Open()
	return !flows && time.Since(status.Regrouped) > regroupPatience
}

// Failure returns the error that the share's consumers get once they have drained it, or nil. Those of a share that
// has ended go on from another feed, unless the upstream no longer has their changes.
func (s *Share) Failure() *protocol.Error {
	if s.Entry().Open() || s.lost() {
		return s.Status().Failure
	}
	return nil
}

// Source describes a leg on the share, for a consumer that wants a key and has copied some tables.
func (s *Share) Source(leg feedback.Leg, wants catalog.FeedKey, copied feedback.Copied) *queue.Source {
	return queue.NewSource(s.record.Load, s.Log(), leg, wants, copied)
}

// Whole returns the source of all that the share has.
func (s *Share) Whole() *queue.Source {
	return s.Source(s.Ref().Route().At(0), s.Key(), nil)
}

// FirstItem returns the position of the share's first item with changes at or after pos, or MaxLSN if there is none.
// The caller keeps the log open.
func (s *Share) FirstItem(ctx context.Context, pos protocol.LSN) (protocol.LSN, error) {
	whole := func(protocol.LSN) (*queue.Source, error) { return s.Whole(), nil }
	head, found, err := queue.NewScanner(whole, pos, protocol.MaxLSN).Next(ctx)
	if !found {
		return protocol.MaxLSN, err
	}
	return head.Position, nil
}

// Past returns a route that reaches back as far as the spool has its items: it begins with the shares whose slots went
// on to its first one. It returns the route as it is if there are none.
func (s *Set) Past(route feedback.Route) feedback.Route {
	for range feedback.MaxFeeds * catalog.MaxShares {
		first := route.AllLegs()[0]
		next := s.Share(first.Ref())
		if next == nil {
			break
		}
		start, _ := next.Range()
		before := s.before(next, min(start, first.Until))
		if before == nil {
			break
		}
		leg := first
		leg.Feed, leg.Share, leg.Until = before.ID, before.id, min(start, first.Until)
		route.Legs = append([]feedback.Leg{leg}, route.Legs...)
	}
	return route
}

// before returns the share that reaches back furthest among those that were handed over to another, and have its
// history up to a position. It returns nil if none reaches further back than that.
func (s *Set) before(next *Share, pos protocol.LSN) (best *Share) {
	earliest := pos
	for _, f := range s.List() {
		record := f.record.Load()
		for _, handover := range record.Handovers {
			share := f.Share(handover.Share)
			if handover.To != next.Ref() || record.History.Fork(next.Record().History) < pos {
				continue
			}
			if start, end := share.Range(); start < earliest && end >= pos {
				best, earliest = share, start
			}
		}
	}
	return best
}
