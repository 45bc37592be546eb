package integration

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"unicode"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// rowsIn returns the rows of some tables, with the partitions that they are in.
func rowsIn(s *harness.Server, tables ...string) (text string) {
	for _, table := range tables {
		text += table + ":\n" + s.Exec("SELECT tableoid::regclass::text, "+
			"CASE WHEN length(x::text) < 1000 THEN x::text ELSE md5(x::text) END FROM "+table+" x ORDER BY 1, 2") + "\n"
	}
	return text
}

func TestTheHowToUndoesAMistakeUnderLoad(t *testing.T) {
	w := newWorld(t)
	publisher, subscriber := w.Publisher(), w.Primary()
	both(`CREATE TABLE orders (id serial PRIMARY KEY, price numeric, "note é" text, doc json);
		CREATE TABLE items (id int REFERENCES orders ON DELETE CASCADE, n int, PRIMARY KEY (id, n))`, publisher, subscriber)
	publisher.Exec(`ALTER PUBLICATION p ADD TABLE orders, items;
		INSERT INTO orders (price, doc) SELECT i / 7.0, '{"a":  1}' FROM generate_series(1, 1100) i;
		INSERT INTO items SELECT id, 1 FROM orders WHERE id < 100`)
	relay := w.Relay(publisher, "--spool-retain", "0")
	subscriber.Subscribe(relay, "reporting", "p", quickFlush)
	relay.Run("slot", "set", "reporting", "--delay", "1h")
	stopWriting := keepWriting(w, publisher, "t")

	const kept = `(SELECT id, price, doc::text FROM orders WHERE id > 0) o FULL JOIN items USING (id)`
	const sum = "SELECT count(*), sum(hashtext(concat_ws(',', id, price, doc, n))) FROM " + kept
	for i, mistake := range []string{
		`UPDATE orders SET price = 0, doc = NULL`, `DELETE FROM orders`, `TRUNCATE orders RESTART IDENTITY CASCADE`,
	} {
		publisher.Exec("UPDATE orders SET price = price + 1 WHERE id % 2 = 0") // The replica has yet to get this.
		before := publisher.Exec(sum)
		xid := publisher.Commit(mistake)
		publisher.Exec(fmt.Sprintf(`INSERT INTO orders (id) VALUES (%d); UPDATE orders SET "note é" = 'later'`, -1-i))
		relay.AwaitFed(publisher.Flushed())
		contains(t, relay.Refused("queue", "undo", "reporting", "--xid", xid), "--from", "REPLICA IDENTITY FULL")

		contains(t, relay.Shell(w.Dir(), howTo(w, "Undoing a mistake", "745", xid,
			"host=replica dbname=shop", subscriber.SuperConninfo(), "host=primary dbname=shop", publisher.SuperConninfo())),
			"\n"+xid+" ")
		publisher.Expect(sum, before)
		publisher.Expect(`SELECT count(*) FROM orders WHERE "note é" = 'later'`, fmt.Sprint(1101+i))
	}
	publisher.Expect("SELECT nextval('orders_id_seq')", "1101")
	stopWriting()
	relay.Run("slot", "set", "reporting", "--delay", "1ms") // An hour passes.
	subscriber.AwaitSame(publisher, "t", "orders", "items")

	t.Log("A skip spoils the subscriber's old values even after it has left the spool.")
	relay.Run("slot", "pause", "reporting")
	relay.Run("queue", "skip", "reporting", "--xid", publisher.Commit("UPDATE orders SET price = 7 WHERE id = 1"))
	relay.Run("slot", "resume", "reporting")
	end := publisher.Insert(2000)
	subscriber.AwaitEqual(publisher)
	publisher.Insert(1)
	relay.Await("a trimmed feed", func(s admin.Status) bool { return s.Feeds[0].StartLSN >= end })
	undo := func() harness.Result {
		relay.Run("slot", "pause", "reporting")
		defer relay.Run("slot", "resume", "reporting")
		xid := publisher.Commit("DELETE FROM orders WHERE id = (SELECT min(id) FROM orders WHERE id > 0)")
		relay.Run("queue", "stop-before", "reporting", "--xid", xid, "--catch-up")
		return relay.Try("queue", "undo", "reporting", "--xid", xid, "--from", subscriber.SuperConninfo())
	}
	contains(t, undo().Stderr, "has left the spool", "--undo-skips")
	relay.Run("slot", "set", "reporting", "--delay", "0")
	relay.Run("resync", "reporting", "--subscriber", subscriber.SuperConninfo(), "--undo-skips")
	contains(t, undo().Stdout, `INSERT INTO "public"."orders"`)
}

