package integration

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// contents describes all that a relay serves from its data directory, with no upstream.
func contents(w *harness.World, relay *harness.Relay) string {
	status := relay.Status()
	spool := status.Spool
	text := fmt.Sprintf("system %d, timeline %d\nWAL %s to %s: %x\n%s\n",
		spool.SystemID, spool.Timeline, spool.StartLSN, spool.EndLSN,
		sha256.Sum256(walOf(w, relay, spool.StartLSN, spool.EndLSN)), w.Connect(relay).Run("TIMELINE_HISTORY 2"))
	for _, s := range append(status.Slots, status.DroppedSlots...) {
		text += fmt.Sprintf("slot %s: %s %s at %s", s.Name, s.Type, s.State, s.FlushLSN)
		if s.Gate != nil {
			text += fmt.Sprintf(", %s, delay %s", s.Gate.State, s.Gate.Delay)
		}
		text += "\n"
	}
	digest := sha256.New()
	changes := withoutRepeats(w.ConnectLogical(relay).StartChanges("open", 0).ReadTo(status.Feeds[0].EndLSN).Changes)
	for _, m := range changes {
		_, _ = fmt.Fprintf(digest, "%s %x", m.Start, m.Data)
	}
	return text + fmt.Sprintf("%d changes: %x\nqueue: %s\nskips: %d\naudit: %s\n",
		len(changes), digest.Sum(nil), xidsOf(relay.Queue("gated")),
		relay.AwaitSlot("gated", "there", owned).Gate.Skips, actionsOf(harness.Decode[[]admin.AuditEntry](relay, "audit")))
}

// withoutRepeats leaves out each Relation message that equals the one before it, as the release that wrote
// format 1 did.
func withoutRepeats(changes []protocol.XLogData) []protocol.XLogData {
	var last []byte
	return slices.DeleteFunc(changes, func(m protocol.XLogData) bool {
		if protocol.OutputKind(m.Data[0]) != protocol.OutRelation {
			return false
		}
		repeat := bytes.Equal(m.Data, last)
		last = m.Data
		return repeat
	})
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
		relay := unpack(w, fixture)

		contains(t, relay.Run("verify"), "no damage")
		relay.Start()
		equal(t, fixture, contents(w, relay), string(want))
	}
}

// unpack returns a relay on a fixture's data directory. The relay has no upstream, and is not started yet.
func unpack(w *harness.World, fixture string) *harness.Relay {
	relay := w.NewRelay(w.Vacant(), longRetention...)
	w.Must(os.Mkdir(relay.Dir, 0o700))
	w.Must(exec.Command("tar", "--extract", "--file", fixture, "--directory", relay.Dir).Run())
	return relay
}

// The fixture has a transaction of several blocks and a row of 3 MB. Beside it is what its release listed for
// the delayed slot.
func TestFormat1IsMigrated(t *testing.T) {
	w := newWorld(t)
	relay := unpack(w, "testdata/format1-large.tar.gz")
	format := func() string {
		content, err := os.ReadFile(filepath.Join(relay.Dir, "FORMAT"))
		w.Must(err)
		return string(content)
	}
	var want []admin.Transaction
	listed, err := os.ReadFile("testdata/format1-large.json")
	w.Must(errors.Join(err, json.Unmarshal(listed, &want)))

	relay.Run("verify")
	lacks(t, relay.Try("check", "--local", "--upstream", relay.Conninfo).Stdout, "cannot use")
	equal(t, "the format after verify and check", format(), "1\n")
	relay.Start()
	equal(t, "the format", format(), "2\n")
	relay.Crash()

	got := relay.Queue("gated")
	equal(t, "transactions", xidsOf(got), xidsOf(want))
	for i := range want {
		summary := func(tx admin.Transaction) string {
			return fmt.Sprint(tx.CommitLSN, tx.EndLSN, tx.CommitTime.UTC(), tx.ReleaseTime.UTC(), tx.Changes)
		}
		equal(t, "a transaction", summary(got[i]), summary(want[i]))
	}
	// Format 1 does not say where PostgreSQL repeated a definition, so each of its transactions has one.
	kinds := w.ConnectLogical(relay).StartChanges("open", 0).ReadTo(relay.Status().Feeds[0].EndLSN).Kinds()
	equal(t, "transactions with a definition", strings.Count(kinds, "BR"), len(want))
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
	for _, command := range []string{
		"slot create standby", "slot create gone", "slot drop gone", "slot set gated --delay 1h", "slot pause gated",
	} {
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
