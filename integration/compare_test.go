package integration

import (
	"encoding/json"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// awkward is a table whose names and types are in the way of any careless SQL.
const awkward = `"a.b ""c"""."Ünï'%s"`

// repairSchema is what both servers have.
const repairSchema = `CREATE SCHEMA "a.b ""c""";
	CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE TYPE pair AS (a int, b text); CREATE DOMAIN code AS varchar(9);
	CREATE TABLE ` + awkward + ` ("k %d" code, "select" numeric, t json, s point, k float8[], v pair, at timestamptz,
		"it's" bytea, m mood, money money, x char(4), twice numeric GENERATED ALWAYS AS ("select" * 2) STORED,
		PRIMARY KEY ("k %d", "select"));
	CREATE TABLE keyless (a int, b text); ALTER TABLE keyless REPLICA IDENTITY FULL;
	CREATE TABLE parent (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, u int UNIQUE);
	CREATE TABLE child (id serial PRIMARY KEY, parent int REFERENCES parent);
	CREATE TABLE heir () INHERITS (keyless);
	CREATE TABLE nothing ();`

// The subscriber's tables differ in types, collations, partitions and the order of columns, and have columns of their
// own.
const (
	publisherOnly = `CREATE TABLE unlike (id int, name text COLLATE "C", price numeric(6, 2), PRIMARY KEY (name, id));
		CREATE TABLE parts (id int PRIMARY KEY, v int) PARTITION BY HASH (id);
		CREATE TABLE parts0 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 0);
		CREATE TABLE parts1 PARTITION OF parts FOR VALUES WITH (MODULUS 2, REMAINDER 1);
		ALTER PUBLICATION p SET (publish_via_partition_root);
		ALTER PUBLICATION p ADD TABLE ` + awkward + `, ONLY keyless, parent, child, unlike, parts, nothing;
		INSERT INTO ` + awkward + ` SELECT E'k\\,''"' || i, i / 4.0, '{"a":  1}', point(i, 0.1), ARRAY[0.1, 'NaN', NULL],
			ROW(NULL, NULL)::pair, now(), '\x00ff', 'ok', 1.5, 'x' FROM generate_series(1, 300) i;
		INSERT INTO keyless SELECT i / 3, nullif(i % 2, 0) FROM generate_series(1, 300) i;
		INSERT INTO heir VALUES (1); INSERT INTO nothing DEFAULT VALUES;
		INSERT INTO parent (u) SELECT generate_series(1, 300); INSERT INTO child (parent) SELECT generate_series(1, 300);
		INSERT INTO unlike SELECT i, (ARRAY['a', 'B', 'é', '_'])[1 + i % 4], i FROM generate_series(1, 300) i;
		INSERT INTO parts SELECT i, 0 FROM generate_series(1, 300) i;
		INSERT INTO t (v) SELECT generate_series(1, 300)`
	subscriberOnly = `CREATE TABLE unlike (price numeric(9, 4), own text DEFAULT 'default', name varchar COLLATE "POSIX",
			id bigint, PRIMARY KEY (name, id));
		CREATE TABLE parts (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parts FOR VALUES FROM (MINVALUE) TO (100);
		CREATE TABLE high PARTITION OF parts DEFAULT;
		ALTER DATABASE postgres SET timezone = 'Asia/Tokyo'; ALTER DATABASE postgres SET datestyle = 'German'`
)

// repairScene is a subscription s with all of those tables.
type repairScene struct {
	*harness.World
	t                     *testing.T
	relay                 *harness.Relay
	publisher, subscriber *harness.Server
}

func newRepairScene(t *testing.T, w *harness.World, flags ...string) *repairScene {
	s := &repairScene{World: w, t: t, publisher: w.Publisher(), subscriber: w.Primary("max_prepared_transactions = 5")}
	s.publisher.Exec(repairSchema + publisherOnly)
	s.subscriber.Exec(repairSchema + subscriberOnly)
	s.relay = w.Relay(s.publisher, flags...)
	s.subscriber.Subscribe(s.relay, "s", "p")
	return s
}

func (s *repairScene) args(command string, flags ...string) []string {
	return append([]string{command, "s", "--subscriber", asSuperuser(s.subscriber)}, flags...)
}

func asSuperuser(s *harness.Server) string {
	return harness.DatabaseConninfo(s) + " user=" + harness.Superuser
}

// compare returns what differs, and makes sure that the exit status agrees.
func (s *repairScene) compare(flags ...string) string {
	s.t.Helper()
	var result admin.Comparison
	ran := s.relay.Try(s.args("compare", append(flags, "--json")...)...)
	if err := json.Unmarshal([]byte(ran.Stdout), &result); err != nil {
		s.t.Fatalf("%+v", ran)
	}
	equal(s.t, "it exits with 0", ran.Status == 0, result.Equal)
	equal(s.t, "it is equal", result.Equal, wrongRows(result.Tables) == "")
	return wrongRows(result.Tables)
}

func (s *repairScene) resync(flags ...string) admin.Resync {
	s.t.Helper()
	return harness.Decode[admin.Resync](s.relay, s.args("resync", flags...)...)
}

// wrongRows lists the missing, extra and differing rows of each table that has some.
func wrongRows(tables []admin.TableDiff) string {
	var parts []string
	for _, t := range tables {
		if t.Wrong() > 0 || t.Problem != "" {
			parts = append(parts, fmt.Sprintf("%s %d/%d/%d%s", t.Table.Name, t.Missing, t.Extra, t.Differing, t.Problem))
		}
	}
	return strings.Join(parts, ", ")
}

// write has several clients change rows with IDs from 200 on, until stop is called. Nearly each commit changes what a
// comparison sees, so one that is off by a single transaction finds a difference.
func (s *repairScene) write() (stop func()) {
	var (
		stopped atomic.Bool
		writers sync.WaitGroup
	)
	for client := range 4 {
		session := s.publisher.Session()
		writers.Go(func() {
			for i := 0; !stopped.Load(); i++ {
				_, err := session.Try(fmt.Sprintf(`SET LOCAL synchronous_commit = %s; SELECT pg_sleep(0.005);
					UPDATE parts SET v = v + 1 WHERE id = %[2]d; UPDATE unlike SET price = price + 1 WHERE id = %[2]d;
					INSERT INTO keyless VALUES (1000, 'x'); INSERT INTO t (v) VALUES ('x');
					UPDATE `+strings.ReplaceAll(awkward, "%", "%%")+` SET at = now() WHERE "select" = %[2]d / 4.0`,
					[]string{"on", "off"}[client%2], 200+client*25+i%25))
				if err != nil {
					return
				}
			}
		})
	}
	stop = func() {
		stopped.Store(true)
		writers.Wait()
	}
	s.t.Cleanup(stop)
	return stop
}

// spoil makes the subscriber differ in the ways that spoiled lists.
func (s *repairScene) spoil() {
	s.subscriber.Exec(`SET LOCAL session_replication_role = replica;
		DELETE FROM ` + awkward + ` WHERE "select" = 1; UPDATE ` + awkward + ` SET t = '{"a": 1}' WHERE "select" = 2;
		UPDATE ` + awkward + ` SET v = NULL WHERE "select" = 3; UPDATE ` + awkward + ` SET "select" = 4.0 WHERE "select" = 4;
		DELETE FROM keyless WHERE ctid = (SELECT min(ctid) FROM keyless WHERE a = 5 AND b = '1');
		INSERT INTO keyless VALUES (6, NULL), (6, NULL); UPDATE keyless SET b = '' WHERE a = 7 AND b IS NULL;
		INSERT INTO heir VALUES (2); INSERT INTO nothing DEFAULT VALUES;
		DELETE FROM parent WHERE id = 9; UPDATE parent SET u = -u WHERE id < 3; UPDATE parent SET u = 3 + u WHERE id < 3;
		DELETE FROM child WHERE id = 9;
		UPDATE unlike SET own = 'mine' WHERE id < 3; UPDATE unlike SET price = 0 WHERE id = 2;
		INSERT INTO unlike VALUES (1, 'mine', 'b', 5000000000);
		DELETE FROM parts WHERE id IN (99, 100)`)
}

const spoiled = `Ünï'%s 2/1/2, child 1/0/0, keyless 2/3/0, nothing 0/1/0, parent 1/0/2, parts 2/0/0, unlike 0/1/1`

// expectSame compares the servers without the relay's help.
func (s *repairScene) expectSame() {
	s.t.Helper()
	s.subscriber.AwaitSame(s.publisher, "t", "ONLY keyless", "parent", "child", "parts", "nothing",
		`(SELECT id, name, round(price, 2) FROM unlike)`,
		`(SELECT "k %d", "select", t, s, k, v, extract(epoch FROM at), "it's", m, money, x, twice FROM `+awkward+`)`)
}

func TestCompareFindsJustWhatDiffersWhileBothSidesWrite(t *testing.T) {
	s := newRepairScene(t, newWorld(t))
	// A transaction that stays open must not hold a comparison up.
	_, err := s.publisher.Session().Try("BEGIN; INSERT INTO t (v) VALUES ('open')")
	s.Must(err)
	stop := s.write()
	for range 5 {
		equal(t, "differences", s.compare(), "")
	}

	s.spoil()

	equal(t, "differences", s.compare(), spoiled)
	equal(t, "those of two tables", s.compare("--table", awkward, "--table", "T"), `Ünï'%s 2/1/2`)
	contains(t, s.relay.Try(s.args("compare")...).Stdout,
		"public.child: missing (id)=(9)", "public.keyless: extra (a, b)=(6,)",
		`t is '{"a": 1}', and '{"a":  1}' on the primary`, "v is NULL, and '(,)' on the primary")
	contains(t, s.relay.Refused(s.args("compare", "--table", "parts0")...), "have no table parts0")
	equal(t, "what a resync would do", wrongRows(s.resync("--dry-run").Tables), spoiled)

	untouched := s.subscriber.Exec("SELECT string_agg(xmin::text, '') FROM unlike WHERE id = 1 OR id BETWEEN 3 AND 199")
	equal(t, "one table's rows", wrongRows(s.resync("--table", "child").Tables), "child 1/0/0")
	equal(t, "the others' rows", wrongRows(s.resync("--reason", "why").Tables),
		strings.Replace(spoiled, "child 1/0/0, ", "", 1))

	equal(t, "differences", s.compare(), "")
	stop()
	s.expectSame()
	s.subscriber.Expect("SELECT string_agg(xmin::text, '') FROM unlike WHERE id = 1 OR id BETWEEN 3 AND 199", untouched)
	s.subscriber.Expect("SELECT count(*) FROM unlike WHERE own = 'mine'", "2")
	s.subscriber.Expect("SELECT nextval('child_id_seq'), nextval('parent_id_seq'), (SELECT count(*) FROM heir)",
		"301|301|1")
	s.subscriber.Expect("SELECT count(*) FROM pg_replication_origin", "1")
	contains(t, s.relay.Run("audit", "s"), "began a resync", "why", "inserted 7, deleted 6 and updated 5 rows")
	equal(t, "the log has the password", strings.Contains(s.relay.Log(), harness.Password), false)
}

func TestCompareGoesByWhatIsPublished(t *testing.T) {
	w := newWorld(t)
	s := &repairScene{World: w, t: t, publisher: w.Publisher(), subscriber: w.Primary()}
	const schema = `CREATE TABLE log (id int PRIMARY KEY, v text);
		CREATE TABLE part (id int PRIMARY KEY, v text, secret text);`
	s.subscriber.Exec(schema + "CREATE TABLE late (id int)")
	s.publisher.Exec(schema + `CREATE PUBLICATION inserts FOR TABLE log WITH (publish = 'insert');
		INSERT INTO log SELECT generate_series(1, 9); INSERT INTO part SELECT generate_series(1, 9), 'v', 'secret'`)
	if site.Version >= 15 {
		s.publisher.Exec(`CREATE PUBLICATION low FOR TABLE part (id, v) WHERE (id < 3);
			CREATE PUBLICATION high FOR TABLE part (id, v) WHERE (id > 7 AND id % 100 > 0)`)
	} else {
		s.publisher.Exec("CREATE PUBLICATION low FOR TABLE part; CREATE PUBLICATION high FOR TABLE part")
	}
	s.relay = w.Relay(s.publisher)
	s.subscriber.Subscribe(s.relay, "s", "inserts, low, high")
	s.publisher.Exec("DELETE FROM log WHERE id < 3; UPDATE log SET v = 'new' WHERE id = 3")

	equal(t, "differences", s.compare(), "")
	contains(t, s.relay.Run(s.args("compare")...), "2 extra rows do not count, since deletes are not published")

	s.subscriber.Exec("DELETE FROM log WHERE id = 9; DELETE FROM part WHERE id = 8; INSERT INTO part VALUES (0)")
	equal(t, "rows", wrongRows(s.resync().Tables), "log 1/0/0, part 1/1/0")
	s.subscriber.Expect("SELECT count(*), count(v) FROM log", "9|0")
	if site.Version >= 15 {
		s.subscriber.Expect("SELECT string_agg(id::text, '' ORDER BY id), count(secret) FROM part", "1289|0")
		s.publisher.Exec("ALTER PUBLICATION high SET (publish = 'insert'); DELETE FROM part WHERE id = 9")
		equal(t, "differences if only one filter has deletes", s.compare(), "")
		s.publisher.Exec(`ALTER PUBLICATION high SET (publish = 'delete');
			INSERT INTO part VALUES (10); UPDATE part SET v = 'new' WHERE id = 8`)
		s.subscriber.Exec("DELETE FROM part WHERE id = 1; UPDATE part SET v = 'bad' WHERE id = 2")
		equal(t, "rows if only one filter has inserts and updates", wrongRows(s.resync().Tables), "part 1/1/1")
		s.subscriber.Expect("SELECT string_agg(id || v, '' ORDER BY id) FROM part", "1v2v8v")
	}
	contains(t, s.relay.Refused("resync", "s", "--subscriber", harness.DatabaseConninfo(s.subscriber)), "a superuser")

	t.Log("A table is dropped between the snapshot and its turn.")
	s.subscriber.Exec("CREATE TABLE zombie (id int)")
	s.publisher.Exec("CREATE TABLE zombie (id int); ALTER PUBLICATION inserts ADD TABLE zombie")
	s.subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
	s.subscriber.AwaitCopied()
	locker := s.subscriber.Session()
	_, err := locker.Try("BEGIN; LOCK log")
	s.Must(err)
	comparing := s.relay.Begin(s.args("compare")...)
	s.subscriber.Await("SELECT count(*) FROM pg_locks WHERE NOT granted", "1")
	s.publisher.Exec("DROP TABLE zombie")
	_, err = locker.Try("ROLLBACK")
	s.Must(err)
	equal(t, "its exit status", comparing.Wait(), 0)

	s.publisher.Exec("CREATE TABLE late (id int); ALTER PUBLICATION inserts ADD TABLE late")
	contains(t, s.compare(), "late", "REFRESH PUBLICATION")

	if site.Version >= 16 {
		s.subscriber.Exec("ALTER SUBSCRIPTION s SET (origin = none)")
		s.publisher.Exec("SELECT pg_replication_origin_create('elsewhere')")
		contains(t, s.relay.Refused(s.args("resync")...), "has origin = none")
		s.publisher.Exec("SELECT pg_replication_origin_drop('elsewhere')")
	}

	// Another server's subscription can have the same slot_name, and be just as far.
	logicalSlot(s.publisher, "twin")
	other := w.Primary()
	other.Exec(schema)
	stranger := []string{"--subscriber", asSuperuser(other)}
	contains(t, s.relay.Refused(append([]string{"resync", "s"}, stranger...)...), "does not lead to", "0 subscriptions")
	other.Exec(fmt.Sprintf("CREATE SUBSCRIPTION s CONNECTION '%s' PUBLICATION low WITH (connect = false)",
		harness.DatabaseConninfo(s.publisher)))
	contains(t, s.relay.Refused(append([]string{"resync", "s"}, stranger...)...), "does not lead to this relay")
	other.Exec(fmt.Sprintf("ALTER SUBSCRIPTION s CONNECTION '%s'; ALTER SUBSCRIPTION s ENABLE",
		harness.DatabaseConninfo(s.relay)))
	contains(t, s.relay.Refused(append([]string{"resync", "s"}, stranger...)...), "The slot's consumer is another")
	other.Expect("SELECT count(*) FROM part", "0")
}

func TestResyncTakesUnlikeEncodingsKeysAndSequences(t *testing.T) {
	w := newWorld(t)
	s := &repairScene{World: w, t: t, publisher: w.Publisher(), subscriber: w.Primary("datestyle = 'ISO, DMY'")}
	s.publisher.Exec("CREATE DATABASE latin TEMPLATE template0 LOCALE 'C' ENCODING 'LATIN1'")
	latin := s.publisher.In("latin")
	latin.Exec(`CREATE TABLE loose (k text PRIMARY KEY, day text, a serial, b serial, c serial);
		CREATE TABLE scaled (id numeric PRIMARY KEY); CREATE PUBLICATION p FOR ALL TABLES;
		INSERT INTO loose SELECT chr(232 + i), '01/02/2020' FROM generate_series(1, 3) i;
		INSERT INTO scaled SELECT generate_series(1.00, 5000); SELECT setval('loose_a_seq', 70, false)`)
	s.subscriber.Exec(`CREATE TABLE loose (k text, day date, a serial, b serial, old serial);
		ALTER TABLE loose RENAME old TO c; ALTER SEQUENCE loose_b_seq RESTART 900;
		CREATE TABLE scaled (id numeric(9, 2) PRIMARY KEY)`)
	s.relay = w.Relay(s.publisher)
	s.subscriber.CreateSubscription("s", harness.Conninfo(s.relay)+" dbname=latin", "p")
	s.subscriber.AwaitCopied()
	s.subscriber.Exec(`INSERT INTO loose VALUES ('€', NULL, 0, 0, 0), ('é', NULL, 0, 0, 0);
		DELETE FROM scaled WHERE id = 1`)

	// Keys that the two servers write differently come between the search for the differences and their mending.
	var (
		stopped atomic.Bool
		writer  sync.WaitGroup
	)
	session := latin.Session()
	writer.Go(func() {
		for err := error(nil); err == nil && !stopped.Load(); {
			_, err = session.Try("INSERT INTO scaled SELECT max(id)::int + 1 FROM scaled; SELECT pg_sleep(0.01)")
		}
	})
	equal(t, "rows", wrongRows(s.resync().Tables), "loose 0/2/0, scaled 1/0/0")
	stopped.Store(true)
	writer.Wait()

	s.subscriber.AwaitSame(latin, "(SELECT id::int FROM scaled)")
	s.subscriber.Expect("SELECT string_agg(k, '' ORDER BY a), max(day) FROM loose", "éêë|2020-02-01")
	s.subscriber.Expect("SELECT nextval('loose_a_seq'), nextval('loose_b_seq'), nextval('loose_old_seq')", "70|900|4")
}

func TestADelayedSlotKeepsItsDelayThroughAComparison(t *testing.T) {
	s := newRepairScene(t, newWorld(t))
	s.relay.Run("slot", "set", "s", "--delay", "1h")
	s.publisher.Exec("DELETE FROM parts WHERE id < 50")

	comparing := s.relay.Begin(s.args("compare")...)

	comparing.AwaitLog("waiting for the subscriber")
	s.publisher.Await("SELECT count(*), count(backend_xmin) FROM pg_stat_activity WHERE application_name ~ 'compare'",
		"1|0")
	s.subscriber.Expect("SELECT count(*) FROM parts", "300")
	contains(t, s.relay.Refused(s.args("resync")...), "compared or resynced already")
	s.publisher.Exec("TRUNCATE parts")
	s.relay.Run("slot", "set", "s", "--delay", "300ms")
	equal(t, "its exit status", comparing.Wait(), 0)

	stop := s.write()
	s.subscriber.Exec("DELETE FROM child WHERE id = 1")
	equal(t, "differences", s.compare(), "child 1/0/0")
	contains(t, s.relay.Refused(s.args("resync")...), "would pass its delay", "--pass-delay")
	s.relay.Run("slot", "set", "s", "--delay", "1h")
	contains(t, s.relay.Refused(s.args("resync", "--pass-delay", "--table", "child")...), "leave the other tables behind")
	stop()

	s.resync("--pass-delay")

	s.expectSame()
	s.relay.AwaitSlot("s", "streaming", owned)
	s.publisher.Insert(1)
	s.relay.AwaitSlot("s", "delayed as before", func(slot admin.Slot) bool { return slot.DelayedBytes > 0 && slot.Active })
}

func TestCompareWaitsForNoSynchronousCommit(t *testing.T) {
	s := newRepairScene(t, newWorld(t))
	s.subscriber.Exec("ALTER SUBSCRIPTION s SET (" + quickFlush + ")")
	s.publisher.Configure("synchronous_standby_names = 's'")
	s.publisher.Await("SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'", "s")
	stop := s.write()
	s.spoil()
	equal(t, "rows", wrongRows(s.resync().Tables), spoiled)
	stop()

	// The subscriber has this row, and no snapshot of the primary shows it.
	s.publisher.Configure("synchronous_standby_names = 'absent'")
	s.publisher.Await("SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'sync'", "0")
	var committing sync.WaitGroup
	session := s.publisher.Session()
	committing.Go(func() { _, _ = session.Try("INSERT INTO parts VALUES (-1)") })
	s.subscriber.Await("SELECT count(*) FROM parts WHERE id = -1", "1")
	resyncing := s.relay.Begin(s.args("resync")...)
	resyncing.AwaitLog("waiting for a commit to become visible")
	s.publisher.Configure("synchronous_standby_names = ''")
	committing.Wait()
	equal(t, "its exit status", resyncing.Wait(), 0)
	s.expectSame()
}
