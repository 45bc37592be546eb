package feedback

import (
	"cmp"
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Tier is what the archive has of one log. The spool need not keep that for anybody: it is then only a cache.
type Tier struct {
	// Archived are the positions that the archive has. For the WAL log they are whole segments.
	Archived Spans
	// Expired is the position before which everything is older than archive.retain, or zero.
	Expired protocol.LSN
}

// WholeSegments returns the segments that lie wholly within the spans.
func (s Spans) WholeSegments(size protocol.SegmentSize) Spans {
	var whole []Span
	for _, span := range s {
		whole = append(whole, Span{From: size.Floor(span.From + protocol.LSN(size) - 1), To: size.Floor(span.To)})
	}
	return Union(whole...)
}

// Without returns the positions that others lacks.
func (s Spans) Without(others ...Span) Spans {
	return s.Within(Union(others...).Gaps(Span{To: protocol.MaxLSN})...)
}

// Beyond returns the first position from pos on that the archive lacks. Zero stays zero.
func (t Tier) Beyond(pos protocol.LSN) protocol.LSN {
	if span, found := t.Archived.Next(pos); found && span.From <= pos && pos != 0 {
		return span.To
	}
	return pos
}

// lifted returns the usage with the needs that the archive leaves to the spool.
func (u SpoolUsage) lifted() SpoolUsage {
	u.WAL.Need, u.Feeds = u.WAL.lift(u.Pressed), slices.Clone(u.Feeds)
	for i, feed := range u.Feeds {
		u.Feeds[i].Need = feed.lift(u.Pressed)
	}
	return u
}

// lift returns what the spool must keep of a log. What the archive lacks counts as needed, and if the spool is pressed,
// as wanted while there is room.
func (l LogUsage) lift(pressed bool) Need {
	if l.Tier == nil {
		return l.Need
	}
	t := *l.Tier
	unarchived := t.Beyond(l.Start)
	need := Need{
		Oldest: t.Beyond(l.Oldest), Waiting: t.Beyond(l.Waiting), Restorable: unarchived, Kept: l.Kept.Without(t.Archived...),
	}
	if !pressed {
		need.Oldest, need.Waiting = min(cmp.Or(need.Oldest, unarchived), unarchived),
			min(cmp.Or(need.Waiting, unarchived), unarchived)
	}
	return need
}

// TierPlan says what each log has once the spool is trimmed. The WAL log's number is zero.
type TierPlan struct {
	// WALKept is what the spool keeps from before the WAL log's start.
	WALKept Spans
	// Reaches has the first position of each log that a new claim can count on, if that may have moved.
	Reaches map[FeedID]protocol.LSN
	// Cold has what each log is to read from the archive, and Floors has where the archive may begin it.
	Cold   map[FeedID]Spans
	Floors map[FeedID]protocol.LSN
}

// PlanTiers returns what follows if the spool's logs are trimmed to some starts.
func (u SpoolUsage) PlanTiers(starts map[FeedID]protocol.LSN) TierPlan {
	plan := TierPlan{
		WALKept: u.WAL.lift(u.Pressed).Kept, Reaches: maps.Clone(starts), Cold: map[FeedID]Spans{},
		Floors: map[FeedID]protocol.LSN{},
	}
	record := func(id FeedID, floor, cached protocol.LSN, cold, remnants Spans) {
		plan.Floors[id], plan.Reaches[id] = floor, Union(slices.Concat(cold, remnants)...).ReachBack(cached)
		if len(cold) > 0 {
			plan.Cold[id] = cold
		}
	}
	if log := u.WAL; log.Tier != nil {
		cached, oldest := max(log.Start, starts[0]), log.Start
		if remnant, found := u.WALRemnants.Next(0); found {
			oldest = remnant.From
		}
		if log.Oldest != 0 { // An adoption has put this WAL before the archive's.
			adopted := Spans{{From: u.SegmentSize.Floor(log.Oldest), To: log.Start}}.Without(log.Tier.Archived...)
			plan.WALKept = Union(slices.Concat(plan.WALKept, adopted)...)
		}
		floor := u.SegmentSize.Floor(log.floor(oldest, protocol.LSN(u.SegmentSize)))
		record(0, floor, cached, log.Tier.Archived.Within(Span{From: floor, To: cached}),
			u.WALRemnants.Within(plan.WALKept...))
	}
	for _, feed := range u.Feeds {
		if feed.Tier == nil {
			continue
		}
		cached, floor := max(feed.Start, starts[feed.ID]), feed.floor(feed.Start, 0)
		if feed.Oldest == 0 && !feed.Lingers {
			floor = 0
		}
		// A feed can have no hole. So it gives up all that the archive has, if that ends short of the spool's part.
		reach := max(floor, feed.Tier.Archived.ReachBack(cached))
		if !older(feed.Oldest, reach) {
			floor = reach
		}
		record(feed.ID, floor, cached, Union(Span{From: reach, To: cached}), nil)
	}
	return plan
}

// floor returns the position before which the archive may give up a log. The spool has nothing before oldest. Each slot
// keeps slack bytes before its position, since a restarted standby can ask for the segment before its slot's.
func (l LogUsage) floor(oldest, slack protocol.LSN) protocol.LSN {
	needed := []protocol.LSN{l.Oldest, l.Restorable}
	for _, kept := range l.Kept {
		needed = append(needed, kept.From)
	}
	floor := min(l.Tier.Expired, oldest)
	for _, pos := range needed {
		if pos != 0 {
			floor = min(floor, pos-min(pos, slack))
		}
	}
	return floor
}

// ReachBack returns the first position from which a log has no hole up to cached, where the spool's part begins.
func (s Spans) ReachBack(cached protocol.LSN) protocol.LSN {
	if span, found := s.Next(cached - min(cached, 1)); found && span.From < cached {
		return span.From
	}
	return cached
}

// TierOf returns that of a log, or nil. The WAL log's number is zero.
func (u SpoolUsage) TierOf(id FeedID) *Tier {
	if i := slices.IndexFunc(u.Feeds, func(f FeedUsage) bool { return f.ID == id }); i >= 0 {
		return u.Feeds[i].Tier
	}
	if id == 0 {
		return u.WAL.Tier
	}
	return nil
}
