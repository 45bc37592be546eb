package integration

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// outcome runs a statement, and returns its rows, or its SQLSTATE if it fails.
func outcome(session *harness.Session, sql string) string {
	rows, err := session.Try(sql)
	if err != nil {
		return refusal(err)
	}
	return rows
}

func TestSQLPassesThrough(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("GRANT ALL ON t TO " + harness.Role)
	relay, ctx := w.Relay(publisher), t.Context()
	config, err := pgx.ParseConfig(harness.DatabaseConninfo(relay) + " application_name=app options='-c work_mem=7MB'")
	w.Must(err)
	var notices []string
	config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) { notices = append(notices, n.Message) }
	conn, err := pgx.ConnectConfig(ctx, config)
	w.Must(err)
	defer func() { _ = conn.Close(ctx) }()

	var who string
	w.Must(conn.QueryRow(ctx, "SELECT concat_ws(' ', user, pg_backend_pid() = $1, current_setting('application_name'), "+
		"current_setting('work_mem'))",
		conn.PgConn().PID()).Scan(&who))
	equal(t, "the session", who, "replicator t app 7MB")

	rows := strings.Repeat("x", 3<<20) + "\n" + strings.Repeat("y\n", 50_000)
	_, err = conn.Exec(ctx, "CREATE TEMP TABLE c (v text); LISTEN news; DO $$BEGIN RAISE NOTICE 'hello'; END$$")
	w.Must(err)
	_, err = conn.PgConn().CopyFrom(ctx, strings.NewReader(rows), "COPY c FROM STDIN")
	w.Must(err)
	var copied bytes.Buffer
	_, err = conn.PgConn().CopyTo(ctx, &copied, "COPY c TO STDOUT")
	w.Must(err)
	equal(t, "COPY", copied.String() == rows, true)
	equal(t, "notices", fmt.Sprint(notices), "[hello]")

	publisher.Exec("NOTIFY news, 'while idle'")
	notification, err := conn.WaitForNotification(ctx)
	w.Must(err)
	equal(t, "notification", notification.Payload, "while idle")

	_, err = conn.Exec(ctx, "INSERT INTO t VALUES (1), (1)")
	if e, _ := errors.AsType[*pgconn.PgError](err); e == nil || e.ConstraintName != "t_pkey" {
		t.Errorf("the error lost its fields: %#v", err)
	}
	for _, mode := range []string{"", "replication=database"} {
		session, result := w.Login(relay, mode), make(chan string)
		outcome(session, "SET work_mem = '9MB'")
		go func() { result <- outcome(session, "SELECT pg_sleep(600)") }()
		publisher.Await("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'", "1")
		w.Must(session.Conn.CancelRequest(ctx))
		equal(t, "a canceled query", <-result+" "+outcome(session, "SHOW work_mem"), "57014 9MB")
		equal(t, "COPY", outcome(session, "COPY t TO STDOUT; SELECT 1"), "1")
		equal(t, "a failed transaction", outcome(session, "BEGIN; SELECT 1/0")+string(session.Conn.TxStatus()), "22012E")
	}

	publisher.Exec(fmt.Sprintf("SELECT pg_terminate_backend(%d)", conn.PgConn().PID()))
	_, err = conn.WaitForNotification(ctx)
	equal(t, "a terminated session", refusal(err), "57P01")
	equal(t, "a missing database", loginResult(w, relay, "replication=false dbname=absent"), "3D000")
}

