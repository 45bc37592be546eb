package integration

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// parallelWorld is a subscriber that applies the slot s with four workers. It waits for each row of the table t.
type parallelWorld struct {
	*harness.World
	primary, subscriber *harness.Server
	relay               *harness.Relay
}

// newParallelWorld makes some further tables on both servers, and publishes all. Before PostgreSQL 16 it checks the
// refusal of parallel apply, and returns nil.
func newParallelWorld(t *testing.T, schema string) *parallelWorld {
	w := &parallelWorld{World: newWorld(t)}
	w.primary = w.Primary("wal_level = logical")
	w.relay = w.Relay(w.primary)
	settings := []string{"deadlock_timeout = 100ms"}
	if site.Version >= 16 {
		settings = append(settings, "max_parallel_apply_workers_per_subscription = 8")
	}
	w.subscriber = w.Primary(settings...)
	w.primary.Exec(schema + "; CREATE PUBLICATION p FOR ALL TABLES WITH (publish_via_partition_root)")
	w.subscriber.Exec(schema)
	w.subscriber.WaitForEachRow("t")
	if site.Version < 16 {
		w.subscriber.Subscribe(w.relay, "s", "p", "copy_data = false")
		contains(t, w.relay.Refused("slot", "set", "s", "--parallel", "4"), "needs PostgreSQL 16")
		return nil
	}
	w.subscriber.Subscribe(w.relay, "s", "p", "streaming = parallel", "copy_data = false")
	w.relay.AwaitSlot("s", "taken over", owned)
	w.relay.Parallel("s", 4)
	w.relay.Run("slot", "pause", "s")
	return w
}

// commitEach runs a statement for each n of a range, each time as a transaction.
func (w *parallelWorld) commitEach(from, to int, sql string) {
	w.primary.Exec(fmt.Sprintf("DO $$BEGIN FOR n IN %d..%d LOOP %s; COMMIT; END LOOP; END$$", from, to, sql))
}

const insertN = "INSERT INTO t VALUES (n, 'x')"

// resume lets a paused slot's backlog go, once the relay has all of it.
func (w *parallelWorld) resume() {
	w.relay.AwaitFed(w.primary.Flushed())
	w.relay.Run("slot", "resume", "s")
}

func (w *parallelWorld) awaitParallel(what string, holds func(admin.Parallel) bool) {
	w.relay.AwaitSlot("s", what, func(s admin.Slot) bool { return holds(*s.Parallel) })
}

func (w *parallelWorld) awaitGroups() {
	w.awaitParallel("applied in parallel", func(p admin.Parallel) bool { return p.Transactions > 0 })
}

// mixedSchema has every kind of table that orders changes differently. The function state sums them up.
const mixedSchema = `
CREATE TABLE account (id int PRIMARY KEY, n int, mail text UNIQUE, big text);
ALTER TABLE account ALTER big SET STORAGE EXTERNAL;
CREATE TABLE item (account int REFERENCES account ON UPDATE CASCADE ON DELETE CASCADE, "Line" text, n int,
	PRIMARY KEY ("Line", account));
CREATE TABLE whole (id int PRIMARY KEY, n int);
ALTER TABLE whole REPLICA IDENTITY FULL;
CREATE TABLE event (n int);
CREATE TABLE part (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
CREATE TABLE part_low PARTITION OF part FOR VALUES FROM (MINVALUE) TO (0);
CREATE TABLE part_high PARTITION OF part FOR VALUES FROM (0) TO (100000);
CREATE TABLE late (id int PRIMARY KEY, n int);
CREATE FUNCTION state() RETURNS text LANGUAGE sql AS 'SELECT count(*) || '' '' || coalesce(sum(hashtext(x)), 0) FROM (
	SELECT concat_ws(''a'', id, n, mail, octet_length(big)) FROM public.account
	UNION ALL SELECT item::text FROM public.item
	UNION ALL SELECT whole::text FROM public.whole UNION ALL SELECT event::text FROM public.event
	UNION ALL SELECT ''p'' || part FROM public.part WHERE id < 100000 UNION ALL SELECT late::text FROM public.late
	) rows (x)'`

