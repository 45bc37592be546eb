package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// noMargin has a relay acknowledge its feeds at once, so that every backlog lies beyond the margin.
const noMargin = "--upstream-margin=0"

// stream starts to stream some publications from a slot, once the slot's last stream is over. options are
// further options of pgoutput.
func stream(w *harness.World, e harness.Endpoint, slot, publications string, options ...string) (c *harness.Client) {
	list := strings.Join(append([]string{"proto_version '1', publication_names '" + publications + "'"}, options...), ", ")
	w.Eventually(func() error {
		c = w.ConnectLogical(e)
		if got := c.Run("START_REPLICATION SLOT %s LOGICAL 0/0 (%s)", slot, list); got != "copy both" {
			c.Close()
			return fmt.Errorf("%s: %s", got, c.Error.Message)
		}
		return nil
	})
	return c
}

// twinSlots makes two slots at the present position: s in the relay, which has last streamed the given
// publications, and direct on the publisher.
func twinSlots(
	w *harness.World, publisher *harness.Server, relay *harness.Relay, publications string, options ...string,
) {
	logicalSlot(publisher, "s")
	c := stream(w, relay, "s", publications, options...)
	end := publisher.Insert(1)
	c.ReadTo(end).Report(protocol.StandbyStatus{Flush: end}, protocol.Horizon{})
	c.Close()
	relay.AwaitSlot("s", "taken over and inactive", func(s admin.Slot) bool { return owned(s) && !s.Active })
	logicalSlot(publisher, "direct")
}

// beyondTheMargin waits until the upstream slots of a relay without a margin have passed all that has committed.
func beyondTheMargin(publisher *harness.Server) protocol.LSN {
	end := publisher.Flushed()
	const passed = "SELECT bool_and(confirmed_flush_lsn >= '%s') FROM pg_replication_slots WHERE slot_name ~ '^walrelay_f'"
	publisher.Await(fmt.Sprintf(passed, end), "t")
	return end
}

// rowsOf returns a stream's changes to tables, without definitions and empty transactions.
func rowsOf(c *harness.Client) (rows []string) {
	for _, m := range c.Changes {
		if strings.ContainsRune("IUDT", rune(m.Data[0])) {
			rows = append(rows, fmt.Sprintf("%s %q", m.Start, m.Data))
		}
	}
	return rows
}

// expectAsDirectly checks that the two slots of twinSlots have the same backlog, with the given number of changes.
func expectAsDirectly(
	t *testing.T, w *harness.World, publisher *harness.Server, relay *harness.Relay,
	changes int, publications string, options ...string,
) {
	t.Helper()
	end := publisher.Flushed()
	direct := stream(w, publisher, "direct", publications, options...)
	relayed := stream(w, relay, "s", publications, options...)
	defer direct.Close()
	defer relayed.Close()
	want := rowsOf(direct.ReadTo(end))
	equal(t, "changes to "+publications+" directly", len(want), changes)
	if got := rowsOf(relayed.ReadTo(end)); !slices.Equal(got, want) {
		t.Errorf("changes to %s:\n got %s\nwant %s", publications, got, want)
	}
}

func isHeld(s admin.Slot) bool { return s.Gate != nil && s.Gate.Hold != nil }

// awaitHold waits until the slot s is held.
func awaitHold(relay *harness.Relay) *admin.Hold {
	return relay.AwaitSlot("s", "held", isHeld).Gate.Hold
}

func TestAddedTableIsWholeOnABusySubscriber(t *testing.T) {
	for _, publication := range []string{"old", "fresh"} {
		t.Run(publication, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay, subscriber := w.Relay(publisher), w.Primary()
			both("CREATE TABLE u (id serial PRIMARY KEY, v text)", publisher, subscriber)
			publisher.Exec("CREATE PUBLICATION old FOR TABLE u")
			subscriber.Exec(`CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
					AS 'BEGIN PERFORM pg_sleep(0.02); RETURN NEW; END';
				CREATE TRIGGER slow BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION slow();
				ALTER TABLE t ENABLE ALWAYS TRIGGER slow`)
			subscriber.Subscribe(relay, "s", "p")
			stop := keepWriting(w, publisher, "u")
			publisher.Exec("DO 'BEGIN FOR i IN 1..100 LOOP INSERT INTO t (v) VALUES (i); COMMIT; END LOOP; END'")

			publisher.Exec("CREATE PUBLICATION fresh FOR TABLE u")
			subscriber.Exec("ALTER SUBSCRIPTION s ADD PUBLICATION " + publication)

			subscriber.AwaitCopied()
			stop()
			subscriber.AwaitSame(publisher, "t", "u")
		})
	}
}

