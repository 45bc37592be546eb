package integration

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

const (
	backlogSize   = 1 << 30
	backlogRounds = 5
)

// BenchmarkBacklog times how long the relay and pg_receivewal take, from their start,
// to make the same backlog durable. They take turns, and the medians are reported.
func BenchmarkBacklog(b *testing.B) {
	for _, workload := range []struct {
		name  string
		write func(*harness.World, *harness.Server)
	}{
		{"pgbench_load", func(w *harness.World, primary *harness.Server) {
			w.Run("pgbench", append(primary.ClientArgs(), "--initialize", "--quiet", "--scale", "10")...)
		}},
		{"random_rows", func(_ *harness.World, primary *harness.Server) {
			primary.Insert(500_000)
			primary.Exec("TRUNCATE t")
		}},
	} {
		b.Run(workload.name, func(b *testing.B) {
			w := site.NewWorld(b)
			primary := w.PrimaryWithSegments(16, "wal_keep_size = 4GB")
			relay, archive := w.Relay(primary), w.Dir()
			relay.Stop()
			// pg_receivewal goes on from the file that this leaves.
			start := primary.Insert(1)
			receivewal(w, primary, archive, start)
			for primary.Flushed().Since(start) < backlogSize {
				workload.write(w, primary)
			}
			end := primary.Flushed()
			primary.Exec("CHECKPOINT")

			var ours, theirs []time.Duration
			var peak, size uint64
			for range backlogRounds {
				theirs = append(theirs, timeOnCopy(w, archive, func(dir string) {
					receivewal(w, primary, dir, end)
					if files, _ := os.ReadDir(dir); len(files) < backlogSize>>24 {
						b.Fatalf("pg_receivewal wrote only %d files", len(files))
					}
				}, func() {}))
				ours = append(ours, timeOnCopy(w, relay.Dir, func(dir string) {
					defer func(original string) { relay.Dir = original }(relay.Dir)
					relay.Dir = dir
					relay.Start()
					relay.AwaitDurable(end)
					peak, size = max(peak, relay.PeakMemory()), relay.Status().Spool.SizeBytes
				}, relay.Stop))
			}
			b.Logf("%d MiB: walrelay %v, pg_receivewal %v", end.Since(start)>>20, ours, theirs)
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(ours).Seconds()/median(theirs).Seconds(), "time/pg_receivewal")
			b.ReportMetric(float64(peak)/(1<<20), "peak-MiB")
			b.ReportMetric(float64(size)/float64(end.Since(start)), "disk/WAL")
		})
	}
}

// receivewal runs pg_receivewal until it has synced the WAL before end.
func receivewal(w *harness.World, primary *harness.Server, dir string, end protocol.LSN) {
	w.Run("pg_receivewal", "--dbname", harness.Conninfo(primary), "--directory", dir, "--no-loop", "--endpos", fmt.Sprint(end-1))
}

// timeOnCopy times run on a copy of dir, with nothing else waiting to be written to disk.
func timeOnCopy(w *harness.World, dir string, run func(dir string), afterwards func()) time.Duration {
	scratch := w.Path("copy")
	w.CopyDir(dir, scratch)
	syscall.Sync()
	began := time.Now()
	run(scratch)
	took := time.Since(began)
	afterwards()
	w.Must(os.RemoveAll(scratch))
	return took.Round(time.Millisecond)
}

func median(times []time.Duration) time.Duration {
	return slices.Sorted(slices.Values(times))[len(times)/2]
}
