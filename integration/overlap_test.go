package integration

import (
	"strings"
	"testing"
)

// What PostgreSQL sends of a transaction that was open while its publication changed depends on what the walsender has
// decoded before. So a feed can be sent other items when it reconnects, although the server has the same history.
func TestAPublicationThatChangedUnderATransactionIsNoFork(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE TABLE u (id int)")
	relay := w.Relay(publisher, "--upstream-margin", "1h")
	takenOver(w, publisher, relay, "s")
	session := publisher.Session()

	// The feed has the transaction, which is then not sent again. And then the other way round.
	for _, change := range []string{"ADD", "DROP"} {
		run(w, session, "BEGIN", "INSERT INTO u VALUES (1)")
		publisher.Exec("ALTER PUBLICATION p " + change + " TABLE u")
		publisher.Exec("INSERT INTO u VALUES (2)")
		publisher.Insert(1)
		run(w, session, "COMMIT")
		relay.AwaitFed(publisher.Flushed())

		relay.Crash()

		end := publisher.Insert(1)
		w.Until("the feed goes on or fails", func() bool {
			feed := relay.Status().Feeds[0]
			return feed.EndLSN >= end || strings.Contains(relay.Log(), "differ")
		})
		lacks(t, relay.Log(), "differ")
	}
}
