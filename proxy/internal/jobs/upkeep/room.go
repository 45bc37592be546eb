package upkeep

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

const (
	// lookInterval is how often the upstream's slots and walsenders are counted while there is an unused feed.
	lookInterval = 2 * time.Second
	// roomPatience is the longest that anybody waits for room. Then they try their command anyway.
	roomPatience = 5 * time.Second
	// walsenderExitTime is how long the walsender of a feed that was given up may take to exit. No further feed is
	// given up for a walsender meanwhile.
	walsenderExitTime = time.Second
	// leaveInterval is how often a caller looks whether the feeds that it waits for have left.
	leaveInterval = 10 * time.Millisecond
)

// RoomMaker gives up unused feeds that are in somebody's way. Such a feed is kept only so that a dropped slot can be
// restored. The RoomMaker chooses the feeds and waits, and its Keeper retires them. It is safe for concurrent use.
type RoomMaker struct {
	Keeper  *Keeper
	Cluster *cluster.Cluster
	Dialer  *upstream.Dialer

	// counting has one key. Its holder counts the upstream's slots, and gives up feeds by that count.
	counting notify.Locks[struct{}]
	// lastGivenUp is when a feed was last given up, or stopped after that. It is nil before the first.
	lastGivenUp atomic.Pointer[time.Time]
}

// Run keeps the upstream's last slots and walsenders free for clients that do not come through the relay, until ctx
// ends. It also keeps the logs that are only for rewinds from taking the relay's last room, which sessions need too.
func (m *RoomMaker) Run(ctx context.Context) {
	failing := false
	for notify.Pause(ctx, lookInterval, nil) {
		m.forgetForRoom(ctx)
		err := m.keepHeadroom(ctx, 0, "")
		if err != nil && !failing && ctx.Err() == nil {
			m.Keeper.Log.Warn("could not make sure that unused feeds leave room on the upstream", zap.Error(err))
		}
		failing = err != nil
	}
}

// MakeRoomForSlot implements upstream.RoomMaker.
func (m *RoomMaker) MakeRoomForSlot(ctx context.Context, name protocol.SlotName) {
	occasion := " when a slot was to be created"
	if name != "" {
		occasion = fmt.Sprintf(" when slot %q was to be created", name)
	}
	m.warn(m.keepHeadroom(ctx, 1, occasion))
}

// keepHeadroom gives up unused feeds until the upstream has its headroom, and wanted slots beyond that.
func (m *RoomMaker) keepHeadroom(ctx context.Context, wanted int, occasion string) error {
	if len(m.Keeper.unused(anyFeed)) == 0 && (wanted == 0 || len(m.Keeper.leaving(anyFeed)) == 0) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	unlock, err := m.counting.Lock(ctx, struct{}{})
	if err != nil {
		return err
	}
	defer unlock()
	// These are listed before the count. So a feed that leaves meanwhile has too few given up, and never too many.
	leaving := m.Keeper.leaving(anyFeed)
	slots, walsenders, err := m.count(ctx)
	if err != nil {
		return err
	}
	shortfall := slots.Shortfall(wanted)
	why := fmt.Sprintf("the upstream had %d of its %d replication slots in use", slots.Used, slots.Max)
	if walsenders.Shortfall(0) > shortfall {
		shortfall = walsenders.Shortfall(0)
		why = fmt.Sprintf("the upstream had %d of its %d walsenders in use", walsenders.Used, walsenders.Max)
	}
	if shortfall == 0 {
		return nil
	}
	given, err := m.giveUp(ctx, anyFeed, shortfall-len(leaving), why+occasion)
	m.await(ctx, append(leaving, given...), feedback.FeedLife.Leaving)
	return err
}

// count reads the upstream's occupancy. It prefers an ordinary connection, which takes no walsender itself. Only the
// databases of feeds are known to admit the relay.
func (m *RoomMaker) count(ctx context.Context) (slots, walsenders feedback.Occupancy, err error) {
	target := upstream.Target{Mode: upstream.Ordinary}
	for _, feed := range m.Keeper.Feeds.Receiving() {
		if feed.Healthy() {
			target.Database = feed.Key().Database
		}
	}
	verify := m.Cluster.VerifySession
	conn, err := m.Dialer.To(target).Dial(ctx, upstream.ForControl)
	if protocol.CodeOf(err) == protocol.TooManyConnections {
		target.Mode, verify = upstream.Logical, m.Cluster.Verify
		conn, err = m.Dialer.To(target).Dial(ctx, upstream.ForControl)
	}
	if err != nil {
		return slots, walsenders, err
	}
	defer conn.Close()
	if err := verify(conn); err != nil {
		return slots, walsenders, err
	}
	return conn.Occupancy()
}

