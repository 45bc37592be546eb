package integration

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// feedConfirmed returns a query that compares the confirmed position of the first feed's upstream slot with lsn.
func feedConfirmed(operator string, lsn protocol.LSN) string {
	return harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn %s '%s'", operator, lsn))
}

// awaitFeedReport waits until the publisher has the first feed's report on a position.
func awaitFeedReport(publisher *harness.Server, lsn protocol.LSN) {
	publisher.Await(fmt.Sprintf("SELECT write_lsn >= '%s' FROM pg_stat_replication WHERE application_name = 'walrelay_f1'",
		lsn), "t")
}

func TestUpstreamSlotTrailsOnlyUngatedConsumers(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, "--upstream-margin", "1h")
	takenOver(w, publisher, relay, "s")
	middle, end := publisher.Insert(1), publisher.Insert(1)

	c := w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(end)
	c.Report(protocol.StandbyStatus{Flush: middle}, protocol.Horizon{})
	c.Close()
	publisher.Await(feedConfirmed("=", middle), "t")

	// Neither restart moves it, and the publisher's shutdown does not wait for the consumer.
	relay.Crash()
	awaitFeedReport(publisher, end)
	publisher.Stop()
	publisher.Start()
	awaitFeedReport(publisher, publisher.Insert(1))
	publisher.Await(feedConfirmed("=", middle), "t")

	for _, gate := range [][2][]string{
		{{"pause", "s"}, {"resume", "s"}}, {{"set", "s", "--delay", "1h"}, {"set", "s", "--delay", "0"}},
	} {
		relay.Run(append([]string{"slot"}, gate[0]...)...)
		publisher.Await(feedConfirmed(">=", publisher.Insert(1)), "t")
		relay.Run(append([]string{"slot"}, gate[1]...)...)
	}
}

func TestDeadConsumerFreesThePrimaryAfterTheMargin(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, "--upstream-margin", "1s")
	takenOver(w, publisher, relay, "s")

	end := publisher.Insert(1)

	publisher.Await(feedConfirmed(">=", end), "t")
	w.Until("the primary may recycle that WAL", func() bool {
		publisher.Exec("CHECKPOINT")
		return publisher.LSN(harness.SlotQuery("walrelay_f1", "restart_lsn")) >= end
	})
}

func TestMarginKeepsNoMoreThanItsLimitOfWAL(t *testing.T) {
	w := newWorld(t)
	publisher := w.PrimaryWithSegments(64, "wal_level = logical", "wal_init_zero = off")
	publisher.Exec("CREATE PUBLICATION p FOR TABLE t")
	relay := w.NewRelay(publisher, "--upstream-physical", "false", "--upstream-margin", "1h")
	relay.Start()
	takenOver(w, publisher, relay, "s")

	end := publisher.WriteSegments(5)

	publisher.Await(feedConfirmed(">=", end-256<<20), "t")
	publisher.Expect(feedConfirmed("<", end-255<<20), "t")
}

func TestCommitsDoNotWaitForTheMargin(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.NewRelay(publisher, "--upstream-physical", "false", "--upstream-margin", "1h")
	relay.Start()
	takenOver(w, publisher, relay, "s")
	publisher.Configure("synchronous_standby_names = 'walrelay_f1'")
	relay.Crash() // A running feed takes some seconds to notice.
	publisher.Await("SELECT sync_state FROM pg_stat_replication WHERE application_name = 'walrelay_f1'", "sync")

	publisher.Await(feedConfirmed(">=", publisher.Insert(1)), "t")
}

func TestRestartLSNIsOneThatADirectSlotCouldShow(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	takenOver(w, publisher, relay, "s")
	open := publisher.Session()
	_, err := open.Try("BEGIN")
	w.Must(err)
	firstRow := publisher.LSN("SELECT pg_current_wal_insert_lsn()")
	_, err = open.Try("INSERT INTO t VALUES (-1)")
	w.Must(err)
	confirm := func() protocol.LSN {
		t.Helper()
		publisher.Insert(1)
		publisher.Exec("CHECKPOINT")
		end := publisher.Flushed()
		c := stream(w, relay, "s", "p").ReadTo(end)
		c.Report(protocol.StandbyStatus{Flush: end}, protocol.Horizon{})
		publisher.Await(feedConfirmed(">=", end), "t")
		relay.Stop() // A feed looks at its upstream slot when it starts.
		relay.Start()
		relay.AwaitFeeds(1)
		restart, err := protocol.ParseLSN(outcome(w.Login(relay), harness.SlotQuery("s", "restart_lsn")))
		w.Must(err)
		return restart
	}

	for range 2 {
		if restart := confirm(); restart > firstRow {
			t.Errorf("restart_lsn is %s, past the row at %s of a transaction that is still open", restart, firstRow)
		}
	}

	_, err = open.Try("COMMIT")
	w.Must(err)
	w.Until("restart_lsn moves on", func() bool { return confirm() > firstRow })
}

func TestRowThatASubscriberHadNotFlushedIsSentAgain(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber := w.Relay(publisher), w.Primary("autovacuum = off", "bgwriter_lru_maxpages = 0")
	subscriber.Subscribe(relay, "s", "p")
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
	relay.AwaitSlot("s", "taken over", owned)
	subscriber.Exec("CHECKPOINT")
	var walwriter int
	_, err := fmt.Sscan(subscriber.Exec("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"), &walwriter)
	w.Must(err)
	w.Must(syscall.Kill(walwriter, syscall.SIGSTOP))
	t.Cleanup(func() { _ = syscall.Kill(walwriter, syscall.SIGCONT) })
	end := publisher.Insert(1)
	subscriber.AwaitEqual(publisher)

	const worker = "FROM pg_stat_subscription WHERE pid IS NOT NULL"
	old := subscriber.Exec("SELECT pid " + worker)
	subscriber.Exec("SELECT pg_terminate_backend(pid) " + worker)
	subscriber.Await(fmt.Sprintf("SELECT pid <> %s AND latest_end_lsn >= '%s' %s", old, end, worker), "t")
	relay.Await("the new worker has confirmed the row", func(s admin.Status) bool {
		return len(s.Consumers) == 1 && s.Consumers[0].FlushLSN >= end
	})
	w.Must(syscall.Kill(walwriter, syscall.SIGKILL)) // The server restarts without what was in its WAL buffers.
	subscriber.AwaitLog("redo done")

	subscriber.AwaitEqual(publisher)
}

func TestSlotOfAFeedThatCommitsWaitForIsReleasedUnderLoad(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "s")
	relay.AwaitSlot("s", "taken over", owned)
	publisher.Configure("synchronous_standby_names = 'walrelay_f1, walrelay'")
	stop := keepWriting(w, publisher, "t")

	contains(t, relay.Run("slot", "release", "s"), "released slot s")

	stop()
	subscriber.AwaitEqual(publisher)
}
