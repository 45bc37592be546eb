package integration

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/proxy/admin"
)

const upgradeTogether = "Upgrade the two relays together"

func TestAMirrorOfAnotherVersionCountsAsAbsent(t *testing.T) {
	for name, fields := range map[string]string{
		"earlier": `"sync":{"has":{"run":0,"writes":0},"needs_slot":true}`,
		"later":   `"protocol":99,"release":"v99"`,
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			primary := w.Primary()
			first := w.Relay(primary, waitForMirror)
			end := primary.Insert(1)
			first.AwaitDurable(end)
			mirror := w.Connect(first)

			for range 3 {
				equal(t, "answer", mirror.Run(`WALRELAY_MIRROR {"name":"second",%s}`, fields), "ERROR 08P01; ready")
			}

			contains(t, first.Run("status"), "which is not connected", "mirror protocol", upgradeTogether)
			contains(t, checked(t, w, first.Dir), "mirror protocol", upgradeTogether)
			equal(t, "lines in the log: the refusal, and the problem", strings.Count(first.Log(), upgradeTogether), 2)
			equal(t, "slots", len(first.Status().Slots), 0)
			primary.Expect(relaySlot("restart_lsn < '%s'", end), "t")

			// A mirror of that version can still be promoted, and its notice ends the first relay.
			answer := w.Connect(first).Run(`WALRELAY_MIRROR {"protocol":1,"name":"other"}`)
			_, row, _ := strings.Cut(answer, "row ")
			var own struct {
				Lineage uint64 `json:"lineage"`
			}
			w.Must(json.NewDecoder(strings.NewReader(row)).Decode(&own))
			mirror.Run(`WALRELAY_MIRROR {"name":"second","lineage":%d,"generation":1,"replace":true,%s}`,
				own.Lineage, fields)
			equal(t, "exit status", first.Wait(), 1)
			contains(t, first.Log(), "was replaced by its mirror")
		})
	}
}

// TestAMirrorKeepsItsCopyWithoutAHandshake has the primary stand in for a first relay of an earlier release. Both
// answer a hello with 0A000, and both would stream WAL.
func TestAMirrorKeepsItsCopyWithoutAHandshake(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	first := w.Relay(primary, waitForMirror)
	link := w.Link(first)
	mirror := w.NewRelay(primary, "--name", "second", "--mirror-of", harness.Conninfo(link))
	mirror.Start()
	mirror.Await("has caught up", func(s admin.Status) bool { return s.Mirror.Complete })
	first.Run("slot", "create", "kept")
	first.Stop()
	mirror.Stop()

	link.Switch(primary)
	mirror.Start()

	// Before version 15, PostgreSQL has a syntax error for the hello.
	mirror.Await("is refused", func(s admin.Status) bool {
		return strings.Contains(s.Mirror.Problem, upgradeTogether) ||
			strings.Contains(s.Mirror.Problem, "lead to a relay")
	})
	contains(t, mirror.Run("status"), "not connected; it can be promoted")
	primary.Expect(slotNames, "walrelay")
	link.Switch(w.Vacant())
	mirror.Run("mirror", "promote")
	mirror.AwaitSlot("kept", "is kept", owned)
	mirror.AwaitDurable(primary.Insert(1))
}
