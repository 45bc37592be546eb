package integration

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestConsumersWithDifferentPublicationsShareOneSlot(t *testing.T) {
	s := newSharers(t, twoTables+`CREATE TYPE mood AS ENUM ('sad'); ALTER TABLE a ADD m mood;
		CREATE TABLE spans (id int PRIMARY KEY, i interval);
		CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10);
		CREATE PUBLICATION inserts FOR TABLE a, b WITH (publish = 'insert');
		CREATE PUBLICATION parts FOR TABLE parted; CREATE PUBLICATION spanned FOR TABLE spans`)
	s.add("pa", "")
	s.add("pb", ", messages 'true'")
	s.add("inserts", "", "options='-c DateStyle=ISO,DMY -c TimeZone=Asia/Tokyo'")
	s.add("parts", "")
	s.add("spanned", "", "options='-c IntervalStyle=iso_8601'")
	s.add("two", "publication_names 'pa,parts'")
	s.awaitGroups("inserts pa parts pb spanned two")
	s.exec(intoBoth, "INSERT INTO spans VALUES (0, '1 day'); INSERT INTO parted VALUES (0)")
	s.compare()
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'walrelay_f%'", "1")

	s.exec("UPDATE b SET v = 'x'; UPDATE a SET v = 'x'; INSERT INTO b VALUES (7)", "DELETE FROM a",
		"TRUNCATE a, b, parted", intoBoth, "SELECT pg_logical_emit_message(false, 'p', 'alone')",
		"SELECT pg_logical_emit_message(true, 'p', 'within'); INSERT INTO spans VALUES (1, '2 hours')",
		"CREATE TABLE high PARTITION OF parted DEFAULT", "INSERT INTO parted VALUES (1), (11)",
		"INSERT INTO a SELECT generate_series(10, 3000); INSERT INTO b VALUES (8, repeat('long', 100000))",
		"SELECT pg_replication_origin_create('o')",
		"SELECT pg_replication_origin_session_setup('o'); UPDATE a SET v = 'y' WHERE id = 10; INSERT INTO b VALUES (9)")
	s.compare()
	equal(t, "splits", s.splits(), 0)
	contains(t, s.relay.Run("feed", "list"), "pa,parts for two")
}

func TestAChangedPublicationIsExactAtItsCommit(t *testing.T) {
	s := newSharers(t, twoTables+"CREATE PUBLICATION pc FOR TABLE b")
	s.share("pa", "pb", "pc")

	s.exec(intoBoth, "ALTER PUBLICATION pa ADD TABLE b", intoBoth)
	s.compare()
	equal(t, "splits", s.splits(), 1)
	s.awaitGroups("pa pb pc")

	// It is undone before the relay can look.
	s.relay.Kill()
	s.exec(intoBoth, "ALTER PUBLICATION pb ADD TABLE a", intoBoth, "ALTER PUBLICATION pb DROP TABLE a", intoBoth)
	s.relay.Start()
	s.compare()
	s.awaitGroups("pa pb pc")

	s.exec(intoBoth, "DROP PUBLICATION pc", intoBoth)
	s.compare("pa", "pb")
	equal(t, "splits", s.splits(), 3)
}

