package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// pluginScene is a publisher whose slots have another plugin than pgoutput. Each slot has a twin, whose name ends in
// _direct and which is read on the publisher.
type pluginScene struct {
	*harness.World
	t         *testing.T
	plugin    string
	publisher *harness.Server
	relay     *harness.Relay
}

func newPluginScene(t *testing.T, plugin string, flags ...string) *pluginScene {
	w := newWorld(t)
	s := &pluginScene{World: w, t: t, plugin: plugin}
	s.publisher = w.Publisher("max_replication_slots = 60", "max_wal_senders = 40", "timezone = 'Asia/Kolkata'")
	allowPlugin(s.publisher, plugin)
	s.publisher.Exec("SELECT pg_replication_origin_create('elsewhere')")
	s.relay = w.Relay(s.publisher, flags...)
	return s
}

func allowPlugin(publisher *harness.Server, plugin string) {
	if hasPluginsSetting(publisher) {
		publisher.Configure(`output_plugin_libraries = 'pgoutput, "` + plugin + `"'`)
		publisher.Await("SHOW output_plugin_libraries", `pgoutput, "`+plugin+`"`)
	}
}

func hasPluginsSetting(publisher *harness.Server) bool {
	return publisher.Exec("SELECT count(*) FROM pg_settings WHERE name = 'output_plugin_libraries'") == "1"
}

// create makes a slot and its twin on the publisher.
func (s *pluginScene) create(slot string) {
	s.publisher.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', '%s'); "+
		"SELECT pg_copy_logical_replication_slot('%[1]s', '%[1]s_direct')", slot, s.plugin))
}

// try asks for a stream once its slot is free. It returns the last line of the answer but for "ready".
func (s *pluginScene) try(
	source harness.Endpoint, slot string, from protocol.LSN, options string, login ...string,
) (c *harness.Client, answer string) {
	s.t.Helper()
	if options != "" {
		options = "(" + options + ")"
	}
	s.Until("the slot "+slot+" is free", func() bool {
		c = s.ConnectLogical(source, login...)
		answer = strings.TrimSuffix(c.Run("START_REPLICATION SLOT %s LOGICAL %s %s", slot, from, options), "; ready")
		if busy := strings.Contains(answer, "55006"); busy {
			c.Close()
			return false
		}
		return true
	})
	lines := strings.Split(answer, "; ")
	return c, lines[len(lines)-1]
}

func (s *pluginScene) start(
	source harness.Endpoint, slot string, from protocol.LSN, options string, login ...string,
) *harness.Client {
	s.t.Helper()
	c, answer := s.try(source, slot, from, options, login...)
	if answer != "copy both" {
		s.t.Fatalf("%s (%s): %s (%s)", slot, options, answer, c.Error.Message)
	}
	return c
}

// takeOver makes a slot and its twin, and has a relay take the slot over.
func (s *pluginScene) takeOver(relay *harness.Relay, slot, options string) {
	s.t.Helper()
	s.create(slot)
	s.start(relay, slot, 0, options).Close()
	relay.AwaitSlot(protocol.SlotName(slot), "taken over", atRest)
}

// direct returns what a slot's twin sends from a position on, once it has passed end. It confirms nothing.
func (s *pluginScene) direct(slot string, from, end protocol.LSN, options string, login ...string) []protocol.XLogData {
	s.t.Helper()
	c := s.start(s.publisher, slot+"_direct", from, options, append(login, "client_min_messages=error")...)
	defer c.Close()
	return c.ReadTo(end).Changes
}

// expectSame compares a slot's stream from a position on with its twin's, and returns it. It confirms nothing.
func (s *pluginScene) expectSame(
	source harness.Endpoint, slot string, from, end protocol.LSN, options string, login ...string,
) []protocol.XLogData {
	s.t.Helper()
	c := s.start(source, slot, from, options, login...)
	defer c.Close()
	want := s.direct(slot, from, end, options, login...)
	s.expectMessages(options, c.ReadTo(end).Changes, want)
	return want
}

