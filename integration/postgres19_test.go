package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

const effectiveLevel = "SHOW effective_wal_level"

// Logical decoding must stay enabled while the relay takes over, serves and releases the primary's only logical slot.
func TestSubscribersNeedOnlyWALLevelReplica(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher("wal_level = replica", "max_slot_wal_keep_size = 1GB")
	standby := w.Standby(publisher, "standby", "hot_standby_feedback = on")
	hosts := harness.Hosts(publisher, standby)
	relay := w.NewRelay(publisher, "--config", w.File("relay.toml", standbyTable(standby, "")))
	relay.Conninfo = hosts
	relay.Start()
	relay.AwaitState("streaming")
	lacks(t, checked(t, w, relay.Dir), "wal_level", "version")
	equal(t, "the level without a slot", outcome(w.Login(relay), effectiveLevel), "replica")

	subscriber := w.Subscriber(relay, "s", quickFlush)
	relay.AwaitSlot("s", "taken over", owned)
	publisher.Insert(10)
	subscriber.AwaitEqual(publisher)
	contains(t, w.Connect(relay).Run(effectiveLevel), "row logical")

	w.Until("the standby is ready", func() bool {
		publisher.Exec(snapshotNow)
		publisher.Insert(1)
		return relay.Try("failover", "ready").Status == 0
	})
	lacks(t, publisher.Log(), "logical decoding is disabled")
	publisher.Stop()
	standby.Promote()
	standby.Insert(10)
	subscriber.AwaitEqual(standby)

	relay.Run("slot", "release", "s")
	subscriber.Exec("ALTER SUBSCRIPTION s CONNECTION '" + harness.DatabaseConninfo(standby) + "'")
	standby.Insert(10)
	subscriber.AwaitEqual(standby)
	lacks(t, standby.Log(), "logical decoding is disabled")
}

func TestSequencesAreSynchronizedThroughTheRelay(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	publisher.Exec("CREATE PUBLICATION everything FOR ALL TABLES, ALL SEQUENCES")
	publisher.Exec("CREATE PUBLICATION only_sequences FOR ALL SEQUENCES")
	publisher.Insert(100)
	const value = "SELECT last_value FROM t_id_seq"
	subscriber := w.Primary()
	subscriber.Subscribe(relay, "s", "everything")
	relay.AwaitSlot("s", "taken over", owned)
	subscriber.Expect(value, "100")

	publisher.Insert(20)
	subscriber.AwaitEqual(publisher)
	subscriber.Expect(value, "100")
	subscriber.Exec("ALTER SUBSCRIPTION s REFRESH SEQUENCES")
	subscriber.Await(value, "120")

	other := w.Primary()
	other.Subscribe(relay, "other", "only_sequences")
	relay.AwaitSlot("other", "taken over", owned)
	other.Expect(value, "120")
	other.Expect("SELECT count(*) FROM t", "0")
}

// A publication can now lose tables, or lack some, in ways that delete no row of the catalog.
func TestABacklogIsNotJudgedByAllTablesAlone(t *testing.T) {
	needsVersion(t, 19)
	for name, c := range map[string]struct {
		// before runs ahead of the backlog, which has a row of t and one of u, and after behind it.
		before, after, has, wants string
		// rows is how many a direct slot has. Unless held is set, the relay must send the same.
		rows int
		held bool
	}{
		"an exception is gone with its table": {
			before: "CREATE PUBLICATION a FOR ALL TABLES EXCEPT (TABLE u); CREATE PUBLICATION b FOR ALL TABLES",
			after:  "DROP TABLE u", has: "a,b", wants: "a", rows: 1, held: true,
		},
		"an exception is left out": {
			before: "CREATE PUBLICATION a FOR ALL TABLES EXCEPT (TABLE u); CREATE PUBLICATION b FOR TABLE u",
			after:  "SELECT", has: "a,b", wants: "a", rows: 1,
		},
		"an exception was lifted": {
			before: "CREATE PUBLICATION a FOR ALL TABLES EXCEPT (TABLE u); CREATE PUBLICATION b FOR TABLE u",
			after:  "ALTER PUBLICATION a SET ALL TABLES", has: "a", wants: "a,b", rows: 2, held: true,
		},
		"an added publication has gained an exception": {
			before: "CREATE PUBLICATION a FOR ALL TABLES",
			after:  "ALTER PUBLICATION a SET ALL TABLES EXCEPT (TABLE u)", has: "p", wants: "a,p", rows: 2, held: true,
		},
		"all tables were given up for sequences": {
			before: "CREATE PUBLICATION a FOR ALL TABLES",
			after:  "ALTER PUBLICATION a SET ALL SEQUENCES", has: "a,p", wants: "a", rows: 2, held: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay := w.Relay(publisher, noMargin)
			publisher.Exec("CREATE TABLE u (id int); " + c.before)
			twinSlots(w, publisher, relay, c.has)
			publisher.Exec("INSERT INTO u VALUES (1); INSERT INTO t (v) VALUES ('x')")
			publisher.Exec(c.after)
			end := beyondTheMargin(publisher)

			if !c.held {
				expectAsDirectly(t, w, publisher, relay, c.rows, c.wants)
				return
			}
			equal(t, "rows directly", len(rowsOf(stream(w, publisher, "direct", c.wants).ReadTo(end))), c.rows)
			stream(w, relay, "s", c.wants)
			awaitHold(relay)
		})
	}
}

