package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

const turnSeconds = 2

// BenchmarkSynchronous runs pgbench with the relay and with pg_receivewal as the synchronous standby. Both
// stay connected and warm, and each is frozen during the other's turn.
func BenchmarkSynchronous(b *testing.B) {
	w := newWorld(b)
	primary := w.PrimaryWithSegments(16, append(durable, "wal_keep_size = 1GB")...)
	relay := w.Relay(primary, "--upstream-timeout", "10min")
	peer := w.Spawn("pg_receivewal", "--dbname", harness.Conninfo(primary), "--directory", w.Dir(),
		"--synchronous", "--no-loop")
	pgbench(w, primary, "--initialize", "--quiet", "--scale", "10")
	pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--client", "8", "--time", "6")

	turn := func(name string, other *harness.Process, clients int) (tps, p99 float64) {
		primary.Configure("synchronous_standby_names = '" + name + "'")
		primary.Await("SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'", name)
		primary.Await(fmt.Sprintf("SELECT count(*) FROM pg_stat_replication WHERE write_lsn >= '%s'", primary.Flushed()), "2")
		defer other.Freeze()()
		return measureCommits(w, primary, clients)
	}
	for clients, label := range []string{1: "1 client", 8: "8 clients"} {
		if label == "" {
			continue
		}
		const peerName = "pg_receivewal --synchronous"
		tps := newRow(peers, "pgbench as the synchronous standby, "+label, peerName, "tps", atLeast(1))
		p99 := newRow(peers, "Its p99", peerName, "ms", atMost(1.2))
		for round := range 2*rounds - 1 {
			inTurns(round, func() {
				rate, slow := turn("walrelay", peer, clients)
				tps.addOurs(rate)
				p99.addOurs(slow)
			}, func() {
				rate, slow := turn("pg_receivewal", relay.Process, clients)
				tps.addTheirs(rate)
				p99.addTheirs(slow)
			})
		}
	}
}

// BenchmarkSynchronousStandby runs pgbench with a synchronous standby behind the relay, and with a direct one.
// Each side is frozen during the other's turn.
func BenchmarkSynchronousStandby(b *testing.B) {
	w := newWorld(b)
	settings := slices.Concat(durable, []string{"wal_receiver_timeout = 0"})
	primary := w.PrimaryWithSegments(16, settings...)
	relay := w.Relay(primary, "--upstream-timeout", "10min")
	pgbench(w, primary, "--initialize", "--quiet", "--scale", "10")
	relayed, direct := w.Standby(relay, "relayed", settings...), w.Standby(primary, "direct", settings...)
	pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--client", "8", "--time", "6")

	following := newRow(alone, "Following a change of `synchronous_standby_names`", "", "s", atMost(2))
	turn := func(name string, clients int, others ...*harness.Process) (tps, p99 float64) {
		replayed := fmt.Sprintf("SELECT pg_last_wal_replay_lsn() >= '%s'", primary.Insert(1))
		relayed.Await(replayed, "t")
		direct.Await(replayed, "t")
		isNews := name == "relayed" && primary.Exec("SHOW synchronous_standby_names") != name
		took := timed(func() {
			primary.Configure("synchronous_standby_names = '" + name + "'")
			primary.Await("SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'", name)
		})
		if isNews {
			following.addOurs(took)
		}
		// The direct standby's turn is without the stand-in, whose walsender would cost it time.
		primary.Await("SELECT count(*) FROM pg_stat_replication "+
			"WHERE application_name = 'relayed' AND sync_priority = 0", "0")
		for _, other := range others {
			defer other.Freeze()()
		}
		return measureCommits(w, primary, clients)
	}
	for clients, label := range []string{1: "1 client", 8: "8 clients"} {
		if label == "" {
			continue
		}
		const peerName = "a direct synchronous standby"
		tps := newRow(peers, "pgbench with a synchronous standby behind it, "+label, peerName, "tps", atLeast(0.8))
		p99 := newRow(peers, "Its p99", peerName, "ms", aim{})
		for round := range 2*rounds - 1 {
			inTurns(round, func() {
				rate, slow := turn("relayed", clients, direct.Process)
				tps.addOurs(rate)
				p99.addOurs(slow)
			}, func() {
				rate, slow := turn("direct", clients, relay.Process, relayed.Process)
				tps.addTheirs(rate)
				p99.addTheirs(slow)
			})
		}
	}
}

// measureCommits runs one turn of pgbench.
func measureCommits(w *harness.World, primary *harness.Server, clients int) (tps, p99 float64) {
	logs := w.Dir()
	timed(func() {
		pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--client", fmt.Sprint(clients),
			"--time", fmt.Sprint(turnSeconds), "--log", "--log-prefix", filepath.Join(logs, "log"))
	})
	latencies := readLatencies(w, logs)
	return float64(len(latencies)) / turnSeconds, quantile(latencies, 0.99)
}

// readLatencies returns each transaction's latency in milliseconds, from the pgbench log in dir.
func readLatencies(w *harness.World, dir string) (all []float64) {
	paths, _ := filepath.Glob(filepath.Join(dir, "log*"))
	content, err := os.ReadFile(paths[0])
	w.Must(err)
	for line := range strings.Lines(string(content)) {
		var client, number, microseconds float64
		_, err := fmt.Sscan(line, &client, &number, &microseconds)
		w.Must(err)
		all = append(all, microseconds/1000)
	}
	return all
}