func (s *pluginScene) expectMessages(what string, got, want []protocol.XLogData) {
	s.t.Helper()
	for i := range min(len(got), len(want)) {
		if !sameMessage(got[i], want[i]) {
			s.t.Fatalf("%s: message %d:\n got %s %.300q\nwant %s %.300q",
				what, i, got[i].Start, got[i].Data, want[i].Start, want[i].Data)
		}
	}
	if len(got) != len(want) || len(want) == 0 {
		s.t.Fatalf("%s: got %d messages, and want %d", what, len(got), len(want))
	}
}

// writeEverything writes each kind of item, and rows that look like a plugin's own words. It returns the end.
func (s *pluginScene) writeEverything() protocol.LSN {
	early := s.publisher.Session()
	_, err := early.Try("BEGIN; INSERT INTO t (v) VALUES ('begun first, committed last')")
	s.Must(err)
	for _, sql := range []string{
		`INSERT INTO t (v) VALUES ('COMMIT 1'), (E'\nBEGIN 2'), ('{"action":"C"}'), (']}'), (NULL), ('größe')`,
		"CREATE TABLE IF NOT EXISTS u (id int PRIMARY KEY, at timestamptz, b bytea); COMMENT ON TABLE u IS 'no rows'",
		"INSERT INTO u VALUES (1, now(), 'x'); UPDATE u SET id = 2; SAVEPOINT s; DELETE FROM u; ROLLBACK TO s",
		"SELECT pg_logical_emit_message(true, 'p', 'alone in its transaction')",
		"SELECT pg_logical_emit_message(true, 'p', 'before a row'); INSERT INTO t (v) VALUES ('x')",
		"SELECT pg_logical_emit_message(false, 'p', 'outside')",
		"INSERT INTO t (v) VALUES ('x'); SELECT pg_logical_emit_message(false, 'p', repeat('long', 40000))",
		"INSERT INTO t (v) SELECT string_agg(md5(i::text), '') FROM generate_series(1, 10000) i",
		"INSERT INTO t (v) SELECT i FROM generate_series(1, 2000) i",
		"DELETE FROM t WHERE id % 100 = 0; TRUNCATE u",
		// A plugin may leave out a change to a table without a key, or write one that names no operation.
		"CREATE TABLE IF NOT EXISTS keyless (v text); INSERT INTO keyless VALUES ('a'), ('b')",
		"UPDATE keyless SET v = 'c' WHERE v = 'a'",
		"DELETE FROM keyless WHERE v = 'b'; INSERT INTO keyless VALUES ('d'); DELETE FROM keyless WHERE v = 'c'",
		"ALTER TABLE keyless ALTER v TYPE varchar(9); CREATE TABLE IF NOT EXISTS bare (); INSERT INTO bare DEFAULT VALUES",
		"SAVEPOINT s; INSERT INTO t (v) VALUES ('undone'); ROLLBACK TO s",
	} {
		s.publisher.Exec("BEGIN; " + sql + "; COMMIT")
	}
	s.publisher.Exec("SELECT pg_replication_origin_session_setup('elsewhere'); BEGIN; " +
		"SELECT pg_replication_origin_xact_setup('0/1', 'infinity'); INSERT INTO t (v) VALUES ('foreign'); COMMIT; " +
		"SELECT pg_replication_origin_session_reset()")
	_, err = early.Try("COMMIT")
	s.Must(err)
	return s.publisher.Flushed()
}

// expectExact has a slot for each list of options, and compares them with their twins: from the start, after a crash of
// the relay, and from the LSN of each of the last messages. feeds is how many feeds they must take.
func (s *pluginScene) expectExact(feeds int, lists ...string) {
	s.t.Helper()
	for i, options := range lists {
		s.takeOver(s.relay, fmt.Sprint("s", i), options)
	}
	s.relay.AwaitFeeds(feeds)
	s.relay.AwaitFed(s.writeEverything())
	s.relay.Crash()
	s.publisher.Insert(1)
	end := s.publisher.Insert(2)
	for i, options := range lists {
		slot := fmt.Sprint("s", i)
		all := s.expectSame(s.relay, slot, 0, end, options)
		for _, m := range all[len(all)-4:] {
			if m.Start < end {
				s.expectSame(s.relay, slot, m.Start, end, options)
			}
		}
	}
	s.relay.AwaitFeeds(feeds)
	s.publisher.Expect("SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^s[0-9]+$'", "0")
}

