package bench

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// BenchmarkStreamedTransaction times how soon a subscriber with parallel apply shows a large transaction after its
// commit. Each side has a primary and a subscriber of its own, which are idle during the other's turn.
func BenchmarkStreamedTransaction(b *testing.B) {
	for _, workMem := range []string{"64MB", "1MB"} {
		b.Run(workMem, func(b *testing.B) { compareStreamed(b, workMem) })
	}
}

func compareStreamed(b *testing.B, workMem string) {
	const batches, rowsEach = 50, 10_000
	w := newWorld(b)
	side := func(relayed bool) func() float64 {
		primary := publisher(w)
		primary.Configure("logical_decoding_work_mem = " + workMem)
		var source harness.Endpoint = primary
		if relayed {
			source = w.Relay(primary)
		}
		subscriber := w.PrimaryWithSegments(16, durable...)
		subscriber.Subscribe(source, "s", "p", "streaming = parallel")
		session, watcher := primary.Session(), subscriber.Session()
		must := func(s *harness.Session, sql string) {
			_, err := s.Try(sql)
			w.Must(err)
		}
		return func() float64 {
			primary.Exec("TRUNCATE t; INSERT INTO t VALUES (-1)")
			subscriber.Await("SELECT count(*) FROM t", "1")
			must(session, "BEGIN")
			for range batches {
				must(session, fmt.Sprintf("INSERT INTO t (v) SELECT repeat(md5(i::text), 3) FROM generate_series(1, %d) i;"+
					"SELECT pg_sleep(0.12)", rowsEach))
			}
			must(session, "INSERT INTO t VALUES (0)")
			must(session, "COMMIT")
			return timed(func() {
				must(watcher, "DO $$BEGIN WHILE NOT EXISTS (SELECT FROM t WHERE id = 0) LOOP PERFORM pg_sleep(0.002); "+
					"END LOOP; END$$")
			})
		}
	}
	ours, theirs := side(true), side(false)
	work := "Commit to visible for 500,000 rows, streamed from " + workMem + " on"
	row := newRow(peers, work, "a direct subscription", "s", atMost(1.2))
	for round := range rounds {
		inTurns(round, func() { row.addOurs(ours()) }, func() { row.addTheirs(theirs()) })
	}
}
