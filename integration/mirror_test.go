package integration

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const waitForMirror = "--mirror-wait-for=second"

// subscribeToBoth starts a subscriber that lists a relay and its mirror.
func subscribeToBoth(w *harness.World, name string, relays ...harness.Endpoint) *harness.Server {
	s := w.Primary()
	s.CreateSubscription(name, harness.Hosts(relays...)+" dbname=postgres", "p", quickFlush)
	s.AwaitCopied()
	return s
}

func TestLosingTheFirstRelayUnderLoadLosesNothing(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	first := w.Relay(publisher, waitForMirror)
	first.AwaitDurable(publisher.WriteSegments(2))
	standby := w.Standby(first, "standby", "hot_standby_feedback = on")
	standby.Stop()
	publisher.WriteSegments(2)
	mirror := w.Mirror(first, "second")
	live, delayed := subscribeToBoth(w, "live", mirror, first), subscribeToBoth(w, "delayed", first, mirror)
	first.AwaitSlot("delayed", "taken over", owned)
	first.Run("slot", "set", "delayed", "--delay", "1h")
	h := hub{World: w, publisher: publisher, relay: first}
	x := h.insert(-1, -2)
	release := first.Queue("delayed")[1].ReleaseTime

	// Until it is promoted, the mirror serves nothing and changes nothing.
	_, err := w.TryConnect(mirror)
	contains(t, fmt.Sprint(err), "57P03", "is a mirror")
	contains(t, mirror.Refused("slot", "drop", "live"), "is a mirror")
	contains(t, mirror.Refused("mirror", "promote"), "still running")
	contains(t, mirror.Run("status"), "mirrored", "it can be promoted")
	mirror.Crash()

	stopLoad := publisher.Load()
	live.Await(fmt.Sprintf("SELECT count(*) > %s + 100 FROM t", publisher.Exec(rowCount)), "t")
	publisher.RemoveWAL() // So the spools have the only copies.
	first.Await("has its mirror", func(s admin.Status) bool { return s.Mirror.Connected })
	equal(t, "warnings", first.Try("queue", "skip", "delayed", "--xid", x[0]).Stderr, "")
	first.Kill()
	w.Must(os.RemoveAll(first.Dir))
	contains(t, mirror.Run("mirror", "promote"), "serves as the relay walrelay")
	live.Await(fmt.Sprintf("SELECT count(*) > %s + 100 FROM t", publisher.Exec(rowCount)), "t")
	mirror.Crash()
	stopLoad()
	publisher.Await("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0")

	live.AwaitEqual(publisher)
	standby.Configure(fmt.Sprintf("primary_conninfo = '%s'", harness.Hosts(first, mirror)))
	standby.Start()
	standby.AwaitEqual(publisher)
	releaseOnMirror := mirror.Queue("delayed", "--limit", "2")[1].ReleaseTime
	equal(t, "release", releaseOnMirror.Sub(release).Abs() < time.Millisecond, true)
	mirror.Run("slot", "set", "delayed", "--delay", "0")
	publisher.Exec("DELETE FROM t WHERE id = -1")
	delayed.AwaitEqual(publisher)
	contains(t, delayed.Exec("SELECT count(*) FROM t WHERE id < 0"), "1")
	equal(t, "actions", actionsOf(harness.Decode[[]admin.AuditEntry](mirror, "audit")), "set skip promote set")
	publisher.Expect(slotNames, "walrelay,walrelay_f1,walrelay_g1")
	publisher.Await("SELECT application_name FROM pg_stat_replication WHERE state = 'streaming' ORDER BY 1",
		"walrelay\nwalrelay_f1")

	// The former first relay comes back as a mirror of the promoted one.
	first.Flags = []string{"--name", "third", "--mirror-of", harness.Conninfo(mirror)}
	first.Start()
	status := first.Await("has caught up", func(s admin.Status) bool { return s.Mirror.Complete })
	equal(t, "generation", status.Mirror.Generation, 1)
	contains(t, status.Mirror.Problem, "does not name this one")
}

