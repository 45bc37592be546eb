package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// addTable makes a table, and a publication of it whose name has a p in front.
func addTable(publisher *harness.Server, table string) {
	publisher.Exec(fmt.Sprintf(
		"CREATE TABLE %[1]s (id int); GRANT SELECT ON %[1]s TO %[2]s; CREATE PUBLICATION p%[1]s FOR TABLE %[1]s",
		table, harness.Role))
}

// beginCopy plays the table copy of the subscription with that OID, up to where it waits for the apply worker.
// The result plays the rest.
func beginCopy(
	t *testing.T, w *harness.World, relay *harness.Relay, subscription int, table string,
) (finish func(publications string)) {
	t.Helper()
	copier, slot := w.ConnectLogical(relay), fmt.Sprintf("pg_%d_sync_%d_3", subscription, table[0])
	contains(t, copier.Run("CREATE_REPLICATION_SLOT %s LOGICAL pgoutput NOEXPORT_SNAPSHOT", slot),
		"complete CREATE_REPLICATION_SLOT")
	contains(t, copier.Run("COPY (SELECT id FROM ONLY public.%s WHERE false) TO STDOUT", table), "complete COPY 0")
	return func(publications string) {
		copier.Start("SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%s')", slot, publications)
		copier.Close()
	}
}

// chain starts that many relays, each behind the one before, and returns the last.
func chain(w *harness.World, publisher *harness.Server, length int, flags ...string) *harness.Relay {
	relay := w.Relay(publisher, flags...)
	for i := 1; i < length; i++ {
		relay = w.Relay(relay, append([]string{"--name", fmt.Sprint("leaf", i)}, flags...)...)
	}
	return relay
}

// The subscriber's old worker can begin the copy of an added table before it reconnects.
// Here a client plays both workers, so that it always does.
func TestCopyThatBeginsBeforeTheChangeOfKeyMissesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		delay, margin string
		relays        int
	}{
		"within the margin":        {"0", "1min", 1},
		"behind a delay":           {"1h", "1min", 1},
		"without a margin":         {"0", "0", 1},
		"behind a cascade's delay": {"1h", "1min", 2},
		"in a cascade without any": {"0", "0", 2},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay := chain(w, publisher, c.relays, "--upstream-margin", c.margin)
			twinSlots(w, publisher, relay, "p")
			relay.Run("slot", "set", "s", "--delay", c.delay)
			publisher.Insert(1)
			addTable(publisher, "u")
			relay.AwaitFed(publisher.Insert(1))

			finish := beginCopy(t, w, relay, 1, "u")
			publisher.Exec("INSERT INTO u VALUES (1), (2), (3)")
			end := publisher.Flushed()
			relay.AwaitFed(end)
			if c.margin == "0" {
				beyondTheMargin(publisher)
			}
			subscriber := stream(w, relay, "s", "p,pu")
			finish("p,pu")
			relay.Run("slot", "set", "s", "--delay", "0")

			equal(t, "rows of both tables", len(rowsOf(subscriber.ReadTo(end))), 5)
		})
	}
}

func TestTwoPublicationsAddedBehindADelay(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber := w.Relay(publisher, noMargin), w.Primary()
	both("CREATE TABLE u (id serial PRIMARY KEY, v text); CREATE TABLE x (LIKE u INCLUDING ALL)", publisher, subscriber)
	publisher.Exec("CREATE PUBLICATION pu FOR TABLE u; CREATE PUBLICATION px FOR TABLE x")
	subscriber.Subscribe(relay, "s", "p")
	relay.AwaitSlot("s", "taken over", owned)
	relay.Run("slot", "set", "s", "--delay", "1h")

	for _, table := range []string{"u", "x"} {
		publisher.Exec("INSERT INTO t (v) VALUES (1); INSERT INTO u (v) VALUES (1); INSERT INTO x (v) VALUES (1)")
		relay.AwaitFed(publisher.Flushed())
		publisher.Await(fmt.Sprintf("SELECT bool_or(confirmed_flush_lsn >= '%s') FROM pg_replication_slots "+
			"WHERE slot_name ~ '^walrelay_f'", publisher.Flushed()), "t")
		subscriber.Exec("ALTER SUBSCRIPTION s ADD PUBLICATION p" + table)
		subscriber.Await("SELECT srsubstate FROM pg_subscription_rel WHERE srrelid = '"+table+"'::regclass", "s")
	}
	relay.Run("slot", "set", "s", "--delay", "0")

	subscriber.AwaitCopied()
	subscriber.AwaitSame(publisher, "t", "u", "x")
}