// insert commits a row with a text, and returns the transaction's ID.
func (s *pluginScene) insert(text string) string {
	return s.publisher.Commit("INSERT INTO t (v) VALUES ('" + text + "')")
}

func textOf(messages []protocol.XLogData) (text string) {
	for _, m := range messages {
		text += string(m.Data) + "\n"
	}
	return text
}

// confirmAtGate has a consumer confirm all that it may while the transaction xid waits at the gate of the slot s.
func (s *pluginScene) confirmAtGate(c *harness.Client, state, xid string) {
	s.t.Helper()
	next := s.relay.AwaitSlot("s", state+" before "+xid, func(s admin.Slot) bool {
		return s.Gate != nil && s.Gate.State == state && s.Gate.Next != nil && fmt.Sprint(s.Gate.Next.XID) == xid
	}).Gate.Next
	c.ReadTo(next.FromLSN).Report(protocol.StandbyStatus{Flush: c.Reached()}, protocol.Horizon{})
}

func TestTestDecodingIsSpooledByteForByte(t *testing.T) {
	s := newPluginScene(t, "test_decoding")
	s.expectExact(2, "", `"include-xids" 'of', "include-timestamp"`, `"skip-empty-xacts" 'Y', "force-binary" '1'`,
		`"only-local" '1', "include-xids" '0', "stream-changes" '0'`)

	equal(t, "the plugin in SQL", s.query("SELECT plugin FROM pg_replication_slots WHERE slot_name = 's0'"), s.plugin)
	s.query("SELECT pg_copy_logical_replication_slot('s0', 'copied', false, 'test_decoding')")
	contains(t, s.relay.Run("feed", "list"), "(test_decoding)", "only-local=true")
	end := s.publisher.Flushed()
	want := s.direct("s0", 0, end, "")
	s.publisher.Stop()
	s.expectMessages("in an outage", s.start(s.relay, "copied", 0, "").ReadTo(end).Changes, want)
}

// query runs SQL through the relay.
func (s *pluginScene) query(sql string) string {
	s.t.Helper()
	rows, err := s.Login(s.relay).Try(sql)
	s.Must(err)
	return rows
}

func TestAnUnknownPluginIsTunnelled(t *testing.T) {
	s := newPluginScene(t, "$libdir/test_decoding") // The relay goes by the name.
	s.create("s")

	s.expectSame(s.relay, "s", 0, s.publisher.Insert(1), "")

	s.relay.AwaitSlot("s", "tunnelled", staysFor("other_plugin", false))
	contains(t, s.relay.Refused("slot", "adopt", "s", "--no-options"), "does not know its output plugin", s.plugin)
}

