package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const otherSlots = "SELECT coalesce(string_agg(slot_name, ',' ORDER BY slot_name), '') FROM pg_replication_slots " +
	"WHERE slot_name !~ '^walrelay'"

func TestAnAdoptedSubscriptionFreesThePrimaryAndLosesNothing(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	subscriber := w.Subscriber(publisher, "s")
	// Settings shape the values of this table, so a wrong guess at the subscriber's would hold the slot.
	both("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE typed (id int PRIMARY KEY, at timestamptz, i interval, "+
		"f float8, m mood)", publisher, subscriber)
	publisher.Exec("DROP PUBLICATION p; CREATE PUBLICATION p FOR TABLE t, typed")
	subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
	subscriber.AwaitCopied()
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
	relay := w.Relay(publisher, "--upstream-margin", "0")
	contains(t, relay.Refused("slot", "adopt", "s"), "active on the upstream")
	subscriber.Disable("s")
	publisher.Await(harness.SlotQuery("s", "active"), "f")
	publisher.Exec("INSERT INTO typed VALUES (1, now(), '1 day', 0.1, 'ok')")
	publisher.Insert(100)
	contains(t, relay.Try("check").Stdout, "walrelay slot adopt s")

	contains(t, relay.Run("slot", "adopt", "s", "--reason", "away"), "adopted slot s")

	publisher.Expect(otherSlots, "")
	contains(t, relay.Run("audit"), "adopt", `"p"`, "away")
	publisher.Insert(100)
	beyondTheMargin(publisher)
	relay.Crash()
	moveSubscription(subscriber, "s", relay)
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	subscriber.AwaitSame(publisher, "t", "typed")
	lacks(t, subscriber.Log(), "duplicate key")
}

func TestAnAdoptedSlotGivesWhatADirectOneDoesOrIsHeld(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("DROP PUBLICATION p; CREATE PUBLICATION p FOR TABLE t; " +
		"CREATE TABLE u (at timestamptz); CREATE PUBLICATION q FOR TABLE u")
	relay := w.Relay(publisher, "--upstream-margin", "0")
	const berlin = "options='-c TimeZone=Europe/Berlin'"
	consumers := []struct{ slot, options, kinds string }{
		{"plain", "", "BRIICBRIC"}, {"messages", ", messages 'true'", "BRIICMBMRIC"},
	}
	for _, slot := range []string{"plain", "plain_direct", "messages", "messages_direct", "s"} {
		logicalSlot(publisher, slot)
	}
	publisher.Insert(2)
	publisher.Exec("SELECT pg_logical_emit_message(false, 'outside', '')")
	publisher.Exec("SELECT pg_logical_emit_message(true, 'inside', ''); INSERT INTO u VALUES (now())")

	contains(t, relay.Refused("slot", "adopt", "s"), "cannot tell which publications", `"p","q"`)
	for _, c := range consumers {
		relay.Run("slot", "adopt", c.slot, "--publication", "q,p", "--set", "TimeZone=Europe/Berlin")
	}
	relay.Run("slot", "adopt", "s", "--publication", "p")
	end := beyondTheMargin(publisher)

	for _, c := range consumers {
		read := func(e harness.Endpoint, slot string) *harness.Client {
			return w.ConnectLogical(e, berlin).
				Start("SLOT %s LOGICAL 0/0 (proto_version '1', publication_names 'p,q'%s)", slot, c.options).ReadTo(end)
		}
		direct, relayed := read(publisher, c.slot+"_direct"), read(relay, c.slot)
		equal(t, "directly", direct.Kinds(), c.kinds)
		equal(t, c.slot, fmt.Sprint(withoutTimes(relayed.Changes)), fmt.Sprint(withoutTimes(direct.Changes)))
	}
	// The operator has left out one of this consumer's publications.
	stream(w, relay, "s", "p,q")
	contains(t, awaitHold(relay).Cause, "public.u")
}

func TestAnAdoptedStandbysSlotKeepsItsWALAndItsXmin(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	primary.Insert(100)
	standby := w.Standby(primary, "s")
	standby.AwaitEqual(primary)
	snapshot := holdSnapshot(w, standby)
	primary.Await(harness.SlotQuery("s", "xmin"), snapshot.xmin)
	standby.Configure("primary_conninfo = ''")
	primary.Await(harness.SlotQuery("s", "active"), "f")
	primary.WriteSegments(2)

	relay.Run("slot", "adopt", "s")

	primary.Expect(otherSlots, "")
	primary.Expect(relaySlot("xmin"), snapshot.xmin)
	vacuum(primary)
	relay.AwaitDurable(primary.WriteSegments(2))
	primary.RemoveWAL()
	relay.Crash()
	standby.Follow(relay)
	standby.AwaitEqual(primary)
	digest, err := snapshot.Try(harness.Digest)
	w.Must(err)
	equal(t, "the rows of the standby's query", digest, snapshot.digest)
}

