package share

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// settleTime is how long a feed streams before it takes in keys, or gives its own up. Consumers often come in groups,
	// and each admission makes the feed reconnect.
	settleTime = time.Second
	// levelPatience is how long one feed may take to come level with another.
	levelPatience = 2 * time.Second
	// openPatience is how long a new share waits for its slots.
	openPatience = 30 * time.Second
)

// gatherer brings the shares of each database onto as few feeds as it can. It is one goroutine.
type gatherer struct {
	*Keeper
	// refused has the shares that a feed could not take in, and when to try again.
	refused map[pairing]refusal
	// opened has when shares were opened lately.
	opened map[feedback.ShareRef]time.Time
	// quiet has the last mark of each database, in a relay without WAL.
	quiet map[string]feedback.Quiet
	// found is what Keeper.apart is going to be after this pass.
	found map[feedback.ShareRef]feedback.Apart
	// known has the facts that this pass has looked up since it last waited for a feed or changed one. Each share is
	// compared with every earlier feed, and its facts take a walk through all slots.
	known map[feedback.ShareRef]feedback.Candidate
}

type pairing struct {
	guest feedback.ShareRef
	host  feedback.FeedID
}

type refusal struct {
	feedback.Refusal
	// seen says that this pass has come by it.
	seen bool
}

func (g *gatherer) run(ctx context.Context) {
	g.refused, g.quiet = map[pairing]refusal{}, map[string]feedback.Quiet{}
	g.opened = map[feedback.ShareRef]time.Time{}
	var pacer notify.Pacer
	for ctx.Err() == nil {
		edited := g.Slots.Edited()
		g.pass(ctx)
		pacer.Wait(ctx, false, edited, nil)
		notify.Pause(ctx, 50*time.Millisecond, nil)
	}
}

func (g *gatherer) pass(ctx context.Context) {
	g.found, g.known = map[feedback.ShareRef]feedback.Apart{}, map[feedback.ShareRef]feedback.Candidate{}
	// Shares move only to a feed that comes earlier, so none moves in a circle.
	ranked := g.Feeds.Receiving()
	slices.SortStableFunc(ranked, func(a, b *feeds.Feed) int { return len(b.OpenShares()) - len(a.OpenShares()) })
	for i, host := range ranked {
		var guests []*feeds.Share
		for _, other := range ranked[i+1:] {
			if other.Key().Database == host.Key().Database {
				guests = append(guests, other.OpenShares()...)
			}
		}
		if err := g.gather(ctx, host, guests); err != nil && ctx.Err() == nil {
			g.Log.Debug("could not share a feed", host.Field(), zap.Error(err))
		}
		if err := g.tidy(ctx, host); err != nil && ctx.Err() == nil {
			g.Log.Debug("could not end a feed's unused shares", host.Field(), zap.Error(err))
		}
	}
	for pair, r := range g.refused {
		g.refused[pair] = refusal{Refusal: r.Refusal}
		if !r.seen && r.Due(time.Now()) {
			delete(g.refused, pair)
		}
	}
	maps.DeleteFunc(g.opened, func(_ feedback.ShareRef, at time.Time) bool { return time.Since(at) > openPatience })
	g.mu.Lock()
	defer g.mu.Unlock()
	g.apart = g.found
}

// facts describes a share as the decision to share it sees it.
func (g *gatherer) facts(share *feeds.Share) feedback.Candidate {
	if facts, known := g.known[share.Ref()]; known {
		return facts
	}
	record, status, key, use := share.Record(), share.Status(), share.Key(), g.Slots.Use(share)
	facts := feedback.Candidate{
		Asking: key.Asking(), TwoPhase: key.TwoPhaseAt != 0, NoFailover: key.NoFailover,
		Slots: len(use.Slots), Moving: use.Moving, Limited: use.Limited, Named: g.Cluster.Votes(share.Slot),
		Ready: share.Cover().Verified && status.CaughtUp && !record.Parked && !status.Waits &&
			time.Since(status.Since) >= settleTime,
		Burdened: status.Burdened, Splits: g.splitsOf(share),
	}
	g.known[share.Ref()] = facts
	return facts
}

// gather has a feed serve those of some other feeds' shares that it can.
func (g *gatherer) gather(ctx context.Context, host *feeds.Feed, guests []*feeds.Share) error {
	if len(guests) == 0 {
		return nil
	}
	var admissible []*feeds.Share
	hosting := g.hostFacts(host)
	for _, guest := range guests {
		if g.found[guest.Ref()] == handed {
			continue
		}
		facts, pair := g.facts(guest), pairing{guest: guest.Ref(), host: host.ID}
		twin := twinOn(host, guest)
		apart := facts.ApartFrom(hosting, time.Now())
		if r, has := g.refused[pair]; has && !apart.Set() && !r.Due(time.Now()) {
			g.refused[pair], apart = refusal{Refusal: r.Refusal, seen: true}, r.Apart
		}
		switch {
		case facts.Slots == 0: // Such a feed is kept for its history, or is about to go.
		case twin != nil && host.Plain() && guest.Plain(): // Those are merged.
		case twin != nil && facts.MayFollow(g.facts(twin)):
			if err := g.handOver(ctx, guest, twin); err != nil {
				return err
			}
		case twin != nil && !g.opened[twin.Ref()].IsZero():
			g.found[guest.Ref()] = handed
		case !g.Enabled:
			g.found[guest.Ref()] = feedback.Disabled
		case apart.Set():
			g.keepApart(guest, apart)
		case twin == nil:
			admissible = append(admissible, guest)
		}
	}
	if len(admissible) == 0 {
		return nil
	}
	return g.admit(ctx, host, admissible)
}