// mixedStep is a transaction that may build on one from a few to a few hundred steps before. Its row in t has the
// state that it leaves. The steps up to calm only insert, so that the relay has begun to group them by the others.
const mixedStep = `DECLARE back int := n - 1 - (random() * random() * 400)::int; BEGIN
	CASE (CASE WHEN n <= calm THEN 0 ELSE n / 50 % 10 END)
	WHEN 0, 5 THEN INSERT INTO account VALUES (n, 0, n, CASE WHEN n % 50 = 0 AND n > calm THEN repeat('b', 200000) END);
		INSERT INTO item VALUES (n, 'a', 0);
	WHEN 1 THEN UPDATE account a SET n = a.n + 1 WHERE id = back;
	WHEN 2 THEN UPDATE account SET id = n WHERE id = back;
	WHEN 3 THEN INSERT INTO whole VALUES (n, 0); INSERT INTO event VALUES (n); INSERT INTO part VALUES (n, 0);
		INSERT INTO late VALUES (100000 + n, 0);
	WHEN 4 THEN UPDATE late l SET n = l.n + 1 WHERE id = 100000 + n - 15; UPDATE part SET id = -id WHERE id = back;
		IF n % 50 > 30 THEN UPDATE whole w SET n = w.n + 1 WHERE id = back; END IF;
	WHEN 6 THEN UPDATE account a SET n = a.n + 1 WHERE id = (SELECT max(id) FROM account);
	WHEN 7 THEN DELETE FROM account WHERE id = back; UPDATE part p SET n = p.n + 1 WHERE id IN (back, -back);
	WHEN 8 THEN UPDATE item i SET n = i.n + 1 WHERE account > back - 20 AND account < back;
	ELSE IF n % 50 = 25 THEN TRUNCATE event, whole; DELETE FROM account WHERE id < n - 700; END IF;
	END CASE;
	INSERT INTO t VALUES (n, state()); END`

// witness notes, as each transaction on a subscriber commits, whether it leaves a state that the primary had.
const witness = `
CREATE TABLE seen (n bigint, right_state bool);
CREATE FUNCTION witness() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
	IF NOT EXISTS (SELECT FROM public.t WHERE id > NEW.id) THEN
		INSERT INTO public.seen SELECT NEW.id, count(*) = NEW.id AND public.state() = NEW.v FROM public.t;
	END IF;
	RETURN NULL; END';
CREATE CONSTRAINT TRIGGER witness AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION witness();
ALTER TABLE t ENABLE REPLICA TRIGGER witness`

func TestParallelApplyCommitsOnlyStatesThatThePrimaryHad(t *testing.T) {
	w := newParallelWorld(t, mixedSchema)
	if w == nil {
		return
	}
	w.subscriber.Exec("CREATE DATABASE direct")
	direct := w.subscriber.In("direct")
	direct.Exec("CREATE TABLE t (id int PRIMARY KEY, v text);" + mixedSchema)
	direct.CreateSubscription("direct", harness.DatabaseConninfo(w.primary), "p", "copy_data = false")
	w.subscriber.Exec(witness)
	steps := func(from, calm, to int) {
		w.primary.Exec(fmt.Sprintf(`DO $$ #variable_conflict use_variable
			DECLARE calm int := %d; BEGIN PERFORM setseed(0.5); FOR n IN %d..%d LOOP %s; COMMIT; END LOOP; END$$`,
			calm, from, to, mixedStep))
	}

	// The rows of late get another table's name in the stream, just before they are changed again.
	const attach = "ALTER TABLE part ATTACH PARTITION late FOR VALUES FROM (100000) TO (MAXVALUE)"
	w.subscriber.Exec(attach)
	direct.Exec(attach)
	steps(1, 400, 699)
	w.primary.Exec(attach)
	steps(700, 0, 1200)
	w.resume()
	w.awaitGroups()
	w.subscriber.AwaitSame(w.primary, "t")
	w.subscriber.Expect("SELECT count(leader_pid) > 1 FROM pg_stat_subscription", "t")
	lacks(t, w.subscriber.Log(), "ERROR")

	for i, crash := range []func(){w.relay.Crash, func() { w.subscriber.KillAll(); w.subscriber.Start() }} {
		w.subscriber.Disable("s") // The next stream tries groups, even if this one has found them slower.
		steps(1201+800*i, 1600+800*i, 2000+800*i)
		w.relay.AwaitFed(w.primary.Flushed())
		before := w.relay.Status().Slots[0].Parallel.Transactions
		w.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
		w.awaitParallel("in parallel again", func(p admin.Parallel) bool { return p.Transactions > before })
		crash()
		w.subscriber.AwaitSame(w.primary, "t")
	}

	direct.AwaitSame(w.primary, "t")
	w.subscriber.AwaitSame(direct, "t", "account", "item", "whole", "event")
	w.subscriber.Expect("SELECT state()", direct.Exec("SELECT state()"))
	w.subscriber.Expect("SELECT min(n) FROM seen WHERE NOT right_state", "")
	w.subscriber.Expect("SELECT count(*) < max(n), max(n) FROM seen", "t|2800")
}

