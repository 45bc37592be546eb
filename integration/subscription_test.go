package integration

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

const logicalSlots = slotNames + " WHERE slot_type = 'logical'"

// both runs statements on each server.
func both(sql string, servers ...*harness.Server) {
	for _, s := range servers {
		s.Exec(sql)
	}
}

// keepWriting inserts into some tables until the returned function is called.
func keepWriting(w *harness.World, publisher *harness.Server, tables ...string) (stop func()) {
	session, stopping, failed := publisher.Session(), make(chan struct{}), make(chan error, 1)
	go func() {
		defer close(failed)
		for i := 0; ; i++ {
			select {
			case <-stopping:
				return
			default:
			}
			insert := fmt.Sprintf("INSERT INTO %s (v) SELECT pg_sleep(0.002)::text", tables[i%len(tables)])
			if _, err := session.Try(insert); err != nil {
				failed <- err
				return
			}
		}
	}()
	return func() {
		close(stopping)
		w.Must(<-failed)
	}
}

func TestEightSubscriptionsShareOneSlot(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber := w.Relay(publisher), w.Primary()
	publisher.Insert(1000)
	stop := keepWriting(w, publisher, "t")
	var databases []*harness.Server
	for i := range 8 {
		subscriber.Exec(fmt.Sprint("CREATE DATABASE d", i))
		database := subscriber.In(fmt.Sprint("d", i))
		database.Exec("CREATE TABLE t (id int PRIMARY KEY, v text)")
		database.CreateSubscription(fmt.Sprint("s", i), harness.DatabaseConninfo(relay), "p")
		databases = append(databases, database)
	}
	for _, database := range databases {
		database.AwaitCopied()
	}
	stop()

	for _, database := range databases {
		database.AwaitEqual(publisher)
	}
	feed := relay.AwaitFeeds(1)[0]
	equal(t, "the feed's slots", len(feed.Slots), 8)
	publisher.Await(logicalSlots, string(feed.Name))
	publisher.Await("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'walsender' AND datname IS NOT NULL", "1")
	lacks(t, subscriber.Log(), "ERROR")
}

func TestLifeOfASubscription(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber := w.Relay(publisher, "--upstream-margin", "1s"), w.Primary()
	both("CREATE TABLE u (id serial PRIMARY KEY, v text)", publisher, subscriber)
	stop := keepWriting(w, publisher, "t", "u")
	subscriber.Subscribe(relay, "s", "p")
	publisher.Exec("ALTER PUBLICATION p ADD TABLE u")
	subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
	subscriber.AwaitCopied()
	stop()
	subscriber.AwaitSame(publisher, "t", "u")

	// While the subscriber is away, the publisher recycles its WAL and then goes down.
	subscriber.Disable("s")
	end := publisher.WriteSegments(3)
	publisher.Await(feedConfirmed(">=", end), "t")
	want := publisher.Exec(harness.Digest)
	publisher.Stop()
	relay.Kill()
	relay.Start()
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	subscriber.Await(harness.Digest, want)
	publisher.Start()

	if site.Version >= 15 {
		subscriber.Exec("INSERT INTO u VALUES (-1, 'in the way')")
		publisher.Exec("INSERT INTO u VALUES (-1, 'in the way')")
		publisher.Insert(1)
		subscriber.AwaitLog(`"public.u" in transaction`)
		_, conflict, _ := strings.Cut(subscriber.Log(), `"public.u" in transaction`)
		_, lsn, _ := strings.Cut(conflict, "finished at ")
		subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s SKIP (lsn = '%s')", strings.Fields(lsn)[0]))
		subscriber.AwaitSame(publisher, "t", "u")
	}
	if site.Version >= 17 {
		subscriber.Disable("s")
		relay.AwaitSlot("s", "inactive", inactive)
		subscriber.Exec("ALTER SUBSCRIPTION s SET (failover = true)")
		failover, err := w.Login(relay).Try("SELECT slot_name FROM pg_replication_slots WHERE failover ORDER BY 1")
		w.Must(err)
		equal(t, "failover slots", failover, "walrelay_f1")
		equal(t, "what the subscriber asked for", relay.AwaitSlot("s", "listed", owned).Failover, true)
		subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	}

	subscriber.Exec("DROP SUBSCRIPTION s")
	equal(t, "slots", relay.Run("slot", "list"), "no slots\n")
	contains(t, relay.Run("status"), "blocks DROP DATABASE postgres")
	publisher.Expect(logicalSlots, "walrelay_f1")
	equal(t, "feed drop", relay.Run("feed", "drop", "walrelay_f1"), "dropped feed walrelay_f1\n")
	equal(t, "feeds", relay.Run("feed", "list", "--json"), "[]\n")
	publisher.Expect(logicalSlots, "")
}

