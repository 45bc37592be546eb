package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func TestStandbyMovesBehindTheRelayAndBack(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	standby := w.Standby(primary, "s1")
	relay := w.Relay(primary)
	primary.Insert(100)
	standby.AwaitEqual(primary)
	query := holdSnapshot(w, standby)
	primary.Await(harness.SlotQuery("s1", "xmin"), query.xmin)

	for range 2 {
		standby.Follow(relay)
		relay.AwaitSlot("s1", "taken over", owned)
		primary.Expect(slotNames, "walrelay")
		primary.Expect(relaySlot("xmin"), query.xmin)
		vacuum(primary)
		standby.AwaitEqual(primary)

		contains(t, relay.Run("slot", "release", "s1"), "released slot s1")
		equal(t, "slots", relay.Run("slot", "list"), "no slots\n")
		primary.Expect(harness.SlotQuery("s1", "xmin"), query.xmin)
		// Until it moves, the standby is still served, and its slot stays released.
		relay.Kill()
		relay.Start()
		primary.WriteSegments(2)
		standby.AwaitEqual(primary)
		primary.Expect(slotNames, "s1,walrelay")

		standby.Follow(primary)
		primary.RemoveWAL()
		vacuum(primary)
		primary.Await(harness.SlotQuery("s1", fmt.Sprintf("restart_lsn >= '%s'", primary.Flushed())), "t")
	}
	standby.AwaitEqual(primary)
	_, err := query.Try(harness.Digest)
	w.Must(err)
}

func TestTakeoverOfAStandbyBehindTheSpoolsStart(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	standby := w.Standby(primary, "s1")
	standby.Stop()
	primary.Insert(100_000)
	primary.WriteSegments(3)
	relay := w.Relay(primary, "--spool-retain", "0")
	primary.RemoveWAL()

	standby.Follow(relay)
	standby.Start()

	standby.AwaitEqual(primary)
	relay.AwaitSlot("s1", "taken over", owned)
	primary.Expect(slotNames, "walrelay")
	contains(t, relay.Log(), "fetching WAL from the upstream")
	lacks(t, standby.Log(), "invalid record", "incorrect resource manager data checksum", "has already been removed")
}

// original creates a slot on a primary, and returns where it begins.
func original(primary *harness.Server, name string) protocol.LSN {
	return primary.LSN(fmt.Sprintf("SELECT lsn FROM pg_create_physical_replication_slot('%s', true)", name))
}

// catchUp streams a slot's WAL in [from, end), and reports end as written, flushed and applied.
func catchUp(w *harness.World, relay *harness.Relay, slot string, from, end protocol.LSN) *harness.Client {
	c := w.Connect(relay).Start("SLOT %s %s", slot, from)
	c.ReadUntil(func() bool { return len(c.WAL) >= int(end-from) })
	c.Report(protocol.StandbyStatus{Write: end, Flush: end, Apply: end}, protocol.Horizon{})
	return c
}

func TestOriginalStaysUntilTheRelayProtectsTheSlot(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_sender_timeout = 0")
	from := original(primary, "s1")
	end := primary.WriteSegments(40)
	relay := w.Relay(primary)

	// The consumer reports a position before the spool's start, and then stops reading.
	c := w.Connect(relay).Start("SLOT s1 %s", from)
	c.Write(protocol.StandbyStatus{Write: from + 8, Flush: from + 8}.Append(nil, time.Now()))
	relay.AwaitSlot("s1", "reported", func(s admin.Slot) bool { return s.FlushLSN == from+8 })
	primary.Stop() // The backfill does not keep it waiting.
	relay.Kill()
	primary.Start()
	relay.Start()
	relay.AwaitState("streaming")
	equal(t, "state after a crash", relay.Status().Slots[0].State, admin.TakingOver)
	primary.RemoveWAL()

	catchUp(w, relay, "s1", from, end)
	relay.AwaitSlot("s1", "taken over", owned)
	primary.Expect(slotNames, "walrelay")
}

func TestOriginalIsKeptIfItHasMoved(t *testing.T) {
	const reason = "it has moved"
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	from, end := original(primary, "s1"), primary.Insert(10)
	c := w.Connect(relay).Start("SLOT s1 %s", from)

	primary.Exec("SELECT pg_replication_slot_advance('s1', pg_current_wal_flush_lsn())")
	c.Report(protocol.StandbyStatus{Write: end, Flush: end}, protocol.Horizon{})

	relay.AwaitSlot("s1", "a note", func(s admin.Slot) bool { return strings.Contains(s.Note, reason) })
	contains(t, relay.Run("status"), "taking_over", reason)
	c.Close()
	relay.AwaitSlot("s1", "inactive", inactive)
	relay.Run("slot", "drop", "s1")
	primary.Expect(slotNames, "s1,walrelay")
}

func TestTakeoverWithoutAnSQLLogin(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Exec("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC")
	relay := w.Relay(primary)
	from, end := original(primary, "s1"), primary.Insert(10)

	// On PostgreSQL 14 the release waits until the consumer has all WAL, also what the primary writes by itself meanwhile.
	w.Connect(relay).Start("SLOT s1 %s", from).Sink()

	if site.Version >= 15 {
		relay.AwaitSlot("s1", "taken over", owned)
	} else {
		relay.AwaitSlot("s1", "a note", func(s admin.Slot) bool { return strings.Contains(s.Note, "takes an SQL login") })
		primary.Exec("SELECT pg_drop_replication_slot('s1')")
		relay.AwaitSlot("s1", "taken over", owned)
	}
	relay.Run("slot", "release", "s1")
	relay.Run("slot", "drop", "s1") // This drops only the relay's record of the slot.
	primary.Expect(harness.SlotQuery("s1", fmt.Sprintf("restart_lsn <= '%s'", end)), "t")
}

