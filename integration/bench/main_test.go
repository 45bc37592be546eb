// Package bench measures the relay beside what a DBA would use instead, on real servers. The
// two take turns, and each round gives a ratio. WALRELAY_BENCH_ROUNDS says how many rounds
// there are, and WALRELAY_BENCH_OUT names a directory for the tables and the chart.
package bench

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

var (
	site      *harness.Site
	siteOnce  sync.Once
	rounds, _ = strconv.Atoi(cmp.Or(os.Getenv("WALRELAY_BENCH_ROUNDS"), "5"))
)

func TestMain(m *testing.M) {
	out := os.Getenv("WALRELAY_BENCH_OUT")
	if m.Run() != 0 {
		out = "" // Rows or rounds are missing.
	}
	if site == nil {
		return
	}
	if err := cmp.Or(site.Close(), report(out)); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func newWorld(b *testing.B) *harness.World {
	siteOnce.Do(func() {
		var err error
		if site, err = harness.NewSite(); err != nil {
			b.Fatal(err)
		}
	})
	b.ReportMetric(0, "ns/op")
	return site.NewWorld(b)
}

// durable gives a server a production server's settings, where the harness's defaults would distort a measurement.
var durable = []string{
	"fsync = on", "wal_recycle = on", "wal_init_zero = on", "shared_buffers = 128MB", "log_replication_commands = off",
	"wal_sender_timeout = 0",
}

// inTurns runs ours and theirs once each. Which goes first alternates from round to round.
func inTurns(round int, ours, theirs func()) {
	if round%2 == 1 {
		ours, theirs = theirs, ours
	}
	ours()
	theirs()
}

// timed returns how many seconds run takes. It first syncs the disks, so that earlier writes do not count.
func timed(run func()) float64 {
	syscall.Sync()
	began := time.Now()
	run()
	return time.Since(began).Seconds()
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)-1)+0.5)]
}

func mebibytes(bytes uint64) float64 { return float64(bytes) / (1 << 20) }

func pgbench(w *harness.World, primary *harness.Server, args ...string) {
	w.Run("pgbench", append(primary.ClientArgs(), args...)...)
}
