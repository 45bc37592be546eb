package feedback

import (
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// evictionDelay gives paused feeds time to discard their unfinished transactions, for which no slot is to blame.
const evictionDelay = 2 * time.Second

// Need is what the slots need of one log. A position is zero if nothing is needed.
type Need struct {
	// Oldest is the oldest position that a slot or a stream needs, also after a crash.
	Oldest protocol.LSN
	// Waiting is the same, without the slots and streams that may be evicted.
	Waiting protocol.LSN
	// Restorable is the oldest position that is kept only while there is room, as for a dropped slot.
	Restorable protocol.LSN
	// Kept is what the WAL log keeps for parked slots, wherever it starts.
	Kept Spans
}

// evictable reports whether an eviction would let the log be trimmed further.
func (n Need) evictable() bool { return older(n.Oldest, n.Waiting) }

// LogUsage describes the WAL log or a feed's log, which has the positions [Start, End).
type LogUsage struct {
	Start, End protocol.LSN
	// Size is the log's size on disk, in bytes.
	Size uint64
	// Expired is the position before which everything is older than spool.retain.
	Expired protocol.LSN
	Need
	// Tier is nil without an archive. With one, Start and Size are those of the spool's part.
	Tier *Tier
}

// FeedUsage describes a feed's log.
type FeedUsage struct {
	ID FeedID
	LogUsage
	// Lingers says that the feed is kept for a dropped slot or for rewinds, or waits to be retired. A feed that no slot
	// needs and that does not linger is about to get its first slot, and is not trimmed.
	Lingers bool
	Large   LargeItems
	// Unretained is a position before which the log keeps only what is needed.
	Unretained protocol.LSN
	// Frozen says that the backlog of the slots that wait is left out of Size.
	Frozen bool
}

// Sacrifice says which logs have given up spool.retain so far to make room for the feeds. A pass of retention takes one
// round of planning and trimming for each sacrifice.
type Sacrifice int

// The WAL gives up spool.retain before the feeds do.
const (
	NoSacrifice Sacrifice = iota
	WALSacrificed
	FeedsSacrificed
)

// SpoolUsage has the sizes, needs and settings from which Plan decides what to trim.
type SpoolUsage struct {
	// Limit is the most that the logs may take together.
	Limit uint64
	// SegmentSize is zero if there is no WAL log.
	SegmentSize protocol.SegmentSize
	WAL         LogUsage
	// WALRemnants is what the spool has from before WAL.Start, and WALReach is where that log begins with the archive.
	WALRemnants Spans
	WALReach    protocol.LSN
	Feeds       []FeedUsage
	// WALFull and FeedsFull come from the last plan. FeedsFullFor is the time since the feeds became full, or since the
	// last eviction if that was later.
	WALFull, FeedsFull bool
	FeedsFullFor       time.Duration
	Sacrificed         Sacrifice
	// Pressed says that the spool is to give up even what the archive lacks, if no slot needs it and there is no room.
	Pressed bool
	// Residue comes from the last plan too.
	Residue uint64
}

// RetentionPlan says what to do with the spool.
type RetentionPlan struct {
	// Starts has, for each log that is to be trimmed, its new start. The key zero stands for the WAL log.
	Starts map[FeedID]protocol.LSN
	// WALFull and FeedsFull say that the streams into those logs must pause.
	WALFull, FeedsFull bool
	// EvictBefore, unless zero, asks to evict the slots that need WAL before this position, if they may be.
	EvictBefore protocol.LSN
	// EvictFrom, unless zero, asks to evict the slot that needs the oldest part of this feed.
	EvictFrom FeedID
	// Residue, unless zero, is what the feeds took when they were over their limit though every consumer had caught up.
	// A log keeps its last item and whole tables until more arrives, so a pause would then never end. The feeds may
	// go a quarter of the limit past the residue, until they are within their limit again.
	Residue uint64
	// Again, unless it is NoSacrifice, asks for another round once the logs are trimmed and measured anew. The caller
	// passes it to that round as SpoolUsage.Sacrificed.
	Again Sacrifice
}

// Without returns the usage without the bytes of CrowdPlan.Frozen, in the logs and in the limit. So the logs share what
// the parked slots leave. That is at least an eighth of the limit, even if that was lowered since they were parked.
func (u SpoolUsage) Without(frozen map[FeedID]uint64) SpoolUsage {
	least := u.Limit / 8
	take := func(size *uint64, bytes uint64) {
		bytes = min(bytes, *size)
		*size, u.Limit = *size-bytes, max(minus(u.Limit, bytes), least)
	}
	take(&u.WAL.Size, frozen[0])
	u.Feeds = slices.Clone(u.Feeds)
	for i, feed := range u.Feeds {
		u.Feeds[i].Frozen = frozen[feed.ID] != 0
		take(&u.Feeds[i].Size, frozen[feed.ID])
	}
	return u
}

// Crowded reports whether something stands in the way of the limit.
func (p RetentionPlan) Crowded() bool { return p.WALFull || p.EvictBefore != 0 || p.FeedsFull }

// Plan decides how far to trim each log, and what follows if that is not enough. It never trims what is needed, unless
// the archive has it. WAL and feeds each get at least a quarter of the limit, and each may use what the other does not.
func (u SpoolUsage) Plan() RetentionPlan { return u.lifted().planSpool() }

func (u SpoolUsage) planSpool() RetentionPlan {
	plan := RetentionPlan{Starts: map[FeedID]protocol.LSN{}, FeedsFull: u.FeedsFull}
	feedsSize, walShare := u.FeedsSize(), uint64(0)
	if u.SegmentSize != 0 {
		walShare = u.Limit / 4
		u.planWAL(&plan, withHysteresis(max(u.left(feedsSize), walShare), u.WALFull))
	}

	over := feedsSize > max(withHysteresis(u.left(max(u.WAL.Size, walShare)), u.FeedsFull), u.Limit/4)
	if over {
		plan.Residue = u.Residue
	}
	switch {
	case over && u.Sacrificed == NoSacrifice && plan.Starts[0] != 0:
		plan.Again = WALSacrificed
		return plan
	case over && u.Sacrificed != FeedsSacrificed:
		plan.Again = FeedsSacrificed
	default:
		plan.FeedsFull = over && feedsSize > u.Residue+u.Limit/4
	}
	for _, feed := range u.Feeds {
		if start := feed.start(over); start > feed.Start {
			plan.Starts[feed.ID] = start
		}
	}
	if plan.Again == NoSacrifice && plan.FeedsFull && u.FeedsFull && u.FeedsFullFor >= evictionDelay {
		u.planLongPause(&plan, feedsSize)
	}
	return plan
}

// planLongPause adds to the plan what ends a pause of the feeds that has not ended by itself.
func (u SpoolUsage) planLongPause(plan *RetentionPlan, feedsSize uint64) {
	held := slices.DeleteFunc(slices.Clone(u.Feeds), FeedUsage.drained)
	if len(held) == 0 {
		plan.FeedsFull, plan.Residue = false, feedsSize
	}
	held = slices.DeleteFunc(held, func(f FeedUsage) bool { return !f.evictable() })
	if len(held) > 0 {
		plan.EvictFrom = slices.MaxFunc(held, func(a, b FeedUsage) int { return cmp.Compare(a.Size, b.Size) }).ID
	}
}

// drained reports whether nothing keeps any part of a feed's log that counts from being trimmed.
func (f FeedUsage) drained() bool {
	return f.Oldest >= f.End || f.Oldest == 0 && f.Lingers || f.Frozen && !f.evictable()
}

// left returns what remains of the limit when used bytes are taken.
func (u SpoolUsage) left(used uint64) uint64 { return u.Limit - min(u.Limit, used) }

// withHysteresis lowers a limit by a tenth while the log is full. Otherwise the relay would pause and reconnect for
// every segment.
func withHysteresis(limit uint64, full bool) uint64 {
	if full {
		return limit - limit/10
	}
	return limit
}

// planWAL adds to the plan how far to trim the WAL log, and what follows if that stays over its limit.
func (u SpoolUsage) planWAL(plan *RetentionPlan, limit uint64) {
	log := walRetention{
		SegmentSize: u.SegmentSize, Start: u.WAL.Start, End: u.WAL.End,
		Needed: u.WAL.Oldest, Kept: u.WAL.Kept, Expired: u.WAL.Expired, Size: u.WAL.Size, MaxSize: limit,
	}
	if restorable := u.WAL.Restorable; restorable != 0 {
		// A restarted standby can ask for the segment before its slot's.
		log.Expired = min(log.Expired, restorable-min(restorable, protocol.LSN(u.SegmentSize)))
	}
	trim := log.Plan()
	if trim.Start > u.WAL.Start {
		plan.Starts[0] = trim.Start
	}
	if trim.Full && u.WAL.evictable() {
		plan.EvictBefore = u.SegmentSize.Next(u.WAL.Oldest)
	} else {
		plan.WALFull = trim.Full
	}
}

// start returns where a feed's log should begin. While the feeds are over their limit, a log keeps only what is needed.
func (f FeedUsage) start(over bool) protocol.LSN {
	if f.Oldest == 0 && !f.Lingers {
		return f.Start
	}
	wanted := f.End
	if !over {
		wanted = max(min(wanted, f.Expired, cmp.Or(f.Restorable, wanted)), f.Unretained)
	}
	return min(wanted, cmp.Or(f.Oldest, wanted))
}
