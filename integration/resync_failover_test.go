package integration

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// Its subscribers have other versions than the primary, if the run has any.
func TestResyncAfterFailovers(t *testing.T) {
	versions := subscriberVersions()
	if len(versions) > 1 {
		versions = slices.DeleteFunc(versions, func(version string) bool { return version == fmt.Sprint(site.Version) })
	}
	for _, version := range versions {
		t.Run(version, func(t *testing.T) { resyncAfterFailovers(t, version) })
	}
}

func resyncAfterFailovers(t *testing.T, version string) {
	w := newWorld(t)
	s := &repairScene{World: w, t: t, publisher: w.Publisher("wal_keep_size = 1GB")}
	s.subscriber = w.WithVersion(version).Primary("max_prepared_transactions = 5")
	s.publisher.Exec(repairSchema + publisherOnly + "; SELECT pg_create_physical_replication_slot('heir', true)")
	s.subscriber.Exec(repairSchema + subscriberOnly)
	heir := w.Reserve()
	toHeir := w.Link(heir)
	s.relay = w.NewRelay(s.publisher, waitForMirror)
	s.relay.Conninfo = harness.Hosts(s.publisher, toHeir)
	s.relay.Start()
	mirror := w.Mirror(s.relay, "second")
	s.subscriber.CreateSubscription("s", harness.Hosts(s.relay, mirror)+" dbname=postgres", "p")
	s.subscriber.AwaitCopied()
	s.relay.AwaitSlot("s", "taken over", owned)
	s.publisher.CloneInto(heir)
	heir.Rejoin(s.publisher, "heir", "hot_standby_feedback = on")
	heir.AwaitEqual(s.publisher)
	heir.Detach()

	t.Log("The subscriber has a transaction that the promoted server lacks.")
	s.publisher.Exec("INSERT INTO parts VALUES (-1); DELETE FROM child WHERE id = 100")
	s.expectSame()
	s.publisher.Kill()
	heir.Promote()
	s.publisher = heir
	heir.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = 'heir'")
	s.relay.AwaitSlot("s", "diverged", func(slot admin.Slot) bool { return slot.State == admin.Forked })
	stop := s.write()
	contains(t, s.relay.Refused(s.args("compare")...), "diverged")
	result := s.resync()
	equal(t, "why", result.Revived, "it has diverged from the new primary")
	contains(t, wrongRows(result.Tables), "child 1/0/0", "parts 0/1/")
	s.spoil()
	equal(t, "rows that are mended while the stream runs", wrongRows(s.resync().Tables), spoiled)
	stop()
	s.expectRunning()

	t.Log("Its feed loses its slot. The first relay is lost in the middle of the resync, and the mirror finishes it.")
	s.relay.Stop()
	heir.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	heir.Exec(`SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_type = 'logical';
		DELETE FROM child WHERE id = 1; INSERT INTO parts VALUES (-2)`)
	s.relay.Start()
	s.relay.AwaitSlot("s", "lost", func(slot admin.Slot) bool { return slot.Note == "its feed has failed" })
	s.subscriber.Exec("BEGIN; LOCK low IN SHARE MODE; PREPARE TRANSACTION 'lock'")
	s.relay.Begin(s.args("resync")...)
	s.subscriber.Await("SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'low'::regclass", "1")
	s.relay.Kill()
	s.relay = mirror
	mirror.Run("mirror", "promote")
	mirror.AwaitSlot("s", "closed", func(s admin.Slot) bool { return s.State == admin.Invalidated && s.Resyncing })
	s.subscriber.Exec("ROLLBACK PREPARED 'lock'")
	equal(t, "rows", wrongRows(s.resync().Tables), "parts 1/0/0")
	contains(t, mirror.Run("audit", "s"), "since its slot's feed has failed")
	s.expectRunning()

	t.Log("A slot that is dropped after a crash at the very end of its revival leaves nothing on the primary.")
	s.subscriber.Disable("s")
	killed := make(chan struct{})
	toHeir.Intercept(`DROP_REPLICATION_SLOT "walrelay_resync_`, false, func() {
		mirror.Kill()
		close(killed)
	})
	resyncing := mirror.Begin(s.args("resync")...)
	<-killed
	resyncing.Signal(syscall.SIGKILL)
	heir.Expect(harness.SlotQuery("s", "count(*)"), "1")
	mirror.Start()
	mirror.Run("slot", "drop", "s")
	heir.Await(harness.SlotQuery("s", "count(*)"), "0")
}
