package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// howTo returns the first shell script under a heading of docs/delay.md, with some texts replaced by others.
func howTo(w *harness.World, heading string, replacements ...string) string {
	page, err := os.ReadFile("../docs/delay.md")
	w.Must(err)
	_, section, _ := strings.Cut(string(page), "\n## "+heading+"\n")
	_, script, _ := strings.Cut(section, "```sh\n")
	script, _, found := strings.Cut(script, "```")
	if !found {
		w.Must(fmt.Errorf("docs/delay.md has no script under %q", heading))
	}
	return strings.NewReplacer(replacements...).Replace(script)
}

// migrate follows the manual's steps for a slot that is held before a schema change, and returns their output.
func (h hub) migrate(slot, xid, migration string) string {
	dir := h.Dir()
	h.Must(os.WriteFile(filepath.Join(dir, "migration.sql"), []byte(migration), 0o600))
	return h.relay.Shell(dir, howTo(h.World, "Schema changes", "reporting", slot, "812", xid,
		"host=replica dbname=shop", h.subscriber.SuperConninfo()+" client_encoding=UTF8"))
}

// schemaMarks returns each marked transaction of a listing with its tables.
func schemaMarks(transactions []admin.Transaction) (marks string) {
	for _, t := range transactions {
		if len(t.SchemaChanges) > 0 {
			marks += fmt.Sprint(t.XID, t.SchemaChanges, " ")
		}
	}
	return marks
}