func TestTablesMoveBetweenTheSchemasAndTreesOfASharedFeed(t *testing.T) {
	needsVersion(t, 15)
	s := newSharers(t, `CREATE SCHEMA x; CREATE SCHEMA y; CREATE TABLE x.a (id int PRIMARY KEY, v text);
		CREATE TABLE y.b (id int PRIMARY KEY, v text); CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10); CREATE TABLE high (id int PRIMARY KEY);
		CREATE TABLE stray (id int); ALTER TABLE stray SET SCHEMA pg_catalog;
		CREATE PUBLICATION px FOR TABLES IN SCHEMA x; CREATE PUBLICATION py FOR TABLES IN SCHEMA y;
		CREATE PUBLICATION every FOR ALL TABLES; CREATE PUBLICATION parts FOR TABLE parted`)
	s.share("every", "parts", "px", "py")
	step := func(statements ...string) {
		for _, sql := range statements {
			s.exec(sql)
			s.relay.AwaitFed(s.publisher.Flushed())
		}
	}

	// A relay that keeps up needs no split for these.
	step("ALTER TABLE stray SET SCHEMA x", "INSERT INTO x.stray VALUES (1)")
	step("CREATE TABLE x.new (id int); INSERT INTO x.new VALUES (1)", "INSERT INTO y.b VALUES (1)",
		"ALTER TABLE y.b SET SCHEMA x", "INSERT INTO x.b VALUES (2)", "INSERT INTO high VALUES (10)",
		"ALTER TABLE parted ATTACH PARTITION high DEFAULT", "INSERT INTO parted VALUES (1), (11)",
		"ALTER TABLE parted DETACH PARTITION low", "INSERT INTO low VALUES (2)", "TRUNCATE x.a, parted",
		"CREATE SCHEMA z; CREATE PUBLICATION pz FOR TABLES IN SCHEMA z, TABLE low", "DROP PUBLICATION pz")
	s.compare()
	equal(t, "splits", s.splits(), 0)

	s.relay.Kill()
	s.exec("ALTER TABLE x.a SET SCHEMA y", "INSERT INTO y.a VALUES (1)", "ALTER TABLE y.a SET SCHEMA x",
		"CREATE TABLE x.gone AS SELECT 1", "DROP TABLE x.gone", "INSERT INTO x.a VALUES (2); INSERT INTO parted VALUES (3)")
	s.relay.Start()
	s.compare()
	s.awaitGroups("every parts px py")
}

// With a fitting constraint on the partition, the detachment's first commit tells only of the parent.
func TestAPartitionKeepsItsRowsFromBeforeAnUnfinishedDetachment(t *testing.T) {
	s := newSharers(t, `CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted (CHECK (id >= 0 AND id < 10)) FOR VALUES FROM (0) TO (10);
		CREATE PUBLICATION every FOR ALL TABLES; CREATE PUBLICATION parts FOR TABLE parted`)
	s.share("every", "parts")
	s.relay.Kill()
	s.exec("INSERT INTO parted VALUES (1)")
	run(s.World, s.publisher.Session(), "BEGIN", "SELECT FROM parted")
	session := s.publisher.Session()
	run(s.World, session, "SET lock_timeout = 1")
	_, err := session.Try("ALTER TABLE parted DETACH PARTITION low CONCURRENTLY")
	contains(t, fmt.Sprint(err), "lock timeout")
	s.publisher.Expect("SELECT count(*) FROM pg_inherits WHERE inhdetachpending", "1")

	s.relay.Start()
	s.compare()
}

// Under publish_via_partition_root pgoutput says nothing at all of a partition's TRUNCATE.
func TestAnotherPublicationsRootTakesNothingFromAPartition(t *testing.T) {
	s := newSharers(t, `CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10); CREATE TABLE high (id int PRIMARY KEY);
		CREATE PUBLICATION leaf FOR TABLE high;
		CREATE PUBLICATION root FOR TABLE parted WITH (publish_via_partition_root)`)
	s.share("leaf", "root")
	s.exec("INSERT INTO parted VALUES (1)", "ALTER TABLE parted ATTACH PARTITION high DEFAULT", "TRUNCATE high")
	s.compare()
	contains(t, s.awaitApart("root", "partition_root"), "public.high as those of public.parted")
}