func TestAnAdoptionFetchesTheWALFromBeforeTheRelayBegan(t *testing.T) {
	w := newWorld(t)
	primary := bulkPublisher(w)
	original(primary, "laggard")
	from := primary.LSN(harness.SlotQuery("laggard", "restart_lsn"))
	writeBulk(primary, 9)
	end := primary.WriteSegments(2)
	want := walOf(w, primary, from, end)
	first := w.Relay(primary, append([]string{waitForMirror}, tightSpool...)...)
	mirror := w.Mirror(first, "second")
	equal(t, "the spool lacks the slot's WAL", first.Status().Spool.StartLSN > from+8<<20, true)

	first.Run("slot", "adopt", "laggard")

	first.Kill()
	primary.Expect(harness.SlotQuery("laggard", "count(*)"), "0")
	primary.RemoveWAL()
	mirror.Run("mirror", "promote")
	mirror.Crash()
	contains(t, mirror.Run("verify"), "no damage")
	expectWAL(t, w, mirror, from, want)
}

func TestASlotWhoseWALDoesNotFitIsNotAdopted(t *testing.T) {
	w := newWorld(t)
	primary := bulkPublisher(w)
	original(primary, "laggard")
	from := primary.LSN(harness.SlotQuery("laggard", "restart_lsn"))
	writeBulk(primary, 40)
	relay := w.Relay(primary, tightSpool...)
	start := relay.Status().Spool.StartLSN

	contains(t, relay.Refused("slot", "adopt", "laggard"), "does not fit into the spool")

	primary.Expect(harness.SlotQuery("laggard", "restart_lsn"), from.Text(site.Version))
	relay.Await("has trimmed what it fetched", func(s admin.Status) bool { return s.Spool.StartLSN >= start })
	relay.AwaitDurable(primary.Insert(1))
}

func TestAdoptionEndsATakeoverThatItsConsumerLeft(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	from := original(primary, "s")
	primary.Exec(fmt.Sprintf("SELECT pg_replication_slot_advance('s', '%s')", primary.Insert(1)))
	from = max(from, primary.LSN(harness.SlotQuery("s", "restart_lsn")))
	consumer := w.Connect(relay).Start("SLOT s %s", from)
	contains(t, relay.Refused("slot", "adopt", "s"), "streaming through the relay")
	consumer.Close()
	relay.AwaitSlot("s", "left", func(s admin.Slot) bool { return s.State == admin.TakingOver && !s.Active })

	adopted := harness.Decode[admin.Slot](relay, "slot", "adopt", "s")

	equal(t, "its position", adopted.FlushLSN, from)
	primary.Expect(otherSlots, "")
}

func TestARefusedAdoptionLeavesTheSlotAsItIs(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 5")
	relay := w.Relay(publisher)
	relay.Run("slot", "create", "ours")
	publisher.Exec("SELECT pg_create_logical_replication_slot('decoder', 'test_decoding')")
	publisher.Exec("SELECT pg_create_logical_replication_slot('prepared', 'test_decoding', false, true)")
	logicalSlot(publisher, "s")
	original(publisher, "last")
	const positions = "SELECT string_agg(slot_name || restart_lsn, ',' ORDER BY slot_name) FROM pg_replication_slots " +
		"WHERE slot_name <> 'walrelay'"
	before := publisher.Exec(positions)

	for cause, args := range map[string][]string{
		"does not exist":                   {"absent"},
		"has a slot of that name":          {"ours"},
		"walrelay":                         {"walrelay"},
		"which options":                    {"decoder"},
		"two-phase":                        {"prepared"},
		"is physical":                      {"last", "--publication", "p"},
		`publication "it's" does not`:      {"s", "--publication", "it's"},
		"does not shape a feed":            {"s", "--set", "role=postgres"},
		`invalid value for parameter`:      {"s", "--set", "TimeZone='); --"},
		"all replication slots are in use": {"s"},
	} {
		contains(t, relay.Refused(append([]string{"slot", "adopt"}, args...)...), cause)
	}

	publisher.Expect(positions, before)
	status := relay.Status()
	equal(t, "slots and feeds", fmt.Sprint(len(status.Slots), len(status.Feeds)), "1 0")
	equal(t, "the slot", status.Slots[0].Name, protocol.SlotName("ours"))
}

func TestAnAdoptionThatIsHeldUpSaysSoAndGoesOn(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary, waitForMirror)
	original(primary, "s")
	primary.Exec(fmt.Sprintf("SELECT pg_replication_slot_advance('s', '%s')", primary.Insert(1)))

	contains(t, relay.Refused("slot", "adopt", "s"), "held up", "mirror")

	primary.Expect(otherSlots, "s")
	relay.Crash()
	w.Mirror(relay, "second")
	primary.Await(otherSlots, "")
}
