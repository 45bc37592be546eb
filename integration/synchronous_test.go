package integration

import (
	"fmt"
	"slices"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	waitingCommits = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
	waitingStreams = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'WaitForStandbyConfirmation'"
)

// waitFor sets synchronous_standby_names.
func waitFor(primary *harness.Server, names string) {
	primary.Configure("synchronous_standby_names = '" + names + "'")
	primary.Await("SHOW synchronous_standby_names", names)
}

func awaitSyncState(primary *harness.Server, name, state string) {
	primary.Await(fmt.Sprintf("SELECT sync_state FROM pg_stat_replication WHERE application_name = '%s'", name), state)
}

// beginCommit writes a row, at that level of synchronous_commit, and returns once its commit waits for a standby.
// The result waits for the commit to return.
func beginCommit(w *harness.World, primary *harness.Server, level string) (await func()) {
	committed, session := make(chan error, 1), primary.Session()
	// Commits wait only once the checkpointer has seen the setting, so one that returns is repeated.
	w.Until("a commit that waits", func() bool {
		go func() {
			_, err := session.Try("SET synchronous_commit = " + level + "; INSERT INTO t (v) VALUES ('waits')")
			committed <- err
		}()
		returned := false
		w.Until("the commit returns or waits", func() bool {
			returned = len(committed) > 0
			return returned || primary.Exec(waitingCommits) == "1"
		})
		if returned {
			w.Must(<-committed)
		}
		return !returned
	})
	return func() {
		primary.Await(waitingCommits, "0")
		w.Must(<-committed)
	}
}

// expectWaiting makes sure that a commit still waits after the primary has heard that the relay has it.
func expectWaiting(primary *harness.Server) {
	primary.Await(fmt.Sprintf(
		"SELECT write_lsn >= '%s' FROM pg_stat_replication WHERE application_name = 'walrelay'", primary.Flushed()), "t")
	primary.Expect(waitingCommits, "1")
}

// namedClient streams WAL from the present on, under an application_name, and reports only when it is told to.
func namedClient(w *harness.World, e harness.Endpoint, name string, from protocol.LSN) *harness.Client {
	c := w.Connect(e, "application_name="+name).Start("%s", from)
	c.Report(protocol.StandbyStatus{Write: from, Flush: from, Apply: from}, protocol.Horizon{})
	return c
}

// standInOf returns the stand-in of the relay's only consumer, which is zero if there is none.
func standInOf(s admin.Status) admin.StandIn {
	if len(s.Consumers) != 1 || s.Consumers[0].StandIn == nil {
		return admin.StandIn{}
	}
	return *s.Consumers[0].StandIn
}

func TestCommitWaitsForJustWhatTheConsumerReports(t *testing.T) {
	for _, relays := range []int{1, 2} {
		t.Run(fmt.Sprint(relays, " relays"), func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary()
			primary.Exec("GRANT pg_read_all_stats TO " + harness.Role)
			relay := chain(w, primary, relays)
			before := primary.Insert(1)
			relay.AwaitDurable(before)
			consumer := namedClient(w, relay, "Db-1", before)
			waitFor(primary, `"db-1"`)
			awaitSyncState(primary, "Db-1", "sync")

			status := protocol.StandbyStatus{Write: before, Flush: before, Apply: before}
			levels := []string{"remote_write", "on", "remote_apply"}
			for i, level := range levels {
				await, end := beginCommit(w, primary, level), primary.Flushed()
				consumer.ReadUntil(func() bool { return before+protocol.LSN(len(consumer.WAL)) >= end })
				positions := []*protocol.LSN{&status.Write, &status.Flush, &status.Apply}
				for j, column := range []string{"write_lsn", "flush_lsn", "replay_lsn"}[:i+1] {
					expectWaiting(primary)
					*positions[j] = end
					consumer.Report(status, protocol.Horizon{})
					primary.Await("SELECT "+column+" FROM pg_stat_replication WHERE application_name = 'Db-1'", end.Text(site.Version))
				}
				await()
			}

			rows, err := w.Login(relay).Try(
				"SELECT sync_state, sync_priority FROM pg_stat_replication WHERE application_name = 'Db-1'")
			w.Must(err)
			equal(t, "pg_stat_replication through the relay", rows, "sync|1")
			consumer.Close()
			awaitSyncState(primary, "Db-1", "")
		})
	}
}

