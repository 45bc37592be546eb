package integration

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const ledgerRows = "SELECT count(*) FROM pg_db_role_setting"

func held(s admin.Slot) bool { return s.State == admin.Held }

// recoverySteps returns the commands that docs/relay-gone.md gives for a relay with neither a mirror nor an archive, by
// their names. replace changes their words into the scenario's.
func recoverySteps(w *harness.World, replace ...string) map[string][]string {
	manual, err := os.ReadFile("../docs/relay-gone.md")
	w.Must(err)
	_, section, _ := strings.Cut(string(manual), "## With neither")
	steps := map[string][]string{}
	for line := range strings.Lines(strings.Split(section, "```")[1]) {
		command, is := strings.CutPrefix(strings.NewReplacer(replace...).Replace(line), "walrelay ")
		if !is {
			continue
		}
		words := regexp.MustCompile(`'[^']*'|\S+`).FindAllString(command, -1)
		for _, word := range words {
			steps[words[0]] = append(steps[words[0]], strings.Trim(word, "'"))
		}
	}
	return steps
}

// awaitConfirmed waits until some slots' consumers have confirmed the primary's present.
func awaitConfirmed(relay *harness.Relay, primary *harness.Server, names ...protocol.SlotName) {
	end := primary.Flushed()
	for _, name := range names {
		relay.AwaitSlot(name, "has confirmed the present", func(s admin.Slot) bool { return owned(s) && s.FlushLSN >= end })
	}
}

