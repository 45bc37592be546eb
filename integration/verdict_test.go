package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

const logicalLogin = "replication=database dbname=postgres "

// awaitWithdrawn waits until a relay has logged the withdrawal of its verdicts on the given number of logins.
func awaitWithdrawn(w *harness.World, relay *harness.Relay, logins int) {
	w.Until(fmt.Sprint(logins, " withdrawn verdicts"), func() bool {
		return strings.Count(relay.Log(), "no longer admits a role")+
			strings.Count(relay.Log(), "could not be confirmed") >= logins
	})
}

func TestAVerdictCountsOnlyIfItHeldWhenTheOutageBegan(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher()
	roles := []string{"kept", "dropped", "renewed", "barred"}
	flags := slices.Concat(withRoles(w, primary, roles...), oftenRechecked)
	first := w.Relay(primary, flags...)
	leaf := w.Relay(first, append(slices.Clone(flags), "--name", "leaf")...)
	mirror := w.Mirror(first, "second", flags...)
	for _, role := range roles {
		equal(t, role, loginResult(w, leaf, logicalLogin+"user="+role), "ok")
	}
	first.Stop() // A relay also rechecks the verdicts of an earlier run.
	first.Start()

	primary.Exec("DROP ROLE dropped; ALTER ROLE renewed PASSWORD 'new'")
	primary.SetRules("host all barred 127.0.0.1/32 reject\nhost all,replication all 127.0.0.1/32 scram-sha-256")
	awaitWithdrawn(w, first, 3)
	awaitWithdrawn(w, leaf, 3)
	// The mirror copies the catalog in order.
	first.Run("slot", "create", "later")
	mirror.AwaitSlot("later", "copied", inactive)
	primary.Stop()
	check := func(where string, relay *harness.Relay) {
		for _, role := range roles {
			equal(t, role+" on "+where, loginResult(w, relay, logicalLogin+"user="+role) == "ok", role == "kept")
		}
	}
	check("the relay", first)
	first.Kill()
	check("the relay behind it", leaf)
	first.Start()
	check("the restarted relay", first)
	first.Kill()
	mirror.Run("mirror", "promote")
	check("the mirror", mirror)
}

// The relay keeps a proven key only in memory, so after a restart it cannot ask about such a role.
func TestAVerdictThatCannotBeRecheckedLapses(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	primary.Exec("CREATE ROLE away LOGIN REPLICATION PASSWORD 'pw'; CREATE ROLE back LOGIN REPLICATION PASSWORD 'pw'")
	primary.Exec("CREATE ROLE late LOGIN REPLICATION PASSWORD 'pw'")
	users := w.File("users", verifier(primary, "away")+verifier(primary, "back")+verifier(primary, "late"))
	relay := w.Relay(primary, append([]string{"--auth-users-file", users}, oftenRechecked...)...)
	equal(t, "a logical login", loginResult(w, relay, logicalLogin+"password=pw user=late"), "ok")
	for _, role := range []string{"back", "away", "late"} {
		equal(t, role, loginResult(w, relay, "password=pw user="+role), "ok")
	}
	relay.Stop()
	primary.Exec("DROP ROLE away")
	relay.Start()
	equal(t, "after the restart", loginResult(w, relay, "password=pw user=back"), "ok")

	relay.AwaitLog(`"role": "away"`)
	awaitWithdrawn(w, relay, 3)
	equal(t, "after the suspension", loginResult(w, relay, "password=pw user=late"), "ok")
	w.Until("both of the role's verdicts", func() bool { return strings.Count(relay.Log(), `again	{"role": "late"`) == 2 })
	primary.Stop()
	equal(t, "the dropped role", loginResult(w, relay, "password=pw user=away"), "57P03")
	equal(t, "the other", loginResult(w, relay, "password=pw user=back"), "ok")
	equal(t, "the late role's other consumer", loginResult(w, relay, logicalLogin+"password=pw user=late"), "ok")
}

func TestASuspendedVerdictCountsAgainOnceItIsAdmitted(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher()
	relay := w.Relay(primary, slices.Concat(withRoles(w, primary, "cdc"), oftenRechecked)...)
	c := w.ConnectLogical(relay, "user=cdc timezone=Asia/Tokyo")
	c.Run("CREATE_REPLICATION_SLOT s LOGICAL pgoutput NOEXPORT_SNAPSHOT")
	c.StartChanges("s", 0).Close()
	relay.AwaitSlot("s", "at rest", atRest)

	primary.Exec("ALTER ROLE cdc NOLOGIN")
	awaitWithdrawn(w, relay, 1)
	primary.Exec("ALTER ROLE cdc LOGIN")
	relay.AwaitLog("admits a role again")
	end := primary.Insert(1)
	relay.AwaitFed(end)
	primary.Stop()
	contains(t, w.ConnectLogical(relay, "user=cdc timezone=Asia/Tokyo").StartChanges("s", 0).ReadTo(end).Kinds(), "I")
}

