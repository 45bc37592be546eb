package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func TestQueueListAndShow(t *testing.T) {
	h := newHub(t)
	relay := h.relay
	both(`CREATE TABLE "Orders" (id int PRIMARY KEY, note text); ALTER TABLE "Orders" ALTER note SET STORAGE EXTERNAL`,
		h.publisher, h.subscriber)
	h.publisher.Exec(`ALTER PUBLICATION p ADD TABLE "Orders"`)
	applied := h.insert(0)[0]
	relay.AwaitSlot("s", "has applied it", func(s admin.Slot) bool { return s.LagBytes == 0 })
	equal(t, "an empty queue", relay.Run("queue", "list", "s", "--json"), "[]\n")
	relay.Run("slot", "set", "s", "--delay", "90min")
	x := []string{
		h.commit(`INSERT INTO t SELECT generate_series(1, 20000); ` +
			`INSERT INTO "Orders" VALUES (1, repeat('x', 9000)), (2, NULL), (3, 'NULL'), (4, E'a\033[2J')`),
		h.commit(`UPDATE "Orders" SET id = 9 WHERE id = 1; DELETE FROM t WHERE id <= 2; DELETE FROM "Orders" WHERE id = 2`),
		h.commit("DELETE FROM t WHERE id < 500"),
		h.commit(`TRUNCATE t, "Orders"`),
	}
	h.publisher.Exec("CREATE TABLE unpublished AS SELECT 1")
	relay.AwaitFed(h.publisher.Flushed())

	var raw []map[string]json.RawMessage
	h.Must(json.Unmarshal([]byte(relay.Run("queue", "list", "s", "--json")), &raw))
	equal(t, "transactions", len(raw), 4)
	second := fmt.Sprintf("%s %s %s %s", raw[1]["xid"], raw[1]["rows"], raw[1]["tables"], raw[1]["changes"])
	equal(t, "the second", second, x[1]+
		` 5 ["public.\"Orders\"","public.t"] [{"table":"public.\"Orders\"","op":"update","rows":1},`+
		`{"table":"public.t","op":"delete","rows":3},{"table":"public.\"Orders\"","op":"delete","rows":1}]`)
	all := relay.Queue("s")
	equal(t, "release", all[0].ReleaseTime.Sub(all[0].CommitTime).Round(10*time.Minute), 90*time.Minute)
	third := all[2].CommitTime.Format(time.RFC3339Nano)
	for flags, want := range map[string][]string{
		"--table Orders":                                 {x[0], x[1], x[3]},
		"--table other.t":                                nil,
		"--op DELETE":                                    {x[1], x[2]},
		"--op delete --min-rows 4":                       {x[1], x[2]},
		"--op delete --min-rows 4 --table t":             {x[2]},
		"--min-rows 1000":                                {x[0], x[3]},
		"--since " + third:                               {x[2], x[3]},
		"--until " + third:                               {x[0], x[1]},
		"--applied --limit 2":                            {applied, x[0]},
		"--limit 2 --after " + all[0].CommitLSN.String(): {x[1], x[2]},
	} {
		equal(t, flags, xidsOf(relay.Queue("s", strings.Fields(flags)...)), strings.Join(want, ","))
	}
	contains(t, relay.Run("queue", "list", "s", "--limit", "1"), `insert 20000 public.t, insert 4 public."Orders"`,
		"--after "+all[0].CommitLSN.String())

	shown := relay.Run("queue", "show", "s", "--table", "Orders")
	contains(t, strings.Join(strings.Fields(shown), " "), "ROW OP TABLE id note", `20001 insert public."Orders" 1 xxx`,
		"... (9000 characters)", "2 NULL", `3 "NULL"`, `4 "a\x1b[2J"`)
	byTime := relay.Run("queue", "show", "s", "--time", all[1].CommitTime.Format(time.RFC3339Nano))
	contains(t, strings.Join(strings.Fields(byTime), " "),
		`1 update public."Orders" 9 (unchanged) was 1`, "ROW OP TABLE id 2 delete public.t 0")
	equal(t, "a page of rows",
		relay.Run("queue", "show", "s", "--lsn", all[0].CommitLSN.String(), "--after", "20001", "--limit", "1", "--json"),
		"[\n"+`{"row":20002,"op":"insert","table":"public.\"Orders\"","new":[`+
			`{"name":"id","type":"pg_catalog.int4","key":true,"value":"2"},`+
			`{"name":"note","type":"pg_catalog.text","value":null}]}`+"\n]\n")

	for _, args := range []string{
		"queue list", "queue list s --op remove", "queue list s --since yesterday", "queue list s --limit 0",
		"queue list s --table a.b.c",
		"queue skip s", "queue skip s --xid x", "queue skip s --xid 1 --row 1 --table t", "queue show s --xid 1 --lsn 0/1",
		"queue show s --xid 1,2",
		"queue show s --sql --json", "queue stop-before s", "slot set s", "slot set s --delay 5", "slot set s --delay -1h",
		"slot set s --delay 400d", "slot rewind s", "slot rewind s --to 0/0", "slot create n --database postgres",
	} {
		equal(t, args, relay.Try(strings.Fields(args)...).Status, 2)
	}
	contains(t, relay.Refused("slot", "pause", "s", "--reason", strings.Repeat("x", 1001)), "at most 1000")

	// A listing that nobody reads holds up neither the slot nor the relay's end.
	for _, err := range adminclient.New(relay.Dir).Rows(t.Context(), "s", admin.RowsRequest{CommitLSN: all[0].CommitLSN}) {
		h.Must(err)
		relay.Run("slot", "set", "s", "--delay", "0")
		h.insert(1)
		h.subscriber.AwaitEqual(h.publisher)
		relay.Stop()
		break
	}
}

