//go:build torture

package torture

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// Every sharer has the updates of tally, so that it gets an audit's mark.
	sharersSchema = `
CREATE PUBLICATION marks FOR TABLE tally;
CREATE PUBLICATION wides FOR TABLE tally, wide;
CREATE PUBLICATION inserts FOR TABLE t, scratch WITH (publish = 'insert, truncate');
CREATE PUBLICATION removals FOR TABLE wide, scratch WITH (publish = 'delete, truncate');
`
	// The alterations concern only these tables. PostgreSQL has no one answer for a row of a transaction that was open
	// while the row's publication changed, so the lock waits until there is no such row.
	alteration = "LOCK scratch, wide IN SHARE ROW EXCLUSIVE MODE; ALTER PUBLICATION %s SET %s"
	// One round in alterationOdds alters a publication.
	alterationOdds = 3
)

// sharer is a tap with a publication of its own, whose tables other consumers have too.
type sharer struct {
	*tap
	publication string
	// forms are what follows ALTER PUBLICATION ... SET. The first is in force.
	forms []string
	// seen is where the last look found the tap on a shared feed, and stays has the ranges between two such looks.
	seen  sighting
	stays []sighting
}

// sighting is a range in which a feed served a key among others.
type sighting struct {
	feed       protocol.SlotName
	start, end protocol.LSN
}

// sharing has the sharers, and alters their publications. It has random numbers of its own.
type sharing struct {
	sharers []*sharer
	random  *rand.Rand
	// altering counts the alterations that are under way, and altered those that were begun.
	altering atomic.Int32
	altered  int
}

// newSharers creates the sharers' references. It leaves their taps to the caller.
func (c *cluster) newSharers() (taps []*tap) {
	add := func(t *tap, publications string, options []string, forms ...string) {
		t.logical, t.own = true, c.newReference(&decoding{
			plugin: pgoutput.plugin, reference: "reference_" + t.slot, newFolder: newAssembler,
			options: append([]string{"proto_version", "1", "publication_names", publications}, options...),
		})
		own, _, _ := strings.Cut(publications, ",")
		c.sharers, taps = append(c.sharers, &sharer{tap: t, publication: own, forms: forms}), append(taps, t)
	}
	// The row filter keeps its key apart for as long as it lasts.
	add(&tap{slot: "delayed_wide_tap", path: consumerPath, delay: delay}, "wides", nil,
		"TABLE tally, wide", "TABLE tally, wide, scratch", "TABLE tally, scratch", "TABLE tally, wide WHERE (id < 25)")
	add(&tap{slot: "insert_tap", path: consumerPath, streams: true}, "inserts,marks", nil,
		"TABLE t, scratch", "TABLE t, wide", "TABLE t")
	add(&tap{slot: "tier_removal_tap", path: tierConsumerPath}, "removals,marks", []string{"messages", "true"},
		"(publish = 'delete, truncate')", "(publish = 'update, delete')", "(publish = 'insert')")
	return taps
}

// alter gives a sharer's publication another form within some time, in the background. One time in three that is undone
// a moment later.
func (c *cluster) alter(within time.Duration) {
	random := c.random
	s := c.sharers[random.IntN(len(c.sharers))]
	other := 1 + random.IntN(len(s.forms)-1)
	steps := []string{s.forms[other], s.forms[0]}
	if random.IntN(3) > 0 {
		steps, s.forms[0], s.forms[other] = steps[:1], s.forms[other], s.forms[0]
	}
	pause, moment := time.Duration(random.Int64N(int64(within)+1)), time.Duration(random.Int64N(int64(maxGap)))
	c.note("  within %s, %s is SET %s", within, s.publication, strings.Join(steps, ", and then "))
	c.altered++
	c.altering.Add(1)
	c.background.Go(func() {
		defer c.altering.Add(-1)
		for _, form := range steps {
			nap(c.ctx, pause)
			retry(c.ctx, func() error {
				_, err := ask(c.ctx, c.primaryConninfo(), fmt.Sprintf(alteration, s.publication, form))
				return c.expectFault(err)
			})
			pause = moment
		}
	})
}

// alterNow alters a publication, and waits for that. The primary must be up.
func (c *cluster) alterNow() {
	c.awaitAlterations()
	c.alter(0)
	c.awaitAlterations()
}

// maybeAlter has some rounds alter a publication among their faults. A round with a promotion is not one of them, since
// a feed that is split off cannot fail over until its slot has been copied.
func (c *cluster) maybeAlter(hand []card) {
	if c.random.IntN(alterationOdds) == 0 && !slices.ContainsFunc(hand, func(f card) bool { return f.promotion }) {
		c.alter(maxHold)
	}
}

func (c *cluster) awaitAlterations() {
	c.await(func() error { return unless(c.altering.Load() == 0, "a publication has yet to be altered") })
}

// awaitSharing waits until the first relay's sharers are on a shared feed, unless a publication has been altered. From
// then on a key may have to stay apart.
func (c *cluster) awaitSharing() {
	for _, s := range c.sharers {
		c.await(func() error {
			c.noteSharing()
			return unless(c.altered > 0 || s.path != consumerPath || s.seen.feed != "", "%s shares no feed", s.slot)
		})
	}
}

// noteSharing notes which sharers have stayed on a shared feed of the first relay since the last call.
func (c *cluster) noteSharing() {
	feeds := c.first().Status().Feeds
	for _, s := range c.sharers {
		before := s.seen
		s.seen = sight(feeds, protocol.SlotName(s.slot))
		if s.seen.feed != "" && s.seen.feed == before.feed && s.seen.start <= before.end {
			s.stays = append(s.stays, sighting{feed: before.feed, start: before.end, end: s.seen.end})
		}
	}
}

// sight returns where a slot shares a feed, or the zero value.
func sight(feeds []admin.Feed, slot protocol.SlotName) sighting {
	for _, feed := range feeds {
		open := slices.DeleteFunc(slices.Clone(feed.Shares), func(s admin.Share) bool { return s.EndLSN != 0 })
		for _, share := range open {
			if len(open) > 1 && slices.Contains(share.Slots, slot) {
				return sighting{feed: feed.Name, start: share.StartLSN, end: feed.EndLSN}
			}
		}
	}
	return sighting{}
}

// checkShared fails a run in which no sharer was served from a shared feed, or in which none ever left one.
func (c *cluster) checkShared() {
	shared, logs := 0, c.first().Log()+c.mirror().Log()
	for _, s := range c.sharers {
		if s.path == consumerPath {
			n := 0
			for _, stay := range s.stays {
				n += len(s.own.from(stay.start)) - len(s.own.from(stay.end))
			}
			shared += n
			c.t.Logf("%s got at least %d of %d transactions from a shared feed", s.slot, n, s.own.compared)
		}
	}
	splits := strings.Count(logs, "slots go on from a feed of their own")
	c.t.Logf("%d publications were altered; keys joined a feed %d times, and left one %d times",
		c.altered, strings.Count(logs, "slots go on from a shared feed"), splits)
	if shared == 0 {
		c.t.Error("nothing was served from a shared feed")
	}
	if splits == 0 && c.altered >= 5 {
		c.t.Error("no key has left a shared feed")
	}
}
