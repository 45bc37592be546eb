package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

// BenchmarkFeedMemory sends one transaction through a new relay to a subscriber, and
// reports the relay's peak memory beside that of the subscriber's own apply worker.
func BenchmarkFeedMemory(b *testing.B) {
	const rows = "INSERT INTO t SELECT generate_series(1, 3000000)"
	for _, c := range []struct{ name, before, transaction string }{
		{"2GiB_of_rows", "", "INSERT INTO t (v) SELECT repeat(md5(i::text), 32) FROM generate_series(1, 2 << 20) i"},
		{"delete_3M_rows", rows, "DELETE FROM t"},
		{"one_1000MB_value", "", "INSERT INTO t (v) VALUES (repeat('0123456789', 100000000))"},
	} {
		b.Run(c.name, func(b *testing.B) {
			w := site.NewWorld(b)
			timeout := "wal_sender_timeout = 1min"
			if c.before != "" {
				timeout = "wal_sender_timeout = 2s"
			}
			publisher := w.PrimaryWithSegments(16, "wal_level = logical", timeout)
			subscriber := w.PrimaryWithSegments(16, "wal_receiver_timeout = 0")
			both(c.before+";SELECT", publisher, subscriber)
			publisher.Exec("CREATE PUBLICATION p FOR TABLE t")
			relay := w.Relay(publisher)
			subscriber.Subscribe(relay, "s", "p", "copy_data = false")
			relay.AwaitSlot("s", "taken over", owned)
			worker := subscriber.Exec("SELECT pid FROM pg_stat_subscription")

			publisher.Exec(c.transaction)
			end := publisher.Flushed()
			relay.AwaitFed(end)
			relay.AwaitSlot("s", "applied", func(s admin.Slot) bool { return s.ReplayLSN >= end })

			const digest = "SELECT count(*), sum(hashtext(v)) FROM t"
			subscriber.Expect(digest, publisher.Exec(digest))
			// It never had to reconnect. A parallel worker may have joined it.
			subscriber.Expect("SELECT pid FROM pg_stat_subscription WHERE pid = "+worker, worker)
			var pid int
			_, err := fmt.Sscan(worker, &pid)
			w.Must(err)
			if peak := relay.PeakMemory(); peak > 256<<20 && !strings.HasSuffix(c.name, "value") {
				b.Errorf("the relay took %d MiB", peak>>20)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(relay.PeakMemory())/(1<<20), "peak-MiB")
			b.ReportMetric(float64(relay.PeakMemory())/float64(w.PeakMemory(pid)), "memory/apply-worker")
		})
	}
}
