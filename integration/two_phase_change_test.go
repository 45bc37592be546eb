package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// twoPhasePair returns two-phase slots, of which the relay has taken its own over.
func twoPhasePair(
	t *testing.T, w *harness.World, publisher *harness.Server, relay *harness.Relay, name string,
) slotPair {
	s := newSlotPair(t, w, publisher, relay, name)
	s.expectSame(twoPhaseOn)
	s.await("taken over", owned)
	return s
}

// prepareForeign prepares a row as a subscriber would, and commitForeign commits it so.
func prepareForeign(publisher *harness.Server, gid string) {
	asSubscriber(publisher, "BEGIN", oneRow, fmt.Sprintf("PREPARE TRANSACTION '%s'", gid))
}

func commitForeign(publisher *harness.Server, gid string) {
	asSubscriber(publisher, fmt.Sprintf("COMMIT PREPARED '%s'", gid))
}

func asSubscriber(publisher *harness.Server, statements ...string) {
	script := "SELECT pg_replication_origin_session_setup('elsewhere');\n"
	for _, sql := range statements {
		script += sql + ";\n"
	}
	publisher.Psql(script + "SELECT pg_replication_origin_session_reset();\n")
}

func TestATwoPhaseSlotChangesItsPublications(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	publisher.Exec("CREATE TABLE u (i int); CREATE PUBLICATION q FOR TABLE t")
	s := twoPhasePair(t, w, publisher, w.Relay(publisher), "s")
	prepare(publisher, "sent", oneRow+"; INSERT INTO u VALUES (1)")
	s.expectSame("")
	prepare(publisher, "unsent", oneRow)

	s.publications = "q"

	equal(t, "the backlog", s.expectSame(""), "bIP")
	// The new feed decodes the first transaction at its commit, with the catalog of its PREPARE.
	publisher.Exec("ALTER PUBLICATION q ADD TABLE u")
	publisher.Exec("COMMIT PREPARED 'sent'")
	publisher.Exec("INSERT INTO u VALUES (2)")
	equal(t, "a table that was added since a PREPARE", s.expectSame(""), "KBIC")

	// PostgreSQL 18 would go without the newer publication from that commit on, and the others would fail at it.
	publisher.Exec("COMMIT PREPARED 'unsent'")
	prepare(publisher, "older", oneRow)
	publisher.Exec("CREATE PUBLICATION newer FOR TABLE t")
	s.expectSame("")
	s.publications = "newer"
	if site.Version < 18 {
		c := w.ConnectLogical(s.relay)
		c.Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '3', publication_names 'newer')")
		contains(t, c.Error.Message, "until the older prepared transaction")
	} else {
		s.expectSame("")
	}
	publisher.Exec("COMMIT PREPARED 'older'")
	s.relay.AwaitFed(publisher.Flushed())
	s.relay.Crash() // The feed then compares that commit, on a connection that has not looked the publication up.
	s.relay.AwaitState("streaming")
	equal(t, "after an older transaction", s.expectSame(""), "K")
}

// PostgreSQL can stream a transaction that was prepared before the stream's start, with the catalog of its PREPARE.
func TestALargePreparedTransactionHidesNoAddedTable(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	s := twoPhasePair(t, w, publisher, w.Relay(publisher), "s")
	// The transaction stays in memory until a later one makes the walsender stream the largest.
	prepare(publisher, "sent", "INSERT INTO unpublished SELECT generate_series(1, 400)")
	publisher.Exec("ALTER PUBLICATION p ADD TABLE unpublished")
	s.expectSame("")
	s.relay.Crash()
	s.relay.AwaitState("streaming")

	publisher.Insert(100)

	publisher.Exec("INSERT INTO unpublished VALUES (0)")
	equal(t, "the later transactions", s.expectSame(""), "BCBIC")
}

func TestATwoPhaseBacklogBeyondTheMarginHasAllOrNothingOfATransaction(t *testing.T) {
	needsVersion(t, 16)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher, noMargin)
	s := twoPhasePair(t, w, publisher, relay, "s")
	prepareForeign(publisher, "ended")
	prepareForeign(publisher, "open")
	prepare(publisher, "local", oneRow)
	between := publisher.Flushed()
	commitForeign(publisher, "ended")
	beyondTheMargin(publisher)

	const local = ", origin 'none'"
	_, kinds := s.read(relay, "s", local, between)
	equal(t, "the backlog without other origins", kinds, "bIP")
	s.read(publisher, "s_direct", local, between)

	equal(t, "its rest", s.expectSame(local), "")
	commitForeign(publisher, "open")
	publisher.Exec("COMMIT PREPARED 'local'")
	equal(t, "the commits", s.expectSame(local), "K")
	if site.Version < 18 {
		return
	}

	prepare(publisher, "had", oneRow)
	between = publisher.Flushed()
	publisher.Exec("COMMIT PREPARED 'had'")
	s.expectSame(local)
	prepare(publisher, "backlog", oneRow)
	publisher.Exec("COMMIT PREPARED 'backlog'")
	end := beyondTheMargin(publisher)
	s.turnOff()
	stream(w, relay, "s", "p", "origin 'none'").Close() // It changes the key, and confirms nothing.
	s.await("inactive", inactive)
	relay.Run("slot", "rewind", "s", "--to", between.String())
	_, kinds = s.read(relay, "s", local, end)
	equal(t, "whole transactions after a rewind", kinds, "BICBICBIC")
}