// An update of a row that a worker has inserted waits for that worker by itself. It is lost only if it comes first.
func TestParallelApplyLetsNoUpdateOvertakeItsRow(t *testing.T) {
	w := newParallelWorld(t, `CREATE TABLE part (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
		CREATE TABLE late (id int PRIMARY KEY, n int)`)
	if w == nil {
		return
	}
	// This transaction is large enough to end its group, and its worker is slow to get to the row of late.
	insertLate := func(id int) {
		w.primary.Exec(fmt.Sprintf(`INSERT INTO t SELECT %d + n, repeat('x', 100) FROM generate_series(1, 300) n;
			INSERT INTO late VALUES (%[1]d, 0)`, id))
	}
	const attach = "ALTER TABLE part ATTACH PARTITION late DEFAULT"
	w.subscriber.Exec(attach)
	w.primary.Exec("INSERT INTO late VALUES (0, 0)") // A table's first change has the next group wait in any case.
	w.commitEach(1, 400, insertN)
	insertLate(1000)
	w.primary.Exec("UPDATE late SET n = 1 WHERE id = 1000")
	insertLate(2000)
	w.primary.Exec(attach) // The row gets another table's name in the stream.
	w.primary.Exec("UPDATE late SET n = 2 WHERE id = 2000")
	w.commitEach(401, 401, insertN)
	w.resume()
	w.subscriber.AwaitSame(w.primary, "t")
	w.subscriber.Expect("SELECT array_agg(n ORDER BY id) FROM late", "{0,1,2}")
	w.awaitGroups()
}

func TestParallelApplyGoesSerialAfterAConflictAndNamesAPoisonTransaction(t *testing.T) {
	w := newParallelWorld(t, `CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE);
		INSERT INTO seat SELECT -n, n FROM generate_series(1, 1000) n`)
	if w == nil {
		return
	}
	// Each place is taken by another row, soon after it was given up. The keys do not show that.
	w.commitEach(1, 1000, insertN+"; DELETE FROM seat WHERE id = -n; INSERT INTO seat VALUES (n, n - 20)")
	w.resume()
	w.subscriber.AwaitSame(w.primary, "t", "seat")
	const failure = "ERROR:  logical replication parallel apply worker exited"
	conflicts := strings.Count(w.subscriber.Log(), failure)
	if conflicts != 1 && conflicts != 2 { // After a second one, the slot is serial for a time.
		t.Errorf("the workers have failed %d times", conflicts)
	}

	w.relay.Run("slot", "pause", "s")
	w.relay.Parallel("s", 4)
	w.subscriber.Exec("INSERT INTO seat VALUES (0, -1000)")
	w.commitEach(1001, 1600, insertN)
	poison := w.primary.Commit("INSERT INTO seat VALUES (0, -1000)")
	w.commitEach(1601, 2200, insertN)
	w.resume()
	failing := w.relay.AwaitSlot("s", "failing", func(s admin.Slot) bool { return s.Resent != nil })
	equal(t, "the transaction that the relay names", fmt.Sprint(failing.Resent.XID), poison)
	equal(t, "failures", strings.Count(w.subscriber.Log(), failure), conflicts+1)
	w.subscriber.Expect("SELECT max(id), count(*) FROM t", "1600|1600")
	named := regexp.MustCompile(`in transaction ` + poison + `, finished at (\S+)`).FindStringSubmatch(w.subscriber.Log())
	if named == nil {
		t.Fatal("the subscriber's log does not name the transaction")
	}
	w.subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s SKIP (lsn = '%s')", named[1]))
	w.subscriber.AwaitSame(w.primary, "t", "seat")
}

