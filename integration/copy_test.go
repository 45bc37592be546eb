package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func TestCopyOfAMovingPhysicalSlotHoldsItsWALOrIsRefused(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	old := original(primary, "behind")
	original(primary, "leaving")
	primary.WriteSegments(3)
	relay := w.Relay(primary)
	primary.Exec("CHECKPOINT")
	recent := original(primary, "within")
	for slot, from := range map[string]protocol.LSN{"behind": old, "leaving": old, "within": recent} {
		w.Connect(relay).Start("SLOT %s %s", slot, from).Close()
		relay.AwaitSlot(protocol.SlotName(slot), "is inactive", inactive)
	}
	copyOf := func(slot string) string {
		_, err := w.Login(relay).Try(fmt.Sprintf("SELECT pg_copy_physical_replication_slot('%s', 'copy')", slot))
		return fmt.Sprint(err)
	}
	contains(t, copyOf("behind"), "SQLSTATE 55000", "its WAL is not in the spool")
	contains(t, copyOf("within"), "SQLSTATE 55000", "while it is being taken over")

	// A release that cannot end leaves the WAL with the original too.
	primary.Exec("SELECT pg_replication_slot_advance('leaving', pg_current_wal_flush_lsn())")
	leaving, err := adminclient.New(relay.Dir).ReleaseSlot(t.Context(), "leaving")
	w.Must(err)
	equal(t, "state", leaving.State, admin.Releasing)
	contains(t, copyOf("leaving"), "its WAL is not in the spool")

	// Once the relay stands in for the original, the copy outlives both.
	end := primary.Insert(1)
	c := catchUp(w, relay, "behind", old, end)
	relay.AwaitSlot("behind", "taken over", owned)
	equal(t, "a copy after the takeover", copyOf("behind"), "<nil>")
	c.Close()
	relay.AwaitSlot("behind", "is inactive", inactive)
	for _, slot := range []string{"behind", "leaving", "within"} {
		relay.Run("slot", "drop", slot, "--purge")
	}
	later := primary.WriteSegments(2)
	primary.RemoveWAL()
	catchUp(w, relay, "copy", end, later)
}

func TestCopiesOfAMovingLogicalSlotKeepItsChanges(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	link := w.Link(publisher)
	relay := w.Relay(link)
	publisher.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	end := publisher.Insert(2)
	session := w.Login(relay)
	copyTo := func(name string) error {
		_, err := session.Try(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('s', '%s')", name))
		return err
	}

	// during runs act just before a statement of the relay would reach the upstream. The statement is lost, so
	// the relay has to send it again.
	during := func(statement string, act func() error) (result func() error) {
		done := make(chan error, 1)
		link.Intercept(statement, false, func() { done <- act() })
		return func() error {
			w.Until("the relay sends "+statement, func() bool { return len(done) > 0 })
			link.Reset()
			return <-done
		}
	}

	// The takeover's last step is to drop the original.
	copied := during(`DROP_REPLICATION_SLOT "s"`, func() error { return copyTo("in_takeover") })
	w.ConnectLogical(relay).StartChanges("s", 0).Close()
	w.Must(copied())
	relay.AwaitSlot("s", "is taken over", func(s admin.Slot) bool { return owned(s) && inactive(s) })

	publisher.Await(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn >= '%s'", end)), "t")
	leaving, err := adminclient.New(relay.Dir).ReleaseSlot(t.Context(), "s")
	w.Must(err)
	equal(t, "state", leaving.State, admin.Releasing)
	w.Must(copyTo("in_release"))

	// An advance can end the release. One that comes while the position is being handed over would be lost.
	end = publisher.Insert(1)
	advance := func() error {
		_, err := w.Login(relay).Try(fmt.Sprintf("SELECT pg_replication_slot_advance('s', '%s')", end))
		return err
	}
	late := during("pg_replication_slot_advance('s', ", advance)
	w.Must(advance())
	contains(t, fmt.Sprint(late()), "SQLSTATE 55006", "is being handed over")
	relay.Await("the slot is released", func(s admin.Status) bool { return len(s.Slots) == 2 })
	for _, slot := range []string{"in_takeover", "in_release"} {
		equal(t, "inserts of "+slot, strings.Count(w.ConnectLogical(relay).StartChanges(slot, 0).ReadTo(end).Kinds(), "I"), 3)
	}
}