// TestARelayWithNeitherMirrorNorArchiveIsRecovered follows docs/relay-gone.md. Each subscription has a table of its own
// name, but for s, which has t and is two-phase where the version allows.
func TestARelayWithNeitherMirrorNorArchiveIsRecovered(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher(mayPrepare, "max_replication_slots = 20", "max_wal_senders = 20", "wal_keep_size = 64MB")
	subscriber := w.Primary(mayPrepare, "max_logical_replication_workers = 12", "max_worker_processes = 16")
	withoutRule := fmt.Sprintf("upstream.conninfo = '%s'\n", harness.Conninfo(publisher))
	settings := w.File("walrelay.toml", withoutRule+"[[slot]]\nname = 'lag*'\nhold = [{ op = 'truncate' }]")
	steps := recoverySteps(w, "walrelay.toml", settings, "host=replica dbname=shop user=postgres",
		fmt.Sprintf("host=127.0.0.1 port=%d dbname=postgres user=%s", subscriber.Port(), harness.Superuser))
	relay := w.NewRelay(publisher, steps["run"][1:]...)
	relay.Conninfo = ""
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "standby")
	standby := w.Reserve()
	standby.Rebuild(relay, "standby", "hot_standby_feedback = on")
	tables := []string{"quiet", "lagging", "steered", "reporting"}
	write := func(id int, tables ...string) {
		for _, table := range tables {
			publisher.Exec(fmt.Sprintf("INSERT INTO %s VALUES (%d)", table, id))
		}
	}
	for _, name := range tables {
		create := fmt.Sprintf("CREATE TABLE %s (id int PRIMARY KEY)", name)
		publisher.Exec(create)
		publisher.Exec(fmt.Sprintf("CREATE PUBLICATION %s FOR TABLE %[1]s; GRANT SELECT ON %[1]s TO PUBLIC", name))
		subscriber.Exec(create)
		subscriber.Subscribe(relay, name, name, quickFlush, "copy_data = false")
	}
	twoPhase := site.Version >= 15
	subscriber.Subscribe(relay, "s", "p", "copy_data = false",
		map[bool]string{true: "two_phase = true", false: quickFlush}[twoPhase])
	write(1, tables[1:]...)
	subscriber.AwaitSame(publisher, tables...)
	relay.AwaitSlot("s", "streams", func(s admin.Slot) bool { return owned(s) && s.Active && s.TwoPhase == twoPhase })
	relay.AwaitFeeds(map[bool]int{true: 2, false: 1}[twoPhase])

	t.Log("Only the relay has what the delayed subscriber lacks. The quiet one has never had a change.")
	relay.Run("slot", "set", "reporting", "--delay", "1h")
	write(2, "reporting")
	delayed := publisher.Insert(1)
	prepare(publisher, "pending", oneRow)
	write(2, "steered")
	publisher.Await(fmt.Sprintf("SELECT bool_and(confirmed_flush_lsn >= '%s') FROM pg_replication_slots", delayed), "t")
	subscriber.AwaitSame(publisher, "steered")
	awaitConfirmed(relay, publisher, "quiet", "lagging", "steered", "s")

	t.Log("Within the margin, one subscriber is away, one has a skip ahead, and the standby lacks acknowledged WAL.")
	subscriber.Disable("lagging")
	subscriber.Disable("steered")
	standby.Stop()
	write(3, "lagging", "steered")
	mistake := publisher.Commit("DELETE FROM steered")
	acknowledged := publisher.WriteSegments(3)
	relay.AwaitFed(acknowledged)
	relay.Run("queue", "skip", "steered", "--xid", mistake)
	publisher.Await(relaySlot("restart_lsn >= '%s' AND xmin IS NOT NULL", acknowledged), "t")
	xmin := publisher.Exec(relaySlot("xmin"))
	subscriber.AwaitEqual(publisher)
	contains(t, relay.Refused(steps["recover"]...), "another relay running there")
	contains(t, w.NewRelay(publisher).Refused(steps["recover"]...), "may be alive", "pg_terminate_backend")

	relay.Kill()
	w.Must(os.WriteFile(settings, []byte(withoutRule), 0o600))
	lost := w.NewRelay(publisher)
	w.Must(os.Rename(relay.Dir, lost.Dir))
	contains(t, lost.Refused(steps["recover"]...), "has a relay's data")
	write(4, tables...)
	publisher.Exec("COMMIT PREPARED 'pending'")
	relay.Launch()
	equal(t, "the status of a start without a recovery", relay.Wait(), 1)
	contains(t, relay.Log(), "run walrelay recover")
	left := publisher.Exec(slotNames + " WHERE slot_type = 'logical'")
	equal(t, "the preview", relay.Recover("--dry-run"),
		"lagging goes_on, quiet goes_on, reporting depends, s goes_on, standby goes_on, steered goes_on")
	contains(t, relay.Run(steps["recover"]...), "it is paused", "walrelay resync")
	relay.Start()
	contains(t, relay.Run("status"), `slot lagging keeps the rule "lag*"`)

	t.Log("The leftovers go although two consumers are away, and those lose nothing.")
	publisher.Await(fmt.Sprintf("SELECT count(*) FROM pg_replication_slots WHERE slot_name = ANY ('{%s}')", left), "0")
	relay.AwaitDurable(publisher.Flushed())
	publisher.Expect(relaySlot("xmin"), xmin)
	publisher.Configure("wal_keep_size = 0")
	publisher.RemoveWAL()
	standby.Start()
	subscriber.Exec("ALTER SUBSCRIPTION lagging ENABLE; ALTER SUBSCRIPTION steered ENABLE")
	standby.AwaitEqual(publisher)
	subscriber.AwaitSame(publisher, "t", "quiet", "lagging")
	subscriber.Await(preparedCount, "0")
	relay.AwaitSlot("steered", "streams, paused", func(s admin.Slot) bool { return s.Active && s.Gate.State == "paused" })
	relay.Run("queue", "skip", "steered", "--xid", mistake)
	relay.Run("slot", "resume", "steered")
	subscriber.Await("SELECT string_agg(id::text, ',' ORDER BY id) FROM steered", "1,2,3,4")

	t.Log("The delayed subscriber is held until it is resynced, and keeps its delay.")
	relay.AwaitSlot("reporting", "is held", held)
	contains(t, relay.Run("status"), "only the lost relay had", "walrelay compare reporting", "walrelay resync reporting")
	subscriber.AwaitLog(`replication slot "reporting" is held`)
	subscriber.Expect("SELECT count(*) FROM reporting", "1")
	compared := relay.Try(steps["compare"]...)
	equal(t, "the comparison's status", compared.Status, 1)
	contains(t, compared.Stdout, "missing (id)=(2)", "missing (id)=(4)")
	relay.Run(steps["resync"]...)
	subscriber.AwaitSame(publisher, "reporting")
	write(5, tables...)
	relay.AwaitSlot("reporting", "is delayed", func(s admin.Slot) bool {
		return owned(s) && s.Gate != nil && s.Gate.Next != nil
	})
	relay.Run("slot", "set", "reporting", "--delay", "0")
	subscriber.AwaitSame(publisher, "reporting", "quiet", "lagging")
	w.Must(os.WriteFile(settings, []byte(withoutRule+"[[slot]]\nname = 'lagging'"), 0o600))
	equal(t, "reloaded", relay.Reload(), true)
	relay.Await("has no problem", func(s admin.Status) bool { return len(s.Problems) == 0 })
	lacks(t, subscriber.Log(), "duplicate key", "already in use")
	contains(t, relay.Run("audit", "quiet"), "made the slot anew", "with nothing lost")

	t.Log("The lost relay comes back, and exits. Without a ledger, nothing stays in the primary's catalog.")
	relay.Stop()
	lost.Launch()
	equal(t, "its status", lost.Wait(), 1)
	contains(t, lost.Log(), "walrelay recover has replaced it")
	relay.Flags = append(relay.Flags, "--upstream-ledger", "false")
	relay.Start()
	publisher.Await(ledgerRows, "0")
	publisher.Insert(1)
	subscriber.AwaitEqual(publisher)
	standby.AwaitEqual(publisher)
}

