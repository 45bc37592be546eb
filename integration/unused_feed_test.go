package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// ownFeed creates a publication of the table t, and a slot of the same name that the relay takes over onto a new feed.
// It returns the slot's stream.
func ownFeed(w *harness.World, publisher *harness.Server, relay *harness.Relay, name string) *harness.Client {
	publisher.Exec("CREATE PUBLICATION " + name + " FOR TABLE t")
	logicalSlot(publisher, name)
	c := w.ConnectLogical(relay, "dbname="+publisher.Exec("SELECT current_database()")).
		Start("SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%[1]s')", name)
	relay.AwaitSlot(protocol.SlotName(name), "taken over", owned)
	return c
}

// idleFeeds makes a feed for each name, with an inactive slot of that name.
func idleFeeds(w *harness.World, publisher *harness.Server, relay *harness.Relay, names ...string) {
	for _, name := range names {
		ownFeed(w, publisher, relay, name).Close()
		relay.AwaitSlot(protocol.SlotName(name), "inactive", inactive)
	}
}

func TestSubscriptionsComeAndGoOnMorePublicationsThanSlots(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 10")
	relay, subscriber := w.Relay(publisher), w.Primary()
	publisher.Insert(10)

	for i := range 12 {
		name := fmt.Sprint("s", i)
		publisher.Exec("CREATE PUBLICATION " + name + " FOR TABLE t")
		subscriber.Subscribe(relay, name, name)
		relay.AwaitSlot(protocol.SlotName(name), "taken over", owned)
		subscriber.AwaitEqual(publisher)
		subscriber.Exec("DROP SUBSCRIPTION " + name)
		subscriber.Exec("TRUNCATE t")
	}

	lacks(t, publisher.Log(), "all replication slots are in use")
	contains(t, relay.Log(), "giving up a feed that no slot uses", "of its 10 replication slots in use")
	relay.Crash()
	contains(t, relay.Refused("slot", "restore", "s0"),
		"can no longer be restored", "with its feed walrelay_f1, because the upstream had", "replication slots in use")
	relay.Run("slot", "restore", "s11")
}

func TestUnusedFeedsLeaveTheLastSlotsToDirectClients(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 8")
	relay := w.Relay(publisher, unshared)
	idleFeeds(w, publisher, relay, "live", "recent", "old", "purged")
	relay.Run("slot", "drop", "old")
	relay.Run("slot", "drop", "recent")
	relay.Run("slot", "drop", "purged")
	relay.Run("slot", "drop", "purged", "--purge")

	for i, left := range []string{
		"walrelay_f1,walrelay_f2,walrelay_f3", "walrelay_f1,walrelay_f2", "walrelay_f1",
	} {
		publisher.Exec(fmt.Sprintf("SELECT pg_create_physical_replication_slot('direct%d')", i))
		publisher.Await(logicalSlots, left)
	}

	// The live slot's feed stays, though the primary runs out.
	publisher.Exec("SELECT pg_create_physical_replication_slot('last' || i) FROM generate_series(1, 3) i")
	equal(t, "one more", w.ConnectLogical(relay).Run("CREATE_REPLICATION_SLOT more LOGICAL pgoutput"),
		"ERROR 53400; ready")
	publisher.Expect(logicalSlots, "walrelay_f1")
}

func TestAnUnusedFeedMakesWayAtOnce(t *testing.T) {
	for name, take := range map[string]func(*harness.World, *harness.Relay) error{
		"for a command": func(w *harness.World, relay *harness.Relay) error {
			_, err := w.Login(relay, "replication=database").Try("CREATE_REPLICATION_SLOT wanted LOGICAL pgoutput")
			return err
		},
		"for a function": func(w *harness.World, relay *harness.Relay) error {
			_, err := w.Login(relay).Try("SELECT pg_create_logical_replication_slot('wanted', 'pgoutput')")
			return err
		},
		"for a feed": func(w *harness.World, relay *harness.Relay) error {
			w.ConnectLogical(relay).StartChanges("direct", 0)
			relay.AwaitSlot("direct", "taken over", owned)
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher("max_replication_slots = 3")
			relay := w.Relay(publisher)
			idleFeeds(w, publisher, relay, "dropped")
			logicalSlot(publisher, "direct")
			relay.Run("slot", "drop", "dropped")

			w.Must(take(w, relay))

			lacks(t, publisher.Log(), "all replication slots are in use")
		})
	}
}

func TestUnusedFeedsGiveUpTheirWalsenders(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_wal_senders = 7")
	relay := w.Relay(publisher, unshared)
	idleFeeds(w, publisher, relay, "first", "second")
	const walsenders = "SELECT count(*) FROM pg_stat_replication"
	publisher.Await(walsenders, "4")
	for range 3 {
		w.Connect(publisher)
	}

	relay.Run("slot", "drop", "first")
	_, err := w.Login(relay, "replication=database").Try("SELECT 1")
	w.Must(err)
	contains(t, relay.Refused("slot", "restore", "first"), "walsender")

	relay.Run("slot", "drop", "second")
	publisher.Await(logicalSlots, "")
	contains(t, relay.Refused("slot", "restore", "second"), "walsender")
}

func TestADatabaseWithOnlyUnusedFeedsCanBeDropped(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE DATABASE shop")
	publisher.Exec("CREATE ROLE stranger LOGIN PASSWORD '" + harness.Password + "'")
	users := w.File("users", fmt.Sprintf("%q %q\n", "stranger", harness.Password))
	shop, relay := publisher.In("shop"), w.Relay(publisher, "--auth-users-file", users, unshared)
	shop.Exec("CREATE TABLE t (id int PRIMARY KEY)")
	idleFeeds(w, shop, relay, "first", "second")
	idleFeeds(w, publisher, relay, "elsewhere")
	relay.Run("slot", "drop", "elsewhere")
	relay.Run("slot", "drop", "first")
	publisher.Exec("ALTER DATABASE shop OWNER TO " + harness.Role)
	publisher.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity " +
		"WHERE datname = 'shop' AND backend_type = 'client backend'")
	drop := func(options ...string) string {
		_, err := w.Login(relay, options...).Try("DROP DATABASE shop")
		return fmt.Sprint(err)
	}

	contains(t, drop(), "55006")
	relay.Run("slot", "drop", "second")
	contains(t, drop("user=stranger"), "42501")
	equal(t, "slots that can be restored", len(relay.Status().DroppedSlots), 3)

	equal(t, "the owner's attempt", drop(), "<nil>")
	contains(t, relay.Refused("slot", "restore", "second"), "ran DROP DATABASE", `database "shop"`)
	relay.Await("one feed left", func(s admin.Status) bool { return len(s.Feeds) == 1 })
	relay.Run("slot", "restore", "elsewhere")
}
