package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

func TestSQLSeesTheRelaysSlotsOrIsRefused(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	takenOver(w, publisher, relay, "relayed")
	logicalSlot(publisher, "direct")
	const mine = " FROM pg_replication_slots WHERE slot_name = 'NAME'"
	const dropIfExists = "BEGIN IF EXISTS (SELECT" + mine + ") THEN PERFORM pg_drop_replication_slot('NAME'); END IF; END"
	direct, relayed := w.Login(publisher), w.Login(relay)
	run := func(session *harness.Session, sql, name string) string {
		return strings.ReplaceAll(outcome(session, strings.ReplaceAll(sql, "NAME", name)), name, "NAME")
	}
	run(relayed, "SELECT count(*) FROM t", "relayed")
	publisher.Exec(strings.ReplaceAll(`CREATE FUNCTION tidy() RETURNS void LANGUAGE plpgsql AS $$`+dropIfExists+`$$;
		CREATE PROCEDURE nightly() LANGUAGE sql AS 'SELECT tidy()';
		CREATE FUNCTION standard() RETURNS bigint BEGIN ATOMIC SELECT count(pg_drop_replication_slot(slot_name))`+mine+`; END;
		CREATE VIEW lag AS SELECT slot_name`+mine+`; CREATE VIEW lags AS TABLE lag;
		CREATE FUNCTION changes(s name) RETURNS bigint LANGUAGE sql AS
			$$SELECT count(*) FROM pg_logical_slot_peek_binary_changes(s, NULL, NULL,
				'proto_version', '1', 'publication_names', 'p')$$;
		CREATE FUNCTION leave() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM tidy(); RETURN NULL; END$$;
		CREATE TABLE tenants (); CREATE TRIGGER leave AFTER DELETE OR TRUNCATE ON tenants EXECUTE FUNCTION leave();
		CREATE FUNCTION evict() RETURNS void LANGUAGE sql AS 'DELETE FROM public.tenants';
		CREATE MATERIALIZED VIEW kept AS TABLE lag;
		CREATE FUNCTION harmless() RETURNS int RETURN 1;
		CREATE SCHEMA other; GRANT USAGE ON SCHEMA other TO PUBLIC;
		CREATE FUNCTION other.count() RETURNS bigint RETURN standard()`, "NAME", "relayed"))
	const options = "NULL, NULL, 'proto_version', '1', 'publication_names', 'p')"

	for _, sql := range []string{
		"BEGIN; DECLARE c CURSOR FOR SELECT slot_name" + mine + "; FETCH ALL c", "COMMIT",
		"CREATE TEMP TABLE copied AS SELECT slot_name" + mine + " WITH DATA; INSERT INTO copied SELECT 'again'" + mine +
			"; TABLE copied",
		"DELETE FROM copied c USING pg_replication_slots s WHERE s.slot_name = c.slot_name RETURNING s.slot_name",
		"SELECT 1 AS atomic, slot_name" + mine,
		"CREATE FUNCTION pg_temp.f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END; SELECT slot_name" + mine,
		"SELECT harmless(), count(*) AS lags FROM tenants", "DO $$BEGIN PERFORM harmless(); END$$",
		"SELECT changes('direct') + 0 * length('NAME')",
		"SELECT count(*) + 0 * length('NAME') FROM pg_logical_slot_peek_binary_changes('dir' || 'ect', " + options,
		"SELECT pg_copy_logical_replication_slot('NAME', 'NAME_c') IS NULL",
		"EXPLAIN (ANALYZE) SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots " +
			"WHERE slot_name = 'NAME_c'; SELECT 1",
		"SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'NAME_c'",
	} {
		want := run(direct, sql, "direct")
		lacks(t, want, "42")
		equal(t, sql, run(relayed, sql, "relayed"), want)
	}
	var copied strings.Builder
	_, err := relayed.Conn.CopyTo(t.Context(), &copied,
		"COPY (SELECT slot_name FROM pg_replication_slots WHERE slot_name = 'relayed') TO STDOUT")
	w.Must(err)
	equal(t, "COPY", copied.String(), "relayed\n")

	for _, session := range []*harness.Session{relayed, w.Login(relay, "replication=database")} {
		for _, sql := range []string{
			"DO $$" + dropIfExists + "$$", "DO 'BEGIN PERFORM Tidy(); END'", "SELECT tidy()",
			"CALL public.nightly()", "SELECT standard()",
			"DELETE FROM tenants", "TRUNCATE t, tenants", "SELECT evict()", "DO 'BEGIN DELETE FROM tenants; END'",
			"REFRESH MATERIALIZED VIEW kept",
			"SELECT other.count()", "SELECT * FROM t, lags", "PREPARE s AS SELECT pg_drop_replication_slot(slot_name)" + mine,
			"CREATE MATERIALIZED VIEW m AS SELECT slot_name" + mine, "SELECT (pg_replication_slot_advance('NAME', 'FF/0')).*",
			"SELECT pg_drop_replication_slot(slot_name) FROM pg_get_replication_slots() WHERE slot_name = 'NAME'",
			"SELECT slot_name FROM postgres.pg_catalog.pg_replication_slots",
			"SELECT slot_name" + mine + strings.Repeat(" ", 1<<20),
			"SELECT pg_drop_replication_slot('NAME'); SELECT count(*)" + mine,
			"CREATE FUNCTION pg_temp.own() RETURNS void LANGUAGE plpgsql AS $$" + dropIfExists + "$$; SELECT pg_temp.own()",
			"SELECT * FROM (VALUES ('NAME')) v(n), pg_logical_slot_peek_binary_changes(n, " + options,
			"SELECT 1; SELECT * FROM pg_logical_slot_peek_binary_changes('NAME', " + options,
		} {
			equal(t, sql[:min(len(sql), 200)], run(session, sql, "relayed"), "0A000")
		}
	}
	equal(t, "a transaction with a refusal",
		run(relayed, "BEGIN", "relayed")+run(relayed, "SELECT tidy()", "relayed")+string(relayed.Conn.TxStatus()), "0A000E")
	run(relayed, "ROLLBACK", "relayed")
	for _, sql := range []string{
		"SELECT * FROM pg_logical_slot_get_binary_changes('walrelay' || '_f1', " + options, "SELECT changes('walrelay_f1')",
	} {
		_, err := relayed.Try(sql)
		contains(t, fmt.Sprint(err), "55006", "belongs to the relay")
	}
	equal(t, "the slot", run(relayed, "SELECT slot_name"+mine, "relayed"), "NAME")
}

