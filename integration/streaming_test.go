package integration

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestStandbyStreamsThroughTheRelay(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	standby := w.Standby(relay, "s1")

	end := primary.Insert(20_000)
	standby.AwaitEqual(primary)

	primary.Expect(slotNames, "walrelay")
	primary.Await(relaySlot("restart_lsn >= '%s'", end), "t")
	primary.Await(fmt.Sprintf("SELECT application_name, replay_lsn >= '%s' FROM pg_stat_replication "+
		"WHERE state = 'streaming'", end), "walrelay|t")
	relay.AwaitSlot("s1", "caught up", func(s admin.Slot) bool {
		return s.Active && s.FlushLSN >= end && s.ReplayLSN >= end
	})
}

func TestStandbysWithoutAPermanentSlot(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	plain, temporary := w.Standby(relay, ""), w.Standby(relay, "", "wal_receiver_create_temp_slot = on")

	primary.WriteSegments(2)
	plain.AwaitEqual(primary)
	temporary.AwaitEqual(primary)
	relay.Await("one temporary slot", func(s admin.Status) bool {
		return len(s.Slots) == 1 && s.Slots[0].Temporary && strings.HasPrefix(string(s.Slots[0].Name), "pg_walreceiver_")
	})
	temporary.Stop()
	relay.Await("no slots", func(s admin.Status) bool { return len(s.Slots) == 0 && len(s.Consumers) == 1 })
}

func TestReceivewalGetsIdenticalFiles(t *testing.T) {
	for _, megabytes := range []int{1, 16, 64} {
		t.Run(fmt.Sprint(megabytes, "MB segments"), func(t *testing.T) {
			w := newWorld(t)
			primary := w.PrimaryWithSegments(megabytes, "wal_keep_size = 1GB")
			relay, dir := w.Relay(primary), w.Dir()
			w.Run("pg_receivewal", "--dbname", harness.Conninfo(relay), "--slot", "archive", "--create-slot")
			w.Spawn("pg_receivewal", "--dbname", harness.Conninfo(relay), "--slot", "archive", "--directory", dir,
				"--status-interval", "1")
			relay.Await("streaming", func(s admin.Status) bool { return len(s.Consumers) == 1 })

			// Both live WAL and a backlog, which takes the other way into the spool.
			live := protocol.SegmentSize(megabytes << 20).Floor(primary.WriteSegments(1))
			// Without a whole segment file, the pg_receivewal of PostgreSQL 14 would resume at the present position.
			relay.AwaitSlot("archive", "has a whole segment", func(s admin.Slot) bool { return s.FlushLSN >= live })
			relay.Stop()
			primary.Insert(50_000)
			end := protocol.SegmentSize(megabytes << 20).Floor(primary.WriteSegments(1))
			relay.Start()
			relay.AwaitSlot("archive", "has whole segments", func(s admin.Slot) bool { return s.FlushLSN >= end })

			if n := compareFiles(t, dir, primary, strings.Repeat("?", 24)); n < 2 {
				t.Errorf("only %d segments arrived", n)
			}
		})
	}
}

// compareFiles compares those in dir with the server's WAL files of the same names, and counts them.
func compareFiles(t *testing.T, dir string, server *harness.Server, pattern string) int {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(dir, pattern))
	for _, path := range paths {
		got, gotErr := os.ReadFile(path)
		want, wantErr := os.ReadFile(filepath.Join(server.Dir, "pg_wal", filepath.Base(path)))
		if gotErr != nil || wantErr != nil || !bytes.Equal(got, want) {
			t.Errorf("%s differs (%v, %v)", filepath.Base(path), gotErr, wantErr)
		}
	}
	return len(paths)
}