const oddTable = `"my.schema".U&"a ""b""\000a\\é"`

// undoTables are added to awkwardTables.
const undoTables = `
	CREATE EXTENSION citext SCHEMA "my.schema";
	CREATE DOMAIN "it's $do$" AS int NOT NULL;
	CREATE TABLE mixed (k "my.schema".citext PRIMARY KEY, found "it's $do$", t json, span interval, at timestamptz,
		twice int GENERATED ALWAYS AS (found * 2) STORED, n int GENERATED ALWAYS AS IDENTITY UNIQUE);
	CREATE TABLE root (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
	CREATE TABLE low PARTITION OF root FOR VALUES FROM (0) TO (10);
	CREATE TABLE high PARTITION OF root DEFAULT;
	CREATE TABLE leaf (id int PRIMARY KEY, root int REFERENCES root ON UPDATE CASCADE ON DELETE SET NULL);
	CREATE TABLE elder (id int PRIMARY KEY, v text);
	CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (elder);
	CREATE TABLE ticket (id int PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY);
	CREATE TABLE stub (id int PRIMARY KEY REFERENCES ticket ON DELETE CASCADE);
	CREATE TABLE history (id int);
	ALTER TABLE history REPLICA IDENTITY FULL;
	ALTER TABLE bare REPLICA IDENTITY FULL;
	CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
		AS 'BEGIN INSERT INTO public.history VALUES (NEW.id); RETURN NEW; END';
	CREATE TRIGGER note AFTER UPDATE ON low FOR EACH ROW EXECUTE FUNCTION note()`

var undoTableNames = []string{
	oddTable, "builtin", "bare", "mixed", "root", "leaf", "elder", "history", "ticket", "stub",
}

const undoRows = `
	INSERT INTO mixed (k, found, t, span, at) VALUES ('a', 1, '{"a":  1}', '1 day', '2026-02-03 04:05+02'),
		('b', 2, 'null', NULL, NULL), ('', 3, NULL, '-1 mon', 'infinity');
	INSERT INTO root VALUES (1, 'x'), (2, 'y'), (11, 'z'); INSERT INTO leaf VALUES (1, 1), (2, 2), (3, 11);
	INSERT INTO elder VALUES (1), (2); INSERT INTO heir VALUES (1), (2); INSERT INTO bare DEFAULT VALUES;
	INSERT INTO ticket VALUES (1); INSERT INTO stub VALUES (1)`

// mistakes are undone one by one.
var mistakes = []string{
	`UPDATE ` + oddTable + ` SET "select" = NULL; UPDATE ` + oddTable + ` SET id = DEFAULT WHERE id = 1`,
	`DELETE FROM ` + oddTable,
	`UPDATE builtin SET j = '[]', d = 0.1, n = 1200.5 WHERE ctid = (SELECT min(ctid) FROM builtin WHERE b);
		DELETE FROM builtin WHERE ctid = (SELECT min(ctid) FROM builtin WHERE r = 0.1::real AND d < 0.1);
		INSERT INTO builtin SELECT * FROM builtin; INSERT INTO bare DEFAULT VALUES`,
	`UPDATE mixed SET k = upper(k), found = 7; UPDATE mixed SET k = 'c', t = '1' WHERE k = 'A';
		INSERT INTO mixed (k, found) VALUES ('a', 9); UPDATE mixed SET n = DEFAULT, span = '24 hours';
		DELETE FROM mixed WHERE k = 'c'; UPDATE mixed SET found = found`,
	`UPDATE root SET id = 3 WHERE id = 1; UPDATE root SET id = 12 WHERE id = 3; DELETE FROM root WHERE id = 2;
		UPDATE ONLY elder SET v = 'new'; DELETE FROM ONLY elder WHERE id = 2`,
	`UPDATE ticket SET n = DEFAULT`,
}