func TestTheGateSteersAnotherPlugin(t *testing.T) {
	s := newPluginScene(t, "test_decoding")
	relay := s.relay
	s.takeOver(relay, "s", "")
	relay.Run("slot", "set", "s", "--delay", "1h")
	x := []string{s.insert("first"), s.insert("skipped"), s.insert("stepped"), s.insert("last")}
	end := s.publisher.Flushed()
	c := s.start(relay, "s", 0, "")
	s.confirmAtGate(c, "delayed", x[0])
	equal(t, "messages behind the delay", len(c.Changes), 0)

	relay.AwaitFed(end)
	queue := relay.Queue("s")
	equal(t, "the queue", fmt.Sprint(len(queue), queue[1].XID, queue[1].Brief()), "4 "+x[1]+"output of test_decoding")
	equal(t, "its commit time is recent", time.Since(queue[1].CommitTime).Abs() < 10*time.Minute, true)
	for _, args := range [][]string{
		{"show", "s"}, {"list", "s", "--op", "delete"}, {"skip", "s", "--xid", x[1], "--row", "1", "--force"},
		{"skip", "s", "--xid", x[1], "--table", "t", "--force"}, {"skip", "s", "--xid", x[1]},
	} {
		contains(t, relay.Refused(append([]string{"queue"}, args...)...), "needs the rows of pgoutput", "test_decoding")
	}
	relay.Run("queue", "skip", "s", "--xid", x[3]) // Nothing that follows could build on it.
	relay.Run("queue", "unskip", "s", "--xid", x[3])
	relay.Run("queue", "skip", "s", "--xid", x[1], "--force")

	catchingUp := relay.Begin("queue", "stop-before", "s", "--time", queue[2].CommitTime.Format(time.RFC3339Nano),
		"--catch-up")
	s.confirmAtGate(c, "stopped", x[2])
	equal(t, "the status of stop-before", catchingUp.Wait(), 0)
	relay.Run("queue", "step", "s")
	s.confirmAtGate(c, "paused", x[3])
	all := s.direct("s", 0, end, "")
	s.expectMessages("steered", c.Changes, slices.Concat(all[:3], all[6:9]))
	c.Close()

	// What the consumer has confirmed at the gate lies before the commit record, so PostgreSQL still has the transaction.
	relay.AwaitSlot("s", "inactive", inactive)
	confirmed := s.query(harness.SlotQuery("s", "confirmed_flush_lsn"))
	pos, err := protocol.ParseLSN(confirmed)
	s.Must(err)
	s.expectMessages("from the confirmed position", s.direct("s", pos, end, ""), all[9:])
	relay.Run("slot", "create", "past", "--feed", "walrelay_f1", "--at", queue[1].CommitLSN.String())
	pos = relay.AwaitSlot("past", "created", inactive).FlushLSN
	s.expectMessages("from a new slot's position", s.direct("s", pos, end, ""), all[3:])
	s.expectMessages("on a new slot", s.start(relay, "past", 0, "").ReadTo(end).Changes, all[3:])
}

func TestAHoldRuleRefusesAnotherPlugin(t *testing.T) {
	w := newWorld(t)
	s := &pluginScene{World: w, t: t, plugin: "test_decoding", publisher: w.Publisher()}
	file := w.File("relay.toml", "")
	s.relay = w.Relay(s.publisher, "--config", file)
	s.takeOver(s.relay, "s", "")
	c := s.start(s.relay, "s", 0, "")
	w.Must(os.WriteFile(file, []byte("slot = [{ name = 's', hold = [{ op = 'truncate' }] }]"), 0o600))
	equal(t, "the reload", s.relay.Reload(), true)
	s.publisher.Exec("TRUNCATE t")

	equal(t, "the running stream", c.Read(), "ERROR 0A000; ready")
	equal(t, "its messages", len(c.Changes), 0)
	c, answer := s.try(s.relay, "s", 0, "")
	equal(t, "a new stream", answer, "ERROR 0A000")
	contains(t, c.Error.Message, "hold rule", "test_decoding")
}

func TestAChangeOfAnotherPluginsOptionsIsExactOrHeld(t *testing.T) {
	const local, tokyo = `"only-local" '1'`, "timezone=Asia/Tokyo"
	s := newPluginScene(t, "test_decoding", "--upstream-margin", "1h")
	s.takeOver(s.relay, "s", local)
	s.takeOver(s.relay, "late", local)
	end := s.writeEverything()

	contains(t, textOf(s.expectSame(s.relay, "s", 0, end, "")), "foreign")
	contains(t, textOf(s.expectSame(s.relay, "s", 0, end, local, tokyo)), "+09'")
	lacks(t, textOf(s.expectSame(s.relay, "s", 0, end, local)), "foreign")
	for options, want := range map[string]string{
		`"stream-changes" '1'`: "ERROR 0A000", `"only-local" 'maybe'`: "ERROR 22023", `"unheard-of"`: "ERROR 22023",
		"proto_version '1', publication_names 'p'": "ERROR 22023",
	} {
		_, answer := s.try(s.relay, "s", 0, options)
		equal(t, options, answer, want)
	}

	// Paused slots keep no margin.
	s.relay.Run("slot", "pause", "s")
	s.relay.Run("slot", "pause", "late")
	s.publisher.Await(feedConfirmed(">=", s.publisher.Insert(1)), "t")
	s.relay.Run("slot", "resume", "late")
	end = s.publisher.Insert(1)
	s.expectSame(s.relay, "late", 0, end, local+`, "include-timestamp" '1', "include-xids" '0'`)
	held := func(cause, options string, login ...string) *harness.Client {
		c := s.start(s.relay, "late", 0, options, login...)
		s.relay.AwaitSlot("late", "held for "+cause, func(slot admin.Slot) bool {
			return slot.Gate != nil && slot.Gate.Hold != nil && strings.Contains(slot.Gate.Hold.Cause, cause)
		})
		c.Report(protocol.StandbyStatus{}, protocol.Horizon{})
		equal(t, "messages of a held slot", len(c.Changes), 0)
		return c
	}
	held(`timezone "America/Lima"`, local, "timezone=America/Lima").Close()
	c := held(`include-rewrites="true"`, `"include-rewrites" '1'`)
	s.relay.Run("slot", "resume", "late")
	end = s.publisher.Insert(1)
	s.expectMessages("the accepted backlog", c.ReadTo(end).Changes, s.direct("late", 0, end, local))
}