func TestParallelApplyKeepsToTheGate(t *testing.T) {
	w := newParallelWorld(t, "CREATE TABLE other (n int)")
	if w == nil {
		return
	}
	w.commitEach(1, 500, insertN)
	whole := w.primary.Commit("INSERT INTO other VALUES (1)")
	w.commitEach(501, 700, insertN)
	part := w.primary.Commit("INSERT INTO t VALUES (701, 'x'); INSERT INTO other VALUES (2)")
	w.commitEach(702, 1000, insertN)
	stop := w.primary.Commit("INSERT INTO other VALUES (3)")
	w.commitEach(1001, 1300, insertN)
	w.relay.AwaitFed(w.primary.Flushed())
	w.relay.Run("queue", "skip", "s", "--xid", whole)
	w.relay.Run("queue", "skip", "s", "--xid", part, "--table", "other")
	w.relay.Run("queue", "stop-before", "s", "--xid", stop)
	w.resume()
	slot := w.relay.AwaitGate("s", "stopped", stop)
	w.subscriber.Expect("SELECT count(*), max(id), (SELECT count(*) FROM other) FROM t", "1000|1000|0")
	if slot.Parallel.Transactions == 0 {
		t.Error("nothing was applied in parallel")
	}

	// The subscriber can skip the next transaction by itself, as without workers.
	w.subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s SKIP (lsn = '%s')", slot.Gate.Stop.CommitLSN))
	w.relay.Run("slot", "resume", "s")
	w.subscriber.AwaitSame(w.primary, "t")
	w.subscriber.Expect("SELECT count(*) FROM other", "0")

	// Once it has caught up, each transaction is one of its own again.
	w.awaitParallel("caught up", func(p admin.Parallel) bool { return p.State == "caught_up" })
	w.commitEach(1301, 1303, insertN)
	w.subscriber.Await("SELECT count(DISTINCT xmin::text) FROM t WHERE id > 1300", "3")
	contains(t, w.relay.Run("status"), "s: it may use 4 parallel workers; it has no backlog for them")

	w.subscriber.Exec("ALTER SUBSCRIPTION s SET (streaming = on)")
	w.awaitParallel("serial", func(p admin.Parallel) bool { return p.State == "not_requested" })
	contains(t, w.relay.Try("slot", "set", "s", "--parallel", "17").Stderr, "from 2 to 16")
}

// A subscriber applies a group's changes to a table if the table's copy ended before the group's last transaction. It
// has no parallel workers until it is past that point.
func TestParallelApplyRepeatsNothingThatATableCopyHas(t *testing.T) {
	w := newParallelWorld(t, "SELECT")
	if w == nil {
		return
	}
	const both = insertN + "; INSERT INTO added VALUES (n)"
	w.primary.Exec("CREATE TABLE added (n int)")
	w.subscriber.Exec("CREATE TABLE added (n int)")
	w.commitEach(1, 500, both)
	w.subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
	w.subscriber.Await("SELECT srsubstate FROM pg_subscription_rel WHERE srrelid = 'added'::regclass", "s")
	w.commitEach(501, 600, both)
	w.relay.Parallel("s", 4)
	w.commitEach(601, 1200, both)
	w.resume()
	w.subscriber.AwaitSame(w.primary, "t")
	w.subscriber.Expect("SELECT count(*), count(DISTINCT n) FROM added", "1200|1200")
	w.awaitGroups()
	lacks(t, w.subscriber.Log(), "ERROR")
}