func TestEveryKindOfChange(t *testing.T) {
	for _, version := range subscriberVersions() {
		t.Run("subscriber "+version, func(t *testing.T) {
			w := newWorld(t)
			publisher, subscriber := w.Publisher(), w.WithVersion(version).Primary()
			relay := w.Relay(publisher)
			both("CREATE DATABASE other", publisher, subscriber)
			for database, options := range map[string]string{"postgres": "binary = false", "other": "binary = true"} {
				from, to := publisher.In(database), subscriber.In(database)
				both(`CREATE TYPE mood AS ENUM ('sad', 'fine'); CREATE DOMAIN small AS int CHECK (VALUE < 100);
					CREATE TABLE typed (id int PRIMARY KEY, m mood, s small, at timestamptz, f float8, i interval, b bytea, big text);
					ALTER TABLE typed ALTER big SET STORAGE EXTERNAL;
					CREATE TABLE keyless (v int); ALTER TABLE keyless REPLICA IDENTITY FULL;
					CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
					CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF parted DEFAULT;
					CREATE TABLE filtered (id int PRIMARY KEY, shown text, hidden text)`, from, to)
				filter, filtered := "", "filtered"
				if site.Version >= 15 {
					filter, filtered = "(id, shown) WHERE (id % 2 = 0)",
						"(SELECT id, shown, NULL::text FROM filtered WHERE id % 2 = 0)"
				}
				from.Exec(`CREATE PUBLICATION "All of ""it""" FOR TABLE typed, keyless, parted WITH (publish_via_partition_root);
					CREATE PUBLICATION part FOR TABLE filtered ` + filter)
				to.Subscribe(relay, "s_"+database, `part, "All of ""it"""`, options)

				from.Exec(`INSERT INTO typed SELECT i, 'sad', i, now(), 1.0 / 3, '-1 day 2 hours', '\x00ff', repeat('é', 3000000)
						FROM generate_series(1, 2) i;
					INSERT INTO keyless VALUES (1), (1), (2); INSERT INTO parted VALUES (1), (11);
					INSERT INTO filtered SELECT i, 'a', 'b' FROM generate_series(1, 6) i`)
				from.Exec("TRUNCATE keyless, parted; INSERT INTO keyless VALUES (3), (3), (4); " +
					"INSERT INTO parted VALUES (2), (3), (12)")
				from.Exec(`UPDATE typed SET m = 'fine' WHERE id = 1; DELETE FROM keyless WHERE v = 4;
					UPDATE parted SET id = 13 WHERE id = 2;
					UPDATE filtered SET id = id + 11 WHERE id < 3`)

				to.AwaitSame(from, "typed", "keyless", "parted")
				const digest = "SELECT string_agg(x::text, ' ' ORDER BY x.id) FROM %s x"
				to.Await(fmt.Sprintf(digest, "filtered"), from.Exec(fmt.Sprintf(digest, filtered)))
			}
			relay.AwaitFeeds(2)
			lacks(t, subscriber.Log(), "ERROR")
		})
	}
}

func TestSavepointsAndInterleavedWritersInEveryStreamingMode(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("logical_decoding_work_mem = 64kB")
	relay := w.Relay(publisher)
	modes := []string{"off", "on"}
	if site.Version >= 16 {
		modes = append(modes, "parallel")
	}
	var subscribers []*harness.Server
	for _, mode := range modes {
		subscribers = append(subscribers, w.Subscriber(relay, "s_"+mode, "streaming = "+mode))
	}

	const rows = "INSERT INTO t (v) SELECT md5(random()::text) FROM generate_series(1, 2000)"
	sessions := []*harness.Session{publisher.Session(), publisher.Session(), publisher.Session()}
	for _, step := range []string{"BEGIN", rows, "SAVEPOINT a", rows, "ROLLBACK TO a", rows} {
		for _, session := range sessions {
			_, err := session.Try(step)
			w.Must(err)
		}
	}
	for i, end := range []string{"COMMIT", "ROLLBACK", "COMMIT"} {
		_, err := sessions[2-i].Try(end)
		w.Must(err)
	}

	publisher.Expect("SELECT count(*) FROM t", "8000")
	for _, subscriber := range subscribers {
		subscriber.AwaitEqual(publisher)
	}
	relay.AwaitFeeds(1)
}

