package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// worded runs a statement, and returns its rows, or its SQLSTATE and message if it fails.
func worded(session *harness.Session, sql string) string {
	rows, err := session.Try(sql)
	if e, is := errors.AsType[*pgconn.PgError](err); is {
		return e.Code + " " + e.Message
	}
	if err != nil {
		return err.Error()
	}
	return rows
}

// sameLines compares two transcripts, and names each line that differs.
func sameLines(t *testing.T, relayed, direct []string) {
	t.Helper()
	equal(t, "lines", len(relayed), len(direct))
	for i := range min(len(relayed), len(direct)) {
		equal(t, fmt.Sprint("line ", i), relayed[i], direct[i])
	}
}

func TestAConsumersPIDWorksAsAWalsendersDoes(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE ROLE plain LOGIN; CREATE ROLE signaller LOGIN IN ROLE pg_signal_backend; " +
		"CREATE ROLE member LOGIN IN ROLE replicator; CREATE ROLE heir LOGIN NOINHERIT IN ROLE replicator")
	publisher.WriteFile("pg_hba.conf", []byte("host all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust"))
	publisher.Stop()
	publisher.Start()
	relay := w.Relay(publisher, "--auth", "trust")
	takenOver(w, publisher, relay, "relayed")
	logicalSlot(publisher, "direct")

	talk := func(source harness.Endpoint, slot string) (lines []string) {
		sessions := map[string]*harness.Session{}
		note := func(text string) { lines = append(lines, strings.ReplaceAll(text, slot, "NAME")) }
		run := func(role, sql string) string {
			if sessions[role] == nil {
				sessions[role] = w.Login(source, "user="+role)
			}
			return worded(sessions[role], strings.ReplaceAll(sql, "NAME", slot))
		}
		ask := func(role, sql string) { note(role + ": " + sql + ": " + run(role, sql)) }
		const mine = " FROM pg_replication_slots WHERE slot_name = 'NAME'"
		stream := func(options ...string) *harness.Client {
			w.Until("the slot is free", func() bool { return run(harness.Role, "SELECT active"+mine) == "f" })
			c := w.ConnectLogical(source, append(options, "application_name="+slot)...).StartChanges(slot, 0)
			c.Report(protocol.StandbyStatus{}, protocol.Horizon{})
			return c
		}
		ended := func(c *harness.Client) { note(c.Read() + " " + c.Error.Message) }

		old := stream()
		equal(t, "active_pid", run(harness.Role, "SELECT active_pid"+mine), fmt.Sprint(old.PID))
		for _, role := range []string{harness.Role, "plain", harness.Superuser} {
			ask(role, "SELECT datid, datname, usesysid, a.usename, a.application_name, a.client_addr, a.state, query, "+
				"backend_type, query_start IS NULL, a.client_port = r.client_port FROM pg_replication_slots s "+
				"JOIN pg_stat_activity a ON a.pid = active_pid JOIN pg_stat_replication r USING (pid) WHERE slot_name = 'NAME'")
		}
		for _, role := range []string{"plain", "heir"} {
			ask(role, "SELECT pg_terminate_backend(active_pid)"+mine)
			ask(role, "BEGIN; SELECT pg_cancel_backend(active_pid)"+mine)
			ask(role, "SELECT 1")
			ask(role, "ROLLBACK")
		}
		ask(harness.Role, "SELECT pg_terminate_backend(active_pid, -1)"+mine)
		ask(harness.Role, "SELECT pg_terminate_backend(NULL), pg_cancel_backend(2147483647), "+
			"pg_terminate_backend(active_pid, NULL)"+mine)
		ask(harness.Role, "SELECT pg_cancel_backend(unnest('{2147483646,2147483647}'::int[]))")
		ask(harness.Role, "SELECT pg_terminate_backend(unnest(pg_blocking_pids(pg_backend_pid())))")
		ask(harness.Role, "WITH pg_stat_activity AS (SELECT 7) TABLE pg_stat_activity")
		ask(harness.Role, "WITH pg_stat_activity (a) AS (SELECT 7) TABLE pg_stat_activity")
		ask(harness.Role, "(WITH c AS (SELECT 7) SELECT count(*) > 0 FROM c, pg_stat_activity) LIMIT 1")
		ask(harness.Role, "DO $$BEGIN PERFORM pg_cancel_backend(pid) FROM pg_stat_activity WHERE false; END$$")
		ask(harness.Role, "PREPARE s AS SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE false; EXECUTE s")
		ask("member", "SELECT pg_cancel_backend(active_pid)"+mine)
		ended(old)
		ask(harness.Role, "SELECT state FROM pg_stat_activity WHERE application_name = 'NAME'")
		note(run("signaller", fmt.Sprintf("SELECT pg_terminate_backend FROM pg_terminate_backend(%d)", old.PID)))
		ended(old)

		old = stream()
		ask("heir", "SET ROLE replicator; SELECT pg_catalog.pg_terminate_backend(pid) FROM pg_stat_activity "+
			"WHERE application_name = 'NAME'")
		ended(old)

		// A new instance ends all the others of its name, on its replication connection.
		old = stream()
		successor := w.ConnectLogical(source, "application_name="+slot)
		note(successor.Run("SELECT pg_terminate_backend(unnest(ARRAY(SELECT pid FROM pg_stat_activity "+
			"WHERE application_name = '%s' AND pid <> pg_backend_pid())))", slot))
		ended(old)
		successor.Close()

		old = stream()
		conn, err := pgx.Connect(t.Context(), harness.DatabaseConninfo(source))
		w.Must(err)
		defer func() { _ = conn.Close(t.Context()) }()
		var done bool
		w.Must(conn.QueryRow(t.Context(), "SELECT pg_terminate_backend($1, $2)", old.PID, 60_000).Scan(&done))
		equal(t, "a prepared call", done, true)
		ask(harness.Role, "SELECT active"+mine)
		ended(old)

		asking := w.ConnectLogical(source)
		_, pid, _ := strings.Cut(asking.Run("SELECT pg_backend_pid()"), "row ")
		asking.StartChanges(slot, 0)
		note(run(harness.Role, "SELECT pg_terminate_backend("+strings.Split(pid, ";")[0]+")"))
		ended(asking)

		old = stream("user=" + harness.Superuser)
		ask("signaller", "SELECT pg_terminate_backend(active_pid)"+mine)
		ask("signaller", "SELECT pg_cancel_backend(active_pid)"+mine)
		ask(harness.Superuser,
			"SELECT pg_terminate_backend(active_pid, 60000)"+mine+"; SELECT pg_drop_replication_slot('NAME')")
		ended(old)

		ask(harness.Role, "SELECT slot_name FROM pg_create_physical_replication_slot('NAME', true, true)")
		ask(harness.Role, "SELECT active_pid = pg_backend_pid()"+mine)
		return lines
	}
	direct := talk(publisher, "direct")
	sameLines(t, talk(relay, "relayed"), direct)
	equal(t, "connections that were terminated", strings.Count(strings.Join(direct, "\n"), "FATAL 57P01"), 6)

	standby := w.Connect(relay).Start("%s", publisher.Flushed())
	publisher.Expect(fmt.Sprintf("SELECT pg_terminate_backend(%d)", standby.PID), "f")
	for _, caller := range []string{"plain", harness.Superuser} {
		notice := fmt.Sprintf(
			`SELECT to_regtype('"walrelay reads this notice and does not pass it on; it is a call for the relay walrelay %x"')`,
			fmt.Sprintf(`{"call": "pg_terminate_backend", "verdict": "ok", "pid": %d, "caller": %q}`, standby.PID, caller))
		equal(t, "a notice that names "+caller,
			outcome(w.Login(relay, "user=plain"), notice+" FROM pg_stat_activity"), "42501")
	}
	terminate := fmt.Sprintf("SELECT pg_terminate_backend(%d)", standby.PID)
	publisher.Exec("REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
	equal(t, "without the right to the function", outcome(w.Login(relay), terminate), "42501")
	standby.Report(protocol.StandbyStatus{}, protocol.Horizon{})
	equal(t, "a physical stream",
		outcome(w.Login(relay, "user=postgres"), terminate)+standby.Read(), "tFATAL 57P01; closed")
}