func TestASchemaChangeIsHeldForItsMigration(t *testing.T) {
	const odd = `"my.schema"."o ""é"""`
	w := newWorld(t)
	publisher, subscriber := w.Publisher(), w.Primary()
	both(`CREATE SCHEMA "my.schema"; CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE quiet (id int PRIMARY KEY);
		CREATE TABLE `+odd+` (id serial PRIMARY KEY, "größe x" varchar(5), m mood, g int GENERATED ALWAYS AS (id) STORED)`,
		publisher, subscriber)
	publisher.Exec("ALTER PUBLICATION p ADD TABLE quiet, " + odd)
	rules := w.File("relay.toml", "[[slot]]\nname = 'reporting'\nhold = [{ op = 'schema' }]")
	relay := w.Relay(publisher, "--config", rules, "--spool-retain", "0")
	subscriber.Subscribe(relay, "reporting", "p", quickFlush)
	h := hub{World: w, publisher: publisher, subscriber: subscriber, relay: relay}
	stopWriting := keepWriting(w, publisher, "t")
	const touch = "INSERT INTO " + odd + " DEFAULT VALUES"

	// Each of these has the table described again.
	for _, disturb := range []func(){
		func() {},
		func() {
			publisher.Exec("ANALYZE; ALTER TABLE " + odd + " REPLICA IDENTITY FULL, ALTER m SET DEFAULT 'calm'")
		},
		func() { publisher.Exec("TRUNCATE " + odd) },
		func() { subscriber.Disable("reporting"); subscriber.Exec("ALTER SUBSCRIPTION reporting ENABLE") },
		relay.Crash,
	} {
		disturb()
		h.commit(touch)
		subscriber.AwaitSame(publisher, odd)
	}
	lacks(t, actionsOf(harness.Decode[[]admin.AuditEntry](relay, "audit")), "hold")

	for i, c := range []struct{ migration, change, table string }{
		{"ALTER TABLE quiet ADD v text", "INSERT INTO quiet VALUES (1, 'its first change')", "public.quiet"},
		{"ALTER TABLE " + odd + ` RENAME "größe x" TO "größe.y"`, touch, odd},
		{"ALTER TABLE " + odd + ` ALTER "größe.y" TYPE varchar(9)`, touch, odd},
		{"ALTER TABLE " + odd + " ALTER m DROP DEFAULT, ALTER m TYPE text", touch, odd},
		{"ALTER TABLE " + odd + " DROP m", touch, odd},
		{"ALTER TABLE quiet RENAME TO loud", "TRUNCATE loud", "public.loud"},
	} {
		h.commit(touch)
		publisher.Exec(c.migration)
		if i == 1 { // The old description is only in the catalog and the spool, and then the new one's transaction waits.
			relay.Crash()
		}
		xid := h.commit("%s", c.change)
		h.commit("%s", strings.Replace(c.change, "(1,", "(2,", 1))
		relay.AwaitGate("reporting", "held", xid)
		if i == 2 {
			relay.Crash()
		}
		output := h.migrate("reporting", xid, c.migration)
		contains(t, output, "[schema "+c.table+"]  [hold]")
		equal(t, "holds in "+output, strings.Count(output, "[hold]"), 1)
		subscriber.AwaitSame(publisher, c.table)
	}
	stopWriting()
	subscriber.AwaitSame(publisher, "t", "loud", odd)
	lacks(t, subscriber.Log(), "missing replicated column", "does not exist")

	// A table that is new to the slot.
	const create = "CREATE TABLE fresh (id int PRIMARY KEY)"
	first := h.commit(create + "; ALTER PUBLICATION p ADD TABLE fresh; INSERT INTO fresh VALUES (1)")
	relay.AwaitGate("reporting", "held", first)
	h.migrate("reporting", first, create)
	subscriber.Exec("ALTER SUBSCRIPTION reporting REFRESH PUBLICATION")
	subscriber.AwaitCopied()
	subscriber.AwaitSame(publisher, "fresh")

	// A migration that the subscriber has not got: each change in the new shape is held, until one has gone through.
	publisher.Exec("ALTER TABLE fresh ADD v text")
	x := []string{h.commit("INSERT INTO fresh VALUES (2)"), h.commit("INSERT INTO fresh VALUES (3); " + touch),
		h.commit("INSERT INTO fresh VALUES (4)")}
	relay.AwaitGate("reporting", "held", x[0])
	relay.Run("slot", "resume", "reporting")
	subscriber.AwaitLog("missing replicated column")
	subscriber.Disable("reporting")
	relay.AwaitSlot("reporting", "inactive", inactive)
	relay.Run("queue", "skip", "reporting", "--xid", x[0])
	relay.Run("queue", "skip", "reporting", "--xid", x[1], "--table", "fresh")
	const inFresh = " [public.fresh] "
	equal(t, "marks after skips", schemaMarks(relay.Queue("reporting")), x[0]+inFresh+x[1]+inFresh+x[2]+inFresh)
	subscriber.Exec("ALTER SUBSCRIPTION reporting ENABLE")
	relay.AwaitGate("reporting", "held", x[1])
	relay.Run("slot", "resume", "reporting")
	relay.AwaitGate("reporting", "held", x[2])
	h.migrate("reporting", x[2], "ALTER TABLE fresh ADD v text")
	subscriber.Await("SELECT string_agg(id::text, ',' ORDER BY id) FROM fresh", "1,4")

	// Steps count before the consumer has had them.
	subscriber.Disable("reporting")
	relay.Run("slot", "pause", "reporting")
	x = []string{h.commit("ALTER TABLE fresh DROP v; INSERT INTO fresh VALUES (5)"),
		h.commit("INSERT INTO fresh VALUES (6)"), h.commit("ALTER TABLE fresh ADD v text; INSERT INTO fresh VALUES (7)")}
	relay.Run("queue", "step", "reporting", "--xid", x[0])
	relay.Run("queue", "step", "reporting")
	contains(t, relay.Refused("queue", "step", "reporting"), x[2], "hold rule")
	relay.Run("queue", "step", "reporting", "--xid", x[2])
	relay.Run("slot", "resume", "reporting")
	subscriber.Exec("ALTER SUBSCRIPTION reporting ENABLE")

	// The spool loses every description of the table, and the relay its memory.
	end := publisher.Insert(2000)
	subscriber.AwaitEqual(publisher)
	publisher.Insert(1)
	relay.Await("a trimmed feed", func(s admin.Status) bool { return s.Feeds[0].StartLSN >= end })
	relay.Crash()
	h.commit(touch)
	subscriber.AwaitSame(publisher, odd)
	relay.AwaitGate("reporting", "held", h.commit("ALTER TABLE loud ADD w int; INSERT INTO loud VALUES (3)"))
}

