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

	dir := w.Dir()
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
		w.Must(os.WriteFile(filepath.Join(dir, "migration.sql"), []byte(c.migration), 0o600))
		output := relay.Shell(dir, howTo(w, "Schema changes",
			"812", xid, "host=replica dbname=shop", subscriber.SuperConninfo()+" client_encoding=UTF8"))
		contains(t, output, "[schema "+c.table+"]  [hold]")
		equal(t, "holds in "+output, strings.Count(output, "[hold]"), 1)
		subscriber.AwaitSame(publisher, c.table)
	}
	stopWriting()
	subscriber.AwaitSame(publisher, "t", "loud", odd)
	lacks(t, subscriber.Log(), "missing replicated column", "does not exist")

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
	run(w, session, "BEGIN", "ALTER TABLE a DROP x", fmt.Sprintf(large, 30000))
	s.exec("CHECKPOINT")
	live.ReadUntil(func() bool { return strings.Contains(live.Kinds(), "SR") })
	run(w, session, "COMMIT")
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