// undoWorld has the awkward tables on a publisher and on its subscriber s, which is delayed.
type undoWorld struct {
	hub
	t *testing.T
}

func (u undoWorld) from() []string { return []string{"--from", u.subscriber.SuperConninfo()} }

// script returns the undo of some transactions, after it has brought the subscriber before the first.
func (u undoWorld) script(xids ...string) string {
	u.t.Helper()
	u.relay.Run("queue", "stop-before", "s", "--xid", xids[0], "--catch-up")
	return u.undo(strings.Join(xids, ","), u.from()...)
}

func (u undoWorld) undo(xids string, flags ...string) string {
	u.t.Helper()
	script := u.relay.Run(append([]string{"queue", "undo", "s", "--xid", xids}, flags...)...)
	if strings.ContainsFunc(script, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) {
		u.t.Errorf("control characters in %.2000q", script)
	}
	return script
}

func (u undoWorld) refused(xids string, flags ...string) string {
	u.t.Helper()
	result := u.relay.Try(append([]string{"queue", "undo", "s", "--xid", xids}, flags...)...)
	equal(u.t, "status and output", fmt.Sprint(result.Status, result.Stdout), "1")
	return result.Stderr
}

// undoes checks that a script brings the tables back to what they were before a mistake.
func (u undoWorld) undoes(mistake string, script func(xid string) string) {
	u.t.Helper()
	before := rowsIn(u.publisher, undoTableNames...)
	u.publisher.Psql(script(u.publisher.Commit(mistake)))
	equal(u.t, "after undoing "+mistake, rowsIn(u.publisher, undoTableNames...), before)
}

// fails checks that a script fails for a cause, and changes nothing.
func (u undoWorld) fails(script, cause string) {
	u.t.Helper()
	before := rowsIn(u.publisher, undoTableNames...)
	_, err := u.publisher.Try(script)
	contains(u.t, strings.TrimPrefix(fmt.Sprint(err), script), cause)
	equal(u.t, "after the failure", rowsIn(u.publisher, undoTableNames...), before)
}

func TestUndo(t *testing.T) {
	w := newWorld(t)
	publisher, subscriber := w.Publisher("max_prepared_transactions = 2"), w.Primary("max_prepared_transactions = 2")
	// A subscriber cannot find a row by a value of the type json.
	both(awkwardTables+";"+undoTables+"; ALTER TABLE builtin ALTER j TYPE jsonb USING NULL", publisher, subscriber)
	publisher.Exec("DROP PUBLICATION p; CREATE PUBLICATION p FOR TABLE t, custom, heir, parent, child, " +
		strings.Join(undoTableNames, ", ") + " WITH (publish_via_partition_root)")
	publisher.Exec(strings.Join([]string{awkwardChanges[0], awkwardChanges[2], undoRows}, ";"))
	relay := w.Relay(publisher)
	options := []string{quickFlush}
	if w.Version >= 15 {
		options = append(options, "two_phase")
	}
	subscriber.Subscribe(relay, "s", "p", options...)
	if w.Version >= 15 {
		subscriber.Await("SELECT subtwophasestate FROM pg_subscription", "e")
	}
	relay.Run("slot", "set", "s", "--delay", "1h")
	stopWriting := keepWriting(w, publisher, "t")
	u := undoWorld{hub: hub{World: w, publisher: publisher, subscriber: subscriber, relay: relay}, t: t}

	for _, mistake := range mistakes {
		u.undoes(mistake, func(xid string) string { return u.script(xid) })
	}
	u.undoTruncate()
	u.undoSeveral()
	u.checkTheSubscriber()
	u.keepLaterChanges()
	u.undoAfterMigrations()

	// The binary format gives other texts than the subscriber has for the same rows.
	relay.Run("slot", "set", "s", "--delay", "0")
	relay.Run("slot", "resume", "s")
	subscriber.AwaitSame(publisher, undoTableNames...)
	subscriber.Exec("ALTER SUBSCRIPTION s SET (binary)")
	relay.Await("a binary feed", func(s admin.Status) bool {
		return slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool { return f.Binary && f.Name == s.Slots[0].Feed })
	})
	publisher.Exec("INSERT INTO t (v) VALUES ('binary')")
	subscriber.Await("SELECT count(*) FROM t WHERE v = 'binary'", "1")
	relay.Run("slot", "set", "s", "--delay", "1h")
	u.undoes(`UPDATE builtin SET i = 1; UPDATE ONLY elder SET v = 'binary'; TRUNCATE builtin`,
		func(xid string) string { return u.script(xid) })
	contains(t, u.refused(publisher.Commit("INSERT INTO custom (m) VALUES ('sad')")), "cannot convert")

	stopWriting()
	relay.Run("slot", "set", "s", "--delay", "0")
	relay.Run("slot", "resume", "s")
	subscriber.AwaitSame(publisher, append([]string{"t"}, undoTableNames...)...)
}

