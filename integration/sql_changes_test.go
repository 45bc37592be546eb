package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	pgoutputOptions = "'proto_version', '1', 'publication_names', 'p'"
	// messageKinds is a select list for the type byte of each pgoutput message, such as BRIC.
	messageKinds = "SELECT string_agg(chr(get_byte(data, 0)), '') FROM "
)

// peekAt and getFrom return a call for a slot's changes. limits are upto_lsn and upto_nchanges.
func peekAt(slot, limits string) string {
	return fmt.Sprintf("pg_logical_slot_peek_binary_changes('%s', %s, %s)", slot, limits, pgoutputOptions)
}

func getFrom(slot, limits string) string {
	return strings.Replace(peekAt(slot, limits), "_peek_", "_get_", 1)
}

// directAndRelayed creates the slot direct, and a copy of it named relayed that the relay takes over.
func directAndRelayed(w *harness.World, publisher *harness.Server, relay *harness.Relay, options ...string) {
	logicalSlot(publisher, "direct")
	publisher.Exec("SELECT pg_copy_logical_replication_slot('direct', 'relayed')")
	w.ConnectLogical(relay).StartChanges("relayed", 0, options...).Close()
	relay.AwaitSlot("relayed", "at rest", atRest)
}

func TestChangesInSQLAreThoseOfADirectSlot(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("autovacuum = off")
	publisher.Exec("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE u (id int PRIMARY KEY, m mood, d date, v text); " +
		"ALTER PUBLICATION p ADD TABLE u; SELECT pg_replication_origin_create('elsewhere')")
	relay := w.Relay(publisher, "--upstream-margin", "1h") // Some calls have the backlog decoded again.
	directAndRelayed(w, publisher, relay)
	first := publisher.Insert(2)
	publisher.Exec("BEGIN; INSERT INTO u VALUES (1, 'ok', '2026-04-03'); SAVEPOINT s; UPDATE u SET v = 'größer'; " +
		"SELECT pg_logical_emit_message(true, 'in', 'a'); COMMIT")
	publisher.Exec("SELECT pg_logical_emit_message(false, 'out', 'b')")
	publisher.Exec("SELECT pg_replication_origin_session_setup('elsewhere'); DELETE FROM u")
	middle := publisher.Flushed()
	relay.AwaitFed(middle) // A walsender that saw the next commit before it had come that far would define u once more.
	publisher.Exec("ALTER TABLE u ADD w int; INSERT INTO u (id, v) VALUES (2, repeat('long', 300000)); TRUNCATE u")
	for range 6 {
		publisher.Insert(1)
	}
	end := publisher.Insert(5000)
	commit := relay.Queue("relayed")[0].CommitLSN

	const all = "SELECT lsn, xid, md5(data) FROM "
	const position = "SELECT confirmed_flush_lsn, active FROM pg_replication_slots WHERE slot_name = 'NAME'"
	upTo := func(lsn protocol.LSN) string { return fmt.Sprintf("'%s', NULL", lsn) }
	peek, get := func(limits string) string { return peekAt("NAME", limits) },
		func(limits string) string { return getFrom("NAME", limits) }
	withOptions := func(options string) string {
		return all + "pg_logical_slot_peek_binary_changes('NAME', NULL, 30" + options + ")"
	}
	statements := []string{
		all + peek(upTo(end)), all + peek("NULL, 1"), all + peek("NULL, 5"), all + peek("NULL, 6"), all + peek("NULL, -1"),
		all + peek(upTo(commit)), all + peek(upTo(commit+1)), all + peek(upTo(middle)), all + peek("'0/1', 0"),
		"SELECT max(lsn) - '0/0' AS max_lsn FROM " + peek(upTo(end)) + ";",
		"SELECT count(*) FROM " + peek("pg_catalog.pg_current_wal_lsn(), CAST(2 + 5 AS int)") + " AS c WHERE c.lsn > '0/0'",
		"SELECT n, a, pg_typeof(a), pg_typeof(b), pg_typeof(c) FROM " + peek("NULL, 1") + " WITH ORDINALITY x (a, b, c, n)",
		"SELECT " + peek("NULL, 1"), "SELECT pg_logical_slot_peek_binary_changes.xid FROM " + peek("NULL, 1"),
		"SELECT count(*) FROM " + peek("NULL, 1") + " a JOIN " + peek("NULL, 9") + " b USING (lsn)",
		all + "pg_logical_slot_peek_binary_changes(upto_nchanges => 1, slot_name => lower('NAME'), upto_lsn => NULL, " +
			"VARIADIC options => ARRAY[" + pgoutputOptions + "])",
		withOptions(", " + pgoutputOptions + ", 'messages', 'true', 'binary', 'true'"),
		"SET DateStyle = 'SQL, DMY'", all + peek("NULL, 9"), "RESET DateStyle",
		withOptions(""), withOptions(", 'odd'"), withOptions(", 'a', NULL"), withOptions(", VARIADIC NULL"),
		withOptions(", VARIADIC '{{a,b},{c,d}}'"), withOptions(", " + pgoutputOptions + ", 'nonsense', '1'"),
		"SELECT * FROM pg_logical_slot_peek_changes('NAME', NULL, NULL, " + pgoutputOptions + ")",
		all + peek("NULL, 1 / 0"), "BEGIN", withOptions(""), all + peek("NULL, 1"), "ROLLBACK",
		"SET ROLE pg_read_all_data", all + get("NULL, 1"), "RESET ROLE",
		all + get("NULL, NULL") + " LIMIT 0", all + get("NULL, NULL") + " WHERE nonsense", position,
		all + get(upTo(first)), position, all + get("NULL, 1") + " LIMIT 1", position,
		"BEGIN", all + get(upTo(middle)), "ROLLBACK", position,
		"SELECT 1 / (count(*) - count(*)) FROM " + get("NULL, 4"), position,
		"BEGIN", "DECLARE c CURSOR FOR " + all + get("NULL, 4"), position, "FETCH 1 FROM c", position,
		all + peek("NULL, 4"), "FETCH ALL FROM c", "COMMIT",
		"CREATE TEMP TABLE kept AS " + all + get("NULL, 1"), "TABLE kept", position,
	}
	talk := func(source harness.Endpoint, slot string) (lines []string) {
		session := w.Login(source)
		note := func(text string) { lines = append(lines, strings.ReplaceAll(text, slot, "NAME")) }
		for _, sql := range statements {
			note(sql + ": " + worded(session, strings.ReplaceAll(sql, "NAME", slot)) + string(session.Conn.TxStatus()))
		}

		conn, err := pgx.Connect(t.Context(), harness.DatabaseConninfo(source))
		w.Must(err)
		defer func() { _ = conn.Close(t.Context()) }()
		const prepared = "SELECT $4::int, string_agg(lsn || md5(data), ',') FROM pg_logical_slot_%s_binary_changes(" +
			"$1, $2, $3, 'proto_version', '1', 'publication_names', $5)"
		noteRow := func(row pgx.Row) error {
			var n int
			var rows string
			err := row.Scan(&n, &rows)
			note(fmt.Sprint(n, rows, err))
			return nil
		}
		for i := range 7 { // Past the point where the server switches to a generic plan.
			w.Must(noteRow(conn.QueryRow(t.Context(), fmt.Sprintf(prepared, "peek"), slot, end.String(), i, i, "p")))
		}
		var batch pgx.Batch
		for _, function := range []string{"get", "peek", "get"} {
			batch.Queue(fmt.Sprintf(prepared, function), slot, nil, 1, 0, "p").QueryRow(noteRow)
		}
		w.Must(conn.SendBatch(t.Context(), &batch).Close())

		// After an error the server skips the rest of a pipeline, and a get in it must confirm nothing.
		c := w.Connect(source, "replication=false dbname=postgres")
		execute := func(sql string) []pgproto3.Message {
			return []pgproto3.Message{&pgproto3.Parse{Query: sql}, &pgproto3.Bind{}, &pgproto3.Execute{}}
		}
		c.Send(append(execute("SELECT 1 / 0"), append(execute(all+getFrom(slot, "NULL, 1")), &pgproto3.Sync{})...)...)
		note(c.Read())
		c.Send(append(execute(messageKinds+peekAt(slot, "NULL, 1")),
			&pgproto3.Describe{ObjectType: 'S'}, &pgproto3.Sync{})...)
		note(c.Read())
		note(c.Run("%s", messageKinds+peekAt(slot, "NULL, 1")))

		stream := w.ConnectLogical(source).StartChanges(slot, 0)
		note(strings.ReplaceAll(worded(session, all+peekAt(slot, "NULL, 1")), fmt.Sprint(stream.PID), "PID"))
		worded(session, fmt.Sprintf("SELECT pg_terminate_backend(%d, 60000)", stream.PID))
		note(worded(session, "SELECT count(*), md5(string_agg(data, '')) FROM "+getFrom(slot, upTo(end))))
		note(worded(session, strings.ReplaceAll(position, "NAME", slot)))
		return lines
	}
	direct := talk(publisher, "direct")
	sameLines(t, talk(relay, "relayed"), direct)
	equal(t, "the first peek has the rows", strings.Count(direct[0], "\n") > 5000, true)
	lacks(t, relay.Log(), "keeps asking")

	// A call has all that was committed before it.
	session := w.Login(relay)
	outcome(session, all+getFrom("relayed", "NULL, NULL"))
	for range 5 {
		publisher.Insert(1)
		equal(t, "a new row", outcome(session, "SELECT count(*) FROM "+getFrom("relayed", "NULL, NULL")+
			" WHERE get_byte(data, 0) = ascii('I')"), "1")
	}

	// Directly these queries succeed, so the relay's refusal must not cost the rows of their first call.
	publisher.Insert(1)
	count := "SELECT count(*) FROM " + getFrom("relayed", "NULL, NULL")
	for _, joint := range []string{"; ", " UNION ALL "} {
		equal(t, "two gets with "+joint, outcome(session, count+joint+count), "0A000")
	}
	equal(t, "the rows after those", outcome(session, messageKinds+getFrom("relayed", "NULL, NULL")), "BRIC")

	// A feed with that encoding would read the options' UTF-8 as other names.
	equal(t, "an option outside ASCII", outcome(w.Login(relay, "client_encoding=LATIN1"),
		strings.Replace(count, "'p'", "'p,' || chr(246)", 1)), "0A000")

	// Stored code runs on the primary alone. Its client must not take the slot for dropped.
	publisher.Exec("CREATE FUNCTION changes(s name) RETURNS bigint LANGUAGE sql AS " +
		"$$SELECT count(*) FROM pg_logical_slot_get_binary_changes(s, NULL, NULL, " + pgoutputOptions + ")$$")
	fresh := w.Login(relay)
	equal(t, "stored code", outcome(fresh, "SELECT changes('relayed')")+outcome(fresh, "SELECT changes('absent')"),
		"0A00042704")

	// Each of these would make the primary refuse the call.
	refusals := [][2]string{{"REVOKE EXECUTE ON FUNCTION pg_logical_slot_get_binary_changes FROM PUBLIC",
		"GRANT EXECUTE ON FUNCTION pg_logical_slot_get_binary_changes TO PUBLIC"}}
	if publisher.Exec("SELECT count(*) FROM pg_settings WHERE name = 'output_plugin_libraries'") == "1" {
		refusals = append(refusals, [2]string{"ALTER ROLE replicator SET output_plugin_libraries = ''",
			"ALTER ROLE replicator RESET output_plugin_libraries"})
	}
	publisher.Insert(1)
	for _, statements := range refusals {
		publisher.Exec(statements[0])
		equal(t, statements[0], outcome(w.Login(relay), count), "42501")
		publisher.Exec(statements[1])
	}
	contains(t, outcome(session, messageKinds+getFrom("relayed", "NULL, NULL")), "BRIC")
}

