package bench

import (
	"fmt"
	"slices"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// race is a primary with two subscribers, which take turns to drain the same backlog. Ours is behind the relay.
type race struct {
	*harness.World
	primary, ours, theirs *harness.Server
	relay                 *harness.Relay
	marks                 int
}

// newRace makes the same tables on all three servers. With serialPeer the other subscriber is behind the relay too.
func newRace(b *testing.B, serialPeer bool, create func(*harness.World, *harness.Server)) *race {
	w := newWorld(b)
	settings := slices.Concat(durable, []string{"max_wal_size = 8GB", "checkpoint_timeout = 1h", "autovacuum = off"})
	r := &race{World: w, primary: w.PrimaryWithSegments(16, "wal_level = logical", "shared_buffers = 128MB")}
	r.ours, r.theirs = w.PrimaryWithSegments(16, settings...), w.PrimaryWithSegments(16, settings...)
	for _, s := range []*harness.Server{r.primary, r.ours, r.theirs} {
		create(w, s)
		s.Exec("CREATE TABLE mark (n int)")
	}
	r.primary.Exec("CREATE PUBLICATION p FOR ALL TABLES")
	r.relay = w.Relay(r.primary)
	var source harness.Endpoint = r.primary
	if serialPeer {
		source = r.relay
	}
	r.ours.Subscribe(r.relay, "ours", "p", "streaming = parallel", "copy_data = false")
	r.theirs.Subscribe(source, "theirs", "p", "streaming = parallel", "copy_data = false")
	r.relay.AwaitSlot("ours", "streaming", func(s admin.Slot) bool { return s.Active })
	return r
}

// run adds a row, with a new backlog for each round. The relay has spooled that, as after a subscriber's outage.
func (r *race) run(row *row, width, subscriberWorkers, count int, tables []string, write func()) {
	r.ours.Configure(fmt.Sprint("max_parallel_apply_workers_per_subscription = ", subscriberWorkers))
	r.relay.Parallel("ours", width)
	for round := range min(rounds, 3) {
		r.ours.Disable("ours")
		r.theirs.Disable("theirs")
		write()
		r.marks++
		r.primary.Exec(fmt.Sprintf("INSERT INTO mark VALUES (%d)", r.marks))
		r.primary.Exec("CHECKPOINT")
		r.relay.AwaitFed(r.primary.Flushed())
		inTurns(round, func() { row.addOurs(float64(count) / r.drain(r.ours, "ours")) },
			func() { row.addTheirs(float64(count) / r.drain(r.theirs, "theirs")) })
		r.ours.AwaitSame(r.primary, tables...)
	}
}

// drain returns the seconds from enabling a subscription until it has the last mark.
func (r *race) drain(s *harness.Server, subscription string) float64 {
	s.Exec("VACUUM ANALYZE")
	s.Exec("CHECKPOINT")
	return timed(func() {
		s.Exec("ALTER SUBSCRIPTION " + subscription + " ENABLE")
		s.Exec(fmt.Sprintf(`DO $$BEGIN WHILE NOT EXISTS (SELECT FROM mark WHERE n = %d) LOOP
			PERFORM pg_sleep(0.01); COMMIT; END LOOP; END$$`, r.marks))
	})
}

const directSubscription = "a direct subscription"

func createIndexed(_ *harness.World, s *harness.Server) {
	s.Exec(`CREATE TABLE orders (id bigserial PRIMARY KEY, customer int, note text);
		CREATE INDEX ON orders (customer); CREATE INDEX ON orders (note)`)
}

func (r *race) insertOrders(transactions, rowsEach int) func() {
	return func() {
		r.primary.Exec(fmt.Sprintf(`DO $$BEGIN FOR n IN 1..%d LOOP INSERT INTO orders (customer, note)
			SELECT random() * 1e6, md5(random()::text) FROM generate_series(1, %d); COMMIT; END LOOP; END$$`,
			transactions, rowsEach))
	}
}

func BenchmarkParallelInserts(b *testing.B) {
	r := newRace(b, false, createIndexed)
	row := newRow(peers, "A subscriber drains indexed inserts, width 2", directSubscription, "rows/s", atLeast(1.5))
	r.run(row, 2, 2, 600_000, []string{"orders"}, r.insertOrders(60_000, 10))
}

func BenchmarkParallelWaits(b *testing.B) {
	r := newRace(b, false, createIndexed)
	r.ours.WaitForEachRow("orders")
	r.theirs.WaitForEachRow("orders")
	row := newRow(peers, "The same where it waits 1 ms a row, width 4", directSubscription, "rows/s", atLeast(3.5))
	r.run(row, 4, 4, 12_000, []string{"orders"}, r.insertOrders(1200, 10))
}

// BenchmarkParallelPgbench has the standard script, whose every transaction updates one of ten branches.
func BenchmarkParallelPgbench(b *testing.B) {
	const count = 60_000
	r := newRace(b, false, func(w *harness.World, s *harness.Server) {
		pgbench(w, s, "--initialize", "--quiet", "--scale", "10")
	})
	for _, width := range []int{2, 8} {
		row := newRow(peers, fmt.Sprint("pgbench's own backlog, width ", width), directSubscription, "tps", atLeast(1))
		r.run(row, width, width, count, []string{"pgbench_tellers", "pgbench_history"}, func() {
			pgbench(r.World, r.primary, "--no-vacuum", "--protocol", "prepared", "--client", "2",
				"--transactions", fmt.Sprint(count/2))
		})
	}
}

// BenchmarkParallelWithoutWorkers has large transactions, which gain nothing from being grouped.
func BenchmarkParallelWithoutWorkers(b *testing.B) {
	r := newRace(b, true, createIndexed)
	for _, workers := range []int{0, 2} {
		work := fmt.Sprintf("Indexed inserts at width 8, with %d workers on the subscriber", workers)
		row := newRow(peers, work, "a serial slot of the relay", "rows/s", atLeast(1))
		r.run(row, 8, workers, 400_000, []string{"orders"}, r.insertOrders(800, 500))
	}
}