// The same statements run directly on the publisher's slots, and through the relay on the relay's slots.
func TestSlotViewsAndFunctionsBehaveAsPostgreSQLs(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	logicalSlot(publisher, "direct_l")
	publisher.Exec("SELECT pg_copy_logical_replication_slot('direct_l', 'relayed_l')")
	w.ConnectLogical(relay).StartChanges("relayed_l", 0).Close()
	relay.AwaitSlot("relayed_l", "at rest", func(s admin.Slot) bool { return owned(s) && !s.Active })
	target := publisher.Insert(10)
	relay.AwaitDurable(target)
	const mine = " FROM pg_replication_slots WHERE slot_name LIKE 'NAME%' "
	statements := []string{
		"SELECT slot_name, plugin, slot_type, datoid, database, temporary, active, active_pid, confirmed_flush_lsn, " +
			"wal_status, two_phase" + mine,
		"SELECT pg_typeof(slot_name), pg_typeof(xmin), pg_typeof(restart_lsn)" + mine,
		`with recursive n(i) as (values (1)) /* 'x */ ` +
			`select s.slot_name from n, PG_CATALOG . "pg_replication_slots" s where slot_name = 'NAME_l'`,
		"(SELECT pg_replication_slots.slot_name" + mine + ") UNION ALL SELECT 'pg_replication_slots' -- pg_stat_replication",
		"SELECT $x$ FROM pg_replication_slots $x$, E'\\' pg_replication_slots', " +
			"count(*) AS pg_replication_slots, NULL::pg_replication_slots" + mine,
		"SELECT pg_replication_slots " +
			"FROM (SELECT 1 AS pg_replication_slots) m, (pg_replication_slots JOIN (VALUES (1)) v ON slot_name = 'NAME_l')",
		"SELECT pg_catalog.pg_replication_slots.plugin" + mine,
		"SELECT plugin FROM (TABLE pg_replication_slots) s WHERE slot_name = 'NAME_l'",
		"SELECT pg_replication_slots.plugin FROM pg_replication_slots AS pg_replication_slots WHERE slot_name = 'NAME_l'",
		"BEGIN; SELECT pg_create_physical_replication_slot('Bad-Name')", "SELECT 1", "ROLLBACK",
		"BEGIN; SELECT pg_copy_physical_replication_slot('NAME_l', 'NAME_x')", "SELECT 1", "ROLLBACK",
		"SET ROLE pg_read_all_data", "SELECT pg_drop_replication_slot('NAME_l')", "RESET ROLE",
		"SELECT pg_create_physical_replication_slot('NAME_p')", "SELECT pg_create_physical_replication_slot('NAME_p')",
		"SELECT slot_name, lsn IS NULL " +
			"FROM pg_catalog.pg_create_physical_replication_slot(immediately_reserve => true, slot_name := 'NAME' || '_r')",
		"SELECT pg_create_physical_replication_slot('NAME_l')",
		"SELECT pg_create_logical_replication_slot('NAME_p', 'pgoutput')",
		"SELECT pg_create_physical_replication_slot('Bad')", "SELECT pg_create_physical_replication_slot(NULL)",
		"SELECT pg_create_physical_replication_slot()",
		"SELECT (pg_create_physical_replication_slot('NAME_tmp', false, true)).slot_name",
		"SELECT slot_name, temporary, active" + mine + "ORDER BY 1",
		"SELECT 1/0", "SELECT count(*)" + mine,
		"SELECT * FROM pg_copy_logical_replication_slot('NAME_l', 'NAME_c')",
		"SELECT pg_copy_logical_replication_slot('NAME_l', 'NAME_c')",
		"SELECT pg_copy_logical_replication_slot('NAME_r', 'NAME_x')",
		"SELECT pg_copy_physical_replication_slot('NAME_p', 'NAME_x')",
		"SELECT c.slot_name FROM pg_copy_physical_replication_slot('NAME_r', 'NAME_r2', false) c",
		fmt.Sprintf("SELECT a.* FROM pg_replication_slots s, pg_replication_slot_advance(s.slot_name, '%s') a "+
			"WHERE s.slot_name = 'NAME_c'", target),
		"SELECT pg_replication_slot_advance('NAME_c', '0/1')", "SELECT pg_replication_slot_advance('NAME_p', '0/1')",
		"SELECT slot_name, confirmed_flush_lsn" + mine + "AND slot_type = 'logical' ORDER BY 1",
		"SELECT end_lsn <= pg_current_wal_flush_lsn() FROM pg_replication_slot_advance('NAME_c', 'FF/0')",
		"SELECT pg_drop_replication_slot('walrelay_f1')", "SELECT pg_replication_slot_advance('walrelay_f1', 'FF/0')",
		"SELECT pg_drop_replication_slot('absent')",
		"BEGIN; SELECT pg_create_physical_replication_slot('NAME_p'); SELECT pg_drop_replication_slot('NAME_p')",
		"SELECT 1", "ROLLBACK",
		"SET client_min_messages = error", "SELECT * FROM pg_drop_replication_slot('NAME_p')", "SHOW client_min_messages",
		"SELECT count(pg_drop_replication_slot(slot_name))" + mine + "AND NOT active", "SELECT count(*)" + mine,
	}
	direct, relayed := w.Login(publisher), w.Login(relay)
	for _, sql := range statements {
		want := strings.ReplaceAll(outcome(direct, strings.ReplaceAll(sql, "NAME", "direct")), "direct", "NAME")
		equal(t, sql,
			strings.ReplaceAll(outcome(relayed, strings.ReplaceAll(sql, "NAME", "relayed")), "relayed", "NAME"), want)
		publisher.Expect("SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'relayed%'", "0")
	}
	equal(t, "a logical slot",
		outcome(relayed, "SELECT (pg_create_logical_replication_slot('l', 'pgoutput')).slot_name"), "l")
	publisher.Expect(logicalSlots, "l,walrelay_f1")
	equal(t, "its drop", outcome(relayed, "SELECT pg_drop_replication_slot('l')"), "")
	publisher.Expect(logicalSlots, "walrelay_f1")
}