func TestSynchronousStandbyMovesBehindTheRelay(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay, moving, staying := w.Relay(primary), w.Standby(primary, "s1"), w.Standby(primary, "s2")
	waitFor(primary, "ANY 2 (s1, s2)")

	moving.Follow(relay)

	relay.AwaitSlot("s1", "taken over", owned)
	for range 20 {
		primary.Exec("SET synchronous_commit = remote_apply; INSERT INTO t (v) VALUES ('seen at once')")
		moving.Expect("SELECT count(*) FROM t", primary.Exec("SELECT count(*) FROM t"))
	}
	awaitSyncState(primary, "s1", "quorum")
	equal(t, "the stand-in", fmt.Sprint(standInOf(relay.Status()).PID),
		primary.Exec("SELECT pid FROM pg_stat_replication WHERE application_name = 's1'"))

	moving.Stop()
	await := beginCommit(w, primary, "on")
	expectWaiting(primary)
	relay.Crash()
	moving.Start()
	await()

	// It has one vote, however often it reconnects.
	staying.Stop()
	await = beginCommit(w, primary, "on")
	moving.Stop()
	moving.Start()
	awaitSyncState(primary, "s1", "quorum")
	expectWaiting(primary)
	waitFor(primary, "FIRST 1 (s2, s1)")
	primary.Insert(1)
	await()

	// It goes on counting while it moves back.
	relay.Run("slot", "release", "s1")
	primary.Insert(1)
	moving.Follow(primary)
	primary.Insert(1)
	awaitSyncState(primary, "s1", "sync")
}

func TestSynchronousSubscriberMovesBehindTheRelay(t *testing.T) {
	for name, flags := range map[string][]string{"with WAL": {noMargin}, "without": {"--upstream-physical=false"}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			publisher.Exec("CREATE TABLE unpublished (id int); CREATE PUBLICATION q")
			relay, subscriber := w.NewRelay(publisher, flags...), w.Subscriber(publisher, "s")
			relay.Start()
			waitFor(publisher, "s")

			// A slot that is created waits for such a commit, so neither a takeover nor a change of key may need one.
			for _, change := range []string{
				"CONNECTION '" + harness.DatabaseConninfo(relay) + "'", "SET PUBLICATION p, q WITH (refresh = false)",
			} {
				subscriber.Disable("s")
				await := beginCommit(w, publisher, "on")
				subscriber.Exec("ALTER SUBSCRIPTION s " + change + "; ALTER SUBSCRIPTION s ENABLE")
				await()
				relay.AwaitSlot("s", "taken over", owned)
			}
			awaitSyncState(publisher, "s", "sync")
			for range 5 {
				publisher.Exec("SET synchronous_commit = remote_apply; INSERT INTO t (v) VALUES ('seen at once')")
				subscriber.Expect("SELECT count(*) FROM t", publisher.Exec("SELECT count(*) FROM t"))
				publisher.Exec("SET synchronous_commit = remote_apply; INSERT INTO unpublished VALUES (1)")
			}
			// The feed casts no vote, and its slot moves all the same.
			publisher.Await(fmt.Sprintf("SELECT bool_or(confirmed_flush_lsn >= '%s') FROM pg_replication_slots",
				publisher.Insert(1)), "t")

			publisher.Stop() // It must not wait for a position that the subscriber never confirms.
		})
	}
}

func TestSynchronousPgReceivewalBehindTheRelay(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	archiver := w.Spawn("pg_receivewal", "--dbname", harness.Conninfo(relay), "--directory", w.Dir(), "--synchronous")
	waitFor(primary, "pg_receivewal")
	awaitSyncState(primary, "pg_receivewal", "sync")
	primary.Insert(1)

	thaw := archiver.Freeze()
	await := beginCommit(w, primary, "on")
	expectWaiting(primary)
	thaw()

	await()
}