func TestLookAtASlotLeavesNoTrace(t *testing.T) {
	for _, margin := range []string{"1min", "0"} {
		t.Run("margin "+margin, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher("DateStyle = 'SQL, DMY'")
			relay, subscriber := w.Relay(publisher, "--upstream-margin", margin), w.Primary()
			both("CREATE TABLE days (day date PRIMARY KEY)", publisher, subscriber)
			publisher.Exec("ALTER PUBLICATION p ADD TABLE days; CREATE PUBLICATION other")
			subscriber.CreateSubscription("s", harness.DatabaseConninfo(relay)+" options=-cdatestyle=ISO", "p")
			subscriber.AwaitCopied()
			relay.AwaitSlot("s", "taken over", owned)

			for i, publications := range []string{"other", "p"} {
				subscriber.Disable("s")
				publisher.Insert(10)
				stream(w, relay, "s", publications).Close()
				publisher.Exec(fmt.Sprintf("INSERT INTO days VALUES ('2026-04-0%d')", i+2))
				relay.AwaitFed(publisher.Insert(100))
				relay.Crash()
				subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
				subscriber.AwaitEqual(publisher)
			}

			subscriber.Expect("SELECT string_agg(day::text, ' ' ORDER BY day) FROM days", "2026-04-02 2026-04-03")
			publisher.Await(logicalSlots, "walrelay_f1")
		})
	}
}

func TestChangedKeyIsExactWithinTheMargin(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec(`CREATE TABLE swapped (id int); CREATE PUBLICATION a FOR TABLE swapped;
		CREATE TABLE root (id int) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
		ALTER PUBLICATION p ADD TABLE root; CREATE PUBLICATION by_root FOR TABLE root WITH (publish_via_partition_root)`)
	if site.Version >= 15 {
		publisher.Exec("CREATE PUBLICATION narrow FOR TABLE t (id) WHERE (id % 2 = 0)")
	}
	relay := w.Relay(publisher, "--upstream-margin", "1h")
	twinSlots(w, publisher, relay, "a,p")
	publisher.Insert(4)
	publisher.Exec("INSERT INTO swapped VALUES (1), (2); INSERT INTO root VALUES (1)")
	publisher.Exec("DROP TABLE swapped; CREATE TABLE swapped (id int); ALTER PUBLICATION a ADD TABLE swapped; " +
		"INSERT INTO swapped VALUES (3)")
	relay.AwaitFed(publisher.Flushed())

	expectAsDirectly(t, w, publisher, relay, 3, "a")
	expectAsDirectly(t, w, publisher, relay, 1, "by_root")
	expectAsDirectly(t, w, publisher, relay, 5, "p", "binary 'true'")
	if site.Version >= 15 {
		expectAsDirectly(t, w, publisher, relay, 2, "narrow")
	}
	expectAsDirectly(t, w, publisher, relay, 8, "a,p")
	lacks(t, relay.Log(), "is held")
}

func TestBacklogBeyondTheMarginIsServedWhereThatDoesNoHarm(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE TABLE u (id int); CREATE PUBLICATION q FOR TABLE u; CREATE PUBLICATION same FOR TABLE t")
	relay := w.Relay(publisher, noMargin)
	twinSlots(w, publisher, relay, "p,q", "messages 'true'")
	publisher.Exec("INSERT INTO u VALUES (1); SELECT pg_logical_emit_message(true, 'a', 'b'); " +
		"INSERT INTO t VALUES (-1); TRUNCATE t, u")
	publisher.Exec("SELECT pg_replication_origin_create('o'); SELECT pg_replication_origin_session_setup('o'); COMMIT; " +
		"INSERT INTO t VALUES (-2)")
	publisher.Insert(1)
	end := beyondTheMargin(publisher)

	expectAsDirectly(t, w, publisher, relay, 4, "p")
	expectAsDirectly(t, w, publisher, relay, 2, "q")
	expectAsDirectly(t, w, publisher, relay, 4, "same")
	if site.Version >= 16 {
		expectAsDirectly(t, w, publisher, relay, 3, "p", "origin 'none'")
	}
	relay.AwaitSlot("s", "inactive", inactive)
	c := w.ConnectLogical(relay, "TimeZone=Asia/Tokyo").StartChanges("s", 0)
	equal(t, "changes that no time zone shapes", len(rowsOf(c.ReadTo(end))), 4)
	lacks(t, c.Kinds(), "M")
	lacks(t, relay.Log(), "is held")
	c.Close()

	relay.AwaitSlot("s", "inactive", inactive)
	equal(t, "another encoding", w.ConnectLogical(relay, "client_encoding=latin1").StartChanges("s", 0).Read(),
		"ERROR 55000; ready")
}

