package upkeep

import (
	"context"
	"errors"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Creator makes feeds. It is safe for concurrent use.
type Creator struct {
	Feeds   *feeds.Set
	Streams *logical.Streams
	Room    *RoomMaker
	Log     *zap.Logger

	turns turns
}

// Seed is what a new feed is made from.
type Seed struct {
	// Slot is the upstream slot that is copied.
	Slot protocol.SlotName
	// Place advances the feed's copy of that slot to where the feed is to begin, and returns that.
	// Without it the feed begins where Slot stands.
	Place func(feed *feeds.Feed) (begin protocol.LSN, err error)
	// From may be the record of the feed that the new one's slots come from. The new one then continues its census, and
	// is parked if that feed is, since it begins as far behind.
	From catalog.Feed
	// Shares are those of From that the new feed has too, under the same numbers. They count only if From is shared.
	Shares []feedback.ShareID
	// QuietUntil goes into the feed's record.
	QuietUntil protocol.LSN
}

// Create makes a feed, pins it and starts its stream. conn must be a control connection for the key.
// Whatever a failure or a crash leaves is a feed without slots, which is retired like any other.
func (c *Creator) Create(
	ctx context.Context, pins *feeds.Pins, conn *upstream.Conn, key catalog.FeedKey, seed Seed,
) (*feeds.Feed, error) {
	c.Room.makeRoomForFeed(ctx)
	f, err := c.recordIntent(ctx, pins, conn, catalog.Feed{
		Key: key, Census: seed.From.Census, Parked: seed.From.Parked, WALEnds: seed.From.WALEnds, QuietUntil: seed.QuietUntil,
	})
	if err != nil {
		return nil, err
	}
	if err := conn.CopyLogicalSlot(seed.Slot, f.Slot); err != nil {
		if code := protocol.CodeOf(err); code == protocol.ConfigurationLimitExceeded || code == protocol.DuplicateObject {
			err = errors.Join(err, c.Feeds.Delete(f, feedback.FeedAbandon)) // It is certain that there is no slot of ours.
		}
		return nil, err
	}
	if seed.Place == nil {
		seed.Place = func(*feeds.Feed) (protocol.LSN, error) { return conn.AdvanceLogicalSlot(ctx, f.Slot, 0) }
	}
	begin, err := seed.Place(f)
	if err != nil {
		return nil, err
	}
	if begin < key.TwoPhaseAt {
		return nil, protocol.Errorf(protocol.CannotConnectNow,
			"a two-phase feed cannot begin at %s until the slot's feed has come that far", key.TwoPhaseAt)
	}
	if key.TwoPhaseAt != 0 {
		key.TwoPhaseAt = begin // Its first stream starts there, and makes its upstream slot two-phase.
	}
	if err := c.Streams.Survey(ctx, f, conn); err != nil {
		return nil, err
	}
	if err := f.CreateLog(begin); err != nil {
		return nil, err
	}
	err = f.Step(feedback.FeedBegin, func(r *catalog.Feed) {
		r.Begin, r.Key = begin, key
		if seed.From.Sharing != nil && len(seed.Shares) > 0 {
			r.EditShares(func(sharing *catalog.Sharing) { *sharing = seed.From.Sharing.From(begin, seed.Shares) })
		}
	})
	if err != nil {
		return nil, err
	}
	c.Log.Info("created a feed", f.Field(), zap.String("database", key.Database),
		zap.Stringer("plugin", key.Plugin), zap.Strings("publications", key.Publications), zap.Stringer("lsn", begin))
	c.Streams.Start(f)
	return f, nil
}

// MakeRoom gives up an unused feed if the relay has no room for another. It fails if there is still none.
func (c *Creator) MakeRoom(ctx context.Context) error {
	c.Room.makeRoomForFeed(ctx)
	return c.Feeds.CheckRoom()
}

// recordIntent records the feed before its slot exists, also on the mirror, so that after a crash or a
// promotion the slot is known as ours. It looks at the upstream first, so that another's slot never is.
func (c *Creator) recordIntent(
	ctx context.Context, pins *feeds.Pins, conn *upstream.Conn, record catalog.Feed,
) (*feeds.Feed, error) {
	taken, err := conn.OwnSlots()
	if err != nil {
		return nil, err
	}
	identity, err := conn.Identify()
	if err != nil {
		return nil, err
	}
	record.SystemID = identity.SystemID
	if record.History, err = conn.History(identity.Timeline); err != nil {
		return nil, err
	}
	if conn.Standby() {
		if record.Standby, err = conn.StartTime(); err != nil {
			return nil, err
		}
	}
	addition := feeds.Addition{
		Record: record, Event: feedback.FeedCreate, Wait: commit.Confirmed,
		CheckName: func(name protocol.SlotName) error {
			if slices.Contains(taken, name) {
				return cluster.NameTaken(name)
			}
			return nil
		},
	}
	for {
		f, err := c.Feeds.Add(ctx, pins, addition)
		// Another job may have taken the room that was made for this one.
		if protocol.CodeOf(err) != protocol.ConfigurationLimitExceeded || !c.Room.forgetForRoom(ctx) {
			return f, err
		}
	}
}