// Patroni writes * when the synchronous standby has died, so commits are waiting at that moment.
func TestStarIsNeverSatisfiedByTheRelaysDisk(t *testing.T) {
	for name, start := range map[string]func(*harness.World, *harness.Server) *harness.Relay{
		"1 relay":  func(w *harness.World, s *harness.Server) *harness.Relay { return w.Relay(s, noMargin) },
		"2 relays": func(w *harness.World, s *harness.Server) *harness.Relay { return chain(w, s, 2, noMargin) },
		"a tunnelled feed": func(w *harness.World, s *harness.Server) *harness.Relay {
			return w.Relay(w.Relay(s, "--upstream-take-over=false"), "--name", "leaf", noMargin)
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay := start(w, publisher)
			w.Subscriber(relay, "s").Disable("s")
			standby := namedClient(w, relay, "s1", relay.Status().Spool.EndLSN)
			waitFor(publisher, "s1")
			awaitSyncState(publisher, "s1", "sync")
			standby.Close()
			await := beginCommit(w, publisher, "remote_write")
			publisher.Await("SELECT count(flush_lsn) FROM pg_stat_replication", "0")

			waitFor(publisher, "*")
			publisher.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local')")
			relay.AwaitFed(publisher.Flushed())
			expectWaiting(publisher)
			relay.Crash()
			publisher.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local')")
			relay.AwaitFed(publisher.Flushed())
			expectWaiting(publisher)

			namedClient(w, relay, "any", publisher.Flushed())
			await()
		})
	}
}

func TestRelaysSlotsMovePastACommitThatWaits(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, noMargin)
	subscriber := w.Subscriber(relay, "s")
	subscriber.Disable("s")
	waitFor(publisher, "*")
	awaitSyncState(publisher, "walrelay", "async")
	awaitSyncState(publisher, "s", "")
	await, waitsAt := beginCommit(w, publisher, "on"), publisher.Flushed()

	for range 70 {
		publisher.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local'); SELECT pg_switch_wal()")
	}

	publisher.Await(fmt.Sprintf("SELECT count(*) FROM pg_replication_slots "+
		"WHERE coalesce(confirmed_flush_lsn, restart_lsn) > '%s'", waitsAt), "2")
	expectWaiting(publisher)
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	await()
	subscriber.AwaitEqual(publisher)
	lacks(t, relay.Log(), "not streaming")
}

func TestNextStandbyIsWaitedForWhileTheFirstCannotKeepUp(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	w.Standby(primary, "s2")
	from := primary.Insert(1)
	end := primary.WriteSegments(30)
	relay.AwaitDurable(end)
	waitFor(primary, "FIRST 1 (s1, s2)")

	first := namedClient(w, relay, "s1", from)
	relay.Await("is catching up", func(s admin.Status) bool { return standInOf(s).CatchingUp })
	end = primary.Insert(1)
	awaitSyncState(primary, "s2", "sync")

	first.ReadUntil(func() bool { return from+protocol.LSN(len(first.WAL)) >= end })
	sink := first.Sink()
	defer sink.Close()
	awaitSyncState(primary, "s1", "sync")

	// The relay's own stream cannot go on, while the stand-in's could.
	thaw := relay.Freeze()
	primary.Exec("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_replication WHERE application_name = 'walrelay'")
	w.Connect(primary).Start("SLOT walrelay %s", end)
	thaw()
	relay.Await("says why", func(s admin.Status) bool { return standInOf(s).Problem != nil })
	awaitSyncState(primary, "s2", "sync")
	primary.Insert(1)
}

func TestStarPassesOverConsumersThatAreStuck(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	from := primary.Insert(1)
	waitFor(primary, "ANY 1 (*)")
	for range 3 {
		namedClient(w, relay, "stuck", from)
	}
	awaitSyncState(primary, "stuck", "quorum\nquorum\nquorum")
	await := beginCommit(w, primary, "on")

	namedClient(w, relay, "live", primary.Flushed())

	await()
}

func TestConsumerDoesNotVoteTwiceBesideALeftoverStandIn(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	link := w.Link(primary)
	relay := w.Relay(link)
	waitFor(primary, "ANY 2 (s1, s2)")
	await := beginCommit(w, primary, "on")
	end := primary.Flushed()
	namedClient(w, relay, "s1", end)
	awaitSyncState(primary, "s1", "quorum")
	leftover := primary.Exec("SELECT pid FROM pg_stat_replication WHERE application_name = 's1'")

	// As after a power cut, the primary is not told. The relay's own stream is ended, as a promoted mirror does it.
	link.Stall()
	relay.Kill()
	primary.Exec("SELECT pg_terminate_backend(pid, 1000) FROM pg_stat_replication WHERE application_name = 'walrelay'")
	relay.Start()
	namedClient(w, relay, "s1", end)

	primary.Await("SELECT count(*) FROM pg_stat_replication WHERE application_name = 's1' AND sync_state = 'quorum' "+
		"AND pid <> "+leftover, "1")
	expectWaiting(primary)
	namedClient(w, primary, "s2", end)
	await()
}

