package integration

import (
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

// PostgreSQL 18 goes without a publication until it is created. Older versions fail, and so does the relay.
func TestAddingAPublicationThatDoesNotExistYet(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	const table = "CREATE TABLE u (id int PRIMARY KEY)"
	publisher.Exec(table)
	subscribers := map[string]*harness.Server{
		"direct": w.Subscriber(publisher, "direct"), "relayed": w.Subscriber(w.Relay(publisher), "relayed"),
	}
	each := func(do func(name string, subscriber *harness.Server)) {
		for name, subscriber := range subscribers {
			do(name, subscriber)
		}
	}
	publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'relayed'", "0")
	each(func(name string, s *harness.Server) { s.Disable(name) })
	publisher.Insert(3)
	each(func(name string, s *harness.Server) {
		s.Exec(table)
		s.Exec("ALTER SUBSCRIPTION " + name + " ADD PUBLICATION later WITH (refresh = false)")
		s.Exec("ALTER SUBSCRIPTION " + name + " ENABLE")
	})
	publisher.Insert(3)
	if site.Version < 18 {
		each(func(_ string, s *harness.Server) {
			s.AwaitLog(`publication "later" does not exist`)
			s.Expect(rowCount, "0")
		})
		return
	}
	each(func(_ string, s *harness.Server) {
		s.AwaitEqual(publisher)
		s.AwaitLog(`skipped loading publication "later"`)
	})

	publisher.Exec("INSERT INTO u VALUES (1); COMMIT; CREATE PUBLICATION later FOR TABLE u")
	each(func(name string, s *harness.Server) {
		s.Exec("ALTER SUBSCRIPTION " + name + " REFRESH PUBLICATION")
		s.AwaitCopied()
	})
	publisher.Exec("INSERT INTO u VALUES (2); INSERT INTO t (v) VALUES ('after')")
	each(func(_ string, s *harness.Server) { s.AwaitSame(publisher, "t", "u") })
}