const awkwardTables = `
	CREATE TYPE mood AS ENUM ('sad', 'it''s');
	CREATE TYPE pair AS (a int, b text);
	CREATE DOMAIN code AS char(3);
	CREATE SCHEMA "my.schema";
	CREATE TABLE "my.schema".U&"a ""b""\000a\\é"
		(id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "select" text, big text);
	ALTER TABLE "my.schema".U&"a ""b""\000a\\é" ALTER big SET STORAGE EXTERNAL;
	CREATE TABLE builtin (b bool, i int2, l int8, r real, d float8, n numeric, c code, y bytea, u uuid,
		j json, jb jsonb, v varbit, ip inet, net cidr,
		day date, clock time, ts timestamp, tz timestamptz, span interval, texts text[], grid int[]);
	CREATE TABLE custom (m mood, ms mood[], p pair, at point, cash money);
	ALTER TABLE builtin REPLICA IDENTITY FULL;
	ALTER TABLE custom REPLICA IDENTITY FULL;
	CREATE TABLE bare ();
	CREATE TABLE parent (id int PRIMARY KEY);
	CREATE TABLE child (id int REFERENCES parent)`

var awkwardChanges = []string{
	`INSERT INTO "my.schema".U&"a ""b""\000a\\é" ("select", big)
		VALUES (E'it''s \\ a \\''; DROP TABLE t; --\n\\q\r\033é', repeat('x', 1500000)), ('', NULL), (':x $$', '')`,
	`UPDATE "my.schema".U&"a ""b""\000a\\é" SET "select" = "select" || '?'; ` +
		`DELETE FROM "my.schema".U&"a ""b""\000a\\é" WHERE id = 3`,
	`INSERT INTO builtin SELECT true, -3, 9007199254740993, 0.1, 1e-300, 1200.500, 'ab', '\x00ff',
		'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11',
		'{"a":  12345678901234567890}', '{"a": [1.10, "é"]}', '10101',
		'10.0.0.1/8', '10.0.0.0/8', '0044-03-15 BC', '23:59:59.999999',
		'2026-02-03 04:05:06.789', '2026-02-03 04:05:06.789+05:30', '-1 year 2 days -03:04:05.000006',
		ARRAY['a"b', NULL, 'NULL', E'\\,'], '[0:1][1:2]={{1,2},{3,NULL}}'
		FROM generate_series(1, 3);
	INSERT INTO builtin (r, d, n, day, ts, tz, clock, texts, y)
		VALUES ('NaN', '-Infinity', 'NaN', 'infinity', '-infinity', 'infinity', '24:00', '{}', ''),
		(NULL, 1e300, 0.000, NULL, NULL, NULL, NULL, NULL, NULL)`,
	`DELETE FROM builtin WHERE ctid = '(0,1)'; UPDATE builtin SET i = 4 WHERE ctid = '(0,2)'; UPDATE builtin SET b = b; ` +
		`UPDATE builtin SET i = 5 WHERE b IS NULL`,
	`INSERT INTO bare DEFAULT VALUES; INSERT INTO parent VALUES (1); INSERT INTO child VALUES (1);
	TRUNCATE parent CASCADE; INSERT INTO parent VALUES (2);
	UPDATE parent SET id = 3; UPDATE parent SET id = id;
	SELECT pg_logical_emit_message(true, E'a\nb', E'\nDROP TABLE t;')`,
}