func (u undoWorld) undoTruncate() {
	u.undoes(`DELETE FROM builtin WHERE ctid = (SELECT min(ctid) FROM builtin WHERE b); INSERT INTO builtin (i) VALUES (1);
		UPDATE mixed SET k = 'moved' WHERE k = 'a'; DELETE FROM mixed WHERE k = 'b'; UPDATE `+oddTable+` SET "select" = '';
		TRUNCATE builtin, bare, mixed, root, leaf, ONLY elder, `+oddTable+`;
		INSERT INTO mixed (k, found) VALUES ('a', 5); TRUNCATE mixed; INSERT INTO root VALUES (1)`,
		func(xid string) string { return u.script(xid) })

	// The subscriber's table may have the rows of another publisher too.
	xid := u.publisher.Commit("TRUNCATE bare")
	script := u.script(xid)
	u.publisher.Exec("CREATE PUBLICATION other FOR TABLE bare")
	u.subscriber.Exec(fmt.Sprintf("CREATE SUBSCRIPTION other CONNECTION '%s' PUBLICATION other "+
		"WITH (enabled = false, create_slot = false, slot_name = none, copy_data = false)", u.publisher.SuperConninfo()))
	contains(u.t, u.refused(xid, u.from()...), "from elsewhere too")
	u.subscriber.Exec("DROP SUBSCRIPTION other")
	u.publisher.Psql(script)
}

// undoSeveral undoes transactions that have others between them.
func (u undoWorld) undoSeveral() {
	p := u.publisher
	const row = "SELECT k, found, t, span FROM mixed WHERE k <> '' ORDER BY 1"
	first := p.Commit("UPDATE mixed SET found = 10 WHERE k = 'a'")
	p.Exec("UPDATE mixed SET span = '2 days' WHERE k IN ('a', 'b'); UPDATE mixed SET k = 'd' WHERE k = 'b'")
	p.Exec("BEGIN; UPDATE mixed SET t = '\"never\"'; PREPARE TRANSACTION 'no'")
	p.Exec("ROLLBACK PREPARED 'no'")
	second := p.Exec("BEGIN; UPDATE mixed SET found = 11, span = NULL WHERE k = 'a'; PREPARE TRANSACTION 'yes'; " +
		"SELECT transaction FROM pg_prepared_xacts")
	contains(u.t, u.refused(second), "has not committed")
	meanwhile := p.Commit("INSERT INTO elder VALUES (100); DELETE FROM elder WHERE id = 100")
	p.Exec("COMMIT PREPARED 'yes'")
	third := p.Commit("DELETE FROM mixed WHERE k = 'd'")
	if u.Version >= 15 { // A stretch has the commit of a transaction, and not its PREPARE.
		u.relay.AwaitFed(p.Flushed())
		queued := u.relay.Queue("s", "--table", "mixed")
		contains(u.t, u.refused(meanwhile, "--through", queued[len(queued)-1].CommitLSN.String()), "only ends a prepared")
	}
	p.Psql(u.script(first, third, second))
	p.Expect(row, "a|1|{\"a\":  1}|2 days\nd|2|null|2 days")
}

