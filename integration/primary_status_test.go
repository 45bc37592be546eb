package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

func requestStatus(c *harness.Client) { c.Write(protocol.AppendPrimaryStatusRequest(nil, time.Now())) }

func awaitStatuses(c *harness.Client, n int) protocol.PrimaryStatus {
	c.ReadUntil(func() bool { return len(c.Statuses) >= n })
	return c.Statuses[n-1]
}

func TestARequestForThePrimarysStatusIsAnsweredAsDirectly(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	sources := map[string]harness.Endpoint{"direct": publisher, "relayed": relay}
	if w.Version >= 19 {
		sources["cascaded"] = w.Relay(relay, "--name", "leaf")
		sources["tunnelled"] = w.Relay(publisher, "--name", "forwarder", "--upstream-take-over=false")
	}
	for name, source := range sources {
		logicalSlot(publisher, name)
		c := w.ConnectLogical(source).StartChanges(name, 0)
		if w.Version < 19 {
			requestStatus(c)
			// PostgreSQL hangs up without a word, and the relay says why.
			equal(t, name, strings.TrimPrefix(c.Read(), "FATAL 08P01; "), harness.Closed)
			continue
		}
		// Each answer is from after its request, and each of several requests gets one.
		for round := 1; round <= 3; round++ {
			written, asked := publisher.Insert(1), time.Now().Truncate(time.Microsecond)
			for range 5 {
				requestStatus(c)
			}
			awaitStatuses(c, 5*round)
			next := publisher.Exec("SELECT pg_snapshot_xmax(pg_current_snapshot())")
			for _, status := range c.Statuses[5*(round-1):] {
				if status.Written < written || status.Time.Before(asked) || status.OldestCommitting != status.Next ||
					fmt.Sprint(uint64(status.Next)) != next {
					t.Errorf("%s got %+v at %s, with the WAL at %s and the next transaction %s", name, status, asked, written, next)
				}
			}
		}
		equal(t, name+": rows", len(rowsOf(c.ReadTo(publisher.Flushed()))), 3)
		equal(t, name+": answers", len(c.Statuses), 15)
	}
}

func TestThePrimarysStatusHasACommitInProgress(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher("fsync = on", "commit_siblings = 0")
	relay := w.Relay(publisher)
	logicalSlot(publisher, "s")
	c, slow := w.ConnectLogical(relay).StartChanges("s", 0), publisher.Session()
	w.Until("a status with a commit in progress", func() bool {
		xid, err := slow.Try("SET commit_delay = 100000; BEGIN; INSERT INTO t (v) VALUES ('x'); SELECT pg_current_xact_id()")
		w.Must(err)
		commit := slow.Conn.Exec(t.Context(), "COMMIT")
		requestStatus(c)
		status := awaitStatuses(c, len(c.Statuses)+1)
		w.Must(commit.Close())
		return fmt.Sprint(uint64(status.OldestCommitting)) == xid && status.Next > status.OldestCommitting
	})
}

// PostgreSQL ends only the stream that asked, so a feed's other consumers must go on.
func TestAStandbyHasNoPrimaryStatus(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher()
	standby := w.Standby(publisher, "standby", "hot_standby_feedback = on")
	relay := w.Relay(standby)
	leaf := w.Relay(relay, "--name", "leaf")
	for name, source := range map[string]harness.Endpoint{"direct": standby, "relayed": relay, "cascaded": leaf} {
		var streams []*harness.Client
		for _, slot := range []string{name, name + "_other"} {
			creation := standby.Session().Conn.Exec(t.Context(),
				"SELECT pg_create_logical_replication_slot('"+slot+"', 'pgoutput')")
			w.Until("the slot "+slot, func() bool {
				publisher.Exec(snapshotNow)
				return standby.Exec(harness.SlotQuery(slot, "confirmed_flush_lsn IS NOT NULL")) == "t"
			})
			w.Must(creation.Close())
			streams = append(streams, w.ConnectLogical(source).StartChanges(slot, 0))
		}
		asking, other := streams[0], streams[1]

		requestStatus(asking)

		equal(t, name, asking.Read()+": "+asking.Error.Message,
			"ERROR XX000; ready: the primary status is unavailable during recovery")
		equal(t, name+": the other consumer's rows", len(rowsOf(other.ReadTo(publisher.Insert(1)))), 1)
	}
}

// A subscriber that removed a deleted row too early would report update_missing instead of update_deleted.
func TestRetainDeadTuplesThroughACascadeADelayAndAnOutage(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Insert(3)
	link := w.Link(publisher)
	relay := w.Relay(link)
	leaf := w.Relay(relay, "--name", "leaf")
	subscriber := w.Primary("track_commit_timestamp = on", "log_min_messages = debug2")
	subscriber.Subscribe(leaf, "s", "p", "retain_dead_tuples", "origin = none", "disable_on_error", quickFlush)
	leaf.AwaitSlot("s", "taken over", owned)
	worker := subscriber.Exec("SELECT pid FROM pg_stat_subscription WHERE worker_type = 'apply'")
	released := func(xid string) string {
		return harness.SlotQuery(string(protocol.ConflictDetectionSlot), "xmin::text::int8 > "+xid)
	}
	subscriber.Await(released(subscriber.Commit("INSERT INTO t VALUES (-1)")), "t")

	for i, obstacle := range []func() (remove func()){
		func() func() {
			leaf.Run("slot", "set", "s", "--delay", "1h")
			return func() { leaf.Run("slot", "set", "s", "--delay", "0") }
		},
		link.Cut,
	} {
		remove := obstacle()
		publisher.Exec(fmt.Sprint("UPDATE t SET v = 'theirs' WHERE id = ", i+1))
		deletion := subscriber.Commit(fmt.Sprint("DELETE FROM t WHERE id = ", i+1))
		// The worker looks for a new horizon between two of its status updates, which are a second apart.
		updates := func() int { return strings.Count(subscriber.Log(), "sending feedback") }
		enough := updates() + 4
		w.Until("further status updates", func() bool { return updates() >= enough })
		subscriber.Expect(released(deletion), "f")
		subscriber.Exec("VACUUM t")

		remove()

		subscriber.Await("SELECT confl_update_deleted, confl_update_missing FROM pg_stat_subscription_stats",
			fmt.Sprint(i+1, "|0"))
		subscriber.Await(released(deletion), "t")
	}
	subscriber.Expect("SELECT pid FROM pg_stat_subscription WHERE worker_type = 'apply'", worker)
}

func TestARequestForThePrimarysStatusOutlastsTheFeedsStream(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher()
	link := w.Link(publisher)
	relay := w.Relay(link)
	takenOver(w, publisher, relay, "s")
	c := w.ConnectLogical(relay).StartChanges("s", 0)
	sent := make(chan struct{})
	link.Intercept("d\x00\x00\x00\x0dp", false, func() { close(sent) })

	requestStatus(c)
	<-sent
	mend := link.Cut()
	written := publisher.Insert(1)
	c.Report(protocol.StandbyStatus{}, protocol.Horizon{})
	equal(t, "answers in the outage", len(c.Statuses), 0)
	mend()

	equal(t, "the answer has the WAL of the outage", awaitStatuses(c, 1).Written >= written, true)
}
