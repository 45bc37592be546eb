package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

func standbyTable(e harness.Endpoint, slots string) string {
	return fmt.Sprintf("[[standby]]\nconninfo = '%s'\nslots = [%s]\n", harness.DatabaseConninfo(e), slots)
}

// consume takes a test_decoding slot's changes as a polling client does, and returns the number of inserts.
func consume(s *harness.Server, slot string) string {
	const inserts = "SELECT count(*) FROM pg_logical_slot_get_changes('%s', NULL, NULL) WHERE data LIKE '%%INSERT%%'"
	return s.Exec(fmt.Sprintf(inserts, slot))
}

func TestPulledSlotsReachACascadedStandby(t *testing.T) {
	if site.Version < 16 {
		t.Skip("this version cannot create a logical slot on a standby")
	}
	w := newWorld(t)
	primary := w.Publisher("hot_standby_feedback = on")
	primary.Exec("CREATE DATABASE other")
	other := primary.In("other")
	other.Exec("CREATE TABLE t (id serial, v text)")
	const create = "SELECT pg_create_logical_replication_slot(name, 'test_decoding') FROM unnest('{%s}'::text[]) name"
	primary.Exec(fmt.Sprintf(create, "cdc_1,cdc_never,cdc_dropped,unselected"))
	other.Exec(fmt.Sprintf(create, "cdc_2"))
	primary.Exec(
		"SELECT pg_create_physical_replication_slot(name, true) FROM unnest('{cdc_wal,cdc_foreign}'::text[]) name")
	primary.Insert(1)
	middle := w.Standby(primary, "middle")
	standby := w.Standby(middle, "standby")
	standby.Exec("SELECT pg_create_physical_replication_slot('cdc_foreign', true)")
	relay := w.NewRelay(primary, "--config", w.File("relay.toml", standbyTable(standby, `"cdc_*"`)))
	relay.Start()
	ready := func(slots ...string) {
		t.Helper()
		w.Until(fmt.Sprint(slots, " are ready"), func() bool {
			primary.Exec("SELECT pg_log_standby_snapshot(), pg_replication_slot_advance('cdc_wal', pg_current_wal_lsn())")
			for _, slot := range slots {
				consume(map[bool]*harness.Server{true: other, false: primary}[slot == "cdc_2"], slot)
			}
			copies := relay.Status().Standbys[0].Slots
			return !slices.ContainsFunc(slots, func(name string) bool {
				return !slices.ContainsFunc(copies, func(c admin.SyncedSlot) bool {
					return string(c.Name) == name && c.State == "ready"
				})
			})
		})
	}
	const permanent = "SELECT string_agg(slot_name, ',' ORDER BY slot_name) FROM pg_replication_slots WHERE NOT temporary"

	// A slot that is never consumed delays no other, and has no copy that would skip its changes.
	ready("cdc_1", "cdc_2", "cdc_dropped")
	relay.AwaitCopy(standby, "cdc_never", "waiting", "has not passed its copy")
	relay.AwaitCopy(standby, "cdc_foreign", "blocked", "did not create")
	standby.Await(permanent, "cdc_1,cdc_2,cdc_dropped,cdc_foreign,cdc_wal,walrelay")
	contains(t, relay.Try("failover", "ready").Stdout, "slot cdc_never is missing there", "cdc_foreign is not a copy")

	// The relay drops only the slots that it created, also after a restart.
	relay.Kill()
	primary.Exec("SELECT pg_drop_replication_slot(name) FROM unnest('{cdc_dropped,cdc_foreign}'::text[]) name")
	relay.Start()
	standby.Await(permanent, "cdc_1,cdc_2,cdc_foreign,cdc_wal,walrelay")
	contains(t, relay.Log(), "the primary no longer has the slot")

	// A copy never passes the standby's replay position, and an invalidated copy is made anew.
	standby.Exec("SELECT pg_wal_replay_pause()")
	standby.Await("SELECT pg_get_wal_replay_pause_state()", "paused")
	primary.Insert(1)
	consume(primary, "cdc_1")
	standby.Await(harness.SlotQuery("cdc_1", "confirmed_flush_lsn = pg_last_wal_replay_lsn()"), "t")
	standby.Exec("SELECT pg_wal_replay_resume()")
	relay.Stop()
	standby.Configure("max_slot_wal_keep_size = 1MB")
	primary.WriteSegments(5)
	primary.Exec("CHECKPOINT")
	standby.Await(fmt.Sprintf("SELECT pg_last_wal_replay_lsn() >= '%s'", primary.Flushed()), "t")
	standby.Await("CHECKPOINT; "+harness.SlotQuery("cdc_1", "wal_status"), "lost")
	standby.Configure("max_slot_wal_keep_size = -1")
	relay.Start()
	relay.AwaitLog("its copy was invalidated")
	ready("cdc_1", "cdc_2")

	// After a promotion each copy gives exactly what its consumer had not taken, including a transaction that was open.
	open := primary.Session()
	_, err := open.Try("BEGIN; INSERT INTO t (v) VALUES ('open')")
	w.Must(err)
	for slot, s := range map[string]*harness.Server{"cdc_1": primary, "cdc_2": other} {
		s.Insert(5)
		equal(t, "before", consume(s, slot), "5")
		standby.Await(harness.SlotQuery(slot, "confirmed_flush_lsn"), s.Exec(harness.SlotQuery(slot, "confirmed_flush_lsn")))
	}
	_, err = open.Try("COMMIT")
	w.Must(err)
	primary.Insert(2)
	standby.Await(fmt.Sprintf("SELECT pg_last_wal_replay_lsn() >= '%s'", other.Insert(7)), "t")
	standby.Promote()
	contains(t, relay.Try("failover", "ready").Stdout, "is not ready", "it is a primary")
	equal(t, "after", consume(standby, "cdc_1")+" "+consume(standby.In("other"), "cdc_2"), "3 7")
	standby.Await("SELECT count(*) FROM pg_replication_slots WHERE temporary", "0")
	if n := strings.Count(relay.Log(), "a slot's copy has changed"); n > 60 {
		t.Errorf("%d lines of the log are about copies", n)
	}
}

