package feedback

import (
	"reflect"
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/walrelay/walrelay/protocol"
)

// tinySegment keeps the numbers small. In these tests a log takes one byte of disk for each position.
const tinySegment protocol.SegmentSize = 16

// logStart is where every log begins before it is trimmed.
const logStart protocol.LSN = 160

func logOf(end, oldest protocol.LSN) LogUsage {
	return LogUsage{Start: logStart, End: end, Size: uint64(end - logStart), Need: Need{Oldest: oldest, Waiting: oldest}}
}

// evictable returns a log whose slots may all be evicted.
func evictable(log LogUsage) LogUsage {
	log.Waiting = 0
	return log
}

// neededLog returns a log of a size whose slot needs all of it.
func neededLog(size protocol.LSN) LogUsage { return logOf(logStart+size, logStart) }

// retentionPass plans and trims in rounds, as proxy/internal/jobs/retention does. It returns the logs as they are
// then, and the last plan.
func retentionPass(t rapid.TB, u SpoolUsage) (SpoolUsage, RetentionPlan) {
	t.Helper()
	u.Feeds = slices.Clone(u.Feeds)
	for {
		plan := u.Plan()
		trim := func(id FeedID, log *LogUsage) {
			start, trims := plan.Starts[id]
			if !trims {
				return
			}
			if start <= log.Start || start > log.End || log.Oldest != 0 && start > log.Oldest {
				t.Fatalf("log %d is trimmed to %d: %+v", id, start, *log)
			}
			log.Start, log.Size = start, uint64(log.End-start)
		}
		trim(0, &u.WAL)
		for i := range u.Feeds {
			trim(u.Feeds[i].ID, &u.Feeds[i].LogUsage)
		}
		if plan.Again == NoSacrifice {
			return u, plan
		}
		if plan.Again <= u.Sacrificed || plan.EvictFrom != 0 {
			t.Fatalf("after the sacrifice %d comes %+v", u.Sacrificed, plan)
		}
		u.Sacrificed = plan.Again
	}
}

func drawSpoolUsage(t *rapid.T) SpoolUsage {
	position := rapid.Map(rapid.IntRange(0, 100), func(n int) protocol.LSN { return protocol.LSN(8 * n) })
	drawLog := func() LogUsage {
		log := logOf(logStart+position.Draw(t, "length"), position.Draw(t, "oldest"))
		log.Expired, log.Restorable = min(log.End, position.Draw(t, "expired")), position.Draw(t, "restorable")
		if rapid.Bool().Draw(t, "evictable") {
			return evictable(log)
		}
		return log
	}
	u := SpoolUsage{
		Limit: 800, WALFull: rapid.Bool().Draw(t, "WAL full"), FeedsFull: rapid.Bool().Draw(t, "feeds full"),
		FeedsFullFor: time.Duration(rapid.IntRange(0, 3).Draw(t, "seconds")) * time.Second,
	}
	if rapid.Bool().Draw(t, "takes WAL") {
		u.SegmentSize, u.WAL = tinySegment, drawLog()
	}
	for i := range rapid.IntRange(0, 3).Draw(t, "feeds") {
		u.Feeds = append(u.Feeds, FeedUsage{ID: FeedID(i + 1), LogUsage: drawLog(), Lingers: rapid.Bool().Draw(t, "lingers")})
	}
	return u
}

func sizeOfFeeds(u SpoolUsage) (size uint64) {
	for _, feed := range u.Feeds {
		size += feed.Size
	}
	return size
}

