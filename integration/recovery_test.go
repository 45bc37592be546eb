package integration

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// abortsRecovery is the exit status of wal fetch that PostgreSQL does not take for a missing file.
const abortsRecovery = 200

// documented returns the first fenced block in a given language on a page of the docs.
func documented(w *harness.World, page, language string) string {
	content, err := os.ReadFile(filepath.Join("..", "docs", page))
	w.Must(err)
	_, rest, _ := strings.Cut(string(content), "```"+language+"\n")
	block, _, _ := strings.Cut(rest, "```")
	return block
}

func TestRecoveryFromTheSpool(t *testing.T) {
	w := newWorld(t)
	old := w.Primary("wal_keep_size = 64MB")
	relay := w.NewRelay(old)
	relay.StartUnprivileged()
	first := relay.AwaitState("streaming").Spool.StartLSN
	backup, primary := w.Backup(old), w.Standby(old, "s1")
	old.WriteSegments(2)
	primary.AwaitEqual(old)
	primary.Detach()
	relay.AwaitDurable(old.Insert(10)) // The promotion loses these rows.
	old.Kill()
	primary.Promote()
	fork := primary.LSN("SELECT split_part(pg_read_file('pg_wal/00000002.history'), E'\\t', 2)")
	relay.Stop()
	relay.Conninfo = harness.Conninfo(primary)
	relay.StartUnprivileged()
	primary.WriteSegments(2)
	atTarget, target := primary.Exec(harness.Digest), primary.Exec("SELECT clock_timestamp()")
	end := primary.Insert(10)
	relay.AwaitDurable(end)

	fetch := fmt.Sprintf("restore_command = '%s wal fetch %%f %%p --data-dir %s", w.Program(), relay.Dir)
	localize := strings.NewReplacer("sudo -n -u walrelay walrelay", w.Program(), "/var/lib/walrelay", relay.Dir)
	script := localize.Replace(documented(w, "recovery.md", "sh"))
	viaScript := func(script string) string { return fmt.Sprintf("restore_command = '%s %%f %%p'", w.Script(script)) }

	// A standby takes whole segments from restore_command, and the rest from its stream.
	standby := w.Restore(backup, "standby.signal", fetch+" --standby'",
		fmt.Sprintf("primary_conninfo = '%s'", harness.Conninfo(relay)))
	standby.Start()
	standby.AwaitEqual(primary)
	contains(t, standby.Log(), `restored log file "`+segment.FileName(2, fork))
	lacks(t, standby.Log(), `restored log file "`+segment.FileName(2, end))
	standby.Kill()

	mirror := w.Mirror(relay, "second")
	atEnd := primary.Exec(harness.Digest)
	primary.Kill()
	relay.AwaitState("connecting")
	mirror.AwaitDurable(relay.Status().Spool.EndLSN)
	for _, source := range []*harness.Relay{relay, mirror} {
		expectFiles(t, w, source, map[protocol.TimelineID]string{1: old.Dir, 2: primary.Dir}, first, fork)
	}
	mirror.Stop()

	for want, settings := range map[string][]string{
		atTarget: {fetch + "'", "recovery_target_action = promote", fmt.Sprintf("recovery_target_time = '%s'", target)},
		atEnd:    {viaScript(script)},
	} {
		restored := w.Restore(backup, "recovery.signal", settings...)
		restored.Start()
		restored.Await("SELECT pg_is_in_recovery()", "f")
		restored.Expect(harness.Digest, want)
		contains(t, restored.Log(), "selected new timeline ID: 3")
		restored.Kill()
	}

	// Neither a sudo that refuses, nor a relay that is down, nor damage passes for the end of the WAL.
	refusing := strings.Replace(script, w.Program(), w.Script("#!/bin/sh\necho a password is required >&2; exit 1"), 1)
	contains(t, w.Restore(backup, "recovery.signal", viaScript(refusing)).FailToStart(),
		"a password is required", "exit code 200")
	relay.Stop()
	contains(t, w.Restore(backup, "recovery.signal", fetch+"'").FailToStart(), "no relay is running", "exit code 200")
	name, path := segment.FileName(1, first), w.File("kept", "as it was")
	equal(t, "status for a standby", relay.Try("wal", "fetch", name, path, "--standby").Status, 1)

	tables, err := filepath.Glob(filepath.Join(relay.Dir, "wal", "*.sst"))
	w.Must(err)
	table, err := os.ReadFile(tables[0])
	w.Must(err)
	table[100] ^= 1
	w.Must(os.WriteFile(tables[0], table, 0o600))
	relay.StartUnprivileged()
	damaged := relay.Try("wal", "fetch", name, path)
	equal(t, "status for damage", damaged.Status, abortsRecovery)
	contains(t, damaged.Stderr, "could not read WAL")
	kept, err := os.ReadFile(path)
	w.Must(err)
	equal(t, "the file after a failure", string(kept), "as it was")
	left, err := filepath.Glob(path + "*")
	w.Must(err)
	equal(t, "files after a failure", len(left), 1)

	empty := w.NewRelay(w.Vacant())
	empty.Start()
	empty.Await("has tried", func(s admin.Status) bool { return s.Upstream.Problem != nil })
	for _, args := range [][]string{
		{"fetch", name, path}, {"fetch", path, name}, {"fetch", name}, {"fetch", name, path, "--what"}, {"fech", name, path},
	} {
		equal(t, fmt.Sprint("status of ", args), empty.Try(append([]string{"wal"}, args...)...).Status, abortsRecovery)
	}
}

// expectFiles compares what wal fetch gives with the pg_wal of each timeline's server.
func expectFiles(
	t *testing.T, w *harness.World, relay *harness.Relay,
	dirs map[protocol.TimelineID]string, first, fork protocol.LSN,
) {
	t.Helper()
	end, path := relay.Status().Spool.EndLSN, w.Path("fetched")
	same := func(timeline protocol.TimelineID, name string, fill int) {
		want, err := os.ReadFile(filepath.Join(dirs[timeline], "pg_wal", name))
		w.Must(err)
		clear(want[min(fill, len(want)):])
		relay.Run("wal", "fetch", name, path)
		got, err := os.ReadFile(path)
		w.Must(err)
		equal(t, name+" is the server's", bytes.Equal(got, want), true)
	}
	same(2, "00000002.history", int(segment))
	same(1, segment.FileName(1, fork-protocol.LSN(segment)), int(segment))
	same(1, segment.FileName(1, fork), int(fork-segment.Floor(fork)))
	same(2, segment.FileName(2, fork), int(segment))
	same(2, segment.FileName(2, end), int(end-segment.Floor(end)))

	for _, name := range []string{
		"00000001.history", "00000003.history", segment.FileName(1, segment.Next(fork)),
		segment.FileName(2, first), segment.FileName(2, segment.Next(end)), segment.FileName(3, end),
		segment.FileName(1, fork) + ".partial",
	} {
		equal(t, name, relay.Try("wal", "fetch", name, "-"), harness.Result{Status: 1})
	}
	equal(t, "status before the spool's start",
		relay.Try("wal", "fetch", segment.FileName(1, first-1), "-").Status, abortsRecovery)
	contains(t, relay.Try("wal", "fetch", "00000002.history", w.Dir()).Stderr, "not a regular file")
	equal(t, "status for another segment size",
		relay.Try("wal", "fetch", "000000020000000000001000", path).Status, abortsRecovery)
}