func TestASchemaHoldOutlastsPromotions(t *testing.T) {
	w := newWorld(t)
	rules := w.File("relay.toml", "")
	h, heir := clonedPair(w, "--config", rules)
	both("CREATE TABLE busy (id int); CREATE TABLE done (id int); CREATE TABLE q1 (id int); CREATE TABLE q2 (id int)",
		h.publisher, h.subscriber)
	h.publisher.Exec("ALTER PUBLICATION p ADD TABLE busy, done, q1, q2")
	h.subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION WITH (copy_data = false)")
	into := func(table string) string { return h.commit("INSERT INTO %s VALUES (1)", table) }
	add := func(table string) string { return "ALTER TABLE " + table + " ADD v text" }
	into("busy")
	h.subscriber.AwaitSame(h.publisher, "busy")

	// This DDL comes before the rule, and the rule comes after the fork.
	h.subscriber.Exec(add("done"))
	h.publisher.Exec(add("done") + ";" + add("busy"))
	heir.Await("SELECT count(v) FROM busy", "0")
	heir.Detach()
	h.commit("CREATE TABLE lost AS SELECT generate_series(1, 20000)")
	w.Must(os.WriteFile(rules, []byte("[[slot]]\nname = 's'\ndelay = '1h'\nhold = [{ op = 'schema' }]"), 0o600))
	equal(t, "reloaded", h.relay.Reload(), true)
	h.relay.AwaitGate("s", "held", into("busy"))
	h.publisher.Kill()
	heir.Promote()
	h.publisher = heir
	heir.Exec(add("q1"))
	h.relay.Await("has forked", func(s admin.Status) bool { return len(s.Feeds) == 2 })
	x := []string{into("done"), into("q1"), into("busy"), into("q1")}
	equal(t, "marks", schemaMarks(h.relay.Queue("s")), x[1]+" [public.q1] "+x[2]+" [public.busy] ")
	pass := func(xid string) {
		h.relay.AwaitGate("s", "delayed", xid)
		h.relay.Run("queue", "step", "s")
	}
	mirror := w.Mirror(h.relay, "second", "--config", rules)
	pass(x[0])
	h.relay.AwaitGate("s", "held", x[1])
	h.migrate("s", x[1], add("q1"))
	pass(x[1])
	h.relay.AwaitGate("s", "held", x[2])

	// The mirror has the hold, the shapes that were sent, and those of the catalog.
	heir.Exec(add("q2"))
	x = append(x, into("q2"))
	mirror.AwaitFed(heir.Flushed())
	h.relay.Kill()
	mirror.Run("mirror", "promote")
	h.relay = mirror
	h.subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'", harness.DatabaseConninfo(mirror)))
	mirror.AwaitGate("s", "held", x[2])
	h.migrate("s", x[2], add("busy"))
	pass(x[2])
	pass(x[3])
	mirror.AwaitGate("s", "held", x[4])
	h.migrate("s", x[4], add("q2"))
	pass(x[4])
	h.subscriber.AwaitSame(heir, "busy", "done", "q1", "q2")
	lacks(t, h.subscriber.Log(), "missing replicated column")
}