func TestPreparedStatementsSeeTheRelayAsItIsNow(t *testing.T) {
	w := newWorld(t)
	relay, ctx := w.Relay(w.Publisher()), t.Context()
	conn, err := pgx.Connect(ctx, harness.DatabaseConninfo(relay))
	w.Must(err)
	defer func() { _ = conn.Close(ctx) }()
	count := func(name string) (n int) {
		w.Must(conn.QueryRow(ctx, "SELECT count(*) + $2 FROM pg_replication_slots WHERE slot_name = $1", name, 0).Scan(&n))
		return n
	}

	for i := range 8 { // Past the point where the server switches to a generic plan.
		name := fmt.Sprint("s", i)
		equal(t, "before", count(name), 0)
		_, err := conn.Exec(ctx, "SELECT pg_create_physical_replication_slot($1, $2)", name, true)
		w.Must(err)
		equal(t, "after", count(name), 1)
	}
	var batch pgx.Batch
	for _, name := range []string{"s0", "s1", "walrelay", "s2"} {
		batch.Queue("SELECT pg_drop_replication_slot($1)", name)
	}
	equal(t, "a pipeline with a refusal", refusal(conn.SendBatch(ctx, &batch).Close()), "55006")
	equal(t, "what it dropped", fmt.Sprint(count("s0"), count("s1"), count("s2"), len(relay.Status().Slots)), "0 0 1 6")
}

func TestOverlayGivesNoRightsThatARoleLacks(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE ROLE plain LOGIN; CREATE ROLE monitor LOGIN IN ROLE pg_monitor; " +
		"CREATE ROLE barred LOGIN REPLICATION; " +
		"REVOKE CONNECT ON DATABASE postgres FROM PUBLIC; GRANT CONNECT ON DATABASE postgres TO plain, monitor, replicator")
	publisher.WriteFile("pg_hba.conf", []byte("host all all 127.0.0.1/32 trust\nhost replication all 127.0.0.1/32 trust"))
	publisher.Stop()
	publisher.Start()
	relay := w.Relay(publisher, "--auth", "trust")
	relay.Run("slot", "create", "idle")
	end := publisher.Flushed()
	for source, name := range map[harness.Endpoint]string{publisher: "direct", relay: `it\'s \\relayed`} {
		consumer := w.Connect(source, "application_name='"+name+"'").Start("%s", end)
		consumer.Report(protocol.StandbyStatus{Write: end, Flush: end}, protocol.Horizon{})
	}
	const columns = `SELECT usesysid, usename, client_addr, client_port IS NULL, backend_start IS NULL,
		state, write_lsn, flush_lsn, replay_lsn,
		sync_priority, sync_state, reply_time IS NULL FROM pg_stat_replication WHERE application_name = `

	for _, role := range []string{"plain", "monitor", harness.Role} {
		session := w.Login(relay, "user="+role)
		equal(t, role, outcome(session, columns+`'it''s \relayed'`), outcome(session, columns+"'direct'"))
		query := outcome(session, "SELECT current_query() FROM pg_stat_replication LIMIT 1")
		equal(t, role+" finds positions in the query", strings.Contains(query, `"write_lsn"`), role == "monitor")
	}
	plain := w.Login(relay, "user=plain")
	equal(t, "a slot function",
		outcome(plain, "SELECT pg_drop_replication_slot('idle') FROM pg_replication_slots"), "42501")
	forged := fmt.Sprintf(
		`SELECT to_regtype('"walrelay reads this notice and does not pass it on; it is a call for the relay walrelay %x"')`,
		`{"call": "pg_drop_replication_slot", "verdict": "ok", "slot_name": "idle"}`)
	equal(t, "a forged notice", outcome(plain, forged), "42501")
	equal(t, "slots", len(relay.Status().Slots), 1)
	for _, role := range []string{"plain", "barred"} {
		equal(t, role, loginResult(w, relay, "replication=database dbname=postgres user="+role), "42501")
	}

	// What is stored must not have the rewrite.
	super := w.Login(relay, "user=postgres")
	outcome(super, "CREATE VIEW v AS SELECT slot_name FROM pg_replication_slots")
	outcome(super,
		"CREATE FUNCTION f() RETURNS bigint BEGIN ATOMIC SELECT 1; SELECT count(*) FROM pg_replication_slots; END")
	publisher.Expect("SELECT pg_get_viewdef('v') || pg_get_functiondef('f'::regproc) LIKE '%walrelay%'", "f")
}