func TestAcknowledgementsWaitForTheMirror(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	first := w.Relay(publisher, waitForMirror)
	mirror := w.Mirror(first, "second")
	subscriber := w.Subscriber(first, "s")
	first.AwaitSlot("s", "taken over", owned)
	publisher.Exec("SELECT pg_create_logical_replication_slot('moved', 'pgoutput')")
	publisher.Configure("synchronous_standby_names = 'walrelay'")
	publisher.Await("SELECT sync_state FROM pg_stat_replication WHERE application_name = 'walrelay'", "sync")
	mirror.Signal(syscall.SIGSTOP)
	defer mirror.Signal(syscall.SIGCONT)
	before, committed, writer := publisher.Flushed(), make(chan error, 1), publisher.Session()
	go func() {
		_, err := writer.Try("SET synchronous_commit = remote_write; INSERT INTO t VALUES (1)")
		committed <- err
	}()
	subscriber.Await(rowIDs, "1")
	contains(t, first.Try("slot", "pause", "s").Stderr, "only this relay has the change")
	publisher.Expect("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'", "1")
	const notPast = "SELECT bool_and(coalesce(confirmed_flush_lsn, restart_lsn) <= '%s') FROM pg_replication_slots"
	publisher.Expect(fmt.Sprintf(notPast, before), "t")

	// A slot's original stays until the mirror knows of the takeover.
	w.ConnectLogical(first, likeASubscriber(first)).StartChanges("moved", 0)
	first.AwaitSlot("moved", "waits", func(s admin.Slot) bool { return strings.Contains(s.Note, "mirror") })
	mirror.Signal(syscall.SIGCONT)
	w.Must(<-committed)
	first.AwaitSlot("moved", "taken over", owned)

	// Nor does an absent mirror keep the primary from shutting down.
	mirror.Stop()
	publisher.Stop()
}

func TestAStandbyOnTheMirrorsSlotIsNoMirror(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	first := w.Relay(primary, waitForMirror)
	w.Mirror(first, "second").Stop()
	first.AwaitSlot("second", "is inactive", inactive)
	horizon := protocol.Horizon{Xmin: newXID(w, primary)}
	end := primary.Insert(1)
	first.AwaitDurable(end)
	standby := w.Connect(first).Start("SLOT second %s", end)

	// Each change of the xmin shows that the primary has what the relay reported before it.
	for _, horizon := range []protocol.Horizon{horizon, {}} {
		standby.Report(protocol.StandbyStatus{Write: end, Flush: end}, horizon)
		awaitHorizon(primary, horizon)
	}

	primary.Expect(relaySlot("restart_lsn < '%s'", end), "t")
}

func TestAMirrorSaysWhyItCannotCopyAFeed(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	first := w.Relay(publisher, waitForMirror, "--consumer-max-connections=3")
	mirror := w.Mirror(first, "second") // It takes two, and the consumer the last.
	publisher.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	consumer := w.ConnectLogical(first).StartChanges("s", 0)
	end := publisher.Insert(1)

	status := mirror.Await("has a problem", func(s admin.Status) bool { return s.Mirror.Problem != "" })

	contains(t, status.Mirror.Problem, "feed 1 is not being copied", "too many clients")
	w.Until("it is logged", func() bool { return strings.Contains(mirror.Log(), "not copying a feed") })
	consumer.Close()
	mirror.Await("has the feed", func(s admin.Status) bool {
		return s.Mirror.Problem == "" && s.Feeds[0].EndLSN >= end
	})
}

func TestAReplacedRelayRefusesToServe(t *testing.T) {
	for _, how := range []string{"by_the_upstream", "by_its_successor", "while_running"} {
		t.Run(how, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher("wal_sender_timeout = 0")
			physical := fmt.Sprint("--upstream-physical=", how != "by_its_successor")
			first := w.NewRelay(publisher, waitForMirror, physical)
			first.Start()
			link := w.Link(first)
			mirror := w.NewRelay(publisher, "--name", "second", "--mirror-of", harness.Conninfo(link), physical)
			mirror.Start()
			mirror.Await("has caught up", func(s admin.Status) bool { return s.Mirror.Complete })
			subscriber := subscribeToBoth(w, "s", first, mirror)
			first.AwaitSlot("s", "taken over", owned)
			mirror.Await("has the feed", func(s admin.Status) bool { return s.Mirror.Complete && len(s.Feeds) == 1 })
			if how != "while_running" {
				first.Kill()
			}
			link.Switch(w.Vacant())
			mirror.Run("mirror", "promote")
			publisher.Insert(1)
			subscriber.AwaitEqual(publisher)

			switch how {
			case "by_the_upstream":
				first.Launch()
			case "by_its_successor":
				publisher.Stop()
				first.Start()
				_, err := w.TryConnect(first, "replication=database dbname=postgres")
				contains(t, fmt.Sprint(err), "cannot tell yet")
				link.Switch(first)
			}
			equal(t, "exit status", first.Wait(), 1)
			contains(t, first.Log(), "was replaced by its mirror")
			first.Flags = []string{physical}
			first.Launch()
			equal(t, "exit status of another start", first.Wait(), 1)
		})
	}
}