// TestRetentionNeverTrimsWhatIsNeeded leaves that check to retentionPass. It adds that a spool with room keeps
// spool.retain and what a restore would need.
func TestRetentionNeverTrimsWhatIsNeeded(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		before := drawSpoolUsage(t)
		if rapid.Bool().Draw(t, "has room") {
			before.Limit = 100_000
		}
		after, _ := retentionPass(t, before)
		logs := []LogUsage{after.WAL}
		for _, feed := range after.Feeds {
			if feed.Oldest == 0 && !feed.Lingers && feed.Start != logStart {
				t.Fatalf("a feed that waits for its first slot is trimmed: %+v", feed)
			}
			logs = append(logs, feed.LogUsage)
		}
		for _, log := range logs {
			early := log.Start > log.Expired || log.Restorable != 0 && log.Start > log.Restorable
			if before.Limit == 100_000 && log.Start > logStart && early {
				t.Fatalf("a log is trimmed early: %+v", log)
			}
		}
	})
}

func TestRetentionKeepsToTheQuotas(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		u, plan := retentionPass(t, drawSpoolUsage(t))
		feeds, quarter := sizeOfFeeds(u), u.Limit/4
		walStopped := plan.WALFull || plan.EvictBefore != 0
		// The WAL's limit is a tenth lower while it is full, and the log is trimmed by whole segments.
		switch slack := uint64(tinySegment); {
		case plan.FeedsFull && feeds <= quarter, walStopped && u.WAL.Size <= quarter-quarter/10:
			t.Fatalf("a log is stopped within its quarter: %+v", plan)
		case (plan.FeedsFull || walStopped) && u.WAL.Size+feeds <= u.Limit/2:
			t.Fatalf("a log is stopped in a spool that is half empty: %+v", plan)
		case !plan.FeedsFull && plan.Residue == 0 && !walStopped && u.WAL.Size+feeds > u.Limit+slack:
			t.Fatalf("the logs take %d and %d bytes, and both grow", u.WAL.Size, feeds)
		case u.WAL.Waiting != 0 && plan.EvictBefore != 0, u.WAL.Waiting == 0 && plan.WALFull,
			plan.EvictFrom != 0 && u.Feeds[plan.EvictFrom-1].Waiting != 0:
			t.Fatalf("the plan does not follow when_full: %+v", plan)
		}
	})
}

func TestRetentionAtTheLimit(t *testing.T) {
	feeds := func(logs ...LogUsage) (feeds []FeedUsage) {
		for i, log := range logs {
			feeds = append(feeds, FeedUsage{ID: FeedID(i + 1), LogUsage: log})
		}
		return feeds
	}
	full := SpoolUsage{Feeds: feeds(evictable(neededLog(100)), evictable(neededLog(501))), FeedsFull: true}
	fullForLong := full
	fullForLong.FeedsFullFor = evictionDelay
	// A trim cannot shrink this log, which has only its last item.
	drained := func(size uint64) LogUsage {
		return LogUsage{Start: logStart, End: logStart, Size: size, Need: Need{Oldest: logStart}}
	}
	withoutLag, withOneLaggard, withOneThatWaits := fullForLong, fullForLong, fullForLong
	withoutLag.Feeds = feeds(drained(100), drained(601))
	withOneLaggard.Feeds = feeds(evictable(neededLog(100)), drained(601))
	withOneThatWaits.Feeds = feeds(evictable(neededLog(100)), neededLog(501))
	for name, c := range map[string]struct {
		usage SpoolUsage
		want  RetentionPlan
	}{
		"the WAL may take all":           {SpoolUsage{WAL: neededLog(800)}, RetentionPlan{}},
		"and no more":                    {SpoolUsage{WAL: neededLog(801)}, RetentionPlan{WALFull: true}},
		"or its slot is evicted":         {SpoolUsage{WAL: evictable(neededLog(801))}, RetentionPlan{EvictBefore: 176}},
		"full WAL resumes a tenth lower": {SpoolUsage{WAL: neededLog(721), WALFull: true}, RetentionPlan{WALFull: true}},
		"and no lower":                   {SpoolUsage{WAL: neededLog(720), WALFull: true}, RetentionPlan{}},
		"feeds leave a quarter free":     {SpoolUsage{Feeds: feeds(neededLog(600))}, RetentionPlan{}},
		"and pause past that":            {SpoolUsage{Feeds: feeds(neededLog(601))}, RetentionPlan{FeedsFull: true}},
		"full feeds resume a tenth lower": {
			SpoolUsage{Feeds: feeds(neededLog(541)), FeedsFull: true}, RetentionPlan{FeedsFull: true},
		},
		"the WAL has its quarter beside large feeds": {
			SpoolUsage{WAL: neededLog(200), Feeds: feeds(neededLog(900))}, RetentionPlan{FeedsFull: true},
		},
		"feeds have their quarter beside much WAL": {
			SpoolUsage{WAL: neededLog(900), Feeds: feeds(neededLog(200))}, RetentionPlan{WALFull: true},
		},
		"feeds pause before a slot is evicted": {full, RetentionPlan{FeedsFull: true}},
		"then the largest feed loses one":      {fullForLong, RetentionPlan{FeedsFull: true, EvictFrom: 2}},
		"but not a slot without lag":           {withOneLaggard, RetentionPlan{FeedsFull: true, EvictFrom: 1}},
		"nor one that waits":                   {withOneThatWaits, RetentionPlan{FeedsFull: true, EvictFrom: 1}},
		"feeds without lag resume":             {withoutLag, RetentionPlan{Residue: 701}},
		"and get a quarter more": {
			SpoolUsage{Feeds: feeds(neededLog(901)), Residue: 701}, RetentionPlan{Residue: 701},
		},
		"and pause past that quarter": {
			SpoolUsage{Feeds: feeds(neededLog(902)), Residue: 701}, RetentionPlan{FeedsFull: true, Residue: 701},
		},
		"until they fit again": {SpoolUsage{Feeds: feeds(neededLog(600)), Residue: 701}, RetentionPlan{}},
	} {
		c.usage.Limit, c.usage.SegmentSize = 800, tinySegment
		_, plan := retentionPass(t, c.usage)
		c.want.Starts = map[FeedID]protocol.LSN{}
		if !reflect.DeepEqual(plan, c.want) {
			t.Errorf("%s: got %+v, want %+v", name, plan, c.want)
		}
	}
}