func TestStandbySurvivesKillsOfTheRelayUnderLoad(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	target := primary.ClientArgs()
	w.Run("pgbench", append(target, "--initialize", "--quiet")...)
	relay := w.Relay(primary, "--spool-retain", "0")
	standby := w.Standby(relay, "s1")
	load := w.Spawn("pgbench", append(target, "--client", "2", "--time", "300", "--no-vacuum")...)

	rng := rand.New(rand.NewPCG(1, 2))
	for round := range 10 {
		relay.AwaitDurable(primary.Flushed() + protocol.LSN(rng.IntN(200_000)))
		relay.Kill()
		// The primary forgets all that was acknowledged, so a loss could not be made up for.
		primary.Await(relaySlot("active"), "f")
		acknowledged := primary.LSN(relaySlot("restart_lsn"))
		if round%3 == 0 {
			primary.Insert(40_000) // A backlog, so that the next kill may hit a table.
		}
		primary.RemoveWAL()
		relay.Conninfo = harness.Conninfo(w.Vacant())
		relay.Start()
		if end := relay.Status().Spool.EndLSN; end < acknowledged {
			t.Fatalf("the spool ends at %s, but %s was acknowledged", end, acknowledged)
		}
		relay.Kill()
		relay.Conninfo = harness.Conninfo(primary)
		relay.Start()
		if round%2 == 0 {
			relay.AwaitState("streaming")
			relay.Kill()
			relay.Start()
		}
	}
	load.Signal(syscall.SIGKILL)
	primary.Await("SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'", "0")

	const digest = `SELECT (SELECT sum(hashtext(a::text)) FROM pgbench_accounts a), ` +
		`(SELECT sum(hashtext(h::text)) FROM pgbench_history h)`
	standby.Await(digest, primary.Exec(digest))
	standby.AwaitEqual(primary)
	lacks(t, standby.Log(), "has already been removed", "is not in the spool")
}

func TestIncrementalBackupThroughTheRelay(t *testing.T) {
	if site.Version < 17 {
		t.Skip("UPLOAD_MANIFEST came with PostgreSQL 17")
	}
	w := newWorld(t)
	primary := w.Primary("summarize_wal = on")
	relay := w.Relay(primary)
	full, increment, combined := w.Path("full"), w.Path("increment"), w.Path("combined")
	backup := []string{"--dbname", harness.Conninfo(relay), "--checkpoint", "fast", "--no-sync", "--pgdata"}

	w.Run("pg_basebackup", append(backup, full)...)
	primary.Insert(1000)
	w.Run("pg_basebackup", append(backup, increment, "--incremental", filepath.Join(full, "backup_manifest"))...)
	w.Run("pg_combinebackup", "--no-sync", "--output", combined, full, increment)

	w.ServerIn(combined).AwaitEqual(primary)
}

func TestChainOfThreeCarriesWALDownAndFeedbackUp(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	link := w.Link(primary)
	first := w.Relay(link)
	second := w.Relay(first, "--name", "second")
	third := w.Relay(second, "--name", "third")
	standby := w.Standby(third, "s1", "hot_standby_feedback = on")
	primary.Insert(1000)
	standby.AwaitEqual(primary)
	// A start that only the primary has reached, as pg_basebackup's can be.
	link.Stall()
	w.Connect(third).Start("%s", primary.Insert(10)).Report(protocol.StandbyStatus{}, protocol.Horizon{})
	link.Switch(primary)
	standby.AwaitEqual(primary)

	xmin := holdSnapshot(w, standby).xmin
	standby.Exec("SELECT pg_wal_replay_pause()")
	standby.Await("SELECT pg_get_wal_replay_pause_state()", "paused")
	end := primary.Insert(1000)

	primary.Await(relaySlot("xmin, restart_lsn >= '%s'", end), xmin+"|t")
	primary.Await("SELECT replay_lsn FROM pg_stat_replication WHERE application_name = 'walrelay'",
		standby.Exec("SELECT pg_last_wal_replay_lsn()"))
	primary.Expect(slotNames, "walrelay")
	equal(t, "holder in the first relay", first.Status().Oldest.XminHolder, "second")
}

func TestRelayStreamsFromAStandbyAndThroughItsPromotion(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	middle := w.Standby(primary, "middle", "hot_standby_feedback = on")
	relay := w.Relay(middle)
	leaf := w.Standby(relay, "leaf")
	primary.Insert(1000)
	leaf.AwaitEqual(primary)
	primary.Await(harness.SlotQuery("middle", "xmin"), holdSnapshot(w, leaf).xmin)

	primary.Stop()
	middle.Promote()
	middle.Insert(1000)

	leaf.AwaitEqual(middle)
	equal(t, "timeline", relay.Status().Spool.Timeline, 2)
}

func TestStuckConsumerSlowsNobody(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_sender_timeout = 0")
	relay := w.Relay(primary)
	standby := w.Standby(relay, "s1")
	start := primary.Flushed()
	w.Connect(relay, "application_name=stuck").Start("%s", start) // This consumer never reads.

	end := primary.WriteSegments(40)
	standby.AwaitEqual(primary)

	primary.Await(relaySlot("restart_lsn >= '%s'", end), "t")
	relay.Await("stuck holds the spool", func(s admin.Status) bool {
		return strings.HasPrefix(s.Oldest.LSNHolder, "stuck (") && s.Oldest.LSN < end-protocol.LSN(segment)
	})
	primary.Stop()
	relay.Stop()
}