func TestAMirrorFollowsAFork(t *testing.T) {
	w := newWorld(t)
	h, heir := clonedPair(w)
	mirror := w.Mirror(h.relay, "second")
	h.subscriber.Disable("s")
	h.insert(1)
	heir.Await(rowIDs, "1")
	heir.Detach()
	h.insert(2)
	mirror.AwaitFed(h.publisher.Flushed())
	h.publisher.Kill()
	heir.Promote()
	heir.Exec("INSERT INTO t SELECT generate_series(3, 100)")
	end := heir.Flushed()
	mirror.Await("has all", func(s admin.Status) bool {
		return len(s.Feeds) == 2 && s.Feeds[0].EndLSN >= end && s.Feeds[1].EndLSN > s.Feeds[1].StartLSN &&
			s.Spool.EndLSN >= end
	})
	h.relay.Stop()

	// Its copy is kept from a relay that only has the name of the first.
	heir.Stop()
	other := w.NewRelay(w.Primary())
	other.Endpoint = h.relay.Endpoint
	other.Start()
	mirror.Await("is refused", func(s admin.Status) bool {
		return strings.Contains(s.Mirror.Problem, "from another relay")
	})
	mirror.Run("mirror", "promote", "--force")
	h.subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'; ALTER SUBSCRIPTION s ENABLE",
		harness.DatabaseConninfo(mirror)))
	h.subscriber.Await("SELECT count(*), count(*) FILTER (WHERE id = 2) FROM t", "99|0")
	equal(t, "what was set aside", len(mirror.Queue("walrelay_f2")), 1)
	contains(t, mirror.Run("audit"), "by force")
	equal(t, "the other relay runs", other.Running(), true)
}

// TestAMirrorThatIsPromotedInTheMiddleOfItsWork keeps the mirror from copying feeds while the catalog reaches it.
func TestAMirrorThatIsPromotedInTheMiddleOfItsWork(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	table := "CREATE TABLE u (id int)"
	publisher.Exec(table + "; CREATE PUBLICATION q FOR TABLE u")
	first := w.Relay(publisher, waitForMirror)
	link := w.Link(first)
	mirror := w.NewRelay(publisher, "--name", "second", "--mirror-of", harness.Conninfo(link))
	mirror.Start()
	mirror.Await("has caught up", func(s admin.Status) bool { return s.Mirror.Complete })
	subscriber := subscribeToBoth(w, "s", first, mirror)
	subscriber.Exec(table)
	first.AwaitSlot("s", "taken over", owned)
	first.Run("slot", "pause", "s")
	mirror.Stop()
	first.AwaitFed(publisher.Insert(1))
	link.Intercept(`"feed":{"id":1,`, false, func() {})
	mirror.Start()

	// The slot still has to read the old feed, whose end the mirror lacks. And the upstream has no room for a fence.
	subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION p, q WITH (copy_data = false)")
	mirror.Await("knows of the change", func(s admin.Status) bool {
		return len(s.Slots) == 1 && s.Slots[0].Feed == "walrelay_f2"
	})
	publisher.Exec("SELECT pg_create_physical_replication_slot('filler' || i) FROM generate_series(1, 17) i")
	first.Kill()
	contains(t, mirror.Try("mirror", "promote").Stderr, "keep it from running")
	publisher.Exec("SELECT pg_drop_replication_slot('filler1')")
	mirror.Await("has left its fence", func(s admin.Status) bool { return s.Mirror.Problem == "" })
	mirror.Run("slot", "resume", "s")
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
}
