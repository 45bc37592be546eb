package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// BenchmarkLongLink has a relay follow another over a long line, and a standby follow another over the same kind of
// line. The WAL is that of pgbench's transactions, without its bulk load.
func BenchmarkLongLink(b *testing.B) {
	const peer = "a cascading standby"
	w := newWorld(b)
	line := harness.Distance{BitsPerSecond: 100e6, RoundTrip: 50 * time.Millisecond}
	primary := w.PrimaryWithSegments(16, "shared_buffers = 256MB", "wal_keep_size = 2GB", "checkpoint_timeout = 1h")
	pgbench(w, primary, "--initialize", "--quiet", "--scale", "10")
	upperRelay, upperStandby := w.Relay(primary), w.Standby(primary, "", "wal_keep_size = 2GB")
	ourLink, theirLink := w.LongLink(upperRelay, line), w.LongLink(upperStandby, line)
	relay, standby := w.Relay(ourLink, "--name", "lower"), w.Standby(upperStandby, "", "fsync = on")
	standby.Follow(theirLink)

	run := func(transactions string) {
		pgbench(w, primary, "--no-vacuum", "--protocol", "prepared", "--client", "4", "--transactions", transactions)
	}
	awaitRelay := func(r *harness.Relay) {
		end := primary.Flushed()
		r.AwaitPromptly("the backlog", func(s admin.Status) bool { return s.Spool.EndLSN >= end })
	}
	awaitStandby := func(s *harness.Server, step string) {
		s.Await(fmt.Sprintf("SELECT pg_last_wal_%s_lsn() >= '%s'", step, primary.Flushed()), "t")
	}
	bytes := newRow(peers, "Bytes between two relays, pgbench WAL", peer, "MiB", atMost(0.3))
	speed := newRow(peers, "Catch-up over 100 Mbit/s and 50 ms", peer, "MiB/s", atLeast(3))
	live := newRow(peers, "Bytes for what follows, live and with few page images", peer, "MiB", aim{})
	count := func(r *row, do func()) {
		ours, theirs := ourLink.Carried(), theirLink.Carried()
		do()
		r.addOurs(mebibytes(ourLink.Carried() - ours))
		r.addTheirs(mebibytes(theirLink.Carried() - theirs))
	}
	for round := range min(rounds, 3) {
		awaitRelay(relay)
		awaitStandby(standby, "replay")
		relay.Stop()
		standby.Stop()
		primary.Exec("CHECKPOINT")
		start := primary.Flushed()
		run("10000")
		backlog := mebibytes(primary.Flushed().Since(start))
		awaitRelay(upperRelay)
		awaitStandby(upperStandby, "replay")
		count(bytes, func() {
			inTurns(round, func() { speed.addOurs(backlog / timed(func() { relay.Launch(); awaitRelay(relay) })) },
				func() { speed.addTheirs(backlog / timed(func() { standby.Start(); awaitStandby(standby, "receive") })) })
		})
		count(live, func() {
			run("1500")
			awaitRelay(relay)
			awaitStandby(standby, "receive")
		})
	}
}