// TestTheCatalogGivesTheColumnsThatAreSent takes each slot's baseline in the middle of a migration.
func TestTheCatalogGivesTheColumnsThatAreSent(t *testing.T) {
	s := newSharers(t, `CREATE SCHEMA s; CREATE TABLE s.plain (id int, gone int, g int GENERATED ALWAYS AS (id) STORED);
		ALTER TABLE s.plain DROP gone; CREATE TABLE s.root (id int, v text) PARTITION BY LIST (id);
		CREATE TABLE mid PARTITION OF s.root DEFAULT PARTITION BY LIST (id);
		CREATE TABLE leaf (v text, id int); ALTER TABLE mid ATTACH PARTITION leaf DEFAULT;
		CREATE PUBLICATION leaves FOR TABLE s.plain, s.root; CREATE PUBLICATION everything FOR ALL TABLES;
		CREATE PUBLICATION middle FOR TABLE s.plain, mid WITH (publish_via_partition_root);
		CREATE PUBLICATION roots FOR ALL TABLES WITH (publish_via_partition_root)`, unshared)
	// Each publication's slot is to have these tables marked.
	want := map[string]string{
		"leaves": "[s.plain public.leaf]", "everything": "[s.plain public.leaf]",
		"middle": "[s.plain public.mid]", "roots": "[s.plain s.root]",
	}
	if s.Version >= 15 {
		s.publisher.Exec(`CREATE PUBLICATION schemas FOR TABLES IN SCHEMA s;
			CREATE PUBLICATION lists FOR TABLE s.plain, s.root (id) WITH (publish_via_partition_root)`)
		want["schemas"], want["lists"] = "[s.plain public.leaf]", "[s.plain]"
	}
	if s.Version >= 18 {
		s.publisher.Exec("CREATE PUBLICATION stored FOR TABLE s.plain WITH (publish_generated_columns = stored)")
		want["stored"] = "[s.plain]"
	}
	for name := range want {
		s.add(name, "")
	}
	const change = "INSERT INTO s.plain VALUES (1); INSERT INTO s.root VALUES (1)"
	const migration = "ALTER TABLE s.plain ADD x int; ALTER TABLE s.root ADD x int"
	session := s.publisher.Session()
	run(s.World, session, "BEGIN", migration)
	for name := range want {
		s.relay.Run("slot", "pause", name)
	}
	run(s.World, session, "ROLLBACK")
	same := s.publisher.Commit(change)
	other := s.publisher.Commit(migration + ";" + change)
	s.relay.AwaitFed(s.publisher.Flushed())
	for name, tables := range want {
		equal(t, "marks of "+name, schemaMarks(s.relay.Queue(name)), other+" "+tables+" ")
		s.relay.Run("queue", "skip", name, "--xid", same, "--force") // That leaves only the baseline to go by.
		equal(t, "marks by the baseline of "+name, schemaMarks(s.relay.Queue(name)), other+" "+tables+" ")
	}
}