func TestTheWALGivesUpRetentionBeforeTheFeeds(t *testing.T) {
	// No slot needs anything, and nothing has expired.
	withFeedOf := func(size protocol.LSN) (SpoolUsage, RetentionPlan) {
		feed := FeedUsage{ID: 1, LogUsage: logOf(logStart+size, logStart+size)}
		return retentionPass(t, SpoolUsage{
			Limit: 800, SegmentSize: tinySegment, WAL: logOf(800, 0), Feeds: []FeedUsage{feed},
		})
	}
	if u, plan := withFeedOf(400); u.WAL.Size > 400 || u.WAL.Size < 384 || u.Feeds[0].Size != 400 || plan.FeedsFull {
		t.Errorf("beside a feed that fits, the pass leaves %+v", u)
	}
	if u, plan := withFeedOf(700); u.Feeds[0].Size != 0 || plan.FeedsFull {
		t.Errorf("beside a feed that does not fit, the pass leaves %+v", u)
	}
}

func TestRetentionTrimsWhatHasExpired(t *testing.T) {
	log := logOf(480, 0)
	log.Expired = 320
	needed, restorable := log, log
	needed.Oldest, restorable.Restorable = 240, 240
	for name, c := range map[string]struct {
		log       LogUsage
		wal, feed protocol.LSN
	}{
		"without slots": {log, 320, 320},
		// The WAL keeps one more segment, which a restarted standby can ask for.
		"with a slot":         {needed, 224, 240},
		"with a dropped slot": {restorable, 224, 240},
	} {
		feed := FeedUsage{ID: 1, LogUsage: c.log, Lingers: true}
		plan := SpoolUsage{Limit: 800, SegmentSize: tinySegment, WAL: c.log, Feeds: []FeedUsage{feed}}.Plan()
		if plan.Starts[0] != c.wal || plan.Starts[1] != c.feed {
			t.Errorf("%s: got %v", name, plan.Starts)
		}
	}
}
