package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// recoveryRelay starts a relay that the servers' restore_command can reach.
func recoveryRelay(w *harness.World, primary harness.Endpoint, flags ...string) *harness.Relay {
	relay := w.NewRelay(primary, flags...)
	relay.StartUnprivileged()
	relay.AwaitState("streaming")
	return relay
}

// restoring returns a server that is to recover from a backup and a relay's spool, without a target.
func restoring(w *harness.World, backup string, relay *harness.Relay, flags ...string) *harness.Server {
	return w.Restore(backup, "recovery.signal",
		fmt.Sprintf("restore_command = '%s wal fetch %%f %%p --data-dir %s %s'",
			w.Program(), relay.Dir, strings.Join(flags, " ")))
}

// expectRecovery starts a server, which must promote with that digest of the table t.
func expectRecovery(s *harness.Server, digest string) {
	s.Start()
	s.Await("SELECT pg_is_in_recovery()", "f")
	s.Expect(harness.Digest, digest)
	s.Kill()
}

// backupWithWAL takes a base backup that has the WAL to become consistent.
func backupWithWAL(w *harness.World, primary *harness.Server) (dir string) {
	dir = w.Path("backup")
	w.Run("pg_basebackup", "--dbname", harness.Conninfo(primary), "--pgdata", dir, "--checkpoint", "fast",
		"--no-sync", "--wal-method", "stream")
	return dir
}

func TestRecoveryStopsAtATrimmedSegment(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary("wal_keep_size = 64MB")
	relay := recoveryRelay(w, primary, "--spool-retain", "0")
	backup := backupWithWAL(w, primary)
	atBackup := primary.Exec(harness.Digest)
	trimmed := primary.WriteSegments(2)
	relay.AwaitDurable(primary.WriteSegments(2))
	relay.Await("trimmed", func(s admin.Status) bool { return s.Spool.StartLSN > trimmed })

	contains(t, restoring(w, backup, relay).FailToStart(), "gap in WAL", "exit code 200")
	expectRecovery(restoring(w, backup, relay, "--allow-incomplete"), atBackup)
	name := segment.FileName(1, trimmed)
	equal(t, "for a standby", relay.Try("wal", "fetch", name, "-", "--standby"), harness.Result{Status: 1})

	// The server's own pg_wal bridges the gap, and reaches further than the spool, which must not replace it.
	relay.Stop()
	primary.Insert(10)
	atEnd := primary.Exec(harness.Digest)
	primary.Kill()
	relay.StartUnprivileged()
	bridged, torn := restoring(w, backup, relay), restoring(w, backup, relay)
	for _, s := range []*harness.Server{bridged, torn} {
		paths, err := filepath.Glob(filepath.Join(primary.Dir, "pg_wal", "0*[0-9A-F]"))
		w.Must(err)
		for _, path := range paths {
			content, err := os.ReadFile(path)
			w.Must(err)
			if s == torn && filepath.Base(path) == name {
				clear(content[1000:])
			}
			s.WriteFile(filepath.Join("pg_wal", filepath.Base(path)), content)
		}
	}
	expectRecovery(bridged, atEnd)
	contains(t, torn.FailToStart(), "gap in WAL", name)

	contains(t, restoring(w, backupWithWAL(w, w.PrimaryWithSegments(16)), relay).FailToStart(),
		"another database system", "exit code 200")
}

func TestRecoveryStopsAtTheEndOfASpoolThatLacksWAL(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	link := w.Link(primary)
	relay := recoveryRelay(w, link)
	backup := w.Backup(primary)
	end := primary.Insert(10)
	relay.AwaitDurable(end)
	spooled := primary.Exec(harness.Digest)

	// The relay is cut off by a login that fails, and the primary goes on.
	primary.Exec("ALTER ROLE " + harness.Role + " NOLOGIN")
	link.Cut()()
	relay.AwaitState("connecting")
	primary.Insert(10)
	contains(t, restoring(w, backup, relay).FailToStart(), "is not the end of the WAL",
		"not permitted to log in", "exit code 200")

	primary.Await(relaySlot("active"), "f")
	primary.Exec("SELECT pg_drop_replication_slot('walrelay')")
	primary.WriteSegments(2)
	primary.RemoveWAL()
	primary.Exec("ALTER ROLE " + harness.Role + " LOGIN")
	relay.AwaitState("halted")
	contains(t, restoring(w, backup, relay).FailToStart(), "is not the end of the WAL", "halted", "exit code 200")
	equal(t, "status past the end",
		relay.Try("wal", "fetch", segment.FileName(1, segment.Next(end)), "-").Status, abortsRecovery)
	expectRecovery(restoring(w, backup, relay, "--allow-incomplete"), spooled)

	// Nobody is left to tell a restarted relay of the gap.
	primary.Kill()
	relay.Stop()
	relay.StartUnprivileged()
	last := relay.Try("wal", "fetch", segment.FileName(1, segment.Next(end)), "-")
	equal(t, "status after a restart", last.Status, abortsRecovery)
	contains(t, last.Stderr, "gap in WAL")
}

func TestFetchFromAPausedRelayOrItsMirrorStops(t *testing.T) {
	w := newWorld(t)
	const size protocol.SegmentSize = 16 << 20
	primary := w.PrimaryWithSegments(16)
	relay, from := fullRelay(w, primary, "wait")
	mirror := w.Mirror(relay, "second")
	primary.WriteNoise(96)
	var end protocol.LSN
	for _, source := range []*harness.Relay{relay, mirror} {
		var last harness.Result
		// A pause can end when a trim frees some room, and the segment may then fill up.
		w.Until("a fetch while the spool stands still", func() bool {
			end = relay.AwaitState("paused").Spool.EndLSN
			mirror.AwaitDurable(end)
			last = source.Try("wal", "fetch", size.FileName(1, end), w.Path("fetched"))
			return relay.Status().Spool.EndLSN == end
		})
		source.Run("wal", "fetch", size.FileName(1, from), w.Path("fetched"))
		equal(t, "status at the end", last.Status, abortsRecovery)
		contains(t, last.Stderr, "is not the end of the WAL")
	}

	known := relay.Await("more WAL upstream", func(s admin.Status) bool { return s.Upstream.EndLSN > end }).Spool.EndLSN
	primary.Kill()
	relay.Stop()
	relay.Start()
	equal(t, "more WAL is known of after a restart", relay.Status().Upstream.EndLSN > known, true)
}
