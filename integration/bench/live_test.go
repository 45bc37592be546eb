package bench

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// latencies commits 1000 rows, one every 2 ms. For each it returns the milliseconds from sending the INSERT
// until sink had its WAL.
func latencies(w *harness.World, primary *harness.Server, sink *harness.Sink) (all []float64) {
	session, pace := primary.Session(), time.NewTicker(2*time.Millisecond)
	defer pace.Stop()
	sink.Await(primary.Flushed())
	var commits []harness.Arrival
	timed(func() {
		for range 1000 {
			<-pace.C
			sent := time.Now()
			// The position lies before the commit record, which is the next thing that is flushed.
			text, err := session.Try("INSERT INTO t (v) VALUES ('x') RETURNING pg_current_wal_insert_lsn() + 1")
			w.Must(err)
			end, err := protocol.ParseLSN(text)
			w.Must(err)
			commits = append(commits, harness.Arrival{End: end, At: sent})
		}
	})
	sink.Await(primary.Flushed())
	arrivals := sink.Arrivals()
	for _, commit := range commits {
		i, _ := slices.BinarySearchFunc(arrivals, commit.End, func(a harness.Arrival, end protocol.LSN) int {
			return cmp.Compare(a.End, end)
		})
		all = append(all, arrivals[i].At.Sub(commit.At).Seconds()*1000)
	}
	return all
}

func BenchmarkLatency(b *testing.B) {
	w := newWorld(b)
	primary := w.PrimaryWithSegments(16, append(durable, "wal_keep_size = 2GB")...)
	cascade, relay := w.Standby(primary, ""), w.Relay(primary, "--upstream-timeout", "10min")
	start, archive := primary.Insert(1), w.Dir()
	receiveWAL(w, relay, archive, start)
	partial, _ := filepath.Glob(filepath.Join(archive, "*.partial"))
	w.Must(os.Truncate(partial[0], 0)) // Only its name matters, and an empty file is quick to copy.
	pgbenchLoad(w, primary)()
	pgbenchLoad(w, primary)()
	end := primary.Flushed()
	primary.Exec("CHECKPOINT")
	cascade.Await(fmt.Sprintf("SELECT pg_last_wal_replay_lsn() >= '%s'", end), "t")
	ours, theirs := w.Connect(relay).Start("%s", end).Sink(), w.Connect(cascade).Start("%s", end).Sink()
	caughtUp := func() { ours.Await(primary.Flushed()); theirs.Await(primary.Flushed()) }

	p50 := newRow(peers, "Commit to arrival at a consumer, p50", "a cascading standby", "ms", atMost(1))
	p99 := newRow(peers, "Commit to arrival at a consumer, p99", "a cascading standby", "ms", atMost(1))
	for round := range 2*rounds - 1 {
		inTurns(round, func() {
			caughtUp()
			defer cascade.Freeze()()
			all := latencies(w, primary, ours)
			p50.addOurs(quantile(all, 0.5))
			p99.addOurs(quantile(all, 0.99))
		}, func() {
			caughtUp()
			defer relay.Freeze()()
			all := latencies(w, primary, theirs)
			p50.addTheirs(quantile(all, 0.5))
			p99.addTheirs(quantile(all, 0.99))
		})
	}

	cascade.Stop()
	written := backlog{World: w, primary: primary, relay: relay, archive: archive, start: start, end: end}
	compareDisturbances(b, written, ours)
}

// BenchmarkFanOut compares the CPU for 200 consumers through the relay and on the primary. Both sides include
// the primary's walsenders: one for the relay, or one for each consumer.
func BenchmarkFanOut(b *testing.B) {
	const consumers = 200
	w := newWorld(b)
	primary := w.PrimaryWithSegments(16, append(durable, "max_wal_senders = 220", "max_replication_slots = 220")...)
	pgbench(w, primary, "--initialize", "--quiet")
	relay := w.Relay(primary)
	turn := func(source harness.Endpoint, others ...int) float64 {
		var sinks []*harness.Sink
		primary.Await("SELECT count(*) FROM pg_stat_replication", fmt.Sprint(2*len(others))) // A relay has two.
		start := primary.Flushed()
		for i := range consumers {
			c := w.Connect(source)
			c.Run("CREATE_REPLICATION_SLOT s%d TEMPORARY PHYSICAL", i)
			sinks = append(sinks, c.Start("SLOT s%d %s", i, start).Sink())
		}
		pids := append(walsenders(w, primary), others...)
		before := harness.CPU(pids...)
		pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--client", "2", "--rate", "100", "--transactions", "200")
		end := primary.Flushed()
		for _, sink := range sinks {
			sink.Await(end)
			defer sink.Close()
		}
		return (harness.CPU(pids...) - before).Seconds()
	}
	cpu := newRow(peers, "CPU for 200 live physical consumers", "the primary's own walsenders", "s", atMost(0.4))
	memory := newRow(alone, "Peak memory with 200 live physical consumers", "", "MiB", atMost(256))
	relay.Stop()
	for round := range rounds {
		inTurns(round, func() {
			relay.Start()
			relay.AwaitDurable(primary.Flushed())
			cpu.addOurs(turn(relay, relay.PID()))
			memory.addOurs(mebibytes(relay.PeakMemory()))
			relay.Stop()
		}, func() { cpu.addTheirs(turn(primary)) })
	}
}

func walsenders(w *harness.World, primary *harness.Server) (pids []int) {
	for _, text := range strings.Fields(primary.Exec("SELECT string_agg(pid::text, ' ') FROM pg_stat_replication")) {
		pid, err := strconv.Atoi(text)
		w.Must(err)
		pids = append(pids, pid)
	}
	return pids
}