func TestSchemaMarksGoByWhatASlotGets(t *testing.T) {
	w := newWorld(t)
	s := sharersIn(t, w, twoTables)
	s.publisher.Configure("max_prepared_transactions = 2")
	s.publisher.Stop()
	s.publisher.Start()
	s.relay = w.Relay(s.publisher)
	relay, commit := s.relay, s.publisher.Commit
	marks := func(slot string, flags ...string) string {
		relay.AwaitFed(s.publisher.Flushed())
		return schemaMarks(relay.Queue(slot, flags...))
	}
	const intoA, inA = "INSERT INTO a (id) SELECT count(*) FROM a", " [public.a] "

	// The queue of pa begins on a feed of its own, and goes on on a shared one.
	s.add("pa", "")
	commit(intoA)
	s.add("pb", "")
	relay.Run("slot", "set", "pb", "--delay", "1h")
	s.exec("ALTER TABLE a ADD x int")
	s.awaitGroups("pa pb")
	added := commit(intoA)
	next := commit(intoBoth)
	equal(t, "marks of pa", marks("pa"), added+inA)
	equal(t, "marks of pb", marks("pb"), "")

	const large = "INSERT INTO a (id) SELECT generate_series(%[1]d, %[1]d + 2999)"
	s.exec("BEGIN; " + fmt.Sprintf(large, 10000) + "; SAVEPOINT s; ALTER TABLE a ADD y int; " +
		fmt.Sprintf(large, 15000) + "; ROLLBACK TO s; " + intoA + "; COMMIT")
	thereAndBack := commit(fmt.Sprintf("ALTER TABLE a ADD y int; "+large+"; ALTER TABLE a DROP y; "+intoA, 20000))
	commit(intoA)
	all := added + inA + thereAndBack + inA
	equal(t, "marks with large transactions", marks("pa"), all)
	equal(t, "filtered", xidsOf(relay.Queue("pa", "--op", "schema", "--table", "a", "--min-rows", "9")),
		added+","+thereAndBack)
	lacks(t, xidsOf(relay.Queue("pa", "--min-rows", "2")), added) // A mark is no row.
	after := relay.Queue("pa", "--op", "schema")[0].CommitLSN.String()
	equal(t, "marks on a later page", marks("pa", "--after", after), thereAndBack+inA)

	relay.Run("queue", "skip", "pa", "--xid", added, "--force")
	equal(t, "marks after a skip", marks("pa"), added+inA+next+inA+thereAndBack+inA)
	relay.Run("queue", "unskip", "pa", "--xid", added)
	s.compare("pa")
	relay.Crash()
	equal(t, "marks of what is applied", marks("pa", "--applied"), all)

	s.exec("CREATE TABLE c (id int); ALTER PUBLICATION pb ADD TABLE c")
	fresh := commit("INSERT INTO c VALUES (1)")
	s.awaitGroups("pa pb")
	w.Eventually(func() error { // Its key leaves the feed for a moment.
		if got := marks("pb"); got != fresh+" [public.c] " {
			return fmt.Errorf("marks of a new table: %q", got)
		}
		return nil
	})
	if w.Version < 15 {
		return
	}

	// A transaction that the consumer gets while it runs counts too.
	live := s.ConnectLogical(relay).
		Start("SLOT pa LOGICAL 0/0 (proto_version '2', publication_names 'pa', streaming 'on')").ReadTo(s.publisher.Flushed())
	session := s.publisher.Session()
	run(w, session, "BEGIN", "ALTER TABLE a DROP x", fmt.Sprintf(large, 30000),
		"SAVEPOINT s", "ALTER TABLE a ADD y int", fmt.Sprintf(large, 40000))
	s.exec("CHECKPOINT")
	live.ReadUntil(func() bool {
		_, streamed, _ := strings.Cut(live.Kinds(), "S")
		return strings.Count(streamed, "I") > 3000
	})
	run(w, session, "ROLLBACK TO s", "COMMIT")
	confirm(live.ReadTo(s.publisher.Flushed()))
	contains(t, live.Kinds(), "c")
	live.Close()
	relay.AwaitSlot("pa", "inactive", inactive)
	commit(intoA)
	equal(t, "marks after a streamed change", marks("pa"), "")

	s.exec("SELECT pg_create_logical_replication_slot('two', 'pgoutput', false, true)")
	s.ConnectLogical(relay).
		Start("SLOT two LOGICAL 0/0 (proto_version '3', publication_names 'pa', two_phase 'on')").Close()
	relay.Run("slot", "set", "two", "--delay", "1h")
	s.exec("BEGIN; ALTER TABLE a ADD z int; "+intoA+"; PREPARE TRANSACTION 'g'", "ROLLBACK PREPARED 'g'")
	back := commit(intoA)
	relay.AwaitFed(s.publisher.Flushed())
	prepare := relay.Queue("two")[0]
	equal(t, "the first step", prepare.TwoPhase, "prepare")
	equal(t, "marks of a two-phase slot", marks("two"), fmt.Sprint(prepare.XID)+inA+back+inA)
	equal(t, "marks of another", marks("pa"), "")
	contains(t, relay.Refused("queue", "undo", "two", "--xid", fmt.Sprint(prepare.XID)), "was rolled back")
}