func (u undoWorld) checkTheSubscriber() {
	p, relay, t := u.publisher, u.relay, u.t
	earlier, xid := p.Commit("UPDATE ONLY elder SET v = 'earlier'"), p.Commit("DELETE FROM ONLY elder")
	relay.Run("queue", "stop-before", "s", "--xid", earlier, "--catch-up")
	contains(t, u.refused(xid, u.from()...), "waiting right before transaction "+xid, "stop-before")
	relay.Run("queue", "skip", "s", "--xid", earlier, "--force")
	contains(t, u.refused(xid, u.from()...), "transaction "+earlier, "was skipped")
	relay.Run("queue", "unskip", "s", "--xid", earlier)
	script := u.script(xid)
	contains(t, u.refused(earlier, u.from()...), "is past transaction "+earlier)
	contains(t, u.refused(xid, "--from", p.SuperConninfo()), "has no subscription")
	lacks(t, u.refused(xid, "--from", "password=secret port"), "secret")

	// Another database has a subscription with the slot's name, which does not stream from it.
	u.subscriber.Exec("CREATE DATABASE clone")
	clone := u.subscriber.In("clone")
	clone.Exec(fmt.Sprintf("CREATE SUBSCRIPTION s CONNECTION '%s' PUBLICATION p WITH (connect = false)",
		harness.DatabaseConninfo(relay)))
	contains(t, u.refused(xid, "--from", clone.SuperConninfo()), "does not stand right before")

	u.subscriber.Exec("CREATE TRIGGER own BEFORE UPDATE ON elder FOR EACH ROW EXECUTE FUNCTION note(); " +
		"ALTER TABLE elder ENABLE REPLICA TRIGGER own")
	contains(t, u.refused(xid, u.from()...), `trigger "own"`)
	u.subscriber.Exec("DROP TRIGGER own ON elder")

	u.subscriber.Exec("DELETE FROM ONLY elder WHERE id = 1")
	contains(t, u.refused(xid, u.from()...), "the subscriber lacks the row")
	p.Psql(script)
	p.Expect("SELECT string_agg(v, ',') FROM ONLY elder", "earlier,earlier")
}

// undoAfterMigrations has each server fill a new column by itself. An undo must not bring the subscriber's values over.
func (u undoWorld) undoAfterMigrations() {
	p := u.publisher
	migrate := func(table, primary, subscriber string) {
		u.relay.Run("queue", "stop-before", "s", "--xid", p.Commit("INSERT INTO t (v) VALUES ('migrate')"), "--catch-up")
		p.Exec("ALTER TABLE " + table + " " + primary)
		u.subscriber.Exec("ALTER TABLE " + table + " " + cmp.Or(subscriber, primary))
	}
	p.Exec("INSERT INTO root VALUES (6, 'six'), (16, 'sixteen')")
	migrate("root", `ADD made timestamptz DEFAULT now(), ADD same interval[] DEFAULT '{1 day}', ADD none int`, "")
	u.undoes("UPDATE root SET v = 'all' WHERE id = 6; DELETE FROM root WHERE id = 16", func(xid string) string {
		script := u.script(xid)
		contains(u.t, script, "--   public.root: insert 1, set \"v\" in 1\n")
		return script
	})
	migrate("root", "DROP made, DROP same, DROP none", "")

	for _, c := range [][2]string{
		{"uuid DEFAULT gen_random_uuid()"}, {"int GENERATED BY DEFAULT AS IDENTITY"}, {"text DEFAULT now()"},
		{"int DEFAULT 1", "ADD own int"}, {"int DEFAULT 1", "ADD own int DEFAULT 2"},
	} {
		migrate("ticket", "ADD own "+c[0], c[1])
		xid := p.Commit("UPDATE ticket SET n = DEFAULT")
		u.relay.Run("queue", "stop-before", "s", "--xid", xid, "--catch-up")
		contains(u.t, u.refused(xid, u.from()...), `filled in the column "own"`)
		migrate("ticket", "DROP own", "")
	}
}