func TestWhatCannotShareSaysWhy(t *testing.T) {
	needsVersion(t, 15)
	s := newSharers(t, twoTables+`CREATE TABLE c (id int PRIMARY KEY, at timestamptz, secret text);
		CREATE TABLE d (id int PRIMARY KEY, at timestamptz); ALTER PUBLICATION pa ADD TABLE d;
		CREATE PUBLICATION private FOR TABLE c (id, at) WHERE (100 / id > 1) WITH (publish = 'update');
		CREATE PUBLICATION contested FOR TABLE a WHERE (id > 0), d;
	 CREATE PUBLICATION tokyo FOR TABLE d;
		INSERT INTO c VALUES (1), (99)`)
	s.share("pa", "pb", "private")
	s.add("tokyo", "", "options='-c TimeZone=Asia/Tokyo'")
	contains(t, s.awaitApart("tokyo", "settings"), "public.d", "Asia/Tokyo")
	s.add("contested", "", "options='-c TimeZone=Europe/Paris'")
	s.add("bytes", "publication_names 'pb', binary 'true'")
	contains(t, s.awaitApart("contested", "filter"), "public.a")
	s.awaitApart("bytes", "options")
	contains(t, s.relay.Run("feed", "list"), "it is decoded apart: one stream cannot have both text and binary values")
	s.exec(intoBoth, intoBoth, "INSERT INTO d VALUES (1, now())", "UPDATE c SET id = 2 WHERE id = 99",
		"UPDATE c SET id = 98 WHERE id = 1", "INSERT INTO c VALUES (3)")
	s.compare()

	s.relay.Run("slot", "set", "pb", "--when-full", "evict")
	s.awaitApart("pb", "quota")
	// The filter divides by zero.
	s.exec("UPDATE c SET id = 0 WHERE id = 2", intoBoth)
	s.compare("pa", "pb")
	c := s.start(s.relay, "private", "private")
	equal(t, "the failing consumer's stream", c.Read(), "ERROR 22012; ready")
}

func TestOriginsOnASharedFeed(t *testing.T) {
	needsVersion(t, 16)
	s := newSharers(t, twoTables+"SELECT pg_replication_origin_create('o')")
	s.add("pa", "")
	s.add("local", "publication_names 'pa', origin 'none'")
	s.awaitGroups("local pa")
	const setUp, reset = "SELECT pg_replication_origin_session_setup('o')", "SELECT pg_replication_origin_session_reset()"
	session := s.publisher.Session()

	run(s.World, session, intoBoth, setUp, intoBoth, reset)
	s.compare()
	equal(t, "splits", s.splits(), 0)

	// pgoutput cannot name this origin.
	run(s.World, session, intoBoth, "BEGIN", intoBoth, "SELECT pg_replication_origin_create('late')",
		"SELECT pg_replication_origin_session_setup('late')", intoBoth, "COMMIT", reset)
	s.compare()

	run(s.World, session, "BEGIN", setUp, intoBoth, reset, intoBoth, "COMMIT")
	s.compare()
	equal(t, "splits", s.splits(), 1)
}

func TestRunningTransactionsAreStreamedFromASharedFeed(t *testing.T) {
	needsVersion(t, 15)
	s := newSharers(t, twoTables)
	s.share("pa", "pb")
	s.relay.AwaitSlot("pa", "inactive", inactive)
	live := s.ConnectLogical(s.relay).
		Start("SLOT pa LOGICAL 0/0 (proto_version '2', publication_names 'pa', streaming 'on')").ReadTo(s.publisher.Flushed())
	session := s.publisher.Session()
	const rows = "INSERT INTO b SELECT generate_series(%[1]d, %[1]d + 2999); " +
		"INSERT INTO a SELECT generate_series(%[1]d, %[1]d + 2999)"

	run(s.World, session, "BEGIN", fmt.Sprintf(rows, 0), "SAVEPOINT s", fmt.Sprintf(rows, 3000))
	s.exec("CHECKPOINT")
	live.ReadUntil(func() bool { return strings.Count(live.Kinds(), "I") > 3000 })
	run(s.World, session, "ROLLBACK TO s", "INSERT INTO b VALUES (-1, repeat('long', 100000))", fmt.Sprintf(rows, 3000),
		"COMMIT")

	end := s.publisher.Flushed()
	applied, streamed := asApplied(live.ReadTo(end).Changes)
	equal(t, "streamed transactions", streamed, 1)
	s.same("pa", applied, s.start(s.publisher, "pa", "direct_pa").ReadTo(end))
	s.compare("pb")
}