func TestBacklogBeyondTheMarginHoldsTheSlotWhereItMayBeWrong(t *testing.T) {
	const backlog = "INSERT INTO a VALUES (1, now()); INSERT INTO b VALUES (1); INSERT INTO root VALUES (1); "
	cases := []struct {
		name string
		// The slot has streamed the publications had, with hadOption. After sql it asks for the publications wants,
		// with option, on a connection that has the settings in connection.
		had, hadOption, sql, wants, option, connection string
		cause                                          string
		minVersion, rowsAfterResume                    int
	}{
		{name: "added table", had: "a", wants: "a,b", cause: "may lack changes to public.b", rowsAfterResume: 1},
		{
			name: "messages", had: "a", wants: "a", option: "messages 'true'",
			cause: "may lack logical messages", rowsAfterResume: 1,
		},
		{
			name: "origin", had: "a", hadOption: "origin 'none'", wants: "a", cause: "changes that have an origin",
			minVersion: 16, rowsAfterResume: 1,
		},
		{
			name: "binary", had: "a", hadOption: "binary 'true'", wants: "a",
			cause: "public.a have binary values", rowsAfterResume: 1,
		},
		{
			name: "time zone", had: "a", wants: "a", connection: "TimeZone=Asia/Tokyo",
			cause: "public.a were written under another timezone", rowsAfterResume: 1,
		},
		{
			name: "row filter", had: "a", wants: "filtered", cause: "public.a were chosen by other publications",
			minVersion: 15, rowsAfterResume: 1,
		},
		{name: "column list", had: "a", wants: "listed", cause: "public.a", minVersion: 15, rowsAfterResume: 1},
		{name: "root", had: "leaves", wants: "by_root", cause: "may lack changes to public.root", rowsAfterResume: 1},
		{
			name: "swapped table", had: "a,b", wants: "a", cause: "public.a, public.b were chosen by other publications",
			rowsAfterResume: 1, sql: "DROP TABLE a; CREATE TABLE a (id int); ALTER PUBLICATION a ADD TABLE a",
		},
		{
			name: "table that joined and left", had: "a,b", wants: "a", cause: "public.b were chosen by other publications",
			rowsAfterResume: 1,
			sql:             "ALTER PUBLICATION a ADD TABLE b; INSERT INTO b VALUES (2); ALTER PUBLICATION a DROP TABLE b",
		},
	}
	w := newWorld(t)
	publisher := w.Publisher("TimeZone = UTC")
	relay := w.Relay(publisher, noMargin, "--spool-retain", "0")
	for _, c := range cases {
		if site.Version < c.minVersion {
			continue
		}
		t.Log(c.name)
		publisher.Exec(`CREATE TABLE a (id int PRIMARY KEY, at timestamptz); CREATE TABLE b (id int);
			CREATE TABLE root (id int) PARTITION BY RANGE (id); CREATE TABLE leaf PARTITION OF root DEFAULT;
			CREATE PUBLICATION a FOR TABLE a; CREATE PUBLICATION b FOR TABLE b;
			CREATE PUBLICATION leaves FOR TABLE root;
			CREATE PUBLICATION by_root FOR TABLE root WITH (publish_via_partition_root)`)
		if site.Version >= 15 {
			publisher.Exec("CREATE PUBLICATION filtered FOR TABLE a WHERE (id > 1); CREATE PUBLICATION listed FOR TABLE a (id)")
		}
		twinSlots(w, publisher, relay, c.had, strings.FieldsFunc(c.hadOption, func(r rune) bool { return r == ',' })...)
		const deleted = "SELECT pg_stat_get_tuples_deleted('pg_publication_rel'::regclass)"
		before := publisher.Exec(deleted)
		publisher.Exec(backlog + c.sql)
		if c.sql != "" {
			publisher.Await(deleted+" > "+before, "t")
		}
		end := beyondTheMargin(publisher)

		client := w.ConnectLogical(relay, c.connection).Start("SLOT s LOGICAL 0/0 (%s)",
			strings.TrimSuffix(fmt.Sprintf("proto_version '1', publication_names '%s', %s", c.wants, c.option), ", "))

		hold := awaitHold(relay)
		contains(t, hold.Cause, c.cause, "backlog from "+hold.CommitLSN.String()+" to ")
		client.Report(protocol.StandbyStatus{}, protocol.Horizon{})
		equal(t, c.name+": sent while held", len(rowsOf(client)), 0)
		equal(t, c.name+": keepalives stay at the hold", client.Reached(), hold.CommitLSN)
		contains(t, relay.Refused("queue", "step", "s"), c.cause)
		contains(t, relay.Run("slot", "resume", "s"), "accepted the backlog")
		equal(t, c.name+": sent once accepted", len(rowsOf(client.ReadTo(end))), c.rowsAfterResume)

		client.Close()
		relay.AwaitSlot("s", "inactive", inactive)
		relay.Run("slot", "drop", "s")
		relay.AwaitFeeds(0)
		publisher.Exec(`SELECT pg_drop_replication_slot('direct'); DROP TABLE a, b, root; ` +
			`DROP PUBLICATION IF EXISTS a, b, leaves, by_root, filtered, listed`)
	}
}

