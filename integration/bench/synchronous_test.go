package bench

import (
	"fmt"
	"os"
	"path/filepath"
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
		primary.Await(fmt.Sprintf("SELECT count(*) FROM pg_stat_replication WHERE flush_lsn >= '%s'", primary.Flushed()), "2")
		defer other.Freeze()()
		logs := w.Dir()
		timed(func() {
			pgbench(w, primary, "--skip-some-updates", "--no-vacuum", "--client", fmt.Sprint(clients),
				"--time", fmt.Sprint(turnSeconds), "--log", "--log-prefix", filepath.Join(logs, "log"))
		})
		latencies := readLatencies(w, logs)
		return float64(len(latencies)) / turnSeconds, quantile(latencies, 0.99)
	}
	for clients, label := range []string{1: "1 client", 8: "8 clients"} {
		if label == "" {
			continue
		}
		const peerName = "pg_receivewal --synchronous"
		tps := newRow(peers, "pgbench as the synchronous standby, "+label, peerName, "tps", atLeast(0.95))
		p99 := newRow(peers, "Its p99", peerName, "ms", aim{})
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