func TestPulledSyncNamesWhatIsMissing(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher()
	standby, stranger := w.Standby(primary, "", "max_replication_slots = 2"), w.PrimaryWithSegments(2)
	relay := w.NewRelay(primary,
		"--config", w.File("bare.toml", fmt.Sprintf("[[standby]]\nconninfo = '%s'", harness.Conninfo(standby))))
	relay.Env = []string{"PGDATABASE="}
	relay.Launch()
	equal(t, "exit status", relay.Wait(), 2)
	contains(t, relay.Log(), "has no dbname")
	relay.Flags = []string{"--config", w.File("relay.toml", standbyTable(standby, "")+standbyTable(stranger, ""))}
	relay.Start()
	w.Subscriber(relay, "s")
	problem := func(i int, text string) {
		t.Helper()
		relay.Await(text, func(s admin.Status) bool {
			primary.Insert(1)
			return strings.Contains(s.Standbys[i].Problem, text)
		})
	}
	problem(1, "another database system")
	if site.Version < 16 {
		problem(0, fmt.Sprintf("PostgreSQL %d cannot create a logical slot on a standby", site.Version))
		relay.AwaitCopy(standby, "walrelay_f1", "blocked", "")
		contains(t, relay.Try("failover", "ready", harness.Address(standby)).Stdout,
			"walrelay_f1 is missing there: PostgreSQL")
		return
	}
	restart := func(settings ...string) {
		standby.Stop()
		standby.Configure(settings...)
		standby.Start()
	}
	problem(0, "hot_standby_feedback = on")
	standby.Configure("hot_standby_feedback = on")
	problem(0, "primary_slot_name")
	primary.Exec("SELECT pg_create_physical_replication_slot('standby')")
	restart("wal_level = replica", "primary_slot_name = 'standby'")
	if site.Version < 19 {
		problem(0, "wal_level = logical")
	}
	restart("wal_level = logical", "max_replication_slots = 2")
	relay.AwaitCopy(standby, "walrelay_f1", "blocked", "raise max_replication_slots from 2")

	// On an idle primary, with no right to pg_log_standby_snapshot, and after a transaction that was in the way.
	open := primary.Session()
	_, err := open.Try("BEGIN; INSERT INTO t (v) VALUES ('open')")
	w.Must(err)
	restart("max_replication_slots = 3")
	relay.AwaitCopy(standby, "walrelay_f1", "waiting", "transactions that are running")
	_, err = open.Try("COMMIT")
	w.Must(err)
	relay.AwaitReady("", harness.Address(standby))
	equal(t, "all of them", relay.Readiness().Ready, false)
	contains(t, relay.Refused("failover", "ready", "elsewhere"), "knows no standby")
}