func TestASynchronousConsumerKeepsItsVoteWhileKeysJoinAndLeave(t *testing.T) {
	s := newSharers(t, twoTables)
	subscriber := s.Subscriber(s.relay, "s", quickFlush)
	s.relay.AwaitSlot("s", "owned", owned)
	waitFor(s.publisher, "s")
	awaitSyncState(s.publisher, "s", "sync")
	const standIn = "SELECT pid FROM pg_stat_replication WHERE application_name = 's'"
	before := s.publisher.Exec(standIn)
	s.add("pa", "")
	s.awaitGroups("pa s")

	// This commit waits for the very subscriber whose share it ends.
	s.exec("ALTER PUBLICATION p SET (publish = 'insert'); INSERT INTO t (v) VALUES ('with the DDL')", intoBoth)

	subscriber.AwaitEqual(s.publisher)
	s.compare()
	s.publisher.Expect(standIn, before)
}

func TestKeysLeaveASharedFeedWithinTheFreeSlots(t *testing.T) {
	s := newSharers(t, twoTables+"CREATE PUBLICATION pc FOR TABLE b")
	s.share("pa", "pb", "pc")
	s.exec(intoBoth)
	s.compare()
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'walrelay_f%'", "1")
	takeFreeSlots(s.publisher)

	s.exec("ALTER PUBLICATION pa ADD TABLE b; ALTER PUBLICATION pc ADD TABLE a", intoBoth)
	s.compare("pb")
	s.relay.Await("lists the problem", func(status admin.Status) bool {
		return slices.ContainsFunc(status.Problems, func(p admin.Problem) bool {
			return p.Kind == admin.KindShareStuck && strings.Contains(p.Cause, "slots pa, pc")
		})
	})
	s.relay.Crash()
	s.exec(intoBoth)
	s.compare("pb")

	s.exec("SELECT pg_drop_replication_slot('filler1')")
	// A feed of its own keeps its upstream slot until its consumer has passed the handover.
	s.Until("both have had the one slot", func() bool {
		s.exec(intoBoth)
		for _, feed := range s.relay.Status().Feeds {
			if feed.State == "streaming" && len(feed.Shares) == 0 && len(feed.Slots) == 1 {
				s.exec(intoBoth)
				s.compare(string(feed.Slots[0]))
			}
		}
		return strings.Count(s.relay.Log(), "slots go on from a feed of their own") == 2
	})
	s.exec(intoBoth)
	s.compare()
}

func TestADroppedSlotOutlastsALostConnectionWhileItsKeyLeaves(t *testing.T) {
	s := sharersIn(t, newWorld(t), twoTables)
	link := s.Link(s.publisher)
	s.relay = s.NewRelay(s.publisher)
	s.relay.Conninfo = harness.Conninfo(link)
	s.relay.Start()
	s.share("pa", "pb")
	s.exec(intoBoth)
	s.compare()
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name LIKE 'walrelay_f%'", "1")
	s.relay.AwaitSlot("pb", "inactive", inactive)
	s.relay.Run("slot", "drop", "pb")
	link.Intercept("pg_copy_logical_replication_slot", false, link.Reset)

	s.exec("ALTER PUBLICATION pb ADD TABLE a", intoBoth)
	s.Until("the key has left", func() bool {
		return strings.Contains(s.relay.Log(), "slots go on from a feed of their own")
	})

	contains(t, s.relay.Log(), "slots wait for a feed of their own")
	s.relay.Run("slot", "restore", "pb")
	s.compare()
}