// keepLaterChanges has scripts fail that would overwrite something.
func (u undoWorld) keepLaterChanges() {
	p := u.publisher
	for _, c := range []struct{ mistake, later, cause string }{
		{"UPDATE mixed SET t = '2'", "UPDATE mixed SET t = ' 2' WHERE k = 'd'", "row (d) in public.mixed has changed since"},
		{"UPDATE mixed SET span = '1 day'", "UPDATE mixed SET span = '24 hours' WHERE k = 'a'", "has changed since"},
		{"UPDATE mixed SET found = 20", "DELETE FROM mixed WHERE k = 'd'", "or is gone"},
		{"DELETE FROM mixed WHERE k = 'a'", "INSERT INTO mixed (k, found) VALUES ('A', 0)", "duplicate key"},
		{"INSERT INTO elder VALUES (7)", "UPDATE elder SET v = '' WHERE id = 7", "has changed since"},
		{"INSERT INTO root VALUES (5)", "INSERT INTO leaf VALUES (5, 5)", "public.leaf would refer to a row"},
		{"DELETE FROM leaf WHERE id = 5", "DELETE FROM root WHERE id = 5", "violates foreign key"},
		{"DELETE FROM leaf WHERE id = 3; DELETE FROM root WHERE id = 1", "DELETE FROM root WHERE id = 11", "lacks: (11)"},
	} {
		xid := p.Commit(c.mistake)
		p.Exec(c.later)
		u.fails(u.script(xid), c.cause)
	}
	// A table without a key does not keep the script from running twice.
	script := u.undo(p.Commit("DELETE FROM builtin WHERE ctid = (SELECT min(ctid) FROM builtin WHERE b)"))
	p.Psql(script)
	u.fails(script, "is there again")
	p.Exec("INSERT INTO history VALUES (-1)")
	script = u.undo(p.Commit("INSERT INTO history VALUES (-1)"))
	p.Psql(script)
	u.fails(script, "or is gone")
}

