// Package rekey moves a slot to a feed with another key, when its consumer asks for other publications or options.
//
// A direct slot would decode its whole backlog anew. So does the relay, if a feed with that key reaches back
// far enough or the margin has kept the backlog on the upstream. Otherwise the old route is served up to where
// the new feed starts, as far as its Fit allows. Either way the old route stays as a spare until the consumer has
// confirmed more than it held, since a stream that confirms nothing must leave no trace.
package rekey

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// errTrimmed refuses a route whose beginning has been trimmed since it was chosen.
var errTrimmed error = protocol.Errorf(protocol.CannotConnectNow,
	"the feed for the new publications or options was trimmed meanwhile")

// errShareEnded refuses a change while the slot waits for a feed of its own.
var errShareEnded error = protocol.Errorf(protocol.CannotConnectNow,
	"the slot cannot change its publications or options until it has a feed again").
	WithHint("Run walrelay status to see why.")

// Changer is safe for concurrent use.
type Changer struct {
	Slots   *slots.Table
	Copies  slots.TableCopies
	Feeds   *feeds.Set
	Streams *logical.Streams
	Creator *upkeep.Creator
	Control *cluster.Control
	Present present.Waiter
}

// change is one change of key.
type change struct {
	*Changer
	slot catalog.Slot
	key  catalog.FeedKey
	// wanted are positions from which on the new feed would be of use, short of the whole backlog.
	wanted []protocol.LSN
	// pins has the feeds of the slot's routes, and those that the change considers.
	pins feeds.Pins
	// old is the share that the slot's route ends in.
	old  *feeds.Share
	conn *upstream.Conn
	// endTurn lets other jobs that need a feed with the key go on.
	endTurn func()
	// waited says that the old feed has had its time to catch up.
	waited bool
	// beginsTwoPhase says that the change makes the slot two-phase, no earlier than the key says.
	beginsTwoPhase bool
}

// Change moves a slot to a feed with a key. The caller has the slot locked, and has leased it for a stream that has
// not begun. wanted has the position that the stream asks for, or those that a relay downstream would have a use for.
func (ch *Changer) Change(
	ctx context.Context, name protocol.SlotName, key catalog.FeedKey, wanted []protocol.LSN,
) error {
	// A share that has ended gets no further, and its slots are about to have a feed of their own.
	for began := time.Now(); ; {
		edited := ch.Slots.Edited()
		err := ch.change(ctx, name, key, wanted)
		if !errors.Is(err, errShareEnded) || time.Since(began) > catchUpPatience {
			return err
		}
		if !notify.Pause(ctx, time.Second, edited) {
			return context.Cause(ctx)
		}
	}
}

func (ch *Changer) change(
	ctx context.Context, name protocol.SlotName, key catalog.FeedKey, wanted []protocol.LSN,
) (err error) {
	c := &change{Changer: ch, key: key, wanted: wanted}
	defer c.pins.Release()
	if c.slot, err = ch.Slots.PinFeeds(ctx, &c.pins, name); err != nil {
		return err
	}
	if !c.slot.Fed() {
		return slots.Invalidated(name)
	}
	c.old = ch.Feeds.Share(c.slot.Logical.Last())
	if c.old.Record().Salvage != nil {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q has only the salvaged changes of the publications %s", name, c.old.Key().PublicationNames())
	}
	// If the upstream is down, what is spooled may still do.
	_ = ch.Streams.CompleteKey(ctx, c.old.Feed)
	if c.old.Serves(key) {
		return nil
	}
	if key.TwoPhaseAt == feedback.TwoPhaseAsked {
		c.beginTwoPhase()
	} else if err := c.useWhatIsSpooled(ctx); !errors.Is(err, errTrimmed) {
		return err
	}
	if !c.old.Entry().Open() {
		return errShareEnded
	}
	// Slots that leave one feed together can share a new one. That begins no earlier than the old one's upstream slot.
	c.endTurn, err = ch.Creator.AwaitTurn(ctx, key, max(c.slot.Flushed, c.old.Status().Acknowledged))
	if err != nil {
		return err
	}
	defer c.endTurn()
	conn, err := ch.Control.Logical(ctx, key)
	if err != nil {
		return err
	}
	defer conn.Close()
	c.conn = conn.Conn
	feed, err := c.findFeed(ctx)
	if err != nil {
		return err
	}
	if len(key.Publications) > 0 && c.conn.MajorVersion() >= 18 { // The stream warns of those that do not exist.
		if err := ch.Streams.Survey(ctx, feed.Feed, c.conn); err != nil {
			return err
		}
	}
	return c.bridgeTo(ctx, feed)
}

// useWhatIsSpooled goes over to a feed that has the whole backlog, or back to a spare route.
// It needs no upstream. If the spool has neither, it fails with errTrimmed.
func (c *change) useWhatIsSpooled(ctx context.Context) error {
	shared, err := c.sharedFeed(ctx)
	if err != nil {
		return err
	}
	var routes []feedback.Route
	if shared != nil && shared.Cover().Start <= c.slot.Flushed {
		routes = append(routes, shared.Ref().Route())
	}
	for _, spare := range c.slot.Logical.Spares {
		feed := c.Feeds.Share(spare.Last())
		// If the present route was only looked at, it does not matter what has become of its feed.
		if feed.Serves(c.key) && (c.slot.Flushed <= spare.Left || feed.Continues(c.old.Feed)) {
			routes = append(routes, spare.Route)
		}
	}
	for _, route := range routes {
		if err := c.take(ctx, route); !errors.Is(err, errTrimmed) {
			return err
		}
	}
	return errTrimmed
}

// sharedFeed pins the feed with the key that reaches back furthest, and returns it if it is on the slot's history.
func (c *change) sharedFeed(ctx context.Context) (feed *feeds.Share, err error) {
	if !c.beginsTwoPhase {
		feed, err = c.Feeds.PinHealthy(ctx, &c.pins, c.key)
	}
	if feed == nil || !feed.Continues(c.old.Feed) {
		return nil, err
	}
	return feed, nil
}

// take puts the slot on a route, and keeps the one before as a spare. The mirror must have the change
// before the stream begins: after a promotion it would make it again, when a table copy may have begun.
func (c *change) take(ctx context.Context, route feedback.Route) error {
	_, end := c.old.Range()
	return c.Slots.Update(ctx, commit.Confirmed, func(tx *slots.Tx) error {
		d := tx.Slot(c.slot.Name)
		if !d.Fed() {
			return slots.Invalidated(c.slot.Name)
		}
		d.Reroute(func(next *catalog.Subscription) {
			left := feedback.Spare{Route: next.Route, Left: d.Flushed, Until: max(end, d.Flushed)}
			next.Spares, next.Route = next.Spares.With(left, route.Last()), route
			if c.beginsTwoPhase {
				next.TwoPhaseAt = c.Feeds.Get(route.Feed).Key().TwoPhaseAt
			}
			// There is no way back from such a change, as there is none in PostgreSQL.
			if c.beginsTwoPhase || c.key.TwoPhaseAt == 0 && c.old.Key().TwoPhaseAt != 0 {
				next.Spares = nil
			}
		})
		if tx.CheckSpooled(d.Slot) != nil {
			return errTrimmed
		}
		d.CreditCopies(!c.old.Key().SamePublications(c.key))
		tx.Log(zap.InfoLevel, "a slot's consumer asks for other changes, and moves to another feed",
			slots.Field(d.Name), c.Feeds.Get(route.Feed).Field(),
			zap.Bool("has_the_backlog", len(route.From(d.Flushed).Legs) == 0))
		return nil
	})
}
