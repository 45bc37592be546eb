package bench

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// defaultBudget is the default of max_memory, in MiB.
const defaultBudget = 512

// writeWideRows commits that many rows of 900 kB that do not compress, one by one.
func writeWideRows(primary *harness.Server, rows int) protocol.LSN {
	primary.Exec(fmt.Sprintf(`DO $$ BEGIN FOR n IN 1..%d LOOP INSERT INTO t (v)
		SELECT string_agg(encode(sha384((n || '/' || i)::bytea), 'base64'), '') FROM generate_series(1, 14400) i;
		COMMIT; END LOOP; END $$`, rows))
	return primary.Insert(1)
}

// BenchmarkMemoryOfFeeds has each feed receive a backlog, which its consumer reads meanwhile.
func BenchmarkMemoryOfFeeds(b *testing.B) {
	narrow := func(primary *harness.Server) protocol.LSN { return writeChanges(primary, 1000, 100) }
	wide := func(primary *harness.Server) protocol.LSN { return writeWideRows(primary, 20) }
	for _, c := range []struct {
		feeds int
		name  string
		write func(*harness.Server) protocol.LSN
		most  float64
	}{
		{32, "100,000 rows", narrow, 256},
		{64, "100,000 rows", narrow, defaultBudget},
		{64, "20 rows of 900 kB", wide, defaultBudget},
	} {
		b.Run(fmt.Sprint(c.feeds, " with ", c.name), func(b *testing.B) {
			w := newWorld(b)
			primary := publisher(w)
			relay := w.Relay(primary, unshared)
			for i := range c.feeds {
				primary.Exec(fmt.Sprintf("CREATE PUBLICATION p%d FOR TABLE t", i))
				feedSlot(w, relay, fmt.Sprint("s", i), fmt.Sprint("p", i))
			}
			relay.Stop()
			from := primary.Flushed()
			end := c.write(primary)
			relay.Start()
			var sinks []*harness.Sink
			for i := range c.feeds {
				consumer := w.ConnectLogical(relay)
				consumer.Start("SLOT s%d LOGICAL 0/0 (proto_version '1', publication_names 'p%[1]d')", i)
				sinks = append(sinks, consumer.Sink())
			}
			for tenths := range protocol.LSN(10) { // In steps, since all of it can take longer than one wait may.
				for _, sink := range sinks {
					sink.Await(from + (end-from)*(tenths+1)/10)
				}
			}
			b.ReportMetric(relay.CPU().Seconds(), "relay-CPU-s")
			work := fmt.Sprintf("Peak memory with %d busy feeds, each with %s and a consumer", c.feeds, c.name)
			newRow(alone, work, "", "MiB", atMost(c.most)).addOurs(mebibytes(relay.PeakMemory()))
		})
	}
}

// BenchmarkMemoryOfStalledConsumers has nearly all of consumer.max_connections stop reading a backlog of wide rows.
// One more consumer reads that backlog before they come, and while they are there.
func BenchmarkMemoryOfStalledConsumers(b *testing.B) {
	const stalled = 2000
	for _, kind := range []string{"logical", "physical"} {
		b.Run(kind, func(b *testing.B) {
			w := newWorld(b)
			primary := publisher(w)
			relay := w.Relay(primary, "--auth", "trust", "--consumer-timeout", "1h", "--consumer-max-connections", "2010")
			feedSlot(w, relay, "origin", "p")
			from := primary.Flushed()
			end := writeWideRows(primary, 100)
			relay.AwaitFed(end)
			relay.AwaitDurable(end)
			session := w.Login(relay)
			start := func(name string) *harness.Client {
				if kind == "physical" {
					return w.Connect(relay).Start("%s", from)
				}
				_, err := session.Try(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('origin', '%s')", name))
				w.Must(err)
				return w.ConnectLogical(relay).StartChanges(name, 0)
			}
			read := func(name string) float64 {
				consumer := start(name)
				defer consumer.Close()
				return timed(func() { consumer.Sink().Await(end) })
			}
			speed := newRow(growth, "A "+kind+" consumer reads 88 MiB", "alone, beside 2000 that have stopped reading",
				"s", atMost(2))
			for round := range rounds {
				speed.addTheirs(read(fmt.Sprint("alone", round)))
			}

			for i := range stalled {
				start(fmt.Sprint("stalled", i))
			}
			relay.Await("all have stalled", func(s admin.Status) bool { return len(s.Consumers) >= stalled })
			for round := range rounds {
				speed.addOurs(read(fmt.Sprint("beside", round)))
			}

			work := fmt.Sprintf("Peak memory with 2000 %s consumers that stop reading rows of 900 kB", kind)
			newRow(alone, work, "", "MiB", atMost(defaultBudget)).addOurs(mebibytes(relay.PeakMemory()))
			if strings.Contains(relay.Log(), "disconnecting") {
				b.Fatal("a stalled consumer was disconnected")
			}
		})
	}
}