func TestUndoFromTheStreamAlone(t *testing.T) {
	w := newWorld(t)
	p := w.Publisher()
	p.Exec("CREATE DATABASE shop")
	p = p.In("shop")
	p.Exec(awkwardTables + ";" + undoTables + "; CREATE TABLE hidden (id int REFERENCES heir ON DELETE CASCADE)")
	for _, table := range []string{oddTable, "mixed", "root", "low", "high", "leaf", "elder", "heir", "child", "ticket"} {
		p.Exec("ALTER TABLE " + table + " REPLICA IDENTITY FULL")
	}
	p.Exec("CREATE PUBLICATION p FOR TABLE custom, " + strings.Join(undoTableNames, ", "))
	if w.Version >= 18 { // REPLICA IDENTITY FULL then needs the generated columns.
		p.Exec("ALTER PUBLICATION p SET (publish_generated_columns = stored)")
	}
	p.Exec(strings.Join([]string{awkwardChanges[0], awkwardChanges[2], undoRows}, ";"))
	p.Exec("SELECT pg_create_logical_replication_slot('s', 'pgoutput')")
	u := undoWorld{hub: hub{World: w, publisher: p, relay: w.Relay(p)}, t: t}
	w.ConnectLogical(u.relay, "dbname=shop client_encoding=LATIN1",
		"options='-c datestyle=ISO,DMY -c intervalstyle=sql_standard -c timezone=Asia/Tokyo'").StartChanges("s", 0).Close()

	for _, mistake := range mistakes {
		u.undoes(mistake, func(xid string) string { return u.undo(xid) })
	}
	p.Exec(`INSERT INTO custom VALUES ('it''s', '{sad}', (1, 'a,"b'), '(1.5,2)', 3.5),
		(NULL, NULL, (NULL, NULL), NULL, NULL), (NULL, NULL, NULL, NULL, NULL)`)
	before := rowsIn(p, "custom")
	p.Psql(u.undo(p.Commit("UPDATE custom SET at = '(0,0)'") + "," + p.Commit("DELETE FROM custom WHERE m IS NULL")))
	equal(t, "custom types", rowsIn(p, "custom"), before)

	p.Exec("UPDATE custom SET ms = '{NULL}'; ALTER TABLE custom ADD made timestamptz DEFAULT now()")
	before = rowsIn(p, "custom")
	p.Psql("SET array_nulls = off;\n" + u.undo(p.Commit("DELETE FROM custom")))
	equal(t, "arrays", rowsIn(p, "custom"), before)

	// Without triggers and foreign keys it takes no superuser.
	p.Exec("CREATE ROLE plain; GRANT ALL ON elder TO plain")
	u.undoes("UPDATE ONLY elder SET v = 'x'", func(xid string) string { return "SET ROLE plain;\n" + u.undo(xid) })

	p.Exec("ALTER TABLE history REPLICA IDENTITY NOTHING")
	u.fails(u.undo(p.Commit("INSERT INTO history VALUES (0)")), "does not have a replica identity")

	cases := []struct{ before, mistake, after, cause string }{
		{"", "TRUNCATE bare", "", "does not have the rows that a TRUNCATE removes"},
		{"", "DELETE FROM heir", "", `"hidden_id_fkey" may have passed its delete on to public.hidden`},
		{
			"INSERT INTO heir VALUES (1); INSERT INTO hidden VALUES (1); ALTER TABLE hidden REPLICA IDENTITY FULL",
			"DELETE FROM heir", "ALTER PUBLICATION p ADD TABLE hidden", "may have passed its delete on to public.hidden",
		},
		{
			`CREATE TABLE split (id int REFERENCES ticket ON DELETE CASCADE, v int) PARTITION BY LIST (v);
			CREATE TABLE shown PARTITION OF split FOR VALUES IN (1); CREATE TABLE unseen PARTITION OF split DEFAULT;
			ALTER TABLE shown REPLICA IDENTITY FULL; ALTER TABLE unseen REPLICA IDENTITY FULL;
			INSERT INTO split VALUES (1, 2); ALTER PUBLICATION p ADD TABLE shown`,
			"UPDATE split SET v = 1", "", "may have moved from or to a partition",
		},
		{"UPDATE split SET v = 2", "DELETE FROM ticket", "ALTER PUBLICATION p ADD TABLE split", "delete on to public.split"},
		{"", "DELETE FROM mixed", "ALTER TABLE mixed ADD more int", "columns have changed since"},
		{"", "INSERT INTO bare DEFAULT VALUES", "DROP TABLE bare", "has been dropped"},
		{"ALTER TABLE low ENABLE ALWAYS TRIGGER note", "INSERT INTO root VALUES (4)", "", `"note" is enabled ALWAYS`},
		{"ALTER TABLE high ADD UNIQUE (id, v) DEFERRABLE", "INSERT INTO high VALUES (40)", "", "would not be checked"},
		{
			"ALTER TABLE high REPLICA IDENTITY DEFAULT; ALTER TABLE low DISABLE TRIGGER note; " +
				"ALTER PUBLICATION p SET (publish_via_partition_root)",
			"UPDATE root SET v = v || '!'", "", "a partition lacks its REPLICA IDENTITY FULL",
		},
		{
			"INSERT INTO root VALUES (41, 'lost')", "DELETE FROM root WHERE id = 41",
			"ALTER TABLE high DROP CONSTRAINT high_id_v_key, REPLICA IDENTITY FULL", "may have lacked REPLICA IDENTITY FULL",
		},
		{"", "INSERT INTO leaf VALUES (9)", "ALTER PUBLICATION p SET (publish = 'insert')", "has been altered since"},
		{"", "INSERT INTO leaf VALUES (10)", "", "are not all published"},
	}
	if w.Version >= 15 {
		cases = append(cases, []struct{ before, mistake, after, cause string }{
			{
				"ALTER PUBLICATION p SET (publish = 'insert, update, delete'); " +
					"ALTER PUBLICATION p SET TABLE ONLY elder (id), leaf WHERE (id > 0)",
				"INSERT INTO elder VALUES (8)", "", `a column list leaves out its column "v"`,
			},
			{"", "INSERT INTO leaf VALUES (11)", "", "its row filter hides rows"},
		}...)
	}
	for _, c := range cases {
		p.Exec(c.before + "; SELECT")
		xid := p.Commit(c.mistake)
		u.relay.AwaitFed(p.Flushed())
		p.Exec(c.after + "; SELECT")
		contains(t, u.refused(xid), c.cause)
	}
}