func TestAGateGoesByItsSlotsShare(t *testing.T) {
	w := newWorld(t)
	s := sharersIn(t, w, twoTables)
	s.relay = w.Relay(s.publisher, "--config", w.File("relay.toml", "[[slot]]\nname = 'pb'\nhold = [{ op = 'truncate' }]"))
	s.add("pa", "")
	s.add("pb", "")
	born := s.publisher.Flushed()
	early := s.publisher.Commit("INSERT INTO a VALUES (-1); INSERT INTO b VALUES (-1), (-2)")
	s.relay.Run("slot", "set", "pb", "--delay", "1h")
	s.awaitGroups("pa pb")

	s.exec("TRUNCATE a")
	mixed := s.publisher.Commit("INSERT INTO a VALUES (1), (2); INSERT INTO b VALUES (3), (4)")
	truncate := s.publisher.Commit("TRUNCATE a, b")
	s.relay.AwaitFed(s.publisher.Flushed())
	s.compare("pa")
	queue := s.relay.Queue("pb")
	equal(t, "the queue", xidsOf(queue), strings.Join([]string{early, mixed, truncate}, ","))
	equal(t, "its rows", fmt.Sprint(queue[1].Rows, queue[1].Tables, queue[2].Rows), "2 [public.b] 1")

	s.relay.Run("queue", "skip", "pb", "--xid", mixed, "--row", "1", "--force")
	s.relay.Run("slot", "set", "pb", "--delay", "0")
	c := s.start(s.relay, "pb", "pb")
	s.relay.AwaitSlot("pb", "held", func(slot admin.Slot) bool {
		return slot.Gate.Hold != nil && fmt.Sprint(slot.Gate.Hold.XID) == truncate
	})
	s.relay.Run("slot", "resume", "pb")
	end := s.publisher.Flushed()
	confirm(c.ReadTo(end))
	equal(t, "messages", strings.NewReplacer("BC", "", "R", "").Replace(c.Kinds()), "BIIC"+"BIC"+"BTC")
	s.relay.Await("the old feed has no slot", func(status admin.Status) bool {
		return len(status.Feeds[1].Slots) == 0 && status.Feeds[1].State == "retired"
	})
	c.Close()

	// Both reach back through the feed that the key had before it shared.
	s.relay.AwaitSlot("pb", "inactive", inactive)
	s.relay.Run("slot", "rewind", "pb", "--to", born.String())
	equal(t, "the rewound queue", xidsOf(s.relay.Queue("pb")), xidsOf(queue))
	s.relay.Run("slot", "create", "past", "--database", "postgres", "--publication", "pb", "--at", born.String())
	s.same("past", s.start(s.relay, "pb", "past").ReadTo(end).Changes, s.start(s.publisher, "pb", "direct_pb").ReadTo(end))
	contains(t, s.relay.Refused("slot", "create", "other", "--feed", "walrelay_f1"), "serves several keys")
}

func TestAMirrorHasTheSharesOfAFeed(t *testing.T) {
	s := newSharers(t, twoTables+"CREATE PUBLICATION pc FOR TABLE b WITH (publish = 'update')", waitForMirror)
	mirror := s.Mirror(s.relay, "second")
	s.add("pa", "")
	s.add("pb", ", messages 'true'")
	s.add("pc", "")
	s.awaitGroups("pa pb pc")
	const everything = intoBoth + "; UPDATE b SET v = 'x'; SELECT pg_logical_emit_message(true, 'p', 'text')"
	s.exec(everything, "SELECT pg_logical_emit_message(true, 'p', 'alone')", "INSERT INTO a VALUES (-1)")
	end := s.publisher.Flushed()
	mirror.Await("has the shared feed", func(status admin.Status) bool { return status.Feeds[0].EndLSN >= end })

	s.relay.Kill()
	mirror.Run("mirror", "promote")
	s.relay = mirror
	s.exec(everything)

	s.compare()
	s.awaitGroups("pa pb pc")
}