func TestDelayedSubscriptionChangesItsPublicationsUnattended(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay, subscriber := w.Relay(publisher), w.Primary()
	both("CREATE TABLE u (id serial PRIMARY KEY, v text); CREATE TABLE x (LIKE u INCLUDING ALL)", publisher, subscriber)
	publisher.Exec("CREATE PUBLICATION px FOR TABLE x")
	subscriber.Subscribe(relay, "s", "p, px")
	relay.AwaitSlot("s", "taken over", owned)
	relay.Run("slot", "set", "s", "--delay", "1h")
	stop := keepWriting(w, publisher, "t", "u", "x")
	publications := func(want string) {
		t.Helper()
		relay.Await("the slot streams "+want, func(s admin.Status) bool {
			return s.Slots[0].Active && s.Slots[0].Gate.State == "delayed" && s.Slots[0].Gate.Next != nil &&
				slices.ContainsFunc(s.Feeds, func(f admin.Feed) bool {
					return f.Name == s.Slots[0].Feed && fmt.Sprint(f.Publications) == want
				})
		})
	}
	publisher.Insert(10)
	beyondTheMargin(publisher)

	publisher.Exec("CREATE PUBLICATION pu FOR TABLE t, u; CREATE TABLE unwritten (); " +
		"ALTER PUBLICATION p ADD TABLE unwritten")
	subscriber.Exec("CREATE TABLE unwritten ()")
	subscriber.Exec("ALTER SUBSCRIPTION s ADD PUBLICATION pu")
	subscriber.Await("SELECT srsubstate FROM pg_subscription_rel WHERE srrelid = 'u'::regclass", "s")
	// A copy that loses its connection just as it drops its slot never ends, also directly.
	subscriber.Await("SELECT count(*) FROM pg_subscription_rel WHERE srsubstate NOT IN ('s', 'r')", "0")
	publications("[p pu px]")
	relay.Crash()
	subscriber.Exec("ALTER SUBSCRIPTION s DROP PUBLICATION px")
	publisher.Exec("DROP PUBLICATION px")
	subscriber.Exec("DROP TABLE x")
	publications("[p pu]")

	stop()
	relay.Run("slot", "set", "s", "--delay", "0")
	subscriber.AwaitCopied()
	subscriber.AwaitSame(publisher, "t", "u")
	publisher.Insert(1)
	publisher.Await(logicalSlots, string(relay.AwaitFeeds(1)[0].Name))
}

func TestFeedThatFailsForAWhileAfterALookKeepsTheBacklog(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE PUBLICATION other")
	relay := w.Relay(publisher, noMargin)
	twinSlots(w, publisher, relay, "p")
	publisher.Insert(2)
	beyondTheMargin(publisher)
	stream(w, relay, "s", "other").Close()

	publisher.Exec("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC")
	publisher.Exec("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = 'walrelay_f1'")
	relay.Await("the first feed has failed", func(s admin.Status) bool { return s.Feeds[0].State == "failed" })
	relay.Crash() // A relay tends its feeds when it starts.
	relay.Await("it has failed again", func(s admin.Status) bool { return s.Feeds[0].State == "failed" })
	relay.Run("slot", "create", "beside") // The command waits for the tending.
	publisher.Exec("GRANT CONNECT ON DATABASE postgres TO PUBLIC")
	publisher.Insert(3)
	relay.AwaitFeeds(2)

	expectAsDirectly(t, w, publisher, relay, 5, "p")
}
