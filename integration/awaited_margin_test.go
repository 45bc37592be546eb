package integration

import (
	"fmt"
	"testing"
)

// Beyond the margin, a change of publications waits for a table's lock or for its copy. Both wait for the commit.
func TestASynchronousSubscriberChangesItsPublicationsAfterAnAbsence(t *testing.T) {
	for name, publications := range map[string]string{"fewer": "p", "more": "p, q, r"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher, subscriber := w.Publisher(), w.Primary()
			both("CREATE TABLE u (id int PRIMARY KEY)", publisher, subscriber)
			publisher.Exec("CREATE PUBLICATION q; CREATE PUBLICATION r FOR TABLE u")
			relay := w.Relay(publisher, "--upstream-margin", "100ms", unshared)
			subscriber.Subscribe(relay, "s", "p, q")
			relay.AwaitSlot("s", "taken over", owned)
			idleFeeds(w, publisher, relay, "witness")
			waitFor(publisher, "s")
			awaitSyncState(publisher, "s", "sync")
			subscriber.Disable("s")
			// The witness's feed shows that the margin has run out.
			for range 2 {
				publisher.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local'); " +
					"INSERT INTO u SELECT count(*) FROM u")
				publisher.Await(fmt.Sprintf("SELECT confirmed_flush_lsn >= '%s' FROM pg_replication_slots "+
					"WHERE slot_name = 'walrelay_f2'", publisher.LSN("SELECT pg_current_wal_lsn()")), "t")
			}
			committed, session := make(chan error, 1), publisher.Session()
			go func() {
				_, err := session.Try("TRUNCATE t; INSERT INTO t (v) VALUES ('waits')")
				committed <- err
			}()
			publisher.Await(waitingCommits, "1")

			subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION " + publications + " WITH (refresh = false); " +
				"ALTER SUBSCRIPTION s ENABLE")

			w.Must(<-committed)
			subscriber.AwaitEqual(publisher)
		})
	}
}
