package bench

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// BenchmarkArchivedBacklog has a consumer read 1 GiB from a relay that has it only in its archive, and from one that
// has it on its disk. The store runs on the same cores.
func BenchmarkArchivedBacklog(b *testing.B) {
	w := newWorld(b)
	gateway := w.Gateway(w.ObjectStore())
	primary := w.PrimaryWithSegments(16, "wal_level = logical", "shared_buffers = 128MB")
	primary.Exec("CREATE PUBLICATION p FOR TABLE t")
	local := w.Relay(primary, "--name=local")
	cold := w.Relay(primary, append(harness.ArchiveFlags(gateway, "cold"), "--name=cold", "--spool-retain=0")...)
	compare := func(work string, read func(*harness.Relay)) {
		for _, delay := range []time.Duration{0, 30 * time.Millisecond} {
			gateway.Delay(delay)
			label := fmt.Sprintf("Serve %s from the archive, with %d ms added to each request", work, delay.Milliseconds())
			r := newRow(peers, label, "the local spool", "MiB/s", atLeast(0.5))
			for round := range rounds {
				inTurns(round, func() { r.addOurs(1024 / timed(func() { read(cold) })) },
					func() { r.addTheirs(1024 / timed(func() { read(local) })) })
			}
		}
		gateway.Delay(0)
	}

	start, load := primary.Insert(1), pgbenchLoad(w, primary)
	for primary.Flushed().Since(start) < 1<<30+32<<20 {
		load()
	}
	local.AwaitDurable(primary.Flushed())
	cold.Await("has given it up", func(s admin.Status) bool { return s.Spool.CachedLSN >= start+1<<30-16<<20 })
	compare("1 GiB of pgbench's WAL", func(relay *harness.Relay) {
		sink := w.Connect(relay).Start("%s", start).Sink()
		sink.Await(start + 1<<30)
		sink.Close()
	})

	for _, relay := range []*harness.Relay{local, cold} {
		feedSlot(w, relay, "s"+fmt.Sprint(relay.Port()), "p")
	}
	start = primary.Insert(1)
	for range 64 { // A row is 512 bytes on the wire, of which a quarter is random.
		primary.Exec(`DO $$ BEGIN FOR n IN 1..328 LOOP INSERT INTO t (v)
			SELECT rpad(encode(sha512(random()::text::bytea), 'hex'), 464, 'filler ') FROM generate_series(1, 100);
			COMMIT; END LOOP; END $$`)
	}
	end := primary.Insert(1)
	local.AwaitFed(end)
	cold.Await("has given it up", func(s admin.Status) bool { return s.Feeds[0].CachedLSN >= end-1<<20 })
	compare("1 GiB of changes", func(relay *harness.Relay) {
		relay.Run("slot", "create", "past", "--at", start.String(), "--database", "postgres", "--publication", "p")
		sink := w.ConnectLogical(relay).StartChanges("past", 0).CommitSink()
		sink.Await(end - 1<<20)
		sink.Close()
		relay.AwaitSlot("past", "inactive", func(s admin.Slot) bool { return !s.Active })
		relay.Run("slot", "drop", "past", "--purge")
	})
}

// BenchmarkSynchronousWithArchive runs pgbench with a relay as the synchronous standby, with an archive and without.
// Each is frozen during the other's turn, and so is the store.
func BenchmarkSynchronousWithArchive(b *testing.B) {
	w := newWorld(b)
	store, primary := w.ObjectStore(), w.PrimaryWithSegments(16, durable...)
	plain := w.Relay(primary, "--name=plain", "--upstream-timeout=10min")
	archiving := w.Relay(primary, append(harness.ArchiveFlags(store, "sync"), "--upstream-timeout=10min")...)
	pgbench(w, primary, "--initialize", "--quiet", "--scale", "10")
	pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--client", "8", "--time", "6")
	turn := func(name string, clients int, others ...*harness.Process) float64 {
		primary.Configure("synchronous_standby_names = '" + name + "'")
		primary.Await("SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'", name)
		end := primary.Flushed()
		plain.AwaitDurable(end)
		archiving.Await("has archived it", func(s admin.Status) bool { return s.Archive.EndLSN >= end })
		for _, other := range others {
			defer other.Freeze()()
		}
		tps, _ := measureCommits(w, primary, clients)
		return tps
	}
	for _, clients := range []int{1, 8} {
		r := newRow(peers, fmt.Sprint("pgbench as the synchronous standby with an archive, clients: ", clients),
			"a relay without one", "tps", atLeast(0.95))
		for round := range 3 * rounds {
			inTurns(round, func() { r.addOurs(turn("walrelay", clients, plain.Process)) },
				func() { r.addTheirs(turn("plain", clients, archiving.Process, store.Process)) })
		}
	}
}

// BenchmarkLagBeyondTheSpool has a consumer fall 5 GB behind a spool of 256 MB, and then catch up.
func BenchmarkLagBeyondTheSpool(b *testing.B) {
	const lag, spool, memory = 5 << 30, 256, 128
	w := newWorld(b)
	store, primary := w.ObjectStore(), w.PrimaryWithSegments(16, "shared_buffers = 128MB")
	relay := w.Relay(primary, append(harness.ArchiveFlags(store, "lag"),
		fmt.Sprintf("--spool-max-size=%dMB", spool), fmt.Sprintf("--max-memory=%dMB", memory))...)
	relay.Run("slot", "create", "laggard")
	start := relay.Status().Slots[0].FlushLSN
	var sizes []float64
	for primary.Flushed().Since(start) < lag {
		primary.Exec("INSERT INTO t (v) SELECT repeat(md5(random()::text), 12) FROM generate_series(1, 100000); TRUNCATE t")
		sizes = append(sizes, mebibytes(relay.Status().Spool.SizeBytes))
	}
	end := primary.Flushed()
	relay.Await("has it all", func(s admin.Status) bool {
		return s.Archive.EndLSN >= end && s.Spool.StartLSN <= start && s.Slots[0].Parked == nil
	})
	primary.RemoveWAL()
	seconds := timed(func() {
		sink := w.Connect(relay).Start("SLOT laggard %s", start).Sink()
		for tenths := range protocol.LSN(10) {
			sink.Await(start + (end-start)*(tenths+1)/10)
		}
	})
	const work = " of a relay with an archive and a 256 MB spool, while a consumer lags by 5 GB and catches up"
	newRow(alone, "Peak memory"+work, "", "MiB", atMost(memory)).addOurs(mebibytes(relay.PeakMemory()))
	newRow(alone, "The largest size of that spool", "", "MiB", atMost(spool)).addOurs(slices.Max(sizes))
	newRow(alone, "The speed of that catching up", "", "MiB/s", aim{}).addOurs(mebibytes(end.Since(start)) / seconds)
}