// TestQueueSQLMakesTheSameChanges runs what queue show --sql prints on an empty copy of the tables.
func TestQueueSQLMakesTheSameChanges(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE DATABASE source")
	source := publisher.In("source")
	source.Exec(awkwardTables + "; CREATE PUBLICATION p FOR ALL TABLES")
	relay := w.Relay(publisher)
	slots := map[string][]string{
		"plain":  {"", "messages 'true'"},
		"binary": {"", "binary 'true'"},
		"german": {
			"client_encoding=LATIN1 options='-c datestyle=German -c intervalstyle=sql_standard -c timezone=Asia/Tokyo'",
			"binary 'false'",
		},
	}
	for slot, options := range slots {
		source.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", slot))
		w.ConnectLogical(relay, "dbname=source", options[0]).StartChanges(slot, 0, options[1]).Close()
	}
	for _, sql := range awkwardChanges {
		source.Exec(sql)
	}
	custom := source.Commit(`INSERT INTO custom VALUES ('it''s', '{sad}', (1, 'a,"b'), '(1.5,2)', 3.5),
		(NULL, NULL, (NULL, NULL), NULL, NULL), (NULL, NULL, NULL, NULL, NULL);
		UPDATE custom SET cash = 1 WHERE ctid = '(0,3)'; UPDATE custom SET m = 'sad' WHERE ctid = '(0,1)'`)
	relay.AwaitFed(source.Flushed())

	for slot := range slots {
		publisher.Exec("CREATE DATABASE copy_" + slot)
		target := publisher.In("copy_" + slot)
		target.Exec(awkwardTables)
		tables := []string{`"my.schema".U&"a ""b""\000a\\é"`, "builtin", "bare", "parent", "child", "custom"}
		for _, transaction := range relay.Queue(slot) {
			args := []string{"queue", "show", slot, "--sql", "--lsn", transaction.CommitLSN.String()}
			if slot == "binary" && fmt.Sprint(transaction.XID) == custom {
				contains(t, relay.Refused(args...), "binary format")
				equal(t, "an enum's bytes",
					*harness.Decode[[]admin.Row](relay, "queue", "show", slot, "--xid", custom)[0].New[0].Value, "69742773")
				tables = tables[:len(tables)-1]
				continue
			}
			script := relay.Run(args...)
			if strings.ContainsFunc(script, func(r rune) bool { return r != '\n' && unicode.IsControl(r) }) {
				t.Errorf("control characters in %.2000q", script)
			}
			target.Psql("SET standard_conforming_strings = " + fmt.Sprint(strings.Contains(script, "U&")) + ";\n" + script)
		}
		for _, table := range tables {
			rows := "SELECT CASE WHEN length(x::text) < 1000 THEN x::text ELSE md5(x::text) END FROM " + table + " x ORDER BY 1"
			equal(t, slot+": "+table, target.Exec(rows), source.Exec(rows))
		}
	}
}