func TestARestoredSlotBecomesTwoPhaseWhereItsStreamStarts(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	// Writing the ledger would move the feed's slot past the dropped one.
	relay := w.Relay(publisher, "--upstream-ledger=false")
	s := newSlotPair(t, w, publisher, relay, "s")
	s.expectSame("")
	s.await("taken over", owned)
	prepare(publisher, "passed", oneRow)
	end := publisher.Insert(1)
	c := stream(w, relay, "s", "p").ReadTo(end)
	c.Report(protocol.StandbyStatus{Write: end, Apply: end}, protocol.Horizon{})
	w.Until("all is applied", func() bool { return len(relay.Queue("s")) == 0 })
	c.Close()
	s.await("inactive", inactive)
	relay.Run("slot", "drop", "s")
	relay.Run("slot", "restore", "s")
	publisher.Exec("COMMIT PREPARED 'passed'")

	_, kinds := s.read(relay, "s", twoPhaseOn, publisher.Flushed())

	equal(t, "a late PREPARE", kinds, "bIPK")
}

func TestAParkedTwoPhaseFeedLosesNoStep(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := bulkPublisher(w, mayPrepare, "max_replication_slots = 20")
	relay := w.Relay(publisher, "--spool-max-size", "64MB")
	laggard, mover := twoPhasePair(t, w, publisher, relay, "s"), twoPhasePair(t, w, publisher, relay, "m")
	laggard.expectSame("")
	shared := func(s admin.Status) bool {
		return len(s.Feeds) == 1 && len(s.Feeds[0].Slots) == 2 && !parked(s.Slots[1])
	}
	relay.Await("has one feed for both", shared)
	for _, gid := range []string{"committed", "undone", "open"} {
		prepare(publisher, gid, oneRow)
	}
	writeBulk(publisher, 4)
	mover.expectSame("")

	relay.Run("slot", "set", "s", "--max-size", "1MB")

	laggard.await("parked", parked)
	awaitWaiting(publisher, relay)
	publisher.Exec("COMMIT PREPARED 'committed'")
	publisher.Exec("ROLLBACK PREPARED 'undone'")
	prepare(publisher, "later", oneRow)
	equal(t, "the slot that goes on", mover.expectSame(""), "KrbIP")
	relay.Run("slot", "set", "s", "--max-size", "0")
	contains(t, laggard.expectSame(""), "bIPbPbIP", "KrbIP")
	relay.Await("has one feed again", shared)
	publisher.Exec("COMMIT PREPARED 'open'")
	publisher.Exec("COMMIT PREPARED 'later'")
	equal(t, "the former laggard", laggard.expectSame(""), "KK")
	equal(t, "the other", mover.expectSame(""), "BICKKBIC")
}

func TestASubscriptionTurnsTwoPhaseOffAndOn(t *testing.T) {
	needsVersion(t, 18)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher)
	subscriber := twoPhaseSubscriber(w, publisher, relay, "copy_data = false")
	turn := func(meanwhile func(), settings ...bool) {
		subscriber.Await(preparedCount, "0")
		subscriber.Disable("s")
		relay.AwaitSlot("s", "inactive", inactive)
		meanwhile()
		for _, on := range settings {
			subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s SET (two_phase = %t)", on))
		}
		subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
		publisher.Insert(1)
		subscriber.AwaitEqual(publisher)
	}

	turn(func() { prepare(publisher, "while off", oneRow) }, false)
	subscriber.Expect(preparedCount, "0")

	turn(func() { prepare(publisher, "while on", oneRow) }, true)
	subscriber.Expect(preparedCount, "1")
	publisher.Exec("COMMIT PREPARED 'while off'")
	publisher.Exec("COMMIT PREPARED 'while on'")
	subscriber.AwaitEqual(publisher)

	turn(func() { prepare(publisher, "across both", oneRow) }, false, true)
	subscriber.Expect(preparedCount, "1")
	publisher.Exec("COMMIT PREPARED 'across both'")
	subscriber.AwaitEqual(publisher)
	subscriber.Await(preparedCount, "0")
	expectNoApplyError(t, subscriber)
}
