package integration

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// BenchmarkDelayLateness times transactions from their commit to a live and to a delayed
// consumer of an idle relay. The delay is taken off the second.
func BenchmarkDelayLateness(b *testing.B) {
	const delay, rounds = 100 * time.Millisecond, 200
	w := site.NewWorld(b)
	publisher := w.Publisher()
	relay, writer := w.Relay(publisher), publisher.Session()
	publisher.Exec(
		"SELECT pg_create_logical_replication_slot(name, 'pgoutput') FROM unnest('{live,delayed}'::text[]) name")
	clients := []*harness.Client{
		w.ConnectLogical(relay).StartChanges("live", 0), w.ConnectLogical(relay).StartChanges("delayed", 0),
	}
	relay.Run("slot", "set", "delayed", "--delay", delay.String())

	var late [2][]time.Duration
	for range rounds {
		_, err := writer.Try("INSERT INTO t (v) VALUES ('row')")
		w.Must(err)
		for i, client := range clients {
			client.Changes = nil
			client.ReadUntil(func() bool { return strings.HasSuffix(client.Kinds(), "IC") })
			_, committed := protocol.ParseBegin(client.Changes[strings.LastIndex(client.Kinds(), "B")].Data)
			late[i] = append(late[i], time.Since(committed)-time.Duration(i)*delay)
		}
	}
	slices.Sort(late[0])
	slices.Sort(late[1])
	b.ReportMetric(0, "ns/op")
	for name, d := range map[string]time.Duration{
		"min": late[1][0], "p50": late[1][rounds/2], "max": late[1][rounds-1],
		"live-p50": late[0][rounds/2], "live-max": late[0][rounds-1],
	} {
		b.ReportMetric(d.Seconds()*1000, name+"-ms")
	}
	b.ReportMetric(float64(late[1][rounds/2])/float64(late[0][rounds/2]), "late/live")
}

// BenchmarkQueue reads a queue of a million transactions, and one of a million rows, beside
// pg_logical_slot_peek_binary_changes on the primary.
func BenchmarkQueue(b *testing.B) {
	for _, c := range []struct{ name, load, command string }{
		{
			"list_1M_transactions",
			"DO $$BEGIN FOR i IN 1..1000000 LOOP INSERT INTO t (v) VALUES (md5(i::text)); COMMIT; END LOOP; END$$",
			"queue list s",
		},
		{"show_1M_rows", "INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 1000000) i", "queue show s --sql"},
	} {
		b.Run(c.name, func(b *testing.B) {
			w := site.NewWorld(b)
			publisher := w.PrimaryWithSegments(16, "wal_level = logical", "synchronous_commit = off")
			publisher.Exec("CREATE PUBLICATION p FOR TABLE t")
			publisher.Exec("SELECT pg_create_logical_replication_slot(name, 'pgoutput') FROM unnest('{s,direct}'::text[]) name")
			relay := w.NewRelay(publisher, "--upstream-physical", "false")
			relay.Start()
			relay.AwaitState("reachable")
			w.ConnectLogical(relay).StartChanges("s", 0).Close()
			publisher.Exec(c.load)
			publisher.Exec("CHECKPOINT")
			relay.AwaitFed(publisher.Flushed())
			relay.Stop() // So that its peak memory is that of reading.
			relay.Start()

			start := time.Now()
			publisher.Exec("SELECT count(*) " +
				"FROM pg_logical_slot_peek_binary_changes('direct', NULL, NULL, 'proto_version', '1', 'publication_names', 'p')")
			peek := time.Since(start)
			run := relay.Measure(strings.Fields(c.command)...)
			if run.Lines < 1_000_000 {
				b.Errorf("%s printed %d lines", c.command, run.Lines)
			}
			b.ReportMetric(0, "ns/op")
			for name, value := range map[string]float64{
				"first-ms": run.First.Seconds() * 1000, "all-s": run.All.Seconds(), "peek-s": peek.Seconds(),
				"all/peek":    float64(run.All) / float64(peek),
				"command-MiB": float64(run.PeakMemory) / (1 << 20), "relay-MiB": float64(relay.PeakMemory()) / (1 << 20),
			} {
				b.ReportMetric(value, name)
			}
		})
	}
}
