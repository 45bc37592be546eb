package feedback

import (
	"cmp"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Backlog is what one slot needs of one log.
type Backlog struct {
	Slot protocol.SlotName
	// Log is a feed, or zero for the WAL log.
	Log FeedID
	// Share is that of the feed which it lies on.
	Share ShareID
	// Span ends at MaxLSN unless it is a leg. For a parked physical slot it begins at the slot's position all the same.
	Span
	// Kept is what the spool keeps for a parked physical slot, and zero for any other.
	Kept  Span
	Quota Quota
	// Spare says that the backlog is on a spare route, which does not count towards the quota. Only the present route
	// can take the consumer far enough to be rid of it.
	Spare bool
	// Streaming says that the slot has a consumer.
	Streaming bool
}

// open reports whether the backlog grows with its log.
func (b Backlog) open() bool { return b.To == protocol.MaxLSN && !b.parked() }

func (b Backlog) parked() bool { return b.Kept != Span{} }

// FeedFlow says whether a feed's log grows.
type FeedFlow struct {
	// Ended says that the feed has no stream, or that it has failed.
	Ended bool
	// Parked says that it takes in only as much as its consumers make room for.
	Parked bool
	// CaughtUp says that its stream has reached where the upstream was when it began.
	CaughtUp bool
}

// Crowd has the backlogs that share the spool. Its plan lets only the slots that are far behind wait.
//
// A parked backlog no longer grows: the upstream keeps the rest. The first laggard is parked at two thirds of the
// limit. Each later one gets half of what is left of five sixths. So a sixth stays for the slots that keep up.
// Parking takes a moment, or may be impossible. So a log stops if its laggards get another twelfth before that.
// A slot with EvictWhenFull is never parked. It may fill the spool, and is evicted at the limit.
//
// On a shared feed a laggard keeps the other keys' changes too. Those keys depart at a quarter of the limit, long
// before it would be parked for their sake. No key joins or leaves a feed whose backlog is past an eighth.
type Crowd struct {
	// Limit is the most that the logs may take together.
	Limit    uint64
	WALStart protocol.LSN
	Backlogs []Backlog
	// Feeds has each feed that is not being filled by other means than its stream.
	Feeds map[FeedID]FeedFlow
	// Waited is the last plan's Waits.
	Waited map[FeedID]bool
	// SizeOf returns the bytes that a span of a log takes in the spool, without what the archive has too.
	SizeOf func(log FeedID, span Span) uint64
	// ArchivedSizeOf, if set, returns the bytes that it takes in the archive. Those count only towards a slot's own limit.
	ArchivedSizeOf func(log FeedID, span Span) uint64
}

// CrowdPlan says who waits.
type CrowdPlan struct {
	// Frozen has, for each log, the bytes of the backlogs that do not grow unless their consumers make room.
	Frozen map[FeedID]uint64
	// Waits has the logs whose streams must pause: parked feeds without room, and logs whose parking is overdue.
	Waits map[FeedID]bool
	// Splits has the feeds that are to be parked, each with the slots that are to go on from another feed.
	Splits      map[FeedID][]protocol.SlotName
	UnparkFeeds []FeedID
	// Departures has shared feeds that are to go on without the keys of some slots, each with those slots.
	Departures map[FeedID][]protocol.SlotName
	// Burdened has the feeds whose backlogs are too large for them to begin sharing.
	Burdened map[FeedID]bool
	// Park and Unpark have physical slots.
	Park, Unpark []protocol.SlotName
	// Evict has the slots that are past a limit of their own.
	Evict []protocol.SlotName
	// WALRoom is how large a backlog of WAL may be and still be well clear of being parked.
	WALRoom uint64
}

// crowding is a Crowd with its measurements, and the plan as far as it is made.
type crowding struct {
	Crowd
	CrowdPlan
	byLog map[FeedID][]Backlog
	// kept is what the WAL log keeps for parked slots.
	kept Spans
	// needs has, for each log, the bytes that slots with WaitWhenFull need. For the WAL log, kept does not count.
	needs map[FeedID]uint64
	// frozen is the sum of Frozen, and growing that of the other needs.
	frozen, growing uint64
	// used has the bytes of each slot that has a limit of its own.
	used map[protocol.SlotName]uint64
}

// Plan decides which backlogs are parked, and which go on.
func (c Crowd) Plan() CrowdPlan {
	m := c.measure()
	m.WALRoom = minus(easedFrom(m.allowance(m.frozen)), m.growing-m.needs[0])
	crowded := m.crowdedLogs()
	for _, id := range slices.Sorted(maps.Keys(m.byLog)) {
		if id == 0 {
			m.planWAL(crowded[0])
		} else if c.grows(id) {
			m.planGrowingFeed(id, crowded[id])
		}
	}
	for _, id := range slices.Sorted(maps.Keys(c.Feeds)) {
		if c.Feeds[id].Parked {
			m.planParkedFeed(id)
		}
	}
	for _, b := range c.Backlogs {
		if b.Quota.Evicts() && m.overQuota(b) && !slices.Contains(m.Evict, b.Slot) {
			m.Evict = append(m.Evict, b.Slot)
		}
	}
	return m.CrowdPlan
}

func (c Crowd) measure() *crowding {
	m := &crowding{
		Crowd: c, byLog: map[FeedID][]Backlog{}, needs: map[FeedID]uint64{}, used: map[protocol.SlotName]uint64{},
		CrowdPlan: CrowdPlan{
			Frozen: map[FeedID]uint64{}, Waits: map[FeedID]bool{}, Splits: map[FeedID][]protocol.SlotName{},
			Departures: map[FeedID][]protocol.SlotName{}, Burdened: map[FeedID]bool{},
		},
	}
	var kept []Span
	oldest := map[FeedID]protocol.LSN{}
	for _, b := range c.Backlogs {
		m.byLog[b.Log], kept = append(m.byLog[b.Log], b), append(kept, b.Kept)
		if b.Quota.MaxSize != 0 && !b.Spare {
			m.used[b.Slot] += c.SizeOf(b.Log, b.Span)
			if c.ArchivedSizeOf != nil {
				m.used[b.Slot] += c.ArchivedSizeOf(b.Log, b.Span)
			}
		}
		if !b.parked() && !b.Quota.Evicts() && older(b.From, oldest[b.Log]) {
			oldest[b.Log] = b.From
		}
	}
	m.kept = Union(kept...)
	for _, span := range m.kept {
		m.Frozen[0] += c.SizeOf(0, span)
	}
	for id, from := range oldest {
		m.needs[id] = m.sizeFrom(id, from)
		if _, streamed := c.Feeds[id]; c.grows(id) {
			m.growing += m.needs[id]
		} else if streamed {
			m.Frozen[id] = m.needs[id]
		}
	}
	for _, size := range m.Frozen {
		m.frozen += size
	}
	return m
}

// sizeFrom returns the bytes of a log from a position on, without the WAL that is kept for parked slots anyway.
func (m *crowding) sizeFrom(log FeedID, from protocol.LSN) (size uint64) {
	rest := Spans{{From: from, To: protocol.MaxLSN}}
	if log == 0 {
		rest = m.kept.Gaps(rest[0])
	}
	for _, span := range rest {
		size += m.SizeOf(log, span)
	}
	return size
}

// allowance returns how much the growing backlogs may take together, beside that many frozen bytes.
func (m *crowding) allowance(frozen uint64) uint64 {
	return max(minus(m.Limit/3*2, frozen), minus(m.Limit/6*5, frozen)/2)
}

// least is the backlog below which nobody waits for lack of room. It shrinks with what the parked slots leave, so that
// even many of them fit.
func (m *crowding) least() uint64 {
	return min(m.Limit/64, max(minus(m.Limit, m.frozen)/8, m.Limit/4096))
}

func minus(a, b uint64) uint64 { return a - min(a, b) }

// easedFrom returns the size below a limit at which a backlog that has reached the limit may grow again.
func easedFrom(limit uint64) uint64 { return limit / 4 * 3 }

// crowdedLogs returns the logs whose laggards are to be parked, so that the other backlogs fit. It takes the largest
// first, and has those wait that are overdue.
func (m *crowding) crowdedLogs() map[FeedID]bool {
	crowded, frozen, growing := map[FeedID]bool{}, m.frozen, m.growing
	overdue := growing > m.allowance(frozen)+m.Limit/12
	largestFirst := func(a, b FeedID) int { return cmp.Or(cmp.Compare(m.needs[b], m.needs[a]), cmp.Compare(a, b)) }
	for _, id := range slices.SortedFunc(maps.Keys(m.needs), largestFirst) {
		if need := m.needs[id]; m.grows(id) && growing > m.allowance(frozen) && need > m.least() {
			crowded[id], frozen, growing = true, frozen+need, growing-need
			m.Waits[id] = overdue || m.Waited[id]
		}
	}
	return crowded
}

// grows reports whether a log takes in all that the upstream has.
func (c Crowd) grows(id FeedID) bool {
	flow, streamed := c.Feeds[id]
	return id == 0 || streamed && !flow.Ended && !flow.Parked
}

func (m *crowding) overQuota(b Backlog) bool { return m.used[b.Slot] > b.Quota.MaxSize }

func (m *crowding) nearQuota(b Backlog) bool { return m.used[b.Slot] > easedFrom(b.Quota.MaxSize) }

// lags reports whether a growing backlog is to be parked. In a crowded log, those are parked that are at least half as
// large as the largest.
func (m *crowding) lags(b Backlog, crowded bool) bool {
	return b.open() && !b.Quota.Evicts() && (m.overQuota(b) || crowded && m.sizeFrom(b.Log, b.From) > m.needs[b.Log]/2)
}

func (m *crowding) planWAL(crowded bool) {
	for _, b := range m.byLog[0] {
		spooled := b.From >= m.WALStart
		switch {
		case m.lags(b, crowded):
			m.Park = append(m.Park, b.Slot)
		case !b.parked():
		case b.Quota.Evicts() && !spooled:
			m.Evict = append(m.Evict, b.Slot)
		case b.Quota.Evicts(), spooled && m.fitsAgain(b):
			m.Unpark = append(m.Unpark, b.Slot)
		}
	}
}

// fitsAgain reports whether there is room for the whole backlog of a parked physical slot.
func (m *crowding) fitsAgain(b Backlog) bool {
	size := m.SizeOf(0, b.Span)
	return !m.nearQuota(b) && size <= max(m.WALRoom, easedFrom(m.least()))
}

func (m *crowding) planGrowingFeed(id FeedID, crowded bool) {
	var movers []protocol.SlotName
	parks := crowded
	for _, b := range m.byLog[id] {
		if m.lags(b, crowded) {
			parks = true
		} else if b.open() {
			movers = append(movers, b.Slot)
		}
	}
	if parks {
		m.Splits[id] = movers
	} else if m.needs[id] > m.Limit/4 {
		m.planDepartures(id)
	}
	m.Burdened[id] = m.needs[id] > m.Limit/8
}

// planDepartures has the slots leave a feed whose shares have no laggard.
func (m *crowding) planDepartures(id FeedID) {
	lagging := map[ShareID]bool{}
	for _, b := range m.byLog[id] {
		lagging[b.Share] = lagging[b.Share] || m.sizeFrom(id, b.From) > m.needs[id]/2
	}
	// If a laggard has only a leg here, the others can leave the feed to end.
	for _, b := range m.byLog[id] {
		if b.open() && !lagging[b.Share] {
			m.Departures[id] = append(m.Departures[id], b.Slot)
		}
	}
}

// planParkedFeed gives a parked feed the room that the other backlogs leave.
func (m *crowding) planParkedFeed(id FeedID) {
	flow, need := m.Feeds[id], m.needs[id]
	room := max(minus(m.allowance(m.frozen-need), m.growing), m.least())
	anyWaiter := func(is func(Backlog) bool) bool {
		return slices.ContainsFunc(m.byLog[id], func(b Backlog) bool { return b.open() && !b.Quota.Evicts() && is(b) })
	}
	full, eased := need > room || anyWaiter(m.overQuota), need <= easedFrom(room) && !anyWaiter(m.nearQuota)
	m.Waits[id] = full || m.Waited[id] && !eased
	if eased && flow.CaughtUp {
		m.UnparkFeeds = append(m.UnparkFeeds, id)
	}
	if !m.Waits[id] || flow.Ended {
		return
	}
	// A consumer that has nearly drained the feed would wait for another. And the upstream is to keep nothing for a slot
	// with EvictWhenFull.
	for _, b := range m.byLog[id] {
		reads := b.Streaming && !b.Spare && !m.nearQuota(b)
		if b.open() && (b.Quota.Evicts() || reads && m.sizeFrom(id, b.From) <= need/8) {
			m.Splits[id] = append(m.Splits[id], b.Slot)
		}
	}
}