func TestStandInThatCannotConnectIsShown(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("max_wal_senders = 4")
	relay := w.Relay(primary)
	awaitSyncState(primary, "walrelay_settings", "async")
	namedClient(w, relay, "s1", primary.Flushed())
	var others []*harness.Client
	w.Until("the other walsenders are taken", func() bool {
		if c, err := w.TryConnect(primary); err == nil {
			others = append(others, c)
		}
		return len(others) == 2
	})

	waitFor(primary, "s1")

	relay.Await("says why", func(s admin.Status) bool { return standInOf(s).Problem != nil })
	contains(t, relay.Run("status"), "s1: the upstream waits for it; it has no stand-in there",
		"stand_in_down", "max_wal_senders")
	others[0].Close()
	awaitSyncState(primary, "s1", "sync")
	relay.Await("is well", func(s admin.Status) bool { return len(s.Problems) == 0 })

	thaw := relay.Freeze()
	primary.Exec("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_replication " +
		"WHERE application_name = 'walrelay_settings'")
	hog := w.Connect(primary)
	thaw()
	relay.AwaitLog("settings_unwatched")
	hog.Close()
	relay.Await("is well again", func(s admin.Status) bool { return len(s.Problems) == 0 })
}

func TestRelayVotesWithItsDiskWhereItIsNamedBesideAStar(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	w.Relay(primary)
	waitFor(primary, "*")
	awaitSyncState(primary, "walrelay", "async")
	await := beginCommit(w, primary, "on")
	expectWaiting(primary)

	waitFor(primary, "walrelay, *")

	await()
}

func TestSynchronousStandbyIsWaitedForAfterAFailover(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	candidate := w.Standby(primary, "candidate", "synchronous_standby_names = 's1'")
	link := w.Link(primary)
	relay := w.Relay(link)
	standby := w.Standby(relay, "s1")
	waitFor(primary, "s1")
	hasSynchronizedSlots := site.Version >= 17
	if hasSynchronizedSlots {
		primary.Configure("synchronized_standby_slots = 's1'")
		candidate.Configure("synchronized_standby_slots = 's1'")
		relay.Await("moves the slot", func(s admin.Status) bool { return standInOf(s).Slot != "" && standInOf(s).PID != 0 })
	}
	primary.Insert(1)
	candidate.AwaitEqual(primary)
	primary.Stop()
	candidate.Promote()
	await := beginCommit(w, candidate, "remote_apply")

	link.Switch(candidate)

	await()
	standby.Expect("SELECT count(*) FROM t", candidate.Exec("SELECT count(*) FROM t"))
	if hasSynchronizedSlots {
		candidate.Await(harness.SlotQuery("s1", fmt.Sprintf("restart_lsn >= '%s'", candidate.Insert(1))), "t")
	}
}

func TestLogicalStreamsWaitForAStandbyBehindTheRelay(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	for _, slot := range []string{"moves in", "is behind 2 relays"} {
		t.Run(slot, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			subscriber := w.Subscriber(publisher, "direct", "failover")
			var relay *harness.Relay
			var standby *harness.Server
			if slot == "moves in" {
				relay, standby = w.Relay(publisher), w.Standby(publisher, "s1")
				publisher.Configure("synchronized_standby_slots = 's1'")
				waitFor(publisher, "s1")
				standby.Follow(relay)
			} else {
				relay = chain(w, publisher, 2)
				standby = w.Standby(relay, "s1")
				relay.AwaitSlot("s1", "taken over", owned)
				publisher.Configure("synchronized_standby_slots = 's1'")
			}
			relay.Await("has a stand-in", func(s admin.Status) bool { return standInOf(s).PID != 0 })
			publisher.Insert(1)
			subscriber.AwaitEqual(publisher)

			standby.Stop()
			publisher.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local')")
			relay.AwaitDurable(publisher.Flushed())
			publisher.Await(waitingStreams, "1")
			subscriber.Expect("SELECT count(*) FROM t", "1")
			contains(t, relay.Run("status"), "slot_awaited")
			relay.Crash()
			standby.Start()
			subscriber.AwaitEqual(publisher)

			// The upstream's slot goes with the setting, also while the standby is away.
			standby.Stop()
			publisher.Configure("synchronized_standby_slots = ''")
			relay.AwaitSlot("s1", "taken over", owned)
			publisher.Await(slotNames, "direct,walrelay")
		})
	}
}