func TestNewColumnsAndTheReservedSlot(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	takenOver(w, publisher, relay, "relayed")
	logicalSlot(publisher, "direct")
	answers := func(source harness.Endpoint, slot string) []string {
		c := w.ConnectLogical(source)
		return converse(c, []string{
			harness.SlotQuery(slot, "slotsync_skip_reason, two_phase_at, synced"),
			"SELECT * FROM pg_replication_slots, pg_stat_replication WHERE false",
			fmt.Sprintf("CREATE_REPLICATION_SLOT %s PHYSICAL", protocol.ConflictDetectionSlot),
			fmt.Sprintf("CREATE_REPLICATION_SLOT %s LOGICAL pgoutput", protocol.ConflictDetectionSlot),
			fmt.Sprintf("SELECT pg_create_physical_replication_slot('%s')", protocol.ConflictDetectionSlot),
			"WAIT FOR LSN '0/1' WITH (MODE 'primary_flush')",
		})
	}
	got, want := answers(relay, "relayed"), answers(publisher, "direct")
	if !slices.Equal(got, want) {
		t.Errorf("got\n%s\nwant\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
	contains(t, strings.Join(want, "\n"), "slotsync_skip_reason", "42939", "row success")
}

func TestRepackConcurrentlyReachesNoSubscriber(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	twinSlots(w, publisher, relay, "p")
	publisher.Exec("ALTER TABLE t OWNER TO " + harness.Role)
	publisher.Insert(10)

	equal(t, "REPACK through the relay", outcome(w.Login(relay), "REPACK (CONCURRENTLY) t"), "")

	publisher.Insert(1)
	expectAsDirectly(t, w, publisher, relay, 11, "p")
}

func TestSalvageFollowsTheEffectiveWALLevel(t *testing.T) {
	needsVersion(t, 19)
	w := newWorld(t)
	p := &past{World: w, t: t, primary: w.Publisher("wal_level = replica"), scratch: w.Dir()}
	p.relay, p.backup = w.Relay(p.primary), p.primary.Backup()
	tooEarly := p.mark()
	p.primary.Insert(1)
	lost := p.primary.Flushed()
	logicalSlot(p.primary, "lost")
	early, from := p.backup, p.mark()
	p.primary.Insert(2)
	p.primary.Stop()
	p.primary.Configure("max_connections = 41") // A change of these limits is logged with the unchanged wal_level.
	p.primary.Start()
	p.primary.Insert(3)
	late, lateFrom := p.primary.Backup(), p.mark()
	p.primary.Insert(4)
	p.primary.Exec("SELECT pg_drop_replication_slot('lost')")
	p.primary.Await(effectiveLevel, "replica")
	to := p.primary.Insert(5)
	p.relay.AwaitDurable(to)

	contains(t, p.relay.Refused(p.args("never", "--from", tooEarly.String(), "--to", lost.String())...),
		"effective_wal_level was not logical at --from")
	for _, c := range []struct {
		backup string
		from   protocol.LSN
		rows   int
	}{{early, from, 9}, {late, lateFrom, 4}} {
		p.backup = c.backup
		s := p.salvage("--from", c.from.String(), "--to", to.String())
		if s.Problem == nil {
			t.Fatalf("the salvage passed the end of logical decoding: %+v", s)
		}
		contains(t, s.Problem.Message, "effective_wal_level was set below logical")
		equal(t, "rows", len(rowsOf(p.read(s))), c.rows)
	}
}
