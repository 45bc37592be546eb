package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// tenfold adds the rows that compare a relay's time and peak memory at a small and a large size of some work.
// Neither may grow faster than the size. If flat is set, memory may at most double.
func tenfold(work, sizes string, small, large int, flat bool, run func(size int) (seconds float64, peak uint64)) {
	factor := atMost(float64(large) / float64(small))
	took := newRow(growth, work+": time", sizes, "s", factor)
	memory := newRow(growth, work+": memory", sizes, "MiB", factor)
	if flat {
		memory.aim = atMost(2)
	}
	for round := range min(rounds, 3) {
		inTurns(round, func() {
			seconds, peak := run(large)
			took.addOurs(seconds)
			memory.addOurs(mebibytes(peak))
		}, func() {
			seconds, peak := run(small)
			took.addTheirs(seconds)
			memory.addTheirs(mebibytes(peak))
		})
	}
}

func BenchmarkGrowthOfBacklog(b *testing.B) {
	w, backlogs := newWorld(b), map[int]backlog{}
	for _, size := range []int{100, 1000} {
		primary := w.PrimaryWithSegments(16, "wal_keep_size = 4GB")
		backlogs[size] = newBacklog(w, primary, uint64(size)<<20, func() { primary.WriteNoise(size) })
	}
	tenfold("A backlog", "100 MiB, 1000 MiB", 100, 1000, true, func(size int) (seconds float64, peak uint64) {
		l := backlogs[size]
		seconds = l.drain(func() {}, func() { peak = l.relay.PeakMemory() })
		return seconds, peak
	})
}

func publisher(w *harness.World) *harness.Server {
	primary := w.PrimaryWithSegments(16, "wal_level = logical", "shared_buffers = 128MB", "max_wal_senders = 80",
		"max_replication_slots = 80", "logical_decoding_work_mem = 1GB", "log_replication_commands = off")
	primary.Exec("CREATE PUBLICATION p FOR TABLE t")
	return primary
}

func BenchmarkGrowthOfTransaction(b *testing.B) {
	w := newWorld(b)
	primary := publisher(w)
	relay := w.Relay(primary)
	feedSlot(w, relay, "s", "p")
	run := func(size int) (float64, uint64) {
		stopCaughtUp(w, primary, relay)
		primary.Exec("TRUNCATE t")
		end := writeChanges(primary, 1, size)
		return timed(func() {
			relay.Launch()
			relay.AwaitPromptly("streaming", streaming)
			sink := w.ConnectLogical(relay).StartChanges("s", 0).Sink()
			sink.Await(end)
			sink.Close()
		}), relay.PeakMemory()
	}
	tenfold("One transaction, from the primary to a consumer", "100,000 rows, a million", 100_000, 1_000_000, true, run)
}

func BenchmarkGrowthOfSlots(b *testing.B) {
	w := newWorld(b)
	primary, made := publisher(w), 0
	run := func(size int) (float64, uint64) {
		made++
		relay := w.Relay(primary, "--name", fmt.Sprint("relay", made), "--auth", "trust")
		defer relay.Stop()
		var sinks []*harness.Sink
		start := primary.Flushed()
		seconds := timed(func() {
			for i := range size {
				c := w.Connect(relay)
				c.Run("CREATE_REPLICATION_SLOT s%d PHYSICAL", i)
				sinks = append(sinks, c.Start("SLOT s%d %s", i, start).Sink())
			}
			for range 20 {
				end := primary.Insert(1)
				for _, sink := range sinks {
					sink.Await(end)
				}
			}
		})
		return seconds, relay.PeakMemory()
	}
	tenfold("Making slots, and streaming 20 commits on each", "100 slots, 1000", 100, 1000, false, run)
}

// unshared is the flag with which each publication has a feed of its own.
const unshared = "--upstream-share=false"

func BenchmarkGrowthOfFeeds(b *testing.B) {
	w := newWorld(b)
	primaries, relays := map[int]*harness.Server{}, map[int]*harness.Relay{}
	for _, feeds := range []int{3, 32} {
		primary := publisher(w)
		primaries[feeds], relays[feeds] = primary, w.Relay(primary, unshared)
		for i := range feeds {
			primary.Exec(fmt.Sprintf("CREATE PUBLICATION p%d FOR TABLE t", i))
			feedSlot(w, relays[feeds], fmt.Sprint("s", i), fmt.Sprint("p", i))
		}
		relays[feeds].Stop()
	}
	tenfold("100,000 rows into each feed", "3 feeds, 32", 3, 32, false, func(feeds int) (float64, uint64) {
		relay, end := relays[feeds], writeChanges(primaries[feeds], 1000, 100)
		defer stopCaughtUp(w, primaries[feeds], relay)
		return timed(func() { relay.Launch(); relay.AwaitPromptly("the feeds", fedTo(end)) }), relay.PeakMemory()
	})
}

func BenchmarkRestartAndIdle(b *testing.B) {
	w := newWorld(b)
	primary := w.PrimaryWithSegments(16, "wal_level = logical", "max_wal_size = 1GB", "wal_recycle = on")
	primary.Exec("CREATE PUBLICATION p FOR TABLE t")
	relay := w.Relay(primary, "--http", harness.Address(w.Vacant()))
	for relay.Status().Spool.SizeBytes < 10<<30 {
		relay.AwaitDurable(primary.WriteNoise(512))
	}
	restart := newRow(alone, "From a start after SIGKILL to the first WAL served, with a 10 GiB spool", "", "s", atMost(2))
	for range rounds {
		relay.AwaitDurable(primary.Insert(20_000))
		start := relay.Status().Spool.StartLSN
		relay.Kill()
		restart.addOurs(timed(func() {
			relay.Launch()
			relay.AwaitPromptly("an answer", func(admin.Status) bool { return true })
			c := w.Connect(relay).Start("%s", start)
			c.ReadUntil(func() bool { return len(c.WAL) > 0 })
			c.Close()
		}))
	}

	feedSlot(w, relay, "s", "p")
	w.ConnectLogical(relay).StartChanges("s", 0).Sink()
	w.Connect(relay).Start("%s", primary.Flushed()).Sink()
	idle := newRow(alone, "That relay when idle, with a feed, two consumers and --http", "", "% of a core", atMost(0.5))
	for range min(rounds, 3) {
		const window = 10 * time.Second
		before := relay.CPU()
		<-time.After(window)
		idle.addOurs(100 * (relay.CPU() - before).Seconds() / window.Seconds())
	}
}
