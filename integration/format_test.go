package integration

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

// contents describes all that a relay serves from its data directory, with no upstream.
func contents(w *harness.World, relay *harness.Relay) string {
	status := relay.Status()
	spool := status.Spool
	text := fmt.Sprintf("system %d, timeline %d\nWAL %s to %s: %x\n%s\n", spool.SystemID, spool.Timeline, spool.StartLSN, spool.EndLSN,
		sha256.Sum256(walOf(w, relay, spool.StartLSN, spool.EndLSN)), w.Connect(relay).Run("TIMELINE_HISTORY 2"))
	for _, s := range append(status.Slots, status.DroppedSlots...) {
		text += fmt.Sprintf("slot %s: %s %s at %s", s.Name, s.Type, s.State, s.FlushLSN)
		if s.Gate != nil {
			text += fmt.Sprintf(", %s, delay %s", s.Gate.State, s.Gate.Delay)
		}
		text += "\n"
	}
	digest := sha256.New()
	c := w.ConnectLogical(relay).StartChanges("open", 0).ReadTo(status.Feeds[0].EndLSN)
	for _, m := range c.Changes {
		_, _ = fmt.Fprintf(digest, "%s %x", m.Start, m.Data)
	}
	return text + fmt.Sprintf("%d changes: %x\nqueue: %s\nskips: %d\naudit: %s\n", len(c.Changes), digest.Sum(nil), xidsOf(relay.Queue("gated")),
		relay.AwaitSlot("gated", "there", owned).Gate.Skips, actionsOf(harness.Decode[[]admin.AuditEntry](relay, "audit")))
}

// longRetention keeps a fixture's data from expiring.
var longRetention = []string{"--spool-retain", "5000w"}

// TestEveryReleasedFormatOpens reads directories that earlier builds wrote. They must never be written anew.
func TestEveryReleasedFormatOpens(t *testing.T) {
	w := newWorld(t)
	if name := os.Getenv("WALRELAY_TEST_NEW_FIXTURE"); name != "" {
		writeFixture(w, filepath.Join("testdata", name))
	}
	fixtures, _ := filepath.Glob("testdata/format*.tar.gz")
	if len(fixtures) == 0 {
		t.Fatal("there is no fixture")
	}
	for _, fixture := range fixtures {
		want, err := os.ReadFile(strings.TrimSuffix(fixture, "tar.gz") + "txt")
		w.Must(err)
		relay := w.NewRelay(w.Vacant(), longRetention...)
		w.Must(os.Mkdir(relay.Dir, 0o700))
		w.Must(exec.CommandContext(t.Context(), "tar", "--extract", "--file", fixture, "--directory", relay.Dir).Run())

		contains(t, relay.Run("verify"), "no damage")
		relay.Start()
		equal(t, fixture, contents(w, relay), string(want))
	}
}

// writeFixture archives a directory as a crash leaves it, with data in tables and in Pebble's logs.
func writeFixture(w *harness.World, path string) {
	first := w.Publisher()
	primary := w.Standby(first, "")
	first.Stop()
	primary.Promote()
	primary.Exec("SELECT pg_switch_wal(); CHECKPOINT")
	h := hub{World: w, publisher: primary, relay: w.Relay(primary, longRetention...)}
	relay := h.relay
	for _, slot := range []string{"open", "gated"} {
		c := w.ConnectLogical(relay)
		c.Run("CREATE_REPLICATION_SLOT %s LOGICAL pgoutput NOEXPORT_SNAPSHOT", slot)
		c.StartChanges(slot, 0).Close()
	}
	relay.AwaitSlot("gated", "taken over", owned)
	relay.AwaitFeeds(1)
	for _, command := range []string{"slot create standby", "slot create gone", "slot drop gone", "slot set gated --delay 1h", "slot pause gated"} {
		relay.Run(strings.Fields(command)...)
	}
	h.commit("INSERT INTO t SELECT i, repeat('x', 500) FROM generate_series(100, 400) i")
	relay.Stop()
	relay.Start()
	relay.Run("queue", "skip", "gated", "--xid", h.insert(1, 2, 3)[1])
	primary.Stop()
	relay.AwaitState("connecting")
	relay.Kill()
	w.Must(exec.Command("tar", "--create", "--gzip", "--file", path+".tar.gz", "--owner=0", "--group=0", "--numeric-owner",
		"--exclude=admin.sock", "--directory", relay.Dir, ".").Run())
	relay.Start()
	w.Must(os.WriteFile(path+".txt", []byte(contents(w, relay)), 0o644))
}
