//go:build ecosystem

package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// The scenarios in this file need no other software, but take too long for every run.

func TestEcosystemTheLimitOnFeeds(t *testing.T) {
	w := newWorld(t)
	primary := w.Publisher("max_wal_senders = 80", "max_replication_slots = 80")
	relay := w.Relay(primary)
	for i := range 65 {
		primary.Exec(fmt.Sprintf("CREATE PUBLICATION p%d FOR TABLE t", i))
		c, want := w.ConnectLogical(relay), admin.Owned
		c.Run("CREATE_REPLICATION_SLOT s%d LOGICAL pgoutput NOEXPORT_SNAPSHOT", i)
		c.Start("SLOT s%d LOGICAL 0/0 (proto_version '1', publication_names 'p%[1]d')", i)
		if i == 64 {
			want = admin.Tunnelled
		}
		relay.AwaitSlot(protocol.SlotName(fmt.Sprint("s", i)), string(want), func(s admin.Slot) bool {
			return s.State == want && s.Active
		})
	}
	relay.AwaitFeeds(64)
}

func TestEcosystemTheLimitOnSlots(t *testing.T) {
	w := newWorld(t)
	relay := w.Relay(w.Primary("max_replication_slots = 1"), "--upstream-take-over", "false")
	c, made := w.Connect(relay), 0
	for strings.HasPrefix(c.Run("CREATE_REPLICATION_SLOT s%d TEMPORARY PHYSICAL", made), "columns") {
		made++
	}
	equal(t, "slots", made, 4096)
	equal(t, "the refusal", c.Error.Code, "53400")
}
