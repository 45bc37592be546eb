package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// lockCatalog keeps every session in the database postgres from reading a system catalog, until unlock is called.
// No logical slot can be created meanwhile, since that waits for the transaction which has the lock.
// A job of the relay that waits for the lock fails once its command times out, and its consumer gets an error.
func lockCatalog(w *harness.World, publisher *harness.Server, catalog string) (unlock func()) {
	session := publisher.Session()
	_, err := session.Try("BEGIN; LOCK " + catalog)
	w.Must(err)
	return func() {
		_, err := session.Try("ROLLBACK")
		w.Must(err)
	}
}

// lockWaiters is a query for the number of connections with an application_name that wait for a lock.
func lockWaiters(applicationName string) string {
	return fmt.Sprintf("SELECT count(*) FROM pg_stat_activity WHERE application_name = '%s' AND wait_event_type = 'Lock'",
		applicationName)
}

// askForChanges sends START_REPLICATION, and does not wait for the answer.
func askForChanges(w *harness.World, relay *harness.Relay, slot, publications string) *harness.Client {
	c := w.ConnectLogical(relay)
	c.Send(&pgproto3.Query{String: fmt.Sprintf(
		"START_REPLICATION SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%s')", slot, publications)})
	return c
}

func countSlots(status admin.Status, holds func(admin.Slot) bool) int {
	return len(slices.DeleteFunc(slices.Clone(status.Slots), func(s admin.Slot) bool { return !holds(s) }))
}

// One lock does two things here. It keeps the old feed from decoding, so the feed falls behind. And it keeps a change
// of publications from ending once that has waited long enough for the feed, so the test needs no clock.
func TestANewConsumerStartsWhileOthersChangeTheirPublications(t *testing.T) {
	const changers = 4
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE DATABASE other")
	other := publisher.In("other")
	other.Exec("CREATE TABLE u (id int); CREATE PUBLICATION p FOR TABLE u")
	logicalSlot(other, "newcomer")
	for i := range changers {
		publisher.Exec(fmt.Sprintf("CREATE PUBLICATION q%d", i))
	}
	relay := w.Relay(publisher, noMargin)
	for i := range changers {
		takenOver(w, publisher, relay, fmt.Sprint("s", i))
	}
	relay.AwaitFeeds(1)
	publisher.Exec("CREATE TABLE filler ()")
	beyondTheMargin(publisher)
	oldFeed := relay.Status().Slots[0].Feed
	onOldFeed := func(s admin.Slot) bool { return s.Feed == oldFeed }
	unlock := lockCatalog(w, publisher, "pg_publication_rel")
	publisher.Insert(1)
	publisher.Await(lockWaiters(string(oldFeed)), "1")

	var waiting []*harness.Client
	for i := range changers {
		waiting = append(waiting, askForChanges(w, relay, fmt.Sprint("s", i), fmt.Sprintf("p,q%d", i)))
	}
	// Each change copies the old feed's upstream slot, and then waits for that feed.
	publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^walrelay_f'", fmt.Sprint(1+changers))
	newcomer := w.ConnectLogical(relay, "dbname=other").StartChanges("newcomer", 0)
	other.Exec("INSERT INTO u VALUES (1)")

	equal(t, "the newcomer's changes", newcomer.ReadTo(publisher.Flushed()).Kinds(), "BRIC")
	equal(t, "slots that still wait", countSlots(relay.Status(), onOldFeed), changers)
	unlock()
	for _, c := range waiting {
		equal(t, "answer to a change of publications", c.Read(), "copy both")
	}
	equal(t, "slots that stayed on the old feed", countSlots(relay.Status(), onOldFeed), 0)
}

func TestSlotsThatStartTogetherAreTakenOverSideBySide(t *testing.T) {
	const consumers = 6
	for name, c := range map[string]struct {
		// publications is how many different ones the consumers ask for, and so how many feeds they need.
		publications int
		// heldAt is a catalog that each takeover reads.
		heldAt string
	}{
		// These takeovers are held when each has made its feed's upstream slot.
		"a publication each": {publications: consumers, heldAt: "pg_publication_rel"},
		// These are held before they choose a feed, since one then waits for another's feed on purpose.
		"one publication": {publications: 1, heldAt: "pg_publication"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			for i := range c.publications {
				publisher.Exec(fmt.Sprintf("CREATE PUBLICATION q%d FOR TABLE t", i))
			}
			for i := range consumers {
				logicalSlot(publisher, fmt.Sprint("s", i))
			}
			relay := w.Relay(publisher)
			unlock := lockCatalog(w, publisher, c.heldAt)

			var waiting []*harness.Client
			for i := range consumers {
				waiting = append(waiting, askForChanges(w, relay, fmt.Sprint("s", i), fmt.Sprint("q", i%c.publications)))
			}

			publisher.Await(lockWaiters("walrelay_control"), fmt.Sprint(consumers))
			unlock()
			for _, consumer := range waiting {
				equal(t, "answer to the first stream", consumer.Read(), "copy both")
			}
			relay.Await("has taken all over", func(s admin.Status) bool { return countSlots(s, owned) == consumers })
			relay.AwaitFeeds(c.publications)
			publisher.Expect("SELECT count(*) FROM pg_replication_slots WHERE slot_name !~ '^walrelay'", "0")
		})
	}
}

func TestSlotCommandsWaitForTheMirror(t *testing.T) {
	// In these texts $slot stands for a slot's name, and $end for a position past that slot.
	type slotCommand struct{ command, effect string }
	commands := map[string]slotCommand{
		"copy": {
			command: "SELECT pg_copy_logical_replication_slot('$slot', '$slot_copy')",
			effect:  harness.SlotQuery("$slot_copy", "true"),
		},
		"advance": {
			command: "SELECT pg_replication_slot_advance('$slot', '$end')",
			effect:  harness.SlotQuery("$slot", "confirmed_flush_lsn = '$end'"),
		},
	}
	if site.Version >= 17 {
		commands["alter"] = slotCommand{command: "ALTER_REPLICATION_SLOT $slot (FAILOVER true)"}
	}
	for name, c := range commands {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			first := w.Relay(publisher, waitForMirror)
			mirror := w.Mirror(first, "second")
			takenOver(w, publisher, first, "early")
			takenOver(w, publisher, first, "late")
			end := publisher.Insert(1)
			first.AwaitFed(end)
			mirror.AwaitFed(end)
			about := func(slot protocol.SlotName, text string) string {
				return strings.NewReplacer("$slot", string(slot), "$end", end.String()).Replace(text)
			}
			client := w.ConnectLogical(first)
			warnings := func() int { return strings.Count(first.Log(), "a change has no copy yet") }

			// A mirror is usually quick enough anyway. So only a command that gives up on it shows that it waits.
			thaw, before := mirror.Freeze(), warnings()
			contains(t, client.Run("%s", about("early", c.command)), "complete ")
			equal(t, "warnings while the mirror is frozen", warnings()-before, 1)
			thaw()
			first.Await("has its mirror", func(s admin.Status) bool { return s.Mirror.Connected })

			contains(t, client.Run("%s", about("late", c.command)), "complete ")
			first.Kill()
			equal(t, "warnings once the mirror is back", warnings()-before, 1)
			mirror.Run("mirror", "promote")
			mirror.AwaitState("streaming")
			if name == "alter" {
				equal(t, "failover after the promotion", mirror.AwaitSlot("late", "listed", inactive).Failover, true)
				return
			}
			kept, err := w.Login(mirror).Try(about("late", c.effect))
			w.Must(err)
			equal(t, "the effect after the promotion", kept, "t")
		})
	}
}