func TestSlotsThatCannotBeTakenOver(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_level = logical")
	relay := w.Relay(primary)
	from := original(primary, "busy")
	w.Connect(primary).Start("SLOT busy %s", from)
	primary.Exec("SELECT pg_create_logical_replication_slot('logical', 'pgoutput')")
	c := w.Connect(relay)

	equal(t, "an active slot", c.Run("START_REPLICATION SLOT busy %s", from), "ERROR 55006; ready")
	equal(t, "a logical slot", c.Run("START_REPLICATION SLOT logical %s", from), "ERROR 55000; ready")
	equal(t, "creating a slot that the upstream has", c.Run("CREATE_REPLICATION_SLOT busy PHYSICAL"), "ERROR 42710; ready")
	equal(t, "slot drop of the upstream's", relay.Try("slot", "drop", "logical").Status, 1)
	equal(t, "slot drop of the relay's own", relay.Try("slot", "drop", "walrelay").Status, 1)
	equal(t, "slots", len(relay.Status().Slots), 0)
	primary.Expect(slotNames, "busy,logical,walrelay")
}

func TestSlotIsTunnelledWithTakeoverOff(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	standby := w.Standby(primary, "s1")
	relay := w.Relay(primary, "--upstream-take-over", "off")

	standby.Follow(relay)

	relay.AwaitSlot("s1", "tunnelled", func(s admin.Slot) bool { return s.State == admin.Tunnelled })
	end := primary.Insert(1000)
	standby.AwaitEqual(primary)
	primary.Await(harness.SlotQuery("s1", fmt.Sprintf("restart_lsn >= '%s'", end)), "t")
	standby.Stop()
	primary.Await(harness.SlotQuery("s1", "active"), "f")
}

func TestReleaseWaitsForTheConsumerAcrossACrash(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	standby := w.Standby(relay, "s1")
	standby.Stop()
	primary.WriteSegments(2)
	primary.RemoveWAL()

	slot, err := adminclient.New(relay.Dir).ReleaseSlot(t.Context(), "s1")
	w.Must(err)
	equal(t, "state", slot.State, admin.Releasing)
	begins := primary.LSN(harness.SlotQuery("s1", "restart_lsn"))
	contains(t, slot.Note, "waiting for the consumer to pass "+begins.String())
	relay.Kill()
	relay.Start()
	standby.Start()
	relay.Await("released", func(s admin.Status) bool { return len(s.Slots) == 0 })

	relay.Stop()
	primary.Exec("SELECT pg_drop_replication_slot('walrelay')")
	primary.WriteSegments(2)
	primary.RemoveWAL()
	standby.Follow(primary)
	standby.AwaitEqual(primary)
}

func TestRefusedReleaseLeavesTheSlotInTheRelay(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("max_replication_slots = 2")
	link := w.Link(primary)
	relay := w.Relay(link)
	relay.Run("slot", "create", "a")
	relay.Run("slot", "create", "b")
	original(primary, "a")
	refused := func(slot protocol.SlotName, cause string) {
		t.Helper()
		result := relay.Try("slot", "release", string(slot))
		equal(t, "exit status", result.Status, 1)
		contains(t, result.Stderr, cause)
		relay.AwaitSlot(slot, "owned", owned)
	}

	refused("a", "already has another replication slot")
	refused("b", "all replication slots are in use")
	link.Switch(w.PrimaryWithSegments(16))
	relay.AwaitState("halted")
	refused("b", "another database system")
	link.Switch(w.Vacant())
	refused("b", "could not connect to the upstream")
}

func TestReleaseEndsIfTheStandbyMovesEarly(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_keep_size = 1GB")
	relay := w.Relay(primary)
	standby := w.Standby(relay, "s1")
	standby.Stop()
	primary.RemoveWAL()
	slot, err := adminclient.New(relay.Dir).ReleaseSlot(t.Context(), "s1")
	w.Must(err)
	equal(t, "state", slot.State, admin.Releasing)

	standby.Follow(primary)
	standby.Start()

	relay.Await("released", func(s admin.Status) bool { return len(s.Slots) == 0 })
}

func TestTakeoverThroughAChainWaitsForTheXminToArrive(t *testing.T) {
	if site.Version < 15 {
		t.Skip("READ_REPLICATION_SLOT came with PostgreSQL 15")
	}
	w := newWorld(t)
	primary := w.Primary("wal_sender_timeout = 0")
	link := w.Link(primary)
	first := w.Relay(link)
	second := w.Relay(first, "--name", "second")
	from, horizon, end := original(primary, "s1"), protocol.Horizon{Xmin: newXID(w, primary)}, primary.Insert(1)
	second.AwaitDurable(end)
	link.Stall()

	w.Connect(second).Start("SLOT s1 %s", from).Report(protocol.StandbyStatus{Flush: end, Apply: end}, horizon)
	second.AwaitSlot("s1", "taken over", owned)

	primary.Expect(slotNames, "s1,walrelay")
	first.Kill()
	link.Switch(primary)
	first.Start()
	primary.Await(slotNames, "walrelay")
	primary.Expect(relaySlot("xmin"), fmt.Sprint(horizon.Xmin.XID()))
}

func TestAnOutageDoesNotMakeASlotSeemDropped(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher()
	primary.Exec(
		"SELECT pg_create_physical_replication_slot('standby', true), pg_create_logical_replication_slot('s', 'pgoutput')")
	relay := w.Relay(primary)
	c := w.ConnectLogical(relay)
	primary.Stop()
	for _, command := range []string{
		"DROP_REPLICATION_SLOT s", "START_REPLICATION SLOT standby 0/1",
		"START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'p')",
	} {
		equal(t, command, c.Run("%s", command), "ERROR 08006; ready")
	}
}