func TestNativeSyncThroughTheRelay(t *testing.T) {
	if site.Version < 17 {
		t.Skip("this version has no sync_replication_slots")
	}
	w := newWorld(t)
	primary := w.Publisher()
	primary.Exec("SELECT pg_create_logical_replication_slot('own', 'test_decoding', failover => true)")
	relay, standby := w.Relay(primary, "--failover-wait-for", "standby"), w.Reserve()
	relay.Run("slot", "create", "standby")
	standby.Rebuild(relay, "standby", "hot_standby_feedback = on")
	subscriber := w.Subscriber(relay, "s", "failover = true")
	relay.AwaitSlot("s", "taken over", owned)
	standby.Configure("sync_replication_slots = on")
	w.Until("both are synced and persistent", func() bool {
		primary.Exec("INSERT INTO t (v) VALUES (''); SELECT pg_log_standby_snapshot()")
		consume(primary, "own")
		return standby.Exec(slotNames+" WHERE synced AND NOT temporary") == "own,walrelay_f1"
	})
	primary.Expect(slotNames, "own,walrelay,walrelay_f1")
	primary.Await(relaySlot("catalog_xmin IS NOT NULL"), "t")
	equal(t, "the slots with failover", outcome(w.Login(relay), slotNames+" WHERE failover"), "own,walrelay_f1")

	// The relay is gone at the promotion, and the subscriber goes on as docs/failover.md says.
	subscriber.AwaitEqual(primary)
	subscriber.Disable("s")
	primary.Insert(10)
	standby.AwaitEqual(primary)
	relay.Kill()
	primary.Kill()
	standby.Promote()
	standby.Insert(10)
	standby.Exec("SELECT pg_copy_logical_replication_slot('walrelay_f1', 's')")
	moveSubscription(subscriber, "s", standby)
	subscriber.Exec("ALTER SUBSCRIPTION s SET (failover = true)")
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	subscriber.AwaitEqual(standby)
	standby.Expect(harness.SlotQuery("s", "failover"), "t")
}

// TestAPromotionInMidCycleLeavesNoHalfCopy promotes a standby while a copy waits for a transaction on the primary.
func TestAPromotionInMidCycleLeavesNoHalfCopy(t *testing.T) {
	if site.Version < 16 {
		t.Skip("this version cannot create a logical slot on a standby")
	}
	w := newWorld(t)
	primary := w.Publisher("hot_standby_feedback = on")
	primary.Exec("SELECT pg_create_logical_replication_slot('cdc', 'test_decoding')")
	primary.Insert(1)
	standby := w.Standby(primary, "standby")
	_, err := primary.Session().Try("BEGIN; INSERT INTO t (v) VALUES ('open')")
	w.Must(err)
	standby.Await(fmt.Sprintf("SELECT pg_last_wal_replay_lsn() >= '%s'", primary.Insert(1)), "t")
	relay := w.Relay(primary, "--config", w.File("relay.toml", standbyTable(standby, `"cdc"`)))
	relay.AwaitCopy(standby, "cdc", "waiting", "transactions that are running")
	standby.Await("SELECT count(*) FROM pg_replication_slots WHERE temporary", "1")
	relay.AwaitCopy(standby, "walrelay", "ready", "")

	standby.Promote()
	relay.Await("sees the promotion", func(s admin.Status) bool { return s.Standbys[0].State == "primary" })
	standby.Await(slotNames, "walrelay")
	standby.Await("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'walrelay_slotsync' "+
		"AND backend_type = 'client backend'", "0")
}