func TestAnotherPluginIsAdoptedMirroredCascadedAndReleased(t *testing.T) {
	const options = `"only-local" '1', "skip-empty-xacts" '1'`
	s := newPluginScene(t, "test_decoding", waitForMirror)
	first, mirror := s.relay, s.Mirror(s.relay, "second")
	lower := s.Relay(first, "--name", "leaf")
	s.create("away")
	s.takeOver(first, "moved", options)
	s.takeOver(lower, "below", options)
	end := s.writeEverything()

	contains(t, first.Refused("slot", "adopt", "away"), "which options", "--no-options")
	contains(t, first.Refused("slot", "adopt", "away", "--publication", "p"), "has no publications")
	contains(t, first.Refused("slot", "adopt", "away", "--option", "stream-changes=on"), "stream-changes")
	first.Run("slot", "adopt", "away", "--option", "only-local", "--set", `search_path="$user", public`)
	equal(t, "the original", s.publisher.Exec(harness.SlotQuery("away", "count(*)")), "0")
	s.expectSame(lower, "below", 0, end, options)
	s.expectSame(lower, "below", 0, end, "") // The upper relay decodes it again.
	s.expectSame(lower, "moved", 0, end, options)
	lower.AwaitSlot("moved", "taken over", atRest)
	lower.Stop()

	mirror.AwaitFed(end)
	first.Kill()
	mirror.Run("mirror", "promote")
	end = s.publisher.Insert(1)
	all := s.expectSame(mirror, "away", 0, end, options)

	c := s.start(mirror, "away", 0, options)
	c.ReadTo(end).Report(protocol.StandbyStatus{Flush: all[len(all)-4].Start}, protocol.Horizon{})
	c.Close()
	mirror.AwaitSlot("away", "inactive", inactive)
	mirror.Run("slot", "release", "away")
	s.expectMessages("released", s.start(s.publisher, "away", 0, options).ReadTo(end).Changes, all[len(all)-3:])
}

func TestAnotherPluginIsGuardedAndParked(t *testing.T) {
	s := newPluginScene(t, "test_decoding", "--failover-wait-for", "standby", "--spool-max-size", "64MB")
	s.publisher.Exec(bulkTable)
	s.publisher.Exec("SELECT pg_create_physical_replication_slot('standby', true)")
	standby := s.Connect(s.publisher).Start("SLOT standby PHYSICAL %s", segment.Floor(s.publisher.Flushed()))
	flush := func(lsn protocol.LSN) {
		standby.Report(protocol.StandbyStatus{Write: lsn, Flush: lsn, Apply: lsn}, protocol.Horizon{})
		s.relay.Await(fmt.Sprint("the guard is at ", lsn), func(s admin.Status) bool { return s.Guard.SafeLSN == lsn })
	}
	s.create("s")
	s.create("m")
	flush(s.publisher.Flushed())
	s.start(s.relay, "s", 0, "").Close()
	c := s.start(s.relay, "m", 0, "")
	s.relay.AwaitSlot("s", "taken over", atRest)
	s.relay.AwaitSlot("m", "taken over", owned)

	// The standby has a part of a commit record.
	end := s.publisher.Insert(1)
	s.relay.AwaitFed(end)
	commit := s.relay.Queue("m")[0].EndLSN
	flush(commit - 8)
	c.Report(protocol.StandbyStatus{}, protocol.Horizon{})
	equal(t, "messages past the guard", len(c.Changes), 0)
	want := s.direct("m", c.Reached(), end, "")
	flush(end)
	s.expectMessages("guarded", c.ReadTo(end).Changes, want)

	end = writeBulk(s.publisher, 3)
	flush(end)
	drain(c, end)
	s.relay.Run("slot", "set", "s", "--max-size", "1MB")
	s.relay.AwaitSlot("s", "parked", parked)
	end = writeBulk(s.publisher, 1)
	flush(end)
	s.expectMessages("beside a parked slot", drain(c, end).Changes, s.direct("m", 0, end, ""))
	s.expectMessages("parked", drain(s.start(s.relay, "s", 0, ""), end).Changes, s.direct("s", 0, end, ""))
}

