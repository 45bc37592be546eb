package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

const preparedCount = "SELECT count(*) FROM pg_prepared_xacts"

// expectNoApplyError lets other errors pass, as when a new worker finds the old one's slot still active.
func expectNoApplyError(t *testing.T, subscriber *harness.Server) {
	t.Helper()
	lacks(t, subscriber.Log(), "processing remote data", "invalid logical replication message")
}

// twoPhaseSubscriber subscribes with two_phase, and returns once the relay serves that from a feed.
func twoPhaseSubscriber(
	w *harness.World, publisher *harness.Server, relay *harness.Relay, options ...string,
) *harness.Server {
	subscriber := w.Primary(mayPrepare)
	subscriber.Subscribe(relay, "s", "p", append(options, "two_phase = true")...)
	subscriber.Await("SELECT subtwophasestate FROM pg_subscription", "e")
	relay.AwaitSlot("s", "two-phase", func(s admin.Slot) bool { return owned(s) && s.TwoPhase && s.Active })
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
	return subscriber
}

func TestATwoPhaseSubscriberPreparesFromTheSpool(t *testing.T) {
	needsVersion(t, 16)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher)
	mirror := w.Mirror(relay, "second")
	plain := w.Subscriber(relay, "plain")
	subscriber := twoPhaseSubscriber(w, publisher, relay, "streaming = parallel")

	prepare(publisher, "small", oneRow)
	prepare(publisher, "undone", oneRow)
	session := publisher.Session()
	run(w, session, "BEGIN", manyRows)
	publisher.Exec("CHECKPOINT")
	subscriber.Await(applying, "1")
	run(w, session, "SAVEPOINT kept", manyRows, "PREPARE TRANSACTION 'streamed'")

	subscriber.Await(preparedCount, "3")
	publisher.Exec("ROLLBACK PREPARED 'undone'")
	subscriber.Await(preparedCount, "2")
	expectNoApplyError(t, subscriber)
	lacks(t, relay.Log(), "whole transactions")
	relay.Crash()
	publisher.Exec("COMMIT PREPARED 'small'")
	subscriber.Await(preparedCount, "1")
	plain.AwaitEqual(publisher)

	prepare(publisher, "mirrored", oneRow)
	subscriber.Await(preparedCount, "2")
	mirror.AwaitFed(publisher.Flushed())
	relay.Kill()
	mirror.Run("mirror", "promote")
	subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'", harness.DatabaseConninfo(mirror)))
	publisher.Exec("COMMIT PREPARED 'streamed'")
	publisher.Exec("COMMIT PREPARED 'mirrored'")
	subscriber.AwaitEqual(publisher)
	subscriber.Await(preparedCount, "0")
}

func TestGatesTreatEachStepOfAPreparedTransactionAsAnItem(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher)
	subscriber := twoPhaseSubscriber(w, publisher, relay, "copy_data = false")
	w.Until("the queue is empty", func() bool { return len(relay.Queue("s")) == 0 })
	relay.Run("slot", "set", "s", "--delay", "1h")
	prepare(publisher, "it''s", oneRow)
	prepare(publisher, "mistake", "DELETE FROM t")
	relay.AwaitFed(publisher.Flushed()) // PostgreSQL may leave out the rows of a PREPARE that is rolled back already.
	publisher.Exec("COMMIT PREPARED 'mistake'")
	publisher.Exec("ROLLBACK PREPARED 'it''s'")
	relay.AwaitFed(publisher.Flushed())

	var steps []string
	queue := relay.Queue("s")
	for _, item := range queue {
		steps = append(steps, fmt.Sprint(item.TwoPhase, " ", item.GID, " ", item.Rows))
	}
	equal(t, "the queue", strings.Join(steps, "; "),
		"prepare it's 1; prepare mistake 1; commit_prepared mistake 0; rollback_prepared it's 0")
	subscriber.Expect(preparedCount, "0")
	contains(t, relay.Refused("queue", "skip", "s", "--lsn", queue[2].CommitLSN.String()), "only ends a prepared")
	relay.Run("queue", "skip", "s", "--xid", fmt.Sprint(queue[1].XID))
	relay.Run("queue", "stop-before", "s", "--lsn", queue[3].CommitLSN.String(), "--catch-up")

	relay.AwaitSlot("s", "past the commit", func(s admin.Slot) bool { return s.FlushLSN >= queue[2].EndLSN })
	subscriber.Expect(preparedCount, "1")
	subscriber.Expect(rowCount, "1")
	relay.Crash()
	relay.Run("slot", "set", "s", "--delay", "0")
	relay.Run("slot", "resume", "s")
	subscriber.Await(preparedCount, "0")
	subscriber.Expect(rowCount, "1")
}

func TestTwoPhaseSlotsComeToShareAFeed(t *testing.T) {
	needsVersion(t, 15)
	w := newWorld(t)
	publisher := preparingPublisher(w)
	relay := w.Relay(publisher, "--spool-retain", "0")
	first, second := newSlotPair(t, w, publisher, relay, "first"), newSlotPair(t, w, publisher, relay, "second")
	first.expectSame(twoPhaseOn)
	prepare(publisher, "between", oneRow)
	second.expectSame("")
	second.expectSame(twoPhaseOn)
	equal(t, "the first slot", first.expectSame(""), "bIPBICBIC")

	relay.Await("has one feed for both", func(s admin.Status) bool {
		return slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool { return f.TwoPhase && len(f.Slots) == 2 })
	})

	publisher.Exec("COMMIT PREPARED 'between'")
	equal(t, "the slot that had the PREPARE", first.expectSame(""), "K")
	equal(t, "the other", second.expectSame(""), "BICbIPKBIC")
}