func TestARefusalByALoginTriggerIsNoOutage(t *testing.T) {
	if site.Version < 17 {
		t.Skip("login event triggers came with PostgreSQL 17")
	}
	w := newWorld(t)
	primary := w.Publisher()
	roles := []string{"plain", "disguised", "slow"}
	relay := w.Relay(primary, withRoles(w, primary, roles...)...)
	for _, role := range roles {
		equal(t, role, loginResult(w, relay, logicalLogin+"user="+role), "ok")
	}
	relay.Stop()
	primary.Exec(`CREATE FUNCTION guard() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
			IF session_user = 'disguised' THEN RAISE 'no' USING ERRCODE = 'cannot_connect_now'; END IF;
			IF session_user = 'slow' THEN PERFORM pg_sleep(2.2); END IF;
			IF session_user IN ('plain', 'slow') THEN RAISE 'no'; END IF;
		END$$; CREATE EVENT TRIGGER guard ON login EXECUTE FUNCTION guard()`)
	relay.Start()

	for _, role := range roles {
		equal(t, role, loginResult(w, relay, logicalLogin+"user="+role), loginResult(w, primary, logicalLogin+"user="+role))
	}
}

func TestABadSettingIsRefusedAndCostsNoVerdict(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher()
	relay := w.Relay(primary)
	for _, options := range []string{"", "timezone=Nowhere", "log_statement=all"} {
		equal(t, options, loginResult(w, relay, logicalLogin+options), loginResult(w, primary, logicalLogin+options))
	}
	primary.Stop()
	equal(t, "in an outage", loginResult(w, relay, logicalLogin), "ok")
}

func TestARoleThatMayNotUsePgoutputGetsNoFeed(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	if publisher.Exec("SELECT count(*) FROM pg_settings WHERE name = 'output_plugin_libraries'") == "0" {
		t.Skip("this release of PostgreSQL has no output_plugin_libraries")
	}
	users := withRoles(w, publisher, "barred", "ordinary", "switched", "limited")
	hub := w.Relay(publisher, users...)
	leaf := w.Relay(hub, append(users, "--name", "leaf")...)
	takenOver(w, publisher, hub, "hub")
	logicalSlot(publisher, "leaf_s")
	w.ConnectLogical(leaf).StartChanges("leaf_s", 0).Close()
	leaf.AwaitSlot("leaf_s", "at rest", atRest)
	logicalSlot(publisher, "direct")
	const refused = "ERROR 42501; ready"
	start := func(source harness.Endpoint, slot, role string) (answer string) {
		w.Until("a free slot", func() bool {
			c := w.ConnectLogical(source, "user="+role)
			defer c.Close()
			answer = c.Run("START_REPLICATION SLOT %s LOGICAL 0/0 (proto_version '1', publication_names 'p')", slot)
			return !strings.Contains(answer, "55006")
		})
		return answer
	}
	compare := func(role, want string) {
		t.Helper()
		for slot, source := range map[string]harness.Endpoint{"direct": publisher, "hub": hub, "leaf_s": leaf} {
			equal(t, role+" on "+slot, start(source, slot, role), want)
		}
	}

	publisher.Exec("ALTER ROLE barred SET output_plugin_libraries = ''")
	// The first trial after a reload is made as a role that begins as another, which may not replicate.
	publisher.Exec("CREATE ROLE app_owner; GRANT app_owner TO switched; ALTER ROLE switched SET role = app_owner")
	compare("switched", "copy both")
	compare("barred", refused)
	compare("ordinary", "copy both")
	// A role that may not make the trial says nothing of the plugin, neither for others nor for itself.
	const copySlot = " EXECUTE ON FUNCTION pg_copy_logical_replication_slot(name, name, boolean, name) "
	publisher.Exec("REVOKE" + copySlot + "FROM PUBLIC; GRANT" + copySlot +
		"TO replicator; ALTER ROLE replicator SET output_plugin_libraries = pgoutput")
	publisher.Configure("work_mem = '5MB'")
	publisher.Await("SHOW work_mem", "5MB")
	equal(t, "without a trial", start(hub, "hub", "limited"), "ERROR 55000; ready")
	publisher.Exec("GRANT" + copySlot + "TO PUBLIC")
	compare("ordinary", "copy both")
	publisher.Exec("ALTER ROLE replicator SET output_plugin_libraries = test_decoding, pgoutput")
	publisher.Configure("output_plugin_libraries = 'test_decoding'")
	publisher.Await("SHOW output_plugin_libraries", "test_decoding")
	compare("ordinary", refused)
	compare(harness.Role, "copy both")
	publisher.Stop()
	equal(t, "in an outage",
		start(hub, "hub", "barred")+start(leaf, "leaf_s", "ordinary")+start(leaf, "leaf_s", harness.Role),
		refused+refused+"copy both")
}