func TestARestoredPrimaryStopsAnotherPluginsFeed(t *testing.T) {
	w := newWorld(t)
	r := restoredScene{World: w, t: t, publisher: w.Publisher()}
	r.link = w.Link(r.publisher)
	r.relay = r.startRelay(r.link, withoutWAL)
	s := &pluginScene{World: w, t: t, plugin: "test_decoding", publisher: r.publisher}
	s.takeOver(r.relay, "s", `"include-xids" '0'`)
	older := r.publisher.ColdCopy()
	r.relay.AwaitFed(r.publisher.Insert(1))

	end := r.unseen(func(end protocol.LSN) {
		r.publisher.Restore(older)
		r.publisher.Insert(1) // Only its commit time differs.
		r.publisher.WritePast(end)
	})

	r.expectStopped(r.relay, end, "differ from the feed's")
}

func TestOutputPluginLibrariesCountsForEachPlugin(t *testing.T) {
	w := newWorld(t)
	s := &pluginScene{World: w, t: t, plugin: "test_decoding", publisher: w.Publisher()}
	s.relay = w.Relay(s.publisher, withRoles(w, s.publisher, "barred", "ordinary")...)
	s.takeOver(s.relay, "s", "")
	s.create("stays")
	refused := "copy both" // A release without the setting refuses nobody.
	alter := func(role, libraries string) {
		if hasPluginsSetting(s.publisher) {
			refused = "ERROR 42501"
			s.publisher.Exec("ALTER ROLE " + role + " SET output_plugin_libraries = " + libraries)
		}
	}
	expect := func(source harness.Endpoint, slot, role, want string) {
		t.Helper()
		c, answer := s.try(source, slot, 0, "", "user="+role)
		c.Close()
		equal(t, role+" on "+slot, answer, want)
	}

	alter("barred", "pgoutput")
	for slot, source := range map[string]harness.Endpoint{"s": s.relay, "s_direct": s.publisher} {
		expect(source, slot, "barred", refused)
		expect(source, slot, "ordinary", "copy both")
	}
	if hasPluginsSetting(s.publisher) {
		alter(harness.Role, "pgoutput")
		c := s.start(s.relay, "stays", 0, `"only-local"`, "user=ordinary")
		s.relay.AwaitSlot("stays", "tunnelled", staysFor("plugin_refused", true))
		c.Close()
	}
	s.publisher.Stop()
	expect(s.relay, "s", "barred", refused)
	expect(s.relay, "s", "ordinary", "copy both")
}

func TestAnOutageDuringALoginTakesNoPluginFromTheRole(t *testing.T) {
	w := newWorld(t)
	s := &pluginScene{World: w, t: t, plugin: "test_decoding", publisher: w.Publisher()}
	link := w.Link(s.publisher)
	s.relay = w.Relay(link, withRoles(w, s.publisher, "ordinary")...)
	s.takeOver(s.relay, "s", "")
	s.publisher.Configure("work_mem = 5MB") // After a reload, a login has to try the plugins.
	s.start(s.relay, "s", 0, "", "user=ordinary").Close()

	link.Intercept("SELECT DISTINCT plugin", false, func() { link.Cut() })
	s.Until("a login meets the outage", func() bool {
		s.start(s.relay, "s", 0, "", "user=ordinary").Close()
		return !hasPluginsSetting(s.publisher) || !s.relay.Status().Upstream.Connected()
	})

	s.start(s.relay, "s", 0, "", "user=ordinary")
}
