package integration

import (
	"fmt"
	"html"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// watched is a relay with its HTTP listener.
type watched struct {
	*harness.Relay
	t   *testing.T
	w   *harness.World
	web harness.Monitor
}

func watch(t *testing.T, w *harness.World, upstream harness.Endpoint, flags ...string) watched {
	web := w.Monitor()
	return watched{w.Relay(upstream, append(flags, web.Flag())...), t, w, web}
}

func indexOfProblem(s admin.Status, kind admin.ProblemKind, subject string) int {
	return slices.IndexFunc(s.Problems, func(p admin.Problem) bool { return p.Kind == kind && p.Subject == subject })
}

// logged returns the log's lines with a message about a problem.
func (r watched) logged(message string, kind admin.ProblemKind, subject string) (lines []string) {
	for line := range strings.Lines(r.Log()) {
		if strings.Contains(line, fmt.Sprintf("%s\t{\"kind\": %q, \"subject\": %q", message, kind, subject)) {
			lines = append(lines, line)
		}
	}
	return lines
}

// awaitProblem waits for a problem whose cause has some text, and expects every place to show it in the same words.
func (r watched) awaitProblem(kind admin.ProblemKind, subject, cause string) (p admin.Problem) {
	r.t.Helper()
	r.Await(fmt.Sprintf("%s of %s", kind, subject), func(s admin.Status) bool {
		if i := indexOfProblem(s, kind, subject); i >= 0 {
			p = s.Problems[i]
		}
		return strings.Contains(p.Cause, cause) && p.Remedy != ""
	})
	contains(r.t, r.Run("status"), p.Cause, p.Remedy, string(kind))
	check := r.Try("check")
	contains(r.t, check.Stdout, p.Cause, p.Remedy)
	if p.Level == admin.Failure {
		equal(r.t, "the exit status of check", check.Status, 1)
	}
	r.w.Until("the page has "+p.Cause, func() bool {
		page := html.UnescapeString(r.web.Await("/", http.StatusOK, string(kind)))
		return strings.Contains(page, p.Cause) && strings.Contains(page, p.Remedy)
	})
	const series = "walrelay_problem{cause=%q,kind=%q,level=%q,remedy=%q,subject=%q} 1"
	r.web.Await("/metrics", http.StatusOK, fmt.Sprintf(series, p.Cause, kind, p.Level, p.Remedy, subject))
	contains(r.t, r.Log(), strconv.Quote(p.Cause), strconv.Quote(p.Remedy))
	equal(r.t, "beginnings in the log", len(r.logged("a problem began", kind, subject)), 1)
	return p
}

// awaitEnd waits until the log has a problem's end. It asks for no status meanwhile, so the relay must notice by
// itself.
func (r watched) awaitEnd(kind admin.ProblemKind, subject string) {
	r.t.Helper()
	r.w.Until(fmt.Sprintf("the end of %s of %s", kind, subject), func() bool {
		return len(r.logged("a problem ended", kind, subject)) == 1
	})
	equal(r.t, "its place in the list", indexOfProblem(r.Status(), kind, subject), -1)
}

func TestAStaleVerifierAndExposedPasswordsAreProblems(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Exec("CREATE ROLE app LOGIN REPLICATION PASSWORD 'old'")
	users, passfile := w.File("users", verifier(primary, "app")), w.File("pgpass", "*:*:*:other:secret\n")
	config := w.File("walrelay.toml", "[upstream]\nconninfo = 'host=127.0.0.1 password=overruled'\n")
	web := w.Monitor()
	relay := watched{w.NewRelay(primary, "--auth-users-file", users, "--config", config, web.Flag()), t, w, web}
	relay.Conninfo += " passfile=" + passfile
	relay.Start()
	equal(t, "problems at first", len(relay.AwaitState("streaming").Problems), 0)
	contains(t, relay.Run("status"), "no problems")

	primary.Exec("ALTER ROLE app PASSWORD 'new'")
	equal(t, "the login", loginResult(w, relay, "user=app password=old"), "28P01")
	relay.awaitProblem(admin.KindStaleVerifier, "role app", "auth.users_file")
	for _, path := range []string{users, passfile, config} {
		w.Must(os.Chmod(path, 0o644))
		relay.awaitProblem(admin.KindPasswordsExposed, "file "+path, "0644")
	}
	contains(t, checked(t, w, w.Path("unused"), "--upstream", relay.Conninfo), "lets every user read it")
	lacks(t, relay.Log(), "SCRAM-SHA-256$", "secret", "overruled")

	overwrite(w, users, verifier(primary, "app"))
	w.Must(os.Chmod(users, 0o640))
	equal(t, "the reload is taken", relay.Reload(), true)
	relay.awaitEnd(admin.KindStaleVerifier, "role app")
	relay.awaitEnd(admin.KindPasswordsExposed, "file "+users)

	// What check finds in the set-up is in the same list.
	relay.awaitProblem(admin.SetupKind(admin.TopicKeepSize), harness.Address(primary), "unlimited")
}

func TestAStaleVerifierEndsOnceThePasswordIsAcceptedThoughTheRoleIsRefused(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Exec("CREATE ROLE app LOGIN PASSWORD 'right' VALID UNTIL '2000-01-01'")
	relay := watch(t, w, primary, "--auth-users-file", w.File("users", verifier(primary, "app")))
	equal(t, "the login", loginResult(w, relay, "user=app password=right"), "28P01")
	relay.awaitProblem(admin.KindStaleVerifier, "role app", "auth.users_file")

	primary.Exec("ALTER ROLE app VALID UNTIL 'infinity'")

	equal(t, "the login", loginResult(w, relay, "user=app password=right"), "42501")
	relay.awaitEnd(admin.KindStaleVerifier, "role app")
}

func TestConsumersThatAskForAMissingSlotAreAProblem(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := watch(t, w, publisher)
	for range 3 {
		equal(t, "a physical stream", w.Connect(relay, "application_name=<b>standby").
			Run("START_REPLICATION SLOT typo %s", publisher.Flushed()), "ERROR 42704; ready")
		equal(t, "a logical stream", w.ConnectLogical(relay).
			Run("START_REPLICATION SLOT gone LOGICAL 0/0 (proto_version '1', publication_names 'p')"), "ERROR 42704; ready")
	}

	contains(t, relay.awaitProblem(admin.KindSlotMissing, "slot typo", "does not exist").Detail, "<b>standby")
	relay.awaitProblem(admin.KindSlotMissing, "slot gone", "does not exist")
	lacks(t, relay.web.Await("/", http.StatusOK, "&lt;b&gt;standby"), "<b>standby")
	equal(t, "slots", len(relay.Status().Slots), 0)

	relay.Run("slot", "create", "typo")
	relay.awaitEnd(admin.KindSlotMissing, "slot typo")
}

func TestAnInvalidatedSlotAndLostRetentionAreProblems(t *testing.T) {
	w := newWorld(t)
	primary := w.PrimaryWithSegments(16)
	relay := watch(t, w, primary, "--spool-max-size", "64MB", "--spool-when-full", "evict", "--spool-retain", "1d")
	relay.Run("slot", "create", "laggard")
	relay.AwaitDurable(primary.Insert(1))
	first := relay.Status().Spool

	relay.AwaitDurable(primary.WriteNoise(96))

	relay.awaitProblem(admin.KindSlotLost, "slot laggard", "invalidated")
	relay.awaitProblem(admin.KindRetainGivenUp, "spool", "spool.retain = 1d")
	equal(t, "the oldest time has moved on", relay.Status().Spool.StartTime.After(first.StartTime), true)
	equal(t, "it was known", first.StartTime.IsZero(), false)
	contains(t, relay.Run("status"), "recoverable from")

	relay.Run("slot", "drop", "laggard")
	relay.awaitEnd(admin.KindSlotLost, "slot laggard")
}

// lists returns the condition that a status has a problem of a kind.
func lists(kind admin.ProblemKind) func(admin.Status) bool {
	return func(s admin.Status) bool {
		return slices.ContainsFunc(s.Problems, func(p admin.Problem) bool { return p.Kind == kind })
	}
}

// TestTheRelayKeepsItsSlotsOnItsOtherHosts has no [[standby]], and a standby with PostgreSQL's default settings.
func TestTheRelayKeepsItsSlotsOnItsOtherHosts(t *testing.T) {
	w := newWorld(t)
	publisher, web := w.Publisher(), w.Monitor()
	publisher.Exec("CREATE DATABASE other")
	publisher.In("other").Exec("CREATE PUBLICATION p")
	heir := w.Standby(publisher, "heir")
	relay := watched{w.NewRelay(publisher, web.Flag(), "--failover-copy-slots", "false"), t, w, web}
	relay.Conninfo = harness.Hosts(publisher, heir)
	relay.Start()
	relay.AwaitState("streaming")
	publisher.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	subscriber := w.Subscriber(relay, "s", quickFlush, onExistingSlot)
	relay.awaitProblem(admin.KindFeedNotCopied, "slot walrelay_f1 on "+harness.Address(heir), "nothing copies")
	heir.Expect(slotNames, "")

	relay.Stop()
	relay.Flags = []string{web.Flag()}
	relay.Start()
	relay.AwaitState("streaming")
	publisher.In("other").Exec("SELECT pg_create_logical_replication_slot('brief', 'pgoutput')")
	relay.Run("slot", "adopt", "brief")
	const permanent = slotNames + " WHERE NOT temporary"
	if site.Version < 16 { // The standby cannot create the feeds' slots, and gets them as Patroni's do.
		heir.Await(permanent, "walrelay")
		relay.Await("says so", lists(admin.KindFeedNotCopied))
		heir.Stop()
		w.Must(os.RemoveAll(heir.Dir))
		publisher.CloneInto(heir)
		heir.Rejoin(publisher, "heir")
		heir.Exec("SELECT pg_drop_replication_slot('heir')")
	} else {
		relay.Await("warns of the standby's settings", lists(admin.KindStandbyNotReady))
		relay.Run("slot", "set", "brief", "--delay", "1h") // It has no consumer, so the margin would keep its feed's slot.
	}
	heir.Await(permanent, "walrelay,walrelay_f1,walrelay_f2")
	heir.Configure("hot_standby_feedback = on")
	if site.Version >= 16 {
		publisher.Await(harness.SlotQuery("heir", "catalog_xmin IS NOT NULL"), "t")
	}
	follows := func(standby, primary *harness.Server) {
		t.Helper()
		written := primary.Insert(1)
		subscriber.AwaitEqual(primary)
		standby.Await(harness.SlotQuery("walrelay", fmt.Sprintf("restart_lsn >= '%s'", written)), "t")
		standby.Await(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn >= '%s'", written)), "t")
	}
	follows(heir, publisher)

	// A feed ends while the standby is away, and that is promoted before the relay sees it again.
	heir.Stop()
	relay.Run("slot", "drop", "brief", "--purge")
	publisher.Await(slotNames, "heir,walrelay,walrelay_f1")
	relay.Stop()
	heir.Start()
	heir.AwaitStreaming(publisher)
	publisher.Stop()
	heir.Promote()
	relay.Start()
	heir.Await(permanent, "walrelay,walrelay_f1")

	// The former primary's slots follow the new one's, and go with their feeds.
	heir.Exec("SELECT pg_create_physical_replication_slot('former', true)")
	publisher.Rejoin(heir, "former", "hot_standby_feedback = on")
	follows(publisher, heir)
	subscriber.Exec("DROP SUBSCRIPTION s")
	relay.Run("feed", "drop", "walrelay_f1")
	publisher.Await(permanent, "heir,walrelay")
	relay.Follow(heir)
	relay.AwaitLog("no longer listed has copies")
}

func TestAStarvedSlotLagsFromThePrimarysPosition(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "s")
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
	relay.AwaitSlot("s", "has no lag", func(s admin.Slot) bool { return owned(s) && s.LagBytes == 0 })

	publisher.SetRules("host replication all 127.0.0.1/32 scram-sha-256\n")
	publisher.Exec(harness.SlotQuery("walrelay_f1", "pg_terminate_backend(active_pid, 10000)"))
	end := publisher.WriteSegments(3)

	status := relay.Await("the feed is down", func(s admin.Status) bool {
		return s.Spool.EndLSN >= end && indexOfProblem(s, admin.KindFeedDown, "feed walrelay_f1") >= 0
	})
	slot := status.Slots[0]
	if slot.LagBytes < end.Since(slot.FlushLSN) || slot.LagBytes < 2<<20 || slot.Lag == 0 {
		t.Errorf("the primary is at %s, and the slot is %+v", end, slot)
	}
}

func TestAPhysicalSlotAtAFullSpoolLagsFromThePrimarysPosition(t *testing.T) {
	w := newWorld(t)
	primary := w.PrimaryWithSegments(16)
	relay, from := fullRelay(w, primary, "wait")
	primary.WriteNoise(96)
	relay.AwaitState("paused")
	end := primary.WriteSegments(1)

	status := relay.Await("the lag", func(s admin.Status) bool { return s.Slots[0].LagBytes >= end.Since(from) })

	equal(t, "the spool is short of the primary", status.Spool.EndLSN < end, true)
	equal(t, "the first problem", status.Problems[0].Kind, admin.KindSpoolFull)
	relay.Await("says what that costs", func(s admin.Status) bool {
		i := indexOfProblem(s, admin.KindCannotPark, "slot laggard")
		return i >= 0 && strings.HasSuffix(s.Problems[i].Cause, "has filled the spool: all replication slots are in use")
	})
}

// staysFor returns a condition for a slot that is tunnelled for a reason.
func staysFor(reason string, active bool) func(admin.Slot) bool {
	return func(s admin.Slot) bool {
		return s.State == admin.Tunnelled && s.Active == active && s.OnUpstream.Reason == reason
	}
}

// rulesWithout lets every role in everywhere, except the relay's role into one database.
func rulesWithout(database string) string {
	return fmt.Sprintf("host %s %s 127.0.0.1/32 reject\n", database, harness.Role) + allRules
}

const allRules = "host replication all 127.0.0.1/32 scram-sha-256\nhost all all 127.0.0.1/32 scram-sha-256\n"

func TestSlotsThatTheRelaysRoleCannotReachAreNamedAndThenTakenOver(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE ROLE app LOGIN REPLICATION PASSWORD 'pw' IN ROLE pg_read_all_data")
	publisher.SetRules(rulesWithout("postgres"))
	relay := watch(t, w, publisher, "--auth-users-file", w.File("users", verifier(publisher, "app")))
	const asApp = "user=app password=pw"
	subscriber := w.Primary()
	subscriber.Exec(fmt.Sprintf("CREATE SUBSCRIPTION live CONNECTION '%s %s' PUBLICATION p",
		harness.DatabaseConninfo(relay), asApp))
	subscriber.AwaitCopied()
	for _, name := range []protocol.SlotName{"idle", "left"} {
		logicalSlot(publisher, string(name))
		w.ConnectLogical(relay, asApp).StartChanges(string(name), 0).Close()
		relay.AwaitSlot(name, "listed while idle", staysFor("no_login", false))
	}
	end := publisher.Insert(3)
	publisher.Exec(fmt.Sprintf("SELECT pg_replication_slot_advance('left', '%s')", end))
	relay.Crash()

	relay.AwaitSlot("live", "tunnelled", staysFor("no_login", true))
	relay.AwaitSlot("idle", "still listed", staysFor("no_login", false))
	relay.w.Until("the problem is logged", func() bool { return strings.Contains(relay.Log(), `"subject": "slot idle"`) })
	problems := relay.Status().Problems
	contains(t, problems[indexOfProblem(relay.Status(), admin.KindSlotOnUpstream, "slot live")].Cause, "pg_hba.conf")
	contains(t, relay.Run("slot", "list"), "idle: it stays on the upstream, because the relay's role cannot log in")

	publisher.SetRules(allRules)

	relay.AwaitSlot("live", "taken over", owned)
	relay.AwaitSlot("idle", "taken over", owned)
	relay.AwaitSlot("left", "left to its consumer", staysFor("direct", false))
	publisher.Expect("SELECT string_agg(slot_name, ',') FROM pg_replication_slots WHERE slot_name !~ '^walrelay'", "left")
	backlog := w.ConnectLogical(relay, asApp).StartChanges("idle", 0).ReadTo(end)
	equal(t, "the idle slot's backlog", backlog.Kinds(), "BRIIIC")
	publisher.Insert(10)
	subscriber.AwaitEqual(publisher)
	lacks(t, subscriber.Log(), "duplicate key")
	relay.awaitEnd(admin.KindSlotOnUpstream, "slot live")
}

func TestATunnelledSlotIsTakenOverOnceThePrimaryHasASlotFree(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 3")
	publisher.Exec("SELECT pg_create_physical_replication_slot('other')")
	relay := watch(t, w, publisher)
	subscriber := w.Subscriber(relay, "s", "copy_data = false")
	relay.awaitProblem(admin.KindSlotOnUpstream, "slot s", "all replication slots are in use")
	publisher.Insert(10)

	publisher.Exec("SELECT pg_drop_replication_slot('other')")

	relay.AwaitSlot("s", "taken over", owned)
	publisher.Insert(10)
	subscriber.AwaitEqual(publisher)
	equal(t, "streams that were ended", strings.Count(relay.Log(), "ending a tunnelled stream"), 1)
}

func TestIdleSlotsOnThePrimaryAreListedWithWhatTheyHold(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := watch(t, w, publisher)
	publisher.Exec("SELECT pg_create_logical_replication_slot('decoder', 'test_decoding')")
	stream := w.ConnectLogical(relay).Start(`SLOT decoder LOGICAL 0/0 ("stream-changes" '1')`)
	relay.AwaitSlot("decoder", "streaming", staysFor("options", true))
	equal(t, "problems while it streams", len(relay.Status().Problems), 0)
	stream.Close()
	w.ConnectLogical(relay).Run("CREATE_REPLICATION_SLOT fresh LOGICAL pgoutput")
	publisher.WriteSegments(12)

	for name, cause := range map[protocol.SlotName]string{"decoder": "stream-changes", "fresh": "has not streamed"} {
		slot := relay.AwaitSlot(name, "holds WAL", func(s admin.Slot) bool { return s.OnUpstream.HeldBytes >= 11<<20 })
		equal(t, "restart_lsn", slot.OnUpstream.RestartLSN, publisher.LSN(harness.SlotQuery(string(name), "restart_lsn")))
		contains(t, relay.awaitProblem(admin.KindSlotOnUpstream, "slot "+string(name), cause).Detail, " MB of WAL")
	}
	equal(t, "the holder", relay.Status().Oldest.UpstreamLSNHolder, "decoder")
	relay.web.Await("/", http.StatusOK, "WAL on the upstream")
	relay.web.Await("/metrics", http.StatusOK, `walrelay_slot_upstream_held_bytes{reason="options",slot="decoder"}`)

	publisher.Exec("SELECT pg_drop_replication_slot('decoder')")
	relay.Await("it is gone", func(s admin.Status) bool { return len(s.Slots) == 1 })
}

func TestSlotsMoveDownACascadeOnceTheirReasonsAreGone(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	upper := w.Relay(publisher, "--upstream-margin", "0")
	lower := w.Relay(upper, "--name", "leaf")
	takenOver(w, publisher, upper, "gated")
	takenOver(w, publisher, upper, "inexact")
	upper.Run("slot", "set", "gated", "--delay", "1ms")
	logicalSlot(publisher, "early")
	stream(w, lower, "early", "late").Close()
	stream(w, lower, "gated", "p").Close()
	publisher.Insert(2)
	beyondTheMargin(publisher)
	consumer := stream(w, lower, "inexact", "p", "binary 'true'")
	lower.AwaitSlot("early", "listed", staysFor("no_publication", false))
	lower.AwaitSlot("gated", "listed", staysFor("unusable", false))
	lower.AwaitSlot("inexact", "listed", staysFor("inexact", true))
	equal(t, "reasons in the log", strings.Count(lower.Log(), "a slot stays on the upstream"), 3)

	publisher.Exec("CREATE PUBLICATION late")
	upper.Run("slot", "set", "gated", "--delay", "0")
	end := publisher.Insert(1)
	consumer.ReadTo(end).Report(protocol.StandbyStatus{Flush: end}, protocol.Horizon{})

	contains(t, consumer.Next(), "57P01")
	stream(w, lower, "inexact", "p", "binary 'true'")
	lower.AwaitSlot("inexact", "taken over", owned)
	lower.AwaitSlot("gated", "taken over", owned)
	lower.AwaitSlot("early", "on a feed", func(s admin.Slot) bool { return s.Feed != "" })
	equal(t, "rows in the backlog", len(rowsOf(stream(w, lower, "gated", "p").ReadTo(end))), 3)
}
