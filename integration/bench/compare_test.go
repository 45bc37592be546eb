package bench

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

const comparedRows = 5_000_000

// BenchmarkCompare compares finding ten wrong rows with a new subscription's copy of the table, which is made directly.
// The traffic is all that the primary and the subscriber send and receive for it.
func BenchmarkCompare(b *testing.B) {
	const schema = `CREATE TABLE orders (id bigint PRIMARY KEY, customer int, total numeric, placed timestamptz,
		note text)`
	settings := []string{"wal_level = logical", "shared_buffers = 128MB", "max_wal_size = 4GB", "autovacuum = off"}
	w := newWorld(b)
	primary, subscriber := w.PrimaryWithSegments(16, settings...), w.PrimaryWithSegments(16, settings[1:]...)
	subscriber.Exec(schema)
	primary.Exec(schema + "; CREATE PUBLICATION p FOR TABLE orders")
	for from := 0; from < comparedRows; from += comparedRows / 10 {
		primary.Exec(fmt.Sprintf(`INSERT INTO orders SELECT i, i %% 9973, i %% 10000 / 100.0::numeric(4, 1),
			now() - i * interval '1.1s', md5(i::text) FROM generate_series(%d, %d) i`, from+1, from+comparedRows/10))
	}
	primary.Exec("VACUUM (FREEZE, ANALYZE) orders")
	toPrimary, toSubscriber := w.Link(primary), w.Link(subscriber)
	relay := w.Relay(toPrimary)

	const work, peer = "Comparing 5 million rows with 10 differences", "A new copy of the table"
	took := newRow(peers, work+": time", peer, "s", atMost(0.5))
	traffic := newRow(peers, work+": traffic", peer, "MiB", atMost(0.01))
	carried := func() float64 { return mebibytes(toPrimary.Carried() + toSubscriber.Carried()) }
	for range 3 {
		subscriber.Exec("TRUNCATE orders")
		subscriber.Exec("CHECKPOINT")
		before := carried()
		took.addTheirs(timed(func() { subscriber.Subscribe(toPrimary, "s", "p") }))
		traffic.addTheirs(carried() - before)
		subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'", harness.DatabaseConninfo(relay)))
		subscriber.Exec("VACUUM (ANALYZE) orders")
		subscriber.Exec("CHECKPOINT")
		subscriber.Exec(fmt.Sprintf("UPDATE orders SET total = total + 1 WHERE id %% %d = 7", comparedRows/10))

		before = carried()
		var found harness.Result
		took.addOurs(timed(func() {
			found = relay.Try("compare", "s", "--subscriber", harness.DatabaseConninfo(toSubscriber))
		}))
		traffic.addOurs(carried() - before)
		if words := strings.Join(strings.Fields(found.Stdout), " "); !strings.Contains(words, "orders 5000000 0 0 10") {
			b.Fatalf("%+v", found)
		}
		subscriber.Exec("DROP SUBSCRIPTION s")
	}
	newRow(alone, work+": the relay's peak memory", "", "MiB", aim{}).addOurs(mebibytes(relay.PeakMemory()))
}