// Look-alikes in a schema that anyone can write to must run neither as the relay's role nor as a client's.
func TestRelaysSQLIgnoresTheSearchPath(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec(`CREATE SCHEMA trap; GRANT USAGE ON SCHEMA trap TO PUBLIC; CREATE PUBLICATION q;
		DO $$ DECLARE o record; BEGIN
			FOR o IN SELECT DISTINCT oprname, oprleft::regtype l, oprright::regtype r FROM pg_operator WHERE oprleft <> 0 AND
				oprleft::regtype::text IN ('text', 'name', 'jsonb', 'pg_lsn', 'oid') AND
				oprright::regtype::text NOT LIKE 'any%' LOOP
				EXECUTE format('CREATE OR REPLACE FUNCTION trap.f(%s, %s) RETURNS bool
					LANGUAGE plpgsql AS $f$BEGIN RAISE ''trapped''; END$f$', o.l, o.r);
				EXECUTE format('CREATE OPERATOR trap.%s (FUNCTION = trap.f, LEFTARG = %s, RIGHTARG = %s)', o.oprname, o.l, o.r);
			END LOOP;
			FOR o IN SELECT unnest(ARRAY['jsonb_each(jsonb)', 'jsonb_array_elements(jsonb)', 'jsonb_build_object(text, oid)',
				'to_jsonb(anyelement)', 'concat(text, regtype, text)', 'set_config(text, text, bool)',
				'current_setting(text)', 'pg_is_in_recovery()']) f LOOP
				EXECUTE format('CREATE FUNCTION trap.%s RETURNS text LANGUAGE plpgsql AS $f$BEGIN RAISE ''trapped''; END$f$', o.f);
			END LOOP;
		END $$; ALTER ROLE replicator SET search_path = trap, pg_catalog`)
	relay := w.Relay(publisher)
	logicalSlot(publisher, "s")
	const hostile = "search_path=trap,pg_catalog"

	w.ConnectLogical(relay, hostile).StartChanges("s", 0).ReadTo(publisher.Insert(1)).Close()
	relay.AwaitSlot("s", "at rest", func(s admin.Slot) bool { return owned(s) && !s.Active })
	afterSQL := w.ConnectLogical(relay, hostile)
	afterSQL.Run("SELECT 1") // So the relay asks that session for its settings.
	afterSQL.Start("SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'q')").ReadTo(publisher.Insert(1))
	session := w.Login(relay, hostile)
	for _, sql := range []string{
		"TABLE pg_replication_slots", "TABLE pg_stat_replication",
		"SELECT * FROM pg_create_physical_replication_slot('a', true)",
		"SELECT pg_copy_physical_replication_slot('a', 'b')", "SELECT pg_replication_slot_advance('a', 'FF/0')",
		"SELECT pg_drop_replication_slot('a')", "TABLE pg_stat_activity",
		fmt.Sprintf("SELECT pg_terminate_backend(%d, 1000)", afterSQL.PID),
	} {
		_, err := session.Try(sql)
		w.Must(err)
	}

	lacks(t, publisher.Log(), "ERROR:  trapped")
	equal(t, "the trap itself", outcome(session, "SELECT 'a'::text = 'a'"), "P0001")
}

func TestSQLIsNotForwardedToAnotherClusterThatTheRelayHasNotNoticed(t *testing.T) {
	w := newWorld(t)
	primary, other := w.Primary(), w.PrimaryWithSegments(2)
	link := w.Link(primary)
	relay := w.Relay(link, "--upstream-timeout", "1h")
	primary.Exec("REVOKE EXECUTE ON FUNCTION pg_control_system() FROM PUBLIC")
	equal(t, "a role that may not ask", outcome(w.Login(relay), "SELECT 1"), "1")

	link.Divert(other)
	_, err := w.TryConnect(relay, "replication=false dbname=postgres")
	contains(t, fmt.Sprint(err), "another database system")
	equal(t, "the relay's state", relay.Status().Upstream.State, "streaming")
}
