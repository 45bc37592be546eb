package integration

import (
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// oftenRechecked are flags that make a relay recheck its verdicts with the upstream every second.
var oftenRechecked = []string{"--upstream-timeout", "3s"}

// withRoles creates replication roles that have harness.Password, and returns the flags with which a relay admits them.
func withRoles(w *harness.World, primary *harness.Server, roles ...string) []string {
	users := ""
	for _, role := range roles {
		primary.Exec(fmt.Sprintf("CREATE ROLE %s LOGIN REPLICATION PASSWORD '%s'", role, harness.Password))
		users += fmt.Sprintf("%q %q\n", role, harness.Password)
	}
	return []string{"--auth-users-file", w.File("users", users)}
}

// lastInsert returns the last Insert message of a stream.
func lastInsert(c *harness.Client) string {
	return fmt.Sprintf("%q", c.Changes[strings.LastIndexByte(c.Kinds(), 'I')].Data)
}

func atRest(s admin.Slot) bool { return owned(s) && !s.Active }

// Each client streams directly, through a relay, and through a relay behind that, and again once the primary is down.
func TestValuesAreWrittenUnderTheClientRolesSettings(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 40", "max_wal_senders = 40", "intervalstyle = iso_8601")
	users := withRoles(w, publisher, "ann", "bob")
	publisher.Exec(`ALTER TABLE t ADD at timestamptz, ADD b bytea, ADD i interval, ADD f float8, ADD owners regclass[];
		CREATE SCHEMA AUTHORIZATION ann CREATE TABLE anns (); CREATE SCHEMA AUTHORIZATION replicator CREATE TABLE relays ();
		GRANT ann TO bob;
		ALTER ROLE replicator SET datestyle = 'SQL, DMY'; ALTER ROLE replicator SET extra_float_digits = -10;
		ALTER ROLE ann SET timezone = 'Asia/Tokyo'; ALTER ROLE ann IN DATABASE postgres SET bytea_output = escape;
		ALTER DATABASE postgres SET timezone = 'America/Lima'`)
	hub := w.Relay(publisher, users...)
	leaf := w.Relay(hub, append(users, "--name", "leaf")...)
	clients := []struct{ options, sql string }{
		{options: "user=ann"},
		{options: "user=bob datestyle=german options='-c client_encoding=latin1'"},
		{options: "user=bob", sql: "SET ROLE ann; SET timezone = -7; SET bytea_output = escape; RESET bytea_output"},
	}
	sources := map[string]harness.Endpoint{"direct": publisher, "hub": hub, "leaf": leaf}
	open := func(source string, i int) (c *harness.Client, view string) {
		c = w.ConnectLogical(sources[source], clients[i].options)
		parameters := maps.Clone(c.ParameterStatuses)
		if clients[i].sql != "" {
			c.Run("%s", clients[i].sql)
		}
		view = fmt.Sprint(parameters, c.Run("SHOW datestyle"), c.Run("SHOW bytea_output"))
		return c.StartChanges(fmt.Sprint(source, i), 0), view
	}
	streams, views := map[string]*harness.Client{}, map[string]string{}
	for i := range clients {
		for source := range sources {
			slot := fmt.Sprint(source, i)
			logicalSlot(publisher, slot)
			streams[slot], views[slot] = open(source, i)
		}
	}
	publisher.Exec(
		`INSERT INTO t VALUES (1, 'café', '2026-04-03 00:00+00', '\xff', '1 day', pi(), '{ann.anns,replicator.relays}')`)

	end := publisher.Flushed()
	for _, c := range streams {
		c.ReadTo(end).Close()
	}
	for i, client := range clients {
		for _, source := range []string{"hub", "leaf"} {
			direct, slot := fmt.Sprint("direct", i), fmt.Sprint(source, i)
			equal(t, fmt.Sprint("the row from the ", source, " for ", client), lastInsert(streams[slot]),
				lastInsert(streams[direct]))
			equal(t, fmt.Sprint("the settings from the ", source, " for ", client), views[slot], views[direct])
		}
	}
	contains(t, leaf.Run("feed", "list"), "timezone=Asia/Tokyo")
	lacks(t, leaf.Run("feed", "list"), "intervalstyle")

	for i := range clients {
		hub.AwaitSlot(protocol.SlotName(fmt.Sprint("hub", i)), "at rest", atRest)
		leaf.AwaitSlot(protocol.SlotName(fmt.Sprint("leaf", i)), "at rest", atRest)
	}
	publisher.Stop()
	for _, relay := range []*harness.Relay{hub, leaf} {
		relay.Kill()
		relay.Start()
	}
	for i, client := range clients[:2] {
		for _, source := range []string{"hub", "leaf"} {
			direct := fmt.Sprint("direct", i)
			c, view := open(source, i)
			equal(t, fmt.Sprint("in an outage, the row from the ", source, " for ", client), lastInsert(c.ReadTo(end)),
				lastInsert(streams[direct]))
			equal(t, fmt.Sprint("in an outage, the settings from the ", source, " for ", client), view, views[direct])
		}
	}
}

func TestAReloadThatChangesTheFormatEndsAStream(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("ALTER TABLE t ADD b bytea")
	relay := w.Relay(publisher, oftenRechecked...)
	for _, slot := range []string{"direct", "relayed", "pinned"} {
		logicalSlot(publisher, slot)
	}
	direct := w.ConnectLogical(publisher).StartChanges("direct", 0)
	pinned := w.ConnectLogical(relay, "bytea_output=hex").StartChanges("pinned", 0)
	relayed := w.ConnectLogical(relay).StartChanges("relayed", 0)

	publisher.Configure("bytea_output = escape")
	equal(t, "the stream in the old format", relayed.Read(), "FATAL 57P01; closed")
	contains(t, relayed.Error.Message, "bytea_output")
	relay.AwaitSlot("relayed", "at rest", atRest)
	relayed = w.ConnectLogical(relay).StartChanges("relayed", 0)
	publisher.Exec(`INSERT INTO t VALUES (1, '', '\xff')`)

	end := publisher.Flushed()
	equal(t, "the row", lastInsert(relayed.ReadTo(end)), lastInsert(direct.ReadTo(end)))
	contains(t, lastInsert(pinned.ReadTo(end)), `\\xff`)
}

func TestSessionStateOutlastsTheStartOfAStream(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE VIEW leader AS SELECT pg_try_advisory_lock(2)")
	hub := w.Relay(publisher)
	leaf := w.Relay(hub, "--name", "leaf")
	const rivals = "SELECT pg_try_advisory_lock(1), pg_try_advisory_lock(2)"
	const endHolders = "SELECT count(pg_terminate_backend(pid)) FROM pg_locks WHERE locktype = 'advisory'"
	talk := func(source harness.Endpoint, name string) (seen []string) {
		start := func(i int, sql ...string) *harness.Client {
			logicalSlot(publisher, fmt.Sprint(name, i))
			c := w.ConnectLogical(source)
			converse(c, sql)
			return c.StartChanges(fmt.Sprint(name, i), 0)
		}
		holder, byView := start(0, "SELECT pg_advisory_lock(1)"), start(1, "TABLE leader")
		other := start(2, "SELECT pg_catalog.set_config('search_path', '', false);", "CREATE TEMP TABLE mine AS SELECT 7",
			"SET my.own = 'x'", "LISTEN news")
		seen = append(seen, publisher.Exec(rivals), publisher.Exec("NOTIFY news; "+endHolders))
		if seen[0] == "f|f" {
			seen = append(seen, holder.Read(), byView.Read())
		}
		other.Send(&pgproto3.CopyDone{})
		// Only PostgreSQL 14 lets a walsender listen. The notification may come with any of these answers.
		answers := other.Read() +
			strings.Join(converse(other, []string{"TABLE mine", "SHOW my.own", "RESET search_path", "SHOW search_path"}), "")
		const notification = "*pgproto3.NotificationResponse; "
		return append(seen, fmt.Sprint(strings.Count(answers, notification)), strings.ReplaceAll(answers, notification, ""))
	}

	want := fmt.Sprint(talk(publisher, "direct"))
	contains(t, want, "f|f 2 FATAL 57P01; closed FATAL 57P01; closed")
	equal(t, "through a relay", fmt.Sprint(talk(hub, "hub")), want)
	equal(t, "through two", fmt.Sprint(talk(leaf, "leaf")), want)

	// A relay upstream can tell that a session holds nothing that others rely on.
	logicalSlot(publisher, "private")
	private := w.ConnectLogical(leaf, "application_name=private")
	private.Run("SET statement_timeout = 0")
	private.StartChanges("private", 0)
	publisher.Exec("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'private'")
	leaf.AwaitLog("has lost its upstream session")
}

func TestOnlyAStreamWithSharedStateDependsOnThePrimary(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	plain, holder := w.ConnectLogical(relay, "application_name=plain"), w.ConnectLogical(relay, "application_name=holder")
	converse(plain, []string{
		"CREATE_REPLICATION_SLOT plain LOGICAL pgoutput",
		"SELECT count(*), pg_is_in_recovery() FROM pg_publication WHERE pubname IN ('p')",
	})
	converse(holder, []string{"CREATE_REPLICATION_SLOT holder LOGICAL pgoutput", "SELECT pg_advisory_lock(1)"})
	private, temporary := w.ConnectLogical(relay), w.ConnectLogical(relay)
	converse(private, []string{
		"CREATE_REPLICATION_SLOT private LOGICAL pgoutput", "SET statement_timeout = 0", "SELECT now(), lower('A')",
	})
	converse(temporary, []string{
		"CREATE_REPLICATION_SLOT other LOGICAL pgoutput",
		"SELECT pg_create_logical_replication_slot('brief', 'pgoutput', true)",
	})
	private.StartChanges("private", 0)
	temporary.StartChanges("other", 0)
	plain.StartChanges("plain", 0)
	converse(holder, []string{"SET idle_session_timeout = '3s'"})
	holder.StartChanges("holder", 0)

	const sessions = " FROM pg_stat_activity WHERE application_name IN ('plain', 'holder')"
	publisher.Await("SELECT string_agg(application_name, ','), bool_and(now() - backend_start > '4s')"+sessions,
		"holder|t")
	end := publisher.Insert(1)
	relay.AwaitFed(end)
	publisher.Stop()
	equal(t, "the stream with state", holder.Read(), "FATAL 57P01; closed")
	contains(t, temporary.Read(), "FATAL 57P01; closed")
	relay.AwaitLog("has lost its upstream session")
	contains(t, private.ReadTo(end).Kinds(), "I")
	private.Send(&pgproto3.CopyDone{})
	contains(t, private.Read(), "complete START_REPLICATION; ready")
	equal(t, "the session that has lost its settings", private.Read(), "FATAL 57P01; closed")
	contains(t, plain.ReadTo(end).Kinds(), "I")
	plain.Send(&pgproto3.CopyDone{})
	contains(t, plain.Read(), "complete START_REPLICATION; ready")
}