func TestAGetConfirmsOnlyWhatItsClientWasGiven(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("autovacuum = off")
	relay := w.Relay(publisher, "--failover-wait-for", "heir",
		"--config", w.File("relay.toml", "[[slot]]\nname = 's'\nhold = [{ op = 'truncate' }]\n"))
	relay.Run("slot", "create", "heir")
	heir := w.Connect(relay).Start("SLOT heir PHYSICAL %s", segment.Floor(publisher.Flushed()))
	insert := func() protocol.LSN {
		end := publisher.Insert(1)
		heir.Report(protocol.StandbyStatus{Write: end, Flush: end}, protocol.Horizon{})
		return end
	}
	takenOver(w, publisher, relay, "s")
	session := w.Login(relay)
	const inserts = "SELECT count(*) FILTER (WHERE get_byte(data, 0) = ascii('I')) FROM "
	peek, get := inserts+peekAt("s", "NULL, NULL"), inserts+getFrom("s", "NULL, NULL")
	begin := func(on *harness.Session, sql string) <-chan string {
		result := make(chan string, 1)
		go func() { result <- worded(on, sql) }()
		relay.AwaitSlot("s", "in use", func(s admin.Slot) bool { return s.Active })
		return result
	}

	// The guard.
	unsafe := publisher.Insert(1)
	outcome(session, "SET statement_timeout = 500")
	equal(t, "a timeout", worded(session, get), "57014 canceling statement due to statement timeout")
	outcome(session, "RESET statement_timeout")
	waiting := begin(session, get)
	equal(t, "a rival", worded(w.Login(relay), get),
		fmt.Sprintf(`55006 replication slot "s" is active for PID %d`, session.Conn.PID()))
	w.Must(session.Conn.CancelRequest(t.Context()))
	equal(t, "a cancel request", <-waiting, "57014 canceling statement due to user request")
	waiting = begin(session, get)
	heir.Report(protocol.StandbyStatus{Write: unsafe, Flush: unsafe}, protocol.Horizon{})
	equal(t, "once the standby has the row", <-waiting, "1")

	// A connection that is lost after the call has run.
	insert()
	doomed := w.Login(relay)
	waiting = begin(doomed, "SELECT pg_sleep(600) FROM "+getFrom("s", "NULL, NULL"))
	publisher.Await("SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE wait_event = 'PgSleep'", "1")
	contains(t, <-waiting, "57P01")
	relay.AwaitSlot("s", "at rest", atRest)

	// A cursor whose rows another session gets first.
	outcome(session, "BEGIN")
	outcome(session, "DECLARE c CURSOR FOR "+get)
	equal(t, "the other session", outcome(w.Login(relay), get), "1")
	equal(t, "the cursor", outcome(session, "FETCH ALL FROM c"), "55006")
	outcome(session, "ROLLBACK")

	// A client that peeks, and then discards the same range, while a gate opens.
	insert()
	stopAt := publisher.Commit("INSERT INTO t (v) VALUES ('stop')")
	skipped := publisher.Commit("INSERT INTO t (v) VALUES ('skipped')")
	end := insert()
	relay.Run("queue", "skip", "s", "--xid", skipped)
	relay.Run("queue", "stop-before", "s", "--xid", stopAt)
	equal(t, "a peek at a stop point", outcome(session, peek), "1")
	relay.Run("slot", "resume", "s")
	relay.Stop()
	relay.Start()
	heir = w.Connect(relay).Start("SLOT heir PHYSICAL %s", segment.Floor(end))
	insert()
	session = w.Login(relay)
	equal(t, "an advance", outcome(session, fmt.Sprintf("SELECT pg_replication_slot_advance('s', '%s')", end)), "55000")
	equal(t, "the get after that peek", outcome(session, get), "1")
	equal(t, "the rest", outcome(session, peek)+outcome(session, get), "33")
	relay.Run("slot", "set", "s", "--delay", "1h")
	insert()
	equal(t, "under a delay", outcome(session, get), "0")
	equal(t, "an advance by a client that takes the slot for empty",
		outcome(session, "SELECT pg_replication_slot_advance('s', pg_current_wal_lsn())"), "55000")
	relay.Run("slot", "set", "s", "--delay", "0")
	equal(t, "without it", outcome(session, get), "1")

	// What others are shown between a client's peek and its get, or a glance of its own, changes nothing for that get.
	relay.Run("slot", "pause", "s")
	insert()
	equal(t, "a peek at a paused slot", outcome(session, peek), "0")
	relay.Run("slot", "resume", "s")
	equal(t, "a monitor's peek", outcome(w.Login(relay, "application_name=monitor"), peek), "1")
	equal(t, "a peek at nothing", outcome(session, inserts+peekAt("s", "'0/1', NULL")), "0")
	equal(t, "the get that discards", outcome(session, get), "0")
	equal(t, "the row", outcome(session, peek), "1")

	publisher.Exec("TRUNCATE t")
	insert()
	equal(t, "up to a hold, and at it", outcome(session, get)+outcome(session, get), "10")
	relay.Run("slot", "resume", "s")
	equal(t, "past it", outcome(session, get), "1")
}
