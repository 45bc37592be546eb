package bench

import (
	"fmt"
	"os"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// backlog is the WAL in [start, end) on a primary. A stopped relay and a pg_receivewal archive both still lack it.
type backlog struct {
	*harness.World
	primary    *harness.Server
	relay      *harness.Relay
	archive    string
	start, end protocol.LSN
}

func newBacklog(w *harness.World, primary *harness.Server, size uint64, write func()) backlog {
	l := backlog{World: w, primary: primary, relay: w.Relay(primary), archive: w.Dir()}
	l.relay.Stop()
	l.start = primary.Insert(1)
	receiveWAL(w, primary, l.archive, l.start)
	for primary.Flushed().Since(l.start) < size {
		write()
	}
	l.end = primary.Flushed()
	primary.Exec("CHECKPOINT")
	return l
}

// receiveWAL runs pg_receivewal until it has the WAL before end. It goes on from the files in dir.
func receiveWAL(w *harness.World, source harness.Endpoint, dir string, end protocol.LSN, more ...string) {
	w.Run("pg_receivewal", receiveArgs(source, dir, end, more...)...)
}

func receiveArgs(source harness.Endpoint, dir string, end protocol.LSN, more ...string) []string {
	return append(more, "--dbname", harness.Conninfo(source), "--directory", dir, "--no-loop",
		"--endpos", fmt.Sprint(end-1))
}

// onCopy calls use on a throw-away copy of dir, so that every round starts from the same files.
func (l backlog) onCopy(dir string, use func(dir string)) {
	scratch := l.Path("copy")
	l.CopyDir(dir, scratch)
	use(scratch)
	l.Must(os.RemoveAll(scratch))
}

// drain returns the seconds from a relay's start until it has made the backlog durable. It calls meanwhile
// just after the start, and afterwards just before it stops the relay.
func (l backlog) drain(meanwhile, afterwards func()) (seconds float64) {
	original := l.relay.Dir
	l.onCopy(original, func(dir string) {
		l.relay.Dir = dir
		seconds = timed(func() {
			l.relay.Launch()
			meanwhile()
			l.relay.AwaitPromptly("the backlog", func(s admin.Status) bool { return s.Spool.EndLSN >= l.end })
		})
		afterwards()
		l.relay.Stop()
	})
	l.relay.Dir = original
	return seconds
}

func (l backlog) againstReceiveWAL(work string) {
	r := newRow(peers, work, "pg_receivewal", "s", atMost(0.5))
	for round := range rounds {
		inTurns(round, func() { r.addOurs(l.drain(func() {}, func() {})) }, func() {
			l.onCopy(l.archive, func(dir string) { r.addTheirs(timed(func() { receiveWAL(l.World, l.primary, dir, l.end) })) })
		})
	}
}

// pgbenchLoad returns a function that writes about 150 MB of WAL: a bulk load, a checkpoint, and then
// transactions, the first of which write full-page images.
func pgbenchLoad(w *harness.World, primary *harness.Server) func() {
	return func() {
		pgbench(w, primary, "--initialize", "--quiet", "--scale", "6")
		primary.Exec("CHECKPOINT")
		pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--protocol", "prepared", "--client", "2",
			"--transactions", "8000")
	}
}

func BenchmarkBacklog(b *testing.B) { compareBacklog(newWorld(b), "pgbench", pgbenchLoad) }

func BenchmarkRandomBacklog(b *testing.B) {
	compareBacklog(newWorld(b), "random text", func(_ *harness.World, primary *harness.Server) func() {
		return func() {
			primary.Insert(500_000)
			primary.Exec("TRUNCATE t")
		}
	})
}

func compareBacklog(w *harness.World, kind string, load func(*harness.World, *harness.Server) func()) {
	primary := w.PrimaryWithSegments(16, "wal_keep_size = 4GB", "shared_buffers = 128MB")
	cascade := w.Standby(primary, "", "fsync = on", "wal_recycle = on", "wal_init_zero = on")
	cascade.Stop()
	l := newBacklog(w, primary, 1<<30, load(w, primary))
	l.againstReceiveWAL("Make a 1 GiB backlog durable: " + kind)

	cpu := newRow(peers, "CPU to relay it to one consumer: "+kind, "a cascading standby", "s", atMost(0.4))
	consume := func(source harness.Endpoint) {
		l.onCopy(l.archive, func(dir string) { receiveWAL(w, source, dir, l.end, "--no-sync") })
	}
	for round := range min(rounds, 3) {
		inTurns(round, func() {
			l.drain(func() {
				l.relay.AwaitPromptly("streaming", streaming)
				consume(l.relay)
			}, func() { cpu.addOurs(l.relay.CPU().Seconds()) })
		}, func() {
			l.onCopy(cascade.Dir, func(dir string) {
				standby := w.ServerIn(dir)
				standby.Await(fmt.Sprintf("SELECT pg_last_wal_receive_lsn() > '%s'", l.start), "t")
				consume(standby)
				standby.Await(fmt.Sprintf("SELECT pg_last_wal_replay_lsn() >= '%s'", l.end), "t")
				cpu.addTheirs(standby.CPU().Seconds())
				standby.Kill()
			})
		})
	}
}

func streaming(s admin.Status) bool { return s.Upstream.State == "streaming" }

func BenchmarkDisk(b *testing.B) {
	w := newWorld(b)
	primary := w.PrimaryWithSegments(16, "shared_buffers = 256MB")
	pgbench(w, primary, "--initialize", "--quiet", "--scale", "10")
	early := newRow(peers, "Disk for the WAL of pgbench after a checkpoint", "raw segments", "MiB", atMost(0.35))
	late := newRow(peers, "Disk for what follows, with few page images", "raw segments", "MiB", atMost(0.35))
	relay := w.Relay(primary)
	// sizes returns the spool's size and the WAL's end, in MiB. It restarts the relay, which moves all data from
	// Pebble's logs into its tables.
	sizes := func() (spooled, wal float64) {
		relay.AwaitDurable(primary.Flushed())
		relay.Stop()
		relay.Start()
		spool := relay.AwaitState("streaming").Spool
		return mebibytes(spool.SizeBytes), mebibytes(uint64(spool.EndLSN))
	}
	measure := func(r *row, transactions string) {
		spooled, wal := sizes()
		pgbench(w, primary, "--no-vacuum", "--protocol", "prepared", "--client", "4", "--transactions", transactions)
		spooledAfter, walAfter := sizes()
		r.addOurs(spooledAfter - spooled)
		r.addTheirs(walAfter - wal)
	}
	for range min(rounds, 3) {
		primary.Exec("CHECKPOINT")
		measure(early, "10000")
		measure(late, "2500")
	}
}