// startFrom asks for a logical stream, and returns the error's message, or "" if the stream begins.
func startFrom(w *harness.World, relay *harness.Relay, slot string, pos protocol.LSN) string {
	client := w.ConnectLogical(relay)
	defer client.Close()
	client.Run("START_REPLICATION SLOT %s LOGICAL %s (proto_version '1', publication_names 'p')", slot, pos)
	return client.Error.Message
}

// confirmTo has a slot's consumer get and confirm all before a position, and leave.
func confirmTo(w *harness.World, relay *harness.Relay, slot protocol.SlotName, pos protocol.LSN) {
	client := w.ConnectLogical(relay).StartChanges(string(slot), 0).ReadTo(pos)
	client.Report(protocol.StandbyStatus{Write: pos, Flush: pos, Apply: pos}, protocol.Horizon{})
	client.Close()
	relay.AwaitSlot(slot, "has confirmed", func(s admin.Slot) bool { return !s.Active && s.FlushLSN >= pos })
}

func TestARecoveryWithoutALedgerGoesByTheConsumersPositions(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.NewRelay(publisher, "--upstream-ledger", "false", "--upstream-margin", "0")
	contains(t, relay.Refused(relay.RecoverArgs()...), "has nothing of a relay named")
	relay.Start()
	relay.AwaitState("streaming")
	for _, name := range []string{"current", "behind", "away"} {
		takenOver(w, publisher, relay, name)
	}
	early, late := publisher.Insert(1), publisher.WriteSegments(2)
	publisher.Await(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn >= '%s'", late)), "t")
	relay.Lose()
	publisher.Expect(ledgerRows, "0")
	late = publisher.LSN(harness.SlotQuery("walrelay_f1", "confirmed_flush_lsn"))

	t.Log("A feed's slot alone keeps a new relay from starting.")
	publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	publisher.Exec("SELECT pg_drop_replication_slot('walrelay'), pg_create_physical_replication_slot('walrelay_g1'), " +
		"pg_create_physical_replication_slot('walrelay_p1')")
	relay.Launch()
	equal(t, "its status", relay.Wait(), 1)
	contains(t, relay.Log(), "run walrelay recover")
	publisher.RemoveWAL()
	end := publisher.Insert(1)
	contains(t, relay.Refused(relay.RecoverArgs()...), "no ledger", "--slot DATABASE/NAME")
	equal(t, "a wrong name", relay.Try(relay.RecoverArgs("--slot", "postgres/No")...).Status, 2)
	equal(t, "the outcomes", relay.Recover("--slot", "postgres/current", "--slot", "postgres/behind",
		"--slot", "postgres/away", "--slot", "template1/other", "--slot", "wal"),
		"away depends, behind depends, current depends, other held, wal depends")
	publisher.Expect(slotNames, "walrelay,walrelay_f1,walrelay_g3")
	relay.Flags = append(relay.Flags, "--archive-url", "file://"+w.Dir())
	relay.Start()
	relay.AwaitState("streaming")

	t.Log("A restore keeps the leftover. And the fence of the lost relay, if that returns, is not a successor's.")
	awaitArchived(relay, publisher.Flushed())
	relay.Lose()
	publisher.Exec("SELECT pg_create_physical_replication_slot('walrelay_g1')")
	restore(w, relay)
	relay.AwaitState("streaming")

	t.Log("No client is told a position that it could take for its own, and a refusal is not final.")
	contains(t, startFrom(w, relay, "current", 0), "is held", "names no position")
	equal(t, "the view", outcome(w.Login(relay), harness.SlotQuery("current", "confirmed_flush_lsn = '0/1'")), "t")
	contains(t, outcome(w.Login(relay), "SELECT count(*) FROM pg_logical_slot_peek_binary_changes('current', NULL, NULL, "+
		"'proto_version', '1', 'publication_names', 'p')"), "55000")
	contains(t, relay.Refused("slot", "release", "current"), "until its consumer has gone on")
	contains(t, startFrom(w, relay, "current", end+1<<20), "the primary's WAL ended at")
	equal(t, "what it lacked", w.ConnectLogical(relay).StartChanges("current", late).ReadTo(end).Kinds(), "BRIC")
	contains(t, startFrom(w, relay, "behind", early), "only in the lost relay")
	relay.Crash()
	relay.AwaitSlot("behind", "is held", held)
	physical := w.Connect(relay)
	physical.Run("START_REPLICATION SLOT wal %s", protocol.LSN(segment))
	if physical.Error.Code == "" {
		physical.Next()
	}
	equal(t, "WAL that is gone", physical.Error.Code, string(protocol.UndefinedFile))

	t.Log("The leftover stays for a consumer that has not come, and says so.")
	status := relay.Await("lists it", lists(admin.KindSlotRecovering))
	equal(t, "leftovers", slices.Equal(status.Upstream.Leftovers, []protocol.SlotName{"walrelay_f1"}), true)
	lacks(t, relay.Try("check").Stdout, "does not know it")
	relay.Run("slot", "drop", "away")
	publisher.Await(slotNames, "walrelay,walrelay_a0,walrelay_f2,walrelay_g4")
}

func TestARelayWithAnArchiveIsRecoveredOnlyIfThatIsLost(t *testing.T) {
	w := newWorld(t)
	publisher, first, second := w.Publisher(), "--archive-url=file://"+w.Dir(), "--archive-url=file://"+w.Dir()
	relay := w.Relay(publisher, first)
	subscriber := w.Subscriber(relay, "s", quickFlush, "copy_data = false")
	relay.AwaitSlot("s", "taken over", owned)
	relay.Run("slot", "resume", "s") // A command waits for the archive.
	relay.Lose()
	contains(t, relay.Try("check", "--upstream", relay.Conninfo, first).Stdout, "run walrelay restore")
	contains(t, relay.Refused(relay.RecoverArgs()...), "there is an archive", "walrelay restore")
	contains(t, relay.Refused(relay.RecoverArgs(first+"/unmounted")...), "could not open the archive", "walrelay restore")
	contains(t, relay.Try(relay.RecoverArgs("--mirror-wait-for", "second")...).Stderr, "walrelay mirror promote")

	t.Log("The restored relay keeps the ledger. Then it is lost with its archive, and a service manager starts it.")
	restore(w, relay)
	publisher.Insert(3)
	awaitConfirmed(relay, publisher, "s")
	relay.Run("slot", "set", "s", "--max-size", "1GB")
	subscriber.Disable("s")
	relay.AwaitFed(publisher.Insert(3))
	relay.Lose()
	publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
	publisher.Exec("SELECT pg_copy_logical_replication_slot('walrelay_f1', 'walrelay_a1')")
	relay.Flags = []string{second}
	contains(t, refusedStart(t, relay), "run walrelay recover")
	rule := w.File("rule.toml", "[[slot]]\nname = 's'\nhold = [{ op = 'schema' }]")
	contains(t, relay.Run(relay.RecoverArgs("--dry-run", "--config", rule)...), "paused, since its hold cannot see")
	equal(t, "the outcome", relay.Recover(), "s goes_on")
	publisher.Expect(slotNames, "walrelay,walrelay_f1,walrelay_g3")
	relay.Start()
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	subscriber.AwaitEqual(publisher)
	publisher.Await(slotNames, "walrelay,walrelay_a0,walrelay_f2,walrelay_g3")
	contains(t, relay.Run("slot", "list", "--json"), "1073741824")

	contains(t, w.NewRelay(publisher, first).Restore("--force").Stderr, "from before walrelay recover")
}

func TestOnlyALedgerThatWasWrittenHoldsAFeedBack(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("ALTER DATABASE template0 RENAME TO elsewhere")
	relay := w.Relay(publisher, "--upstream-margin", "2s")
	passed := func(pos protocol.LSN) string {
		return harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn >= '%s'", pos))
	}
	takenOver(w, publisher, relay, "s")
	publisher.Await(passed(publisher.Insert(1)), "t")

	t.Log("The ledger fires no event trigger, waits for no standby, minds no read-only default, and is in no dump.")
	publisher.Exec(`CREATE FUNCTION refuse() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''no DDL''; END';
		CREATE EVENT TRIGGER refuse ON ddl_command_start EXECUTE FUNCTION refuse();
		ALTER ROLE ` + harness.Role + ` SET default_transaction_read_only = on;
		ALTER ROLE ` + harness.Superuser + ` SET synchronous_commit = local`)
	publisher.Configure("synchronous_standby_names = absent")
	// Another relay's ledger is larger than that of a thousand slots.
	other := publisher.Exec("SELECT 'other:' || string_agg(md5(i::text), '') FROM generate_series(1, 8000) i")
	publisher.Exec(fmt.Sprintf("ALTER ROLE %s IN DATABASE elsewhere SET search_path = '%s'", harness.Role, other))
	publisher.Exec("ALTER DATABASE elsewhere RENAME TO template0")
	publisher.Await(ledgerRows+" WHERE setconfig::text LIKE '%walrelay:%' AND length(setconfig::text) > 256000", "1")
	lacks(t, w.Run("pg_dumpall", append(publisher.ClientArgs(), "--schema-only")...), "walrelay:")
	sink := w.ConnectLogical(relay).StartChanges("s", 0).Sink()
	awaitConfirmed(relay, publisher, "s")
	relay.Run("slot", "resume", "s") // A command waits for the ledger.
	blocker := publisher.Session()
	_, err := blocker.Try("BEGIN; LOCK pg_db_role_setting IN EXCLUSIVE MODE")
	w.Must(err)
	sink.Close()
	relay.AwaitSlot("s", "is inactive", inactive)
	lacked := publisher.Insert(1)
	relay.Await("says why the feed waits", lists(admin.KindLedgerStale))
	publisher.Expect(passed(lacked), "f")

	_, err = blocker.Try("COMMIT")
	w.Must(err)
	publisher.Await(passed(lacked), "t")
	relay.Lose()
	equal(t, "the outcome", relay.Recover("--dry-run"), "s depends")
	publisher.Exec("DROP EVENT TRIGGER refuse; DROP OWNED BY " + harness.Role + "; DROP ROLE " + harness.Role)
	publisher.Expect(ledgerRows+" WHERE setdatabase <> 0", "0")
}

// TestARelayIsRecoveredOnAStandbyThatWasPromotedBehindIt has no guard, and a relay that takes no WAL.
func TestARelayIsRecoveredOnAStandbyThatWasPromotedBehindIt(t *testing.T) {
	h, heir := clonedPair(newWorld(t), withoutWAL)
	w, relay, publisher := h.World, h.relay, h.publisher
	for _, name := range []string{"ahead", "behind", "silent"} {
		takenOver(w, publisher, relay, name)
	}
	h.subscriber.Disable("s") // That keeps the first feed's slot where it is.
	had := publisher.Insert(1)
	publisher.Insert(1)
	heir.Await(rowIDs, "1,2")
	heir.Detach()
	ghost := publisher.Insert(1)
	confirmTo(w, relay, "ahead", ghost)
	relay.Lose()
	publisher.Kill()
	heir.Promote()
	end := heir.Insert(1000)
	equal(t, "the new primary is past the lost commit", end > ghost, true)

	contains(t, relay.Refused(relay.RecoverArgs("--guarded")...), "does not apply")
	equal(t, "the outcomes", relay.Recover(), "ahead depends, behind depends, s depends, silent depends")
	relay.Start()
	relay.AwaitState("reachable")
	got := w.ConnectLogical(relay).StartChanges("behind", had).ReadTo(end).Kinds()
	equal(t, "what a consumer before the fork gets", got, "BRICB"+strings.Repeat("I", 1000)+"C")
	contains(t, startFrom(w, relay, "ahead", ghost), "transactions that the new primary lacks")
	contains(t, startFrom(w, relay, "silent", 0), `replication slot "silent"`)
	relay.AwaitSlot("ahead", "has diverged", func(s admin.Slot) bool { return s.State == admin.Forked })
	heir.Await(slotNames+" WHERE slot_name = 'walrelay_f1'", "")
}

func TestUnderTheGuardAQuietSubscriberOutlivesThePrimaryAndTheRelay(t *testing.T) {
	needsVersion(t, 16)
	w := newWorld(t)
	publisher, heir := w.Publisher(), w.Reserve()
	relay := w.NewRelay(publisher, "--failover-wait-for", "heir")
	relay.Conninfo = harness.Hosts(publisher, heir)
	relay.Start()
	relay.AwaitState("streaming")
	relay.Run("slot", "create", "heir")
	heir.Rebuild(relay, "heir", "hot_standby_feedback = on")
	if site.Version >= 17 {
		heir.Configure("sync_replication_slots = on")
	}
	subscriber := w.Subscriber(relay, "s", quickFlush, "copy_data = false")
	relay.AwaitSlot("s", "taken over", owned)
	relay.Run("slot", "resume", "s") // A command waits for the ledger.
	written := publisher.Flushed()
	w.Until("the copy is past the ledger", func() bool {
		publisher.Exec("SELECT pg_log_standby_snapshot(), pg_current_xact_id()")
		return heir.Exec(harness.SlotQuery("walrelay_f1", fmt.Sprintf("confirmed_flush_lsn > '%s'", written))+
			" AND NOT temporary") == "t"
	})
	subscriber.Disable("s")
	publisher.Insert(10)
	heir.AwaitEqual(publisher)
	relay.Lose()
	publisher.Kill()
	heir.Promote()
	heir.Insert(10)

	t.Log("The standby's ledger cannot say that the guard still waited for it at the end. Only an operator can.")
	equal(t, "the outcomes by default", relay.Recover("--dry-run"), "heir goes_on, s depends")
	contains(t, relay.Refused(relay.RecoverArgs("--guarded", "--failover-wait-for", "heir,other",
		"--failover-wait-for-any", "1")...), "by failover.wait_for")
	equal(t, "the outcomes", relay.Recover("--guarded"), "heir goes_on, s goes_on")
	relay.Start()
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	subscriber.AwaitEqual(heir)
	relay.AwaitSlot("heir", "is promoted", func(s admin.Slot) bool { return s.State == admin.Promoted })
}

// TestBothTiersOfACascadeAreRecovered has two relays whose ledgers belong to the same role.
func TestBothTiersOfACascadeAreRecovered(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("wal_keep_size = 64MB")
	upper := w.Relay(publisher)
	lower := w.Relay(upper, "--name", "lower")
	subscriber := w.Subscriber(lower, "s", quickFlush)
	for _, relay := range []*harness.Relay{lower, upper} {
		publisher.Exec("SELECT pg_logical_emit_message(true, 'not', 'published')")
		awaitConfirmed(lower, publisher, "s")
		lower.Run("slot", "resume", "s") // A command waits for the ledger.
		subscriber.Disable("s")
		lower.AwaitFed(publisher.Insert(3))
		relay.Lose()
		publisher.Insert(3)
		lacks(t, relay.Recover(), "depends", "held")
		relay.Start()
		subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
		subscriber.AwaitEqual(publisher)
		relay.Await("has no leftovers", func(s admin.Status) bool { return len(s.Upstream.Leftovers) == 0 })
	}
	publisher.Await(slotNames, "walrelay,walrelay_f2")
}
