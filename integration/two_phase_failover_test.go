package integration

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestPreparedTransactionsOutlastAPromotion(t *testing.T) {
	for route, since := range map[string]int{"pulled": 16, "native": 17} {
		t.Run(route, func(t *testing.T) {
			needsVersion(t, since)
			promoteWithPrepared(t, newWorld(t), route == "native")
		})
	}
}

func promoteWithPrepared(t *testing.T, w *harness.World, native bool) {
	publisher, heir := preparingPublisher(w), w.Reserve()
	flags, settings := []string{"--failover-wait-for", "heir"}, []string{"hot_standby_feedback = on"}
	if native {
		settings = append(settings, "sync_replication_slots = on")
	} else {
		flags = append(flags, "--config", w.File("relay.toml", standbyTable(heir, "")))
	}
	relay := w.NewRelay(publisher, flags...)
	relay.Conninfo = harness.Hosts(publisher, heir)
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "heir")
	heir.Rebuild(relay, "heir", settings...)
	subscriber := twoPhaseSubscriber(w, publisher, relay, "copy_data = false", quickFlush)
	w.Until("the standby has the feed's slot", func() bool {
		publisher.Exec("SELECT pg_log_standby_snapshot()")
		publisher.Insert(1)
		return heir.Exec(harness.SlotQuery("walrelay_f1", "count(*)")+" AND NOT temporary") == "1"
	})
	relay.AwaitReady("")
	prepare(publisher, "committed", oneRow)
	prepare(publisher, "large", manyRows)
	prepare(publisher, "undone", oneRow)
	prepare(publisher, "guarded", oneRow)
	subscriber.Await(preparedCount, "4")

	// The guard keeps back both kinds of step, and the promotion loses them.
	heir.Detach()
	publisher.Exec("COMMIT PREPARED 'guarded'")
	prepare(publisher, "lost", oneRow)
	relay.AwaitFed(publisher.Flushed())
	publisher.Kill()
	heir.Promote()

	heir.Exec("COMMIT PREPARED 'committed'")
	heir.Exec("ROLLBACK PREPARED 'undone'")
	heir.Exec("ROLLBACK PREPARED 'guarded'")
	prepare(heir, "new", oneRow)
	heir.Exec("COMMIT PREPARED 'large'")
	subscriber.AwaitEqual(heir)
	subscriber.Await(preparedCount, "1")
	relay.Crash()
	heir.Exec("COMMIT PREPARED 'new'")
	subscriber.AwaitEqual(heir)
	subscriber.Await(preparedCount, "0")
	expectNoApplyError(t, subscriber)
}

// A standby's pg_prepared_xacts is always empty.
func TestATwoPhaseSlotMovesFromAndToAStandby(t *testing.T) {
	needsVersion(t, 16)
	w := newWorld(t)
	primary := preparingPublisher(w)
	standby := w.Standby(primary, "standby", "hot_standby_feedback = on")
	relay := w.Relay(standby)
	s := slotPair{t: t, w: w, publisher: primary, relay: relay, name: "s"}
	logicalSlot(primary, "s_direct")
	creating := w.ConnectLogical(standby)
	creating.Send(&pgproto3.Query{String: "CREATE_REPLICATION_SLOT s LOGICAL pgoutput NOEXPORT_SNAPSHOT"})
	w.Until("the standby has the slot", func() bool {
		primary.Exec("SELECT pg_log_standby_snapshot()")
		return standby.Exec(harness.SlotQuery("s", "confirmed_flush_lsn IS NOT NULL")) == "t"
	})
	contains(t, creating.Read(), "ready")
	prepare(primary, "early", oneRow)
	s.expectSameFrom(standby, "")
	s.expectSameFrom(standby, twoPhaseOn)

	s.expectSame("")

	primary.Exec("COMMIT PREPARED 'early'")
	equal(t, "a late PREPARE", s.expectSame(""), "bIPK")
	w.Until("taken over", func() bool {
		s.expectSame("")
		return len(relay.Status().Feeds) > 0
	})
	s.await("taken over", owned)
	prepare(primary, "sent", oneRow)
	passed := primary.Flushed()
	relay.AwaitFed(passed)
	s.expectSame("")
	standby.Await(harness.SlotQuery("walrelay_f1", "confirmed_flush_lsn >= '"+passed.String()+"'"), "t")

	release := relay.Begin("slot", "release", "s")

	s.await("waiting", func(s admin.Slot) bool { return strings.Contains(s.Note, "waiting for the running") })
	primary.Exec("COMMIT PREPARED 'sent'")
	equal(t, "while it waits", s.expectSameBeforeRelease(), "K")
	equal(t, "the release's exit status", release.Wait(), 0)
}
