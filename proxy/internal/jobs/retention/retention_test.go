package retention

import (
	"errors"
	"testing"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue/queuetest"
	st "github.com/walrelay/walrelay/proxy/internal/slots/slotstest"
)

const segment = st.Segment

var longAgo = time.Now().Add(-1000 * time.Hour)

func newKeeper(t *testing.T, r *st.Relay) *Keeper {
	t.Helper()
	st.Must(t, r.Slots.Apply(&r.Config))
	k, err := New(&r.Config, Options{
		Spool: r.Spool, Feeds: r.Feeds, Claims: r.Claims, Log: r.Log,
		Assess:  func(feedback.SpoolUsage) feedback.CrowdPlan { return feedback.CrowdPlan{} },
		WALRoom: ingest.NewRoom(r.Spool), FeedsRoom: ingest.NewRoom(r.Spool),
	})
	st.Must(t, err)
	return k
}

// runPass makes a pass in which the feeds' routine trim is due.
func runPass(t *testing.T, k *Keeper) {
	t.Helper()
	k.feedsTrimmed = time.Time{}
	st.Must(t, errors.Join(k.measureLimit(), k.pass(t.Context())))
}

func walStart(r *st.Relay) protocol.LSN { return r.Spool.WAL().View().Start() }

func TestOnlyWALThatIsOldGoes(t *testing.T) {
	r := st.Open(t)
	r.WriteWAL(2, longAgo)
	r.WriteWAL(3, time.Now())
	k := newKeeper(t, r)

	runPass(t, k)
	st.Equal(t, "start", walStart(r), 3*segment)

	k.Apply(&config.Config{})
	runPass(t, k)
	st.Equal(t, "start once nothing is retained", walStart(r), 5*segment)
}

func TestNothingGoesThatASlotWouldNeedAfterACrashOrARestore(t *testing.T) {
	r := st.Open(t)
	r.WriteWAL(6, longAgo)
	feed := r.AddFeed("p", queuetest.Start)
	r.Commit(feed, 1, 6, longAgo)
	r.Add(st.Physical("standby", 3*segment))
	r.Add(st.Logical("subscriber", queuetest.End(2), feed.ID))
	k := newKeeper(t, r)
	// The WAL keeps the segment before a slot's, which a restarted standby can ask for.
	expectStarts := func(when string, wal, changes protocol.LSN) {
		t.Helper()
		runPass(t, k)
		st.Equal(t, "starts "+when, []protocol.LSN{walStart(r), feed.Cover().Start}, []protocol.LSN{wal, changes})
	}
	standby, subscriber := r.Stream("standby", 3*segment), r.Stream("subscriber", 0)

	st.Must(t, errors.Join(standby.Confirm(5*segment), subscriber.Confirm(queuetest.End(4))))
	expectStarts("before the progress is stored", 2*segment, queuetest.End(2))
	standby.Close()
	subscriber.Close()
	r.Drop("standby")
	r.Drop("subscriber")
	st.Must(t, feed.KeepUntil(time.Now().Add(time.Hour)))
	expectStarts("while the slots can be restored", 4*segment, queuetest.End(4))
	r.Pass(2 * r.Config.Spool.Retain)
	st.Must(t, r.Slots.Expire())
	expectStarts("once they are forgotten", 6*segment, queuetest.End(5))
}

func TestAFeedThatHasYetToGetItsSlotIsLeftWhole(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", queuetest.Start)
	r.Commit(feed, 1, 3, longAgo)

	runPass(t, newKeeper(t, r))

	st.Equal(t, "start", feed.Cover().Start, queuetest.Start)
}

// overTheLimit returns a relay with eight recent segments of WAL, and room for four.
func overTheLimit(t *testing.T, whenFull feedback.WhenFull) (*st.Relay, *Keeper) {
	r := st.Open(t)
	for range 8 { // Each segment gets a table of its own, since a trim frees only whole tables at once.
		r.WriteWAL(1, time.Now())
	}
	r.Config.Spool.MaxSize, r.Config.Spool.WhenFull = 4*uint64(segment), whenFull
	return r, newKeeper(t, r)
}

func TestAtTheLimitRetainedWALGoesBeforeAnySlotSuffers(t *testing.T) {
	r, k := overTheLimit(t, feedback.EvictWhenFull)
	k.Apply(&config.Config{Spool: config.Spool{MaxSize: 7 * uint64(segment), Retain: time.Hour}})
	r.Add(st.Physical("dropped", segment))
	r.Drop("dropped")
	r.Add(st.Physical("s", 8*segment))

	runPass(t, k)

	st.Equal(t, "within the limit", k.Size() <= k.MaxSize(), true)
	st.Equal(t, "some WAL is still retained", walStart(r) < 8*segment, true)
	st.Equal(t, "invalidated", r.Stored("s").Invalidated, false)
	st.Is(t, "room", k.options.WALRoom.Full(), nil)
}

func TestASlotAtTheLimitPausesTheWALStreamUntilItCatchesUp(t *testing.T) {
	r, k := overTheLimit(t, feedback.WaitWhenFull)
	r.Add(st.Physical("s", 2*segment))

	runPass(t, k)

	st.Equal(t, "start", walStart(r), 2*segment)
	st.Refused(t, "room for WAL", k.options.WALRoom.Full(), protocol.ConfigurationLimitExceeded)
	st.Is(t, "room for feeds", k.options.FeedsRoom.Full(), nil)
	st.Must(t, r.Commands.Advance(t.Context(), nil, "s", 9*segment))
	runPass(t, k)
	st.Is(t, "room for WAL afterwards", k.options.WALRoom.Full(), nil)
}

func TestEvictionStopsOnceTheSpoolFits(t *testing.T) {
	r, k := overTheLimit(t, feedback.EvictWhenFull)
	names := []protocol.SlotName{"first", "second", "spared"}
	for i, pos := range []protocol.LSN{segment, 2 * segment, 7 * segment} {
		r.Add(st.Physical(names[i], pos))
	}

	for _, want := range [][]bool{{true, false, false}, {true, true, false}, {true, true, false}} {
		runPass(t, k)
		for i, name := range names {
			st.Equal(t, string(name)+" is invalidated", r.Stored(name).Invalidated, want[i])
		}
		st.Is(t, "room", k.options.WALRoom.Full(), nil)
	}
	st.Equal(t, "within the limit", k.Size() <= k.MaxSize(), true)
}

func TestFullFeedsPauseBeforeASlotIsEvicted(t *testing.T) {
	r := st.Open(t)
	feed := r.AddFeed("p", queuetest.Start)
	r.Commit(feed, 1, 3, time.Now())
	r.Add(st.Logical("s", queuetest.Start, feed.ID))
	r.Restart() // The log's size counts only what has left its memtable.
	r.Config.Spool.MaxSize, r.Config.Spool.WhenFull = 4, feedback.EvictWhenFull
	k := newKeeper(t, r)

	runPass(t, k)
	st.Refused(t, "room for feeds", k.options.FeedsRoom.Full(), protocol.ConfigurationLimitExceeded)
	st.Equal(t, "invalidated at once", r.Stored("s").Invalidated, false)

	k.feedsFilled = longAgo
	runPass(t, k)
	st.Equal(t, "invalidated later", r.Stored("s").Invalidated, true)
}