func TestSlotOfALowerRelayIsFollowedWithoutAVote(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	w := newWorld(t)
	primary := w.Primary()
	w.Relay(w.Relay(primary), "--name", "leaf")
	primary.Configure("synchronized_standby_slots = 'leaf'")
	waitFor(primary, "*")
	awaitSyncState(primary, "walrelay_standin", "async")
	await := beginCommit(w, primary, "on")

	primary.Await(harness.SlotQuery("leaf", fmt.Sprintf("restart_lsn >= '%s'", primary.Flushed())), "t")

	expectWaiting(primary)
	waitFor(primary, "leaf")
	await()
}

func TestFollowedSlotIsMendedOrShown(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	w := newWorld(t)
	primary := w.Primary("max_slot_wal_keep_size = 20MB")
	relay := w.Relay(primary)
	standby := w.Standby(relay, "s1")
	relay.AwaitSlot("s1", "taken over", owned)
	primary.Exec("SELECT pg_create_physical_replication_slot('s1', true)")
	primary.Configure("synchronized_standby_slots = 's1'")
	waitFor(primary, "s1")
	followed := func() {
		primary.Await(harness.SlotQuery("s1", fmt.Sprintf("restart_lsn >= '%s'", primary.Insert(1))), "t")
	}

	// A stranger's slot is left alone, and commits go on.
	relay.Await("says why", func(s admin.Status) bool { return standInOf(s).Problem != nil })
	contains(t, relay.Run("status"), `something else uses the upstream's slot "s1"`)
	primary.Insert(1)
	primary.Exec("SELECT pg_drop_replication_slot('s1')")
	followed()

	// The primary gives the slot up while the standby is away, and the spool has its WAL.
	waitFor(primary, "")
	standby.Stop()
	for range 3 {
		relay.AwaitDurable(primary.WriteSegments(10))
	}
	primary.Exec("CHECKPOINT")
	primary.Expect(harness.SlotQuery("s1", "wal_status"), "lost")
	standby.Start()
	followed()
}

func TestOnlySubscribersWithFailoverWaitForAStandby(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	for _, relays := range []int{1, 2} {
		t.Run(fmt.Sprint(relays, " relays"), func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay := chain(w, publisher, relays)
			standby := w.Standby(relay, "s1")
			plain, guarded := w.Subscriber(relay, "plain"), w.Subscriber(relay, "guarded", "failover")
			relay.AwaitSlot("plain", "taken over", owned)
			relay.AwaitSlot("guarded", "taken over", owned)
			standby.Stop()

			publisher.Configure("synchronized_standby_slots = 's1'")
			publisher.Await("SHOW synchronized_standby_slots", "s1")
			publisher.Insert(1)

			plain.Await(rowCount, "1")
			publisher.Await(waitingStreams, "1")
			guarded.Expect(rowCount, "0")

			plain.Disable("plain")
			plain.Exec("ALTER SUBSCRIPTION plain SET (failover)")
			s := relay.Status()
			equal(t, "a slot is on a feed without failover", slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool {
				return f.NoFailover && slices.ContainsFunc(s.Slots, func(slot admin.Slot) bool { return slot.Feed == f.Name })
			}), false)
			publisher.Insert(1)
			plain.Exec("ALTER SUBSCRIPTION plain ENABLE")
			relay.AwaitSlot("plain", "streams", func(s admin.Slot) bool { return s.Active })
			plain.Expect(rowCount, "1")

			standby.Start()
			plain.AwaitEqual(publisher)
			guarded.AwaitEqual(publisher)
		})
	}
}

func TestSubscriberWithoutFailoverMakesDoWithAFeedThatWaits(t *testing.T) {
	if site.Version < 17 {
		t.Skip("synchronized_standby_slots came with PostgreSQL 17")
	}
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 4")
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "s")
	relay.AwaitSlot("s", "taken over", owned)
	w.Standby(publisher, "s1")
	publisher.Exec("SELECT pg_create_physical_replication_slot('the_last')")

	publisher.Configure("synchronized_standby_slots = 's1'")

	relay.AwaitLog("cannot move to another feed")
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
}