// handed marks in gatherer.found a share whose slots have just left, or are about to. No further feed takes it in.
var handed = feedback.Apart{Cause: "its slots go on from another feed"}

// keepApart notes why a share is not on another feed. The first feed's reason stands, unless that feed has other
// options or can take in no key at all.
func (g *gatherer) keepApart(guest *feeds.Share, why feedback.Apart) {
	if known := g.found[guest.Ref()]; !known.Set() || known.Reason == feedback.ApartOptions {
		g.found[guest.Ref()] = why
	}
}

// hostFacts describes a feed that is to take in further keys.
func (g *gatherer) hostFacts(host *feeds.Feed) (facts feedback.Candidate) {
	for i, share := range host.OpenShares() {
		if i == 0 {
			facts = g.facts(share)
		} else {
			facts = facts.With(g.facts(share))
		}
	}
	// A reconnection would have a streamed transaction begin anew.
	facts.Ready = facts.Ready && host.Log().Staged() == 0
	return facts
}

// twinOn returns a feed's open share with the key of another's, or nil.
func twinOn(host *feeds.Feed, guest *feeds.Share) *feeds.Share {
	for _, share := range host.OpenShares() {
		if share.Key().Equal(guest.Key()) {
			return share
		}
	}
	return nil
}

// handOver has a share's slots go on from one with the same key on another feed, from where both feeds are now.
func (g *gatherer) handOver(ctx context.Context, guest, twin *feeds.Share) error {
	defer clear(g.known)
	var pins feeds.Pins
	defer pins.Release()
	if pinned := pins.TryAdd(twin.Feed); !pinned {
		return nil
	}
	waiting, cancel := context.WithTimeout(ctx, levelPatience)
	defer cancel()
	_, theirs := guest.Range()
	twin.Await(waiting, theirs)
	_, ours := twin.Range()
	guest.Await(waiting, ours)
	unlock := guest.TryLock()
	if unlock == nil {
		return nil
	}
	defer unlock()
	start, end := twin.Range()
	_, reached := guest.Range()
	at := g.guarded(twin.Feed, min(end, reached))
	level := end >= theirs && at >= max(start, min(ours, twin.Status().Acknowledged))
	if !level || !twin.Cover().Verified || !twin.Continues(guest.Feed) || !twin.Entry().Open() ||
		guest.Record().Phase != feedback.FeedReceiving || g.Slots.Use(guest).Moving {
		return nil
	}
	if err := g.Slots.HandOver(ctx, guest, twin, at); err != nil {
		return err
	}
	g.found[guest.Ref()] = handed
	delete(g.opened, twin.Ref())
	g.Log.Info("slots go on from a shared feed", guest.Field(), zap.String("to", string(twin.Slot)),
		zap.Strings("publications", guest.Key().Publications), zap.Stringer("lsn", at))
	return nil
}

// tidy ends the shares of a feed that no slot goes on from, and those that may no longer share. It forgets ended ones
// that the log no longer has.
func (g *gatherer) tidy(ctx context.Context, feed *feeds.Feed) error {
	if feed.Record().Sharing == nil {
		return nil
	}
	if err := g.forget(feed); err != nil || len(g.unwanted(feed)) == 0 {
		return err
	}
	unlock := feed.TryLock()
	if unlock == nil {
		return nil
	}
	defer unlock()
	doubts := g.unwanted(feed)
	if len(doubts) == 0 || feed.Record().Phase != feedback.FeedReceiving || ctx.Err() != nil {
		return nil
	}
	defer clear(g.known)
	return g.Streams.Between(feed, func() error {
		_, end := feed.Range()
		if feed.Record().Sharing.Past(end) { // The stream sees to that first.
			return nil
		}
		return feed.EditShares(func(sharing *catalog.Sharing) { sharing.End(doubts, end) })
	})
}

// unwanted returns the open shares that a feed is to end. It leaves the feed's last one, and a feed that has no slots.
func (g *gatherer) unwanted(feed *feeds.Feed) feedback.Doubts {
	open, doubts, used := feed.OpenShares(), feedback.Doubts{}, false
	for _, share := range open {
		use := g.Slots.Use(share)
		used = used || len(use.Slots) > 0 || use.Dropped
		switch {
		case use.Limited:
			doubts[share.Ref().Share] = feedback.Limited
		case len(use.Slots) == 0 && !use.Dropped && time.Since(g.opened[share.Ref()]) > openPatience:
			doubts[share.Ref().Share] = feedback.Apart{}
		}
	}
	if len(open) == 1 || !used || feed.Log().Staged() > 0 {
		return nil
	}
	return doubts
}

// forget removes the shares that no slot and no comparison with the upstream can need any more.
func (g *gatherer) forget(feed *feeds.Feed) error {
	record := feed.Record()
	start, _ := feed.Range()
	gone := map[feedback.ShareID]bool{}
	for _, share := range record.Shares() {
		if !share.Held && share.End() <= min(start, cmp.Or(record.Trimmed.From, protocol.MaxLSN)) &&
			!g.Slots.Refers(feed.Share(share.ID)) {
			gone[share.ID] = true
		}
	}
	if len(gone) == 0 {
		return nil
	}
	return feed.Store(func(r *catalog.Feed) {
		r.Handovers = slices.DeleteFunc(slices.Clone(r.Handovers), func(h catalog.Handover) bool { return gone[h.Share] })
		r.EditShares(func(sharing *catalog.Sharing) {
			sharing.Shares = slices.DeleteFunc(sharing.Shares, func(s catalog.Share) bool { return gone[s.ID] })
		})
	})
}