func TestAMirrorsLogDoesNotPassTheSharesThatItKnows(t *testing.T) {
	s := newSharers(t, twoTables)
	s.add("pa", "")
	link := s.Link(s.relay)
	mirror := s.Mirror(s.relay, "second", "--mirror-of", harness.Conninfo(link))
	link.Garble(`"sync"`) // The mirror still streams the feed, and gets no more of the catalog.
	s.Until("the polls fail", func() bool { return strings.Contains(mirror.Log(), "not copying the first relay") })
	s.add("pb", "")
	s.awaitGroups("pa pb")
	s.exec(intoBoth)
	end := s.publisher.Flushed()
	s.Until("the mirror has the changes, or is refused them", func() bool {
		return mirror.Status().Feeds[0].EndLSN >= end || strings.Contains(mirror.Log(), "serves other keys")
	})

	s.relay.Kill()
	mirror.Run("mirror", "promote", "--force")
	s.relay = mirror

	s.compare("pa")
}

func TestASharedFeedFetchesTheWALThatTheSpoolLacks(t *testing.T) {
	s := newSharers(t, twoTables)
	s.share("pa", "pb")
	walsender, err := strconv.Atoi(
		s.publisher.Exec("SELECT pid FROM pg_stat_replication WHERE application_name = 'walrelay'"))
	s.Must(err)
	s.Must(syscall.Kill(walsender, syscall.SIGSTOP))
	defer func() { s.Must(syscall.Kill(walsender, syscall.SIGCONT)) }()

	s.exec(intoBoth, "ALTER PUBLICATION pb ADD TABLE a", intoBoth, "ALTER PUBLICATION pb DROP TABLE a", intoBoth)

	s.compare()
	equal(t, "the spool's WAL ends before", s.relay.Status().Spool.EndLSN < s.all["pa"].at, true)
}

func TestALaggardDoesNotKeepOtherKeysChangesForLong(t *testing.T) {
	s := newSharers(t, twoTables+bulkTable+"; CREATE PUBLICATION heavy FOR TABLE bulk", "--spool-max-size", "64MB")
	s.add("heavy", ", binary 'true'")
	s.add("pa", ", binary 'true'")
	s.add("pb", ", binary 'true'")
	s.awaitGroups("heavy pa pb")
	born, rewound := s.publisher.Flushed(), false

	// That is more than would have it parked.
	for round := range 12 {
		s.exec(intoBoth)
		writeBulk(s.publisher, 3)
		s.compare("heavy", "pb")
		if !rewound && strings.Contains(s.relay.Log(), "so as not to wait") {
			s.relay.AwaitSlot("pb", "inactive", inactive)
			s.relay.Run("slot", "rewind", "pb", "--to", born.String())
			equal(t, "the rewound queue", len(s.relay.Queue("pb")), round+1)
			s.exec(intoBoth)
			s.compare("pb")
			rewound = true
		}
	}

	s.awaitGroups("heavy pb", "pa")
	s.awaitApart("pa", "backlog")
	lacks(t, s.relay.Log(), "parking")
	equal(t, "rewound to before its key left", rewound, true)
	s.compare("pa")
	s.awaitGroups("heavy pa pb")
}