func TestPreparedStatementsKeepTheirRewriteOrAreRefused(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	relay.Run("slot", "create", "relayed")
	original(publisher, "direct")
	type batch = []pgproto3.Message
	send := func(c *harness.Client, batches ...batch) (answers string) {
		for _, messages := range batches {
			c.Send(append(messages, &pgproto3.Sync{})...)
		}
		for range batches {
			answers += c.Read() + "\n"
		}
		return answers
	}
	execute := func(name string) batch { return batch{&pgproto3.Bind{PreparedStatement: name}, &pgproto3.Execute{}} }
	parse := func(name, sql string) batch { return batch{&pgproto3.Parse{Name: name, Query: sql}} }
	const ordinary = "replication=false dbname=postgres"
	talk := func(source harness.Endpoint, slot string) (answers string) {
		c, count := w.Connect(source, ordinary), "SELECT count(*) FROM pg_replication_slots WHERE slot_name = '"+slot+"'"
		answers += send(c, parse("a", count), parse("b", "SELECT 7"))
		for _, messages := range []batch{
			parse("a", "SELECT 7"), execute("a"), parse("a", "nonsense"), execute("a"), parse("b", count), execute("b"),
		} {
			answers += send(c, messages)
		}
		answers += send(c, parse("a", "SELECT 7"), execute("a"))
		answers += send(c, append(parse("c", "nonsense"), &pgproto3.Close{ObjectType: 'S', Name: "a"})) +
			send(c, execute("a"))
		return answers + c.Run("DEALLOCATE a") + send(c, parse("a", "SELECT 8"), execute("a"))
	}
	equal(t, "the answers", talk(relay, "relayed"), talk(publisher, "direct"))

	c := w.Connect(relay, ordinary)
	const list = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'relayed'"
	for i := range 8 {
		var many batch
		for j := range 512 {
			many = append(many, parse(fmt.Sprint("s", 512*i+j), "TABLE pg_stat_replication")...)
		}
		lacks(t, send(c, many), "ERROR")
	}
	equal(t, "one too many", send(c, parse("last", list)), "ERROR 53400; ready\n")
	c.Run("DEALLOCATE s0")
	contains(t, send(c, parse("last", list), execute("last")), "row 1")
	pipeline := append(append(parse("", "SELECT pg_drop_replication_slot('relayed')"), execute("")...), execute("last")...)
	if answer := send(c, pipeline); !strings.Contains(answer, "row 0") {
		contains(t, answer, "ERROR 0A000")
	}
}

func TestARightThatIsRevokedIsLostToAnOpenSession(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, withRoles(w, publisher, "ann")...)
	publisher.Exec("GRANT pg_read_all_stats TO ann")
	relay.Run("slot", "create", "idle")
	w.Connect(relay, "application_name=relayed").Start("%s", publisher.Flushed())
	w.Connect(publisher, "application_name=direct").Start("%s", publisher.Flushed())
	ordinary, logical := w.Login(relay, "user=ann"), w.Login(relay, "user=ann replication=database")
	const hidden = "SELECT bool_or(state IS NULL), bool_and(state IS NULL) FROM pg_stat_replication " +
		"WHERE application_name IN ('direct', 'relayed')"
	equal(t, "with the right", outcome(ordinary, hidden)+outcome(logical, hidden), "f|ff|f")

	publisher.Exec("REVOKE pg_read_all_stats FROM ann; ALTER ROLE ann NOREPLICATION")
	equal(t, "without it", outcome(ordinary, hidden), "t|t")
	notice := fmt.Sprintf(
		`SELECT to_regtype('"walrelay reads this notice and does not pass it on; it is a call for the relay walrelay %x"')`,
		`{"call": "pg_drop_replication_slot", "verdict": "ok", "slot_name": "idle"}`)
	equal(t, "a call", outcome(ordinary, notice)+" "+outcome(logical, notice), "42501 42501")
	equal(t, "slots", len(relay.Status().Slots), 1)
}