func TestCopyOfAnotherSubscriptionLiftsNoHold(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber, other := w.Relay(publisher, noMargin), w.Primary(), w.Primary()
	both("CREATE TABLE u (id serial PRIMARY KEY, v text)", publisher, subscriber, other)
	publisher.Exec("CREATE PUBLICATION pu FOR TABLE u")
	subscriber.Subscribe(relay, "s", "p")
	relay.AwaitSlot("s", "taken over", owned)
	relay.Run("slot", "pause", "s")
	publisher.Insert(1)
	publisher.Exec("INSERT INTO u VALUES (1)")
	beyondTheMargin(publisher)
	subscriber.Exec("ALTER SUBSCRIPTION s ADD PUBLICATION pu WITH (copy_data = false)")
	contains(t, awaitHold(relay).Cause, "public.u")
	relay.Run("slot", "resume", "s")

	other.Subscribe(relay, "other", "p, pu")

	other.AwaitSame(publisher, "t", "u")
	contains(t, relay.Run("status"), "may lack changes to public.u")
	subscriber.Expect("SELECT count(*) FROM t", "0")
}

// A neighbour's REFRESH PUBLICATION copies a table, and shows in no stream.
func TestRefreshOfANeighbourLiftsNoHold(t *testing.T) {
	for _, neighbour := range []string{"in the relay", "tunnelled"} {
		t.Run(neighbour, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			addTable(publisher, "u")
			relay := w.Relay(publisher, noMargin)
			twinSlots(w, publisher, relay, "p")
			plugin := "pgoutput"
			if neighbour == "tunnelled" {
				plugin = "pgoutput.so" // The relay does not know it by that name.
				allowPlugin(publisher, plugin)
			}
			publisher.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('other', '%s')", plugin))
			// Its other options keep s off its feed. The restart has the relay forget when it took its publications.
			stream(w, relay, "other", "p,pu", "binary").Close()
			relay.Stop()
			relay.Start()
			stream(w, relay, "other", "p,pu", "binary")
			publisher.Exec("INSERT INTO u VALUES (1)")
			end := publisher.Insert(1)
			beyondTheMargin(publisher)
			subscriber := stream(w, relay, "s", "p,pu")
			contains(t, awaitHold(relay).Cause, "public.u")

			beginCopy(t, w, relay, 2, "u")("p,pu")

			// A stream judges its backlog anew when it starts.
			subscriber.Close()
			subscriber = stream(w, relay, "s", "p,pu")
			subscriber.Report(protocol.StandbyStatus{}, protocol.Horizon{})
			contains(t, relay.Run("status"), "may lack changes to public.u")

			// Now both have copied the table, whichever is which.
			beginCopy(t, w, relay, 1, "u")("p,pu")
			equal(t, "rows of the backlog", len(rowsOf(subscriber.ReadTo(end))), 1)
		})
	}
}

func TestSlotRemembersItsSubscriptionAcrossARestart(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	addTable(publisher, "u")
	relay := w.Relay(publisher, noMargin)
	twinSlots(w, publisher, relay, "p")
	logicalSlot(publisher, "other")
	neighbour := stream(w, relay, "other", "p,pu", "binary")
	beginCopy(t, w, relay, 2, "u")("p,pu")
	neighbour.Close()
	relay.Crash()
	stream(w, relay, "other", "p,pu", "binary")
	end := publisher.Insert(1)
	beyondTheMargin(publisher)
	subscriber := stream(w, relay, "s", "p,pu")
	awaitHold(relay)

	beginCopy(t, w, relay, 1, "u")("p,pu")

	equal(t, "rows of the backlog", len(rowsOf(subscriber.ReadTo(end))), 1)
}

// The leaf's connections come from the held subscriber's host.
func TestCopyBehindALeafLiftsNoHoldOnTheHub(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	addTable(publisher, "u")
	hub := w.Relay(publisher, noMargin)
	leaf := w.Relay(hub, "--name", "leaf")
	twinSlots(w, publisher, hub, "p")
	publisher.Exec("INSERT INTO u VALUES (1)")
	beyondTheMargin(publisher)
	subscriber := stream(w, hub, "s", "p,pu")
	awaitHold(hub)

	beginCopy(t, w, leaf, 2, "u")("p,pu")

	subscriber.Close()
	stream(w, hub, "s", "p,pu").Report(protocol.StandbyStatus{}, protocol.Horizon{})
	contains(t, hub.Run("status"), "may lack changes to public.u")
}