func TestARelayWithoutWALSharesWhereTheEventTriggerIs(t *testing.T) {
	s := sharersIn(t, newWorld(t), twoTables+`CREATE TABLE parted (id int) PARTITION BY RANGE (id);
		CREATE TABLE low PARTITION OF parted FOR VALUES FROM (0) TO (10); CREATE PUBLICATION parts FOR TABLE parted`)
	s.relay = s.NewRelay(s.publisher, "--upstream-physical", "false")
	s.relay.Start()
	for _, name := range []string{"pa", "parts", "pb"} {
		s.add(name, "")
	}
	contains(t, s.awaitApart("pb", "no_evidence"), "check --trigger-sql")
	contains(t, s.relay.Run("check"), "check --trigger-sql")
	s.publisher.Psql(strings.ReplaceAll(s.relay.Run("check", "--trigger-sql"), "\n", "\r\n"))
	s.awaitGroups("pa parts pb")
	const intoAll = intoBoth + "; INSERT INTO low VALUES (1)"

	s.exec(intoAll, "CREATE TEMP TABLE scratch (); DROP TABLE scratch; CREATE INDEX ON a (v)", intoAll)
	s.compare()
	equal(t, "splits", s.splits(), 0)

	s.relay.Kill()
	s.exec(intoAll, "ALTER PUBLICATION pb ADD TABLE a", intoAll, "ALTER PUBLICATION pb DROP TABLE a", intoAll)
	if site.Version >= 15 { // An older walsender goes on by what it first learned of a partition.
		s.exec("ALTER TABLE parted DETACH PARTITION low", intoAll,
			"ALTER TABLE parted ATTACH PARTITION low FOR VALUES FROM (0) TO (10)", intoAll)
	}
	s.relay.Start()
	s.compare()
	s.awaitGroups("pa parts pb")

	s.exec("DROP SCHEMA walrelay_ddl CASCADE", "ALTER PUBLICATION pa ADD TABLE b", intoAll,
		"ALTER PUBLICATION pa DROP TABLE b", intoAll)
	s.compare()
	s.awaitGroups("pa", "parts", "pb")
}

func TestTheEventTriggerNotesEachChangeOfPublications(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("autovacuum = off")
	publisher.Exec(twoTables + "CREATE SCHEMA x; CREATE ROLE plain; GRANT CREATE ON SCHEMA x TO plain")
	publisher.Psql(protocol.DDLTriggerSQL)
	logicalSlot(publisher, "s")
	oid := publisher.Exec("SELECT oid FROM pg_publication WHERE pubname = 'pa'")
	cases := [][2]string{
		{"ALTER PUBLICATION pa ADD TABLE b", oid}, {"ALTER PUBLICATION pa DROP TABLE b", oid},
		{"ALTER PUBLICATION pa SET TABLE b", oid}, {"ALTER PUBLICATION pa SET (publish = 'insert')", oid},
		{"ALTER TABLE a SET SCHEMA x", "tables"}, {"SET ROLE plain; CREATE TABLE x.c (); RESET ROLE", "tables"},
		{"SET session_replication_role = replica; SELECT 1 INTO d; RESET session_replication_role", "tables"},
		{"CREATE TEMP TABLE e (); DROP TABLE e; CREATE VIEW f AS SELECT 1; TRUNCATE b", ""},
	}
	if site.Version >= 15 {
		cases = append(cases, [2]string{"ALTER PUBLICATION pa ADD TABLES IN SCHEMA x", oid},
			[2]string{"ALTER PUBLICATION pa DROP TABLES IN SCHEMA x", oid})
	}
	cases = append(cases, [2]string{"ALTER PUBLICATION pa RENAME TO other", oid},
		[2]string{"DROP PUBLICATION pb; DROP TABLE b", oid}, [2]string{"DROP PUBLICATION other", oid})
	for _, c := range cases {
		publisher.Exec(c[0])
		notes := publisher.Exec(`SELECT string_agg(encode(substr(data, 28), 'escape'), ' ')
			FROM pg_logical_slot_get_binary_changes('s', NULL, NULL, 'proto_version', '1', 'publication_names', 'p',
				'messages', 'true') WHERE get_byte(data, 0) = ascii('M')`)
		if !slices.Contains(strings.Split(notes, " "), c[1]) {
			t.Errorf("%s: the notes are %q, want %q among them", c[0], notes, c[1])
		}
	}
}