func TestCrashesInLargeTransactionsLeaveEachRowOnce(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber := w.Relay(publisher, "--spool-retain", "0"), w.Primary()
	both("ALTER TABLE t DROP CONSTRAINT t_pkey", publisher, subscriber)
	subscriber.Subscribe(relay, "s", "p")
	relay.AwaitSlot("s", "taken over", owned)

	for _, victim := range []interface {
		Kill()
		Start()
	}{relay, publisher, relay, subscriber} {
		// Once while the feed grows by a transaction, and once while that is applied.
		size := relay.AwaitFeeds(1)[0].SizeBytes
		end := publisher.Insert(60_000)
		relay.Await("the feed grows", func(s admin.Status) bool {
			return s.Feeds[0].SizeBytes != size || s.Feeds[0].EndLSN >= end
		})
		victim.Kill()
		victim.Start()
		relay.AwaitFed(end)
		want := publisher.Exec("SELECT count(*) FROM t")
		subscriber.Await(fmt.Sprintf(
			`SELECT count(*) = %s OR EXISTS (SELECT FROM pg_stat_activity WHERE backend_xid IS NOT NULL) FROM t`, want), "t")
		victim.Kill()
		victim.Start()
		subscriber.AwaitEqual(publisher)
	}
}

func TestLargeDeleteWithAShortTimeout(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("wal_sender_timeout = 2s", "logical_decoding_work_mem = 64kB")
	relay, subscriber := w.Relay(publisher), w.Primary()
	both("INSERT INTO t SELECT generate_series(1, 400000)", publisher, subscriber)
	// With streaming, a subscriber is silent while it waits for its parallel worker, as it is on a direct connection.
	subscriber.Subscribe(relay, "s", "p", "copy_data = false", "streaming = off")
	relay.AwaitSlot("s", "taken over", owned)

	publisher.Exec("DELETE FROM t")

	subscriber.Await("SELECT EXISTS (SELECT FROM t)", "f")
	lacks(t, relay.Log(), "a feed is not streaming", "disconnecting a silent consumer")
}

func TestIdleSlotsAdvance(t *testing.T) {
	for _, mode := range []string{"spool", "downstream"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher("wal_sender_timeout = 0")
			publisher.Exec("CREATE DATABASE other")
			relay := w.Relay(publisher, "--upstream-ack", mode, noMargin)
			subscriber := w.Subscriber(relay, "s")

			for _, database := range []string{"other", "postgres"} {
				publisher.In(database).Exec("CREATE TABLE unpublished AS SELECT generate_series(1, 10000)")
				end := publisher.Flushed()
				relay.AwaitSlot("s", "advanced", func(s admin.Slot) bool { return s.FlushLSN >= end })
				publisher.Await(feedConfirmed(">=", end), "t")
			}

			// A subscriber that is away holds the upstream slot only in one mode, and the shutdown in neither.
			subscriber.Kill()
			held, end := relay.AwaitSlot("s", "inactive", inactive).FlushLSN, publisher.Insert(10)
			awaitFeedReport(publisher, end)
			publisher.Await(feedConfirmed("<=", held), map[string]string{"spool": "f", "downstream": "t"}[mode])
			publisher.Stop()
		})
	}
}

func TestLogicalOnlyHubAndARelayBehindIt(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.WriteFile("pg_hba.conf",
		[]byte("host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256"))
	publisher.Stop()
	publisher.Start()
	hub := w.NewRelay(publisher, "--upstream-physical", "false")
	leaf := w.NewRelay(hub, "--upstream-physical", "false", "--name", "leaf")
	hub.Start()
	leaf.Start()
	publisher.Insert(100)

	near, far := w.Subscriber(hub, "near"), w.Subscriber(leaf, "far")
	publisher.Insert(100)
	near.AwaitEqual(publisher)
	far.AwaitEqual(publisher)
	publisher.Await(slotNames, string(hub.AwaitFeeds(1)[0].Name))
	equal(t, "physical replication", loginResult(w, hub), "0A000")
	slots, err := w.Login(leaf).Try(slotNames)
	w.Must(err)
	equal(t, "slots seen through both", slots, "far,leaf_f1,near,walrelay_f1")

	// The leaf catches up from the hub during an outage.
	leaf.Kill()
	hub.AwaitFed(publisher.Insert(100))
	want := publisher.Exec(harness.Digest)
	publisher.Stop()
	leaf.Start()
	far.Await(harness.Digest, want)

	publisher.Start()
	rival := w.NewRelay(publisher, "--upstream-physical", "false")
	rival.Launch()
	equal(t, "a second relay of the same name", rival.Wait(), 1)
	contains(t, rival.Log(), `"walrelay_f1" exists on the upstream`)
}

// subscriberVersions returns the versions of PostgreSQL that are to subscribe to a publisher of this run's version.
func subscriberVersions() []string {
	return strings.Fields(cmp.Or(os.Getenv("WALRELAY_TEST_SUBSCRIBERS"), fmt.Sprint(site.Version)))
}