// MakeRoomForWalsender implements upstream.RoomMaker.
func (m *RoomMaker) MakeRoomForWalsender(ctx context.Context) bool {
	if last := m.lastGivenUp.Load(); last != nil && time.Since(*last) < walsenderExitTime {
		return notify.Pause(ctx, walsenderExitTime/20, nil)
	}
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	given, err := m.giveUp(ctx, anyFeed, 1, "the upstream had no free walsender")
	m.warn(err)
	m.await(ctx, given, func(life feedback.FeedLife) bool { return life.Next() == feedback.FeedStop })
	if len(given) > 0 {
		m.lastGivenUp.Store(new(time.Now()))
	}
	return len(given) > 0 && ctx.Err() == nil
}

// makeRoomForFeed gives up an unused feed if the relay has no room for another.
func (m *RoomMaker) makeRoomForFeed(ctx context.Context) {
	k := m.Keeper
	forgot := m.forgetForRoom(ctx)
	full := k.Feeds.CheckRoom()
	if full == nil || forgot {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	// A feed whose log a leg still needs would stay in the relay.
	deletable := func(feed *feeds.Feed) bool { return k.Claims.UseOf(feed.ID).LegsUntil == 0 }
	given, err := m.giveUp(ctx, deletable, 1, fmt.Sprint("a new feed was needed, and ", full))
	m.warn(err)
	m.await(ctx, given, func(life feedback.FeedLife) bool { return life.Next() != "" })
}

// forgetForRoom gives up logs that are kept only for rewinds, until the relay has room for another feed. It reports
// whether it gave up any.
func (m *RoomMaker) forgetForRoom(ctx context.Context) (forgot bool) {
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	for ctx.Err() == nil && m.Keeper.Feeds.CheckRoom() != nil {
		remembered := m.Keeper.forgetOldest()
		if remembered == nil {
			break
		}
		forgot = true
		m.await(ctx, []*feeds.Feed{remembered}, func(life feedback.FeedLife) bool { return life.Next() != "" })
	}
	return forgot
}

// OnlyUnusedFeedsIn reports whether a database has feeds with upstream slots, and no live slot needs any of those.
func (m *RoomMaker) OnlyUnusedFeedsIn(database string) bool {
	k, within := m.Keeper, inDatabase(database)
	needed := slices.ContainsFunc(k.Feeds.Receiving(), func(feed *feeds.Feed) bool {
		life := k.life(feed)
		return within(feed) && !life.Unused() && !life.Leaving()
	})
	return !needed && len(k.unused(within))+len(k.leaving(within)) > 0
}

// Vacate gives up a database's unused feeds for a command that needs the database to itself.
func (m *RoomMaker) Vacate(ctx context.Context, database, command, role string) {
	ctx, cancel := context.WithTimeout(ctx, roomPatience)
	defer cancel()
	within := inDatabase(database)
	why := fmt.Sprintf("role %q ran %s, which needed database %q to itself", role, command, database)
	_, err := m.giveUp(ctx, within, len(m.Keeper.unused(within)), why)
	m.warn(err)
	m.await(ctx, m.Keeper.leaving(within), feedback.FeedLife.Leaving)
}

// giveUp gives up to count of the chosen unused feeds, those that matter least first, and returns them.
func (m *RoomMaker) giveUp(
	ctx context.Context, chosen feedFilter, count int, why string,
) (given []*feeds.Feed, err error) {
	for _, feed := range m.Keeper.unused(chosen) {
		if len(given) >= count {
			break
		}
		done, err := m.Keeper.giveUp(ctx, feed, why)
		if err != nil {
			return given, err
		}
		if done {
			given = append(given, feed)
			m.lastGivenUp.Store(new(time.Now()))
		}
	}
	return given, nil
}

// await returns once none of the feeds is pending, or ctx ends.
func (m *RoomMaker) await(ctx context.Context, all []*feeds.Feed, pending func(feedback.FeedLife) bool) {
	for _, feed := range all {
		for pending(m.Keeper.life(feed)) && ctx.Err() == nil {
			m.Keeper.hurry.Fire()
			notify.Pause(ctx, leaveInterval, nil)
		}
	}
}

// warn logs a failure that the caller does not pass on, since its own command may succeed all the same.
func (m *RoomMaker) warn(err error) {
	if err != nil {
		m.Keeper.Log.Warn("could not give up an unused feed", zap.Error(err))
	}
}