func TestALogThatIsKeptForRewindsGivesWayToBacklogs(t *testing.T) {
	w := newWorld(t)
	s := sharersIn(t, w, twoTables+bulkTable+"; CREATE PUBLICATION pbulk FOR TABLE bulk")
	s.relay = w.Relay(s.publisher, "--spool-max-size", "64MB")
	s.share("pa", "pb")
	s.add("pbulk", "")
	s.relay.Run("slot", "set", "pbulk", "--max-size", "1GB") // Its quota keeps it apart.
	s.awaitGroups("pa pb", "pbulk")
	consume := func(megabytes int) {
		end := writeBulk(s.publisher, megabytes)
		for name := range s.all {
			c := drain(s.start(s.relay, name, name), end)
			s.relay.AwaitSlot(protocol.SlotName(name), "confirmed", func(slot admin.Slot) bool { return slot.FlushLSN >= end })
			c.Close()
		}
	}
	consume(3)
	s.relay.Run("slot", "set", "pbulk", "--max-size", "0")
	s.awaitGroups("pa pb pbulk")
	consume(0)
	kept := func(f admin.Feed) bool { return f.State == "retired" && f.SizeBytes > 2<<20 }
	s.relay.Await("the old log is kept", func(status admin.Status) bool { return slices.ContainsFunc(status.Feeds, kept) })

	for range 3 {
		consume(14)
	}

	s.relay.Await("the old log is trimmed", func(status admin.Status) bool {
		return !slices.ContainsFunc(status.Feeds, kept)
	})
}

func TestASlotIsRewoundAcrossAFeedThatHadNothingForIt(t *testing.T) {
	s := newSharers(t, twoTables)
	s.share("pa", "pb")
	from := s.publisher.Flushed()
	s.exec(intoBoth)
	s.compare()
	s.exec("ALTER PUBLICATION pb SET (publish = 'insert')", "INSERT INTO a VALUES (-1)")
	s.Until("pb has left", func() bool { return strings.Contains(s.relay.Log(), "slots go on from a feed of their own") })
	s.awaitGroups("pa pb")
	s.exec(intoBoth)
	s.compare()
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^walrelay_f'", "1")

	s.relay.Run("slot", "rewind", "pb", "--to", from.String())

	s.all["pb"].at = from
	equal(t, "rows", strings.Count(s.start(s.relay, "pb", "pb").ReadTo(s.publisher.Flushed()).Kinds(), "I"), 2)
}

// PostgreSQL cuts a name to 63 bytes in the database's encoding. These two are longer in the client's, and begin alike.
func TestLongPublicationNamesInAnotherEncoding(t *testing.T) {
	s := sharersIn(t, newWorld(t), "CREATE DATABASE latin TEMPLATE template0 LOCALE 'C' ENCODING 'LATIN1'")
	s.publisher = s.publisher.In("latin")
	s.relay = s.Relay(s.publisher)
	fits, tooLong := "p"+strings.Repeat("é", 40), "p"+strings.Repeat("é", 70)
	run(s.World, s.publisher.Session(), "SET client_encoding = UTF8", twoTables,
		"ALTER PUBLICATION pa RENAME TO "+fits, "ALTER PUBLICATION pb RENAME TO "+tooLong)
	const login = "dbname=latin client_encoding=UTF8"
	s.add("pa", "publication_names '"+fits+"'", login)
	s.add("pb", `publication_names '"`+tooLong+`"'`, login)
	s.awaitGroups("pa pb")
	s.exec(intoBoth)
	s.compare()
}

func TestAChangeToPublicationsThatCannotBeDecodedFailsAsItDoesDirectly(t *testing.T) {
	needsVersion(t, 15)
	s := newSharers(t, twoTables+`CREATE PUBLICATION narrow FOR TABLE b (id);
		CREATE PUBLICATION dividing FOR TABLE b WHERE (1 / id > 0)`)
	for name, publications := range map[string]string{"lists": "pb,narrow", "filter": "dividing"} {
		s.add(name, "publication_names 'pa'")
		// After that change the catalog no longer shows how old the publications are.
		s.exec("INSERT INTO b VALUES (0)", "TRUNCATE b",
			"ALTER PUBLICATION narrow SET (publish = 'insert'); ALTER PUBLICATION dividing SET (publish = 'insert')")
		s.all[name].options = fmt.Sprintf("publication_names '%s'", publications)
		equal(t, name, s.start(s.relay, name, name).Read(), s.start(s.publisher, name, "direct_"+name).Read())
	}
}
