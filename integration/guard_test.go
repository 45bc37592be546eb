package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestThePrimaryDiesAheadOfItsStandby(t *testing.T) {
	h, heir := clonedPair(newWorld(t), "--failover-wait-for", "heir")
	relay, publisher := h.relay, h.publisher
	h.insert(-1)
	h.subscriber.Await(rowIDs, "-1")
	relay.AwaitReady("")
	heir.Detach()
	safe := heir.LSN("SELECT pg_last_wal_receive_lsn()")
	h.commit("INSERT INTO t SELECT generate_series(1, 5000)")

	// Neither a change, nor a keepalive, nor an acknowledgement, nor a table copy passes the standby.
	relay.Run("slot", "create", "probe", "--feed", "walrelay_f1", "--at", relay.Queue("s")[0].CommitLSN.String())
	probe := h.ConnectLogical(relay, likeASubscriber(relay)).StartChanges("probe", 0)
	probe.Report(protocol.StandbyStatus{}, protocol.Horizon{})
	equal(t, "past the guard", probe.Reached() > safe || len(probe.Changes) > 0, false)
	probe.Close()
	publisher.Expect(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn <= '%s'", safe)), "t")
	creating := h.ConnectLogical(relay)
	creating.Send(&pgproto3.Query{String: "CREATE_REPLICATION_SLOT copy TEMPORARY LOGICAL pgoutput"})
	relay.AwaitLog("a logical slot waits for the failover guard")
	contains(t, relay.Run("status"), "waits for all of heir", "holds back")
	relay.Crash()
	relay.Await("names the cause", func(s admin.Status) bool {
		return strings.Contains(s.Guard.Problem, `no standby streams on the slot "heir"`)
	})

	// A primary that refuses the relay is not dead.
	publisher.Exec("ALTER ROLE " + harness.Role + " NOLOGIN")
	contains(t, relay.Try("failover", "ready").Stdout, "the primary is running")
	publisher.Kill()
	contains(t, relay.Try("failover", "ready").Stdout, "the primary does not answer", "have it stream from the relay",
		"no consumer has been sent any")
	heir.Promote()
	heir.Exec("INSERT INTO t SELECT generate_series(10001, 10100)")
	h.subscriber.AwaitEqual(heir)
	h.subscriber.Expect(rowCount, "101")
	equal(t, "exempt", relay.Status().Guard.Exempt, "heir")
}

func TestTheGuardWaitsForAnyOrAll(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec(
		"SELECT pg_create_physical_replication_slot('direct', true), pg_create_logical_replication_slot('s', 'pgoutput')")
	relay := w.Relay(publisher, "--failover-wait-for", "direct,relayed,missing", "--failover-wait-for-any", "2")
	relay.Run("slot", "create", "relayed")
	start := segment.Floor(publisher.Flushed())
	standbys := map[string]*harness.Client{
		"direct":  w.Connect(publisher).Start("SLOT direct PHYSICAL %s", start),
		"relayed": w.Connect(relay).Start("SLOT relayed PHYSICAL %s", start),
	}
	flush := func(slot string, lsn protocol.LSN) {
		standbys[slot].Report(protocol.StandbyStatus{Write: lsn, Flush: lsn, Apply: lsn}, protocol.Horizon{})
	}
	client := w.ConnectLogical(relay).StartChanges("s", 0)
	publisher.Insert(1)
	relay.AwaitFed(publisher.Insert(1))
	queue := relay.Queue("s")
	// expect shows what has passed once the guard stands at a position.
	expect := func(safe, reached protocol.LSN, kinds string) {
		t.Helper()
		relay.Await(fmt.Sprint("the guard is at ", safe), func(s admin.Status) bool { return s.Guard.SafeLSN == safe })
		client.ReadTo(reached).Report(protocol.StandbyStatus{}, protocol.Horizon{})
		equal(t, "changes", kindsSent(client), kinds)
		equal(t, "keepalive", client.Reached(), reached)
		publisher.Expect(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn <= '%s'", reached)), "t")
	}
	flush("direct", queue[1].EndLSN)
	flush("relayed", queue[0].EndLSN-1) // It has only a part of the commit record.
	expect(queue[0].EndLSN-1, queue[0].CommitLSN, "")
	flush("relayed", queue[0].EndLSN)
	expect(queue[0].EndLSN, queue[0].EndLSN, "BRIC")
	contains(t, relay.Status().Guard.Problem, `"missing"`)

	// The primary does not wait for the guard to shut down.
	standbys["direct"].Close()
	publisher.Stop()
	flush("relayed", queue[1].EndLSN)
	client.ReadTo(queue[1].EndLSN)
	equal(t, "changes", kindsSent(client), "BRICBIC")
}

func TestSynchronizedStandbySlotsGuardFeedsToo(t *testing.T) {
	if site.Version < 17 {
		t.Skip("this version has no synchronized_standby_slots")
	}
	w := newWorld(t)
	publisher := w.Publisher("synchronized_standby_slots = 'walrelay'")
	relay := w.Relay(publisher)
	standby, subscriber := w.Standby(relay, "standby"), w.Subscriber(relay, "s")
	relay.AwaitSlot("s", "taken over", owned)
	standby.Detach()
	end := publisher.Insert(1)
	relay.AwaitDurable(end)
	publisher.Await("SELECT wait_event FROM pg_stat_activity WHERE application_name = 'walrelay_f1'",
		"WaitForStandbyConfirmation")
	subscriber.Expect(rowCount, "0")
	standby.Follow(relay)
	subscriber.Await(rowCount, "1")
}

func TestAChangeOfPublicationsWaitsForTheGuard(t *testing.T) {
	h, heir := clonedPair(newWorld(t), "--failover-wait-for", "heir")
	h.insert(1)
	h.subscriber.Await(rowIDs, "1")
	heir.Detach()
	h.insert(2)
	h.commit("CREATE PUBLICATION q FOR TABLE t") // A feed of it cannot begin before the row that the guard holds back.
	h.subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION q WITH (refresh = false)")
	h.relay.AwaitLog("a logical slot waits for the failover guard")
	h.publisher.Kill()
	heir.Promote()
	heir.Exec("CREATE PUBLICATION q FOR TABLE t; COMMIT; INSERT INTO t VALUES (3)")
	h.subscriber.Await(rowIDs, "1,3")
}
