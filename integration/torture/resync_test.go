//go:build torture

package torture

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// resyncCards returns the faults in which a subscriber is broken, and then resynced under the workload. The audit shows
// whether it is equal and goes on.
func (c *cluster) resyncCards() (cards []card) {
	for _, revive := range []bool{false, true} {
		for _, name := range []string{"live", "tiered"} {
			holds, serving := trunk|newSlots|liveSubscriber, c.first
			if name == "tiered" {
				holds, serving = trunk|newSlots|tier|tierPath|tierConsumerPath|tierSubscriber, func() *relay { return c.tier }
			}
			inject := func(*rand.Rand) func() {
				c.breakAndResync(serving(), name, revive)
				return nil
			}
			kind := map[bool]string{false: "wrong rows", true: "lost slot and wrong rows"}[revive]
			cards = append(cards, card{kind: kind, target: "of " + name, holds: holds, probe: true, inject: inject})
		}
	}
	return cards
}

func (c *cluster) breakAndResync(r *relay, name string, revive bool) {
	s := c.subscribers[name]
	conninfo := harness.DatabaseConninfo(s) + " user=" + harness.Superuser
	// The workload leaves these rows alone, so the stream meets no conflict.
	s.Exec("INSERT INTO t SELECT -i FROM generate_series(1, 7) i")
	if revive {
		s.Disable(name)
		r.AwaitSlot(protocol.SlotName(name), "free", func(slot admin.Slot) bool { return !slot.Active })
		r.Run("slot", "drop", name, "--purge")
		s.Exec("DELETE FROM wide WHERE id % 2 = 0")
	} else {
		var found admin.Comparison
		c.await(func() error { // An earlier fault may have left the slot held, or its stream away.
			c.resumeIfRekeyed(r, name)
			ran := r.Try("compare", name, "--subscriber", conninfo, "--json")
			compared := json.Unmarshal([]byte(ran.Stdout), &found) == nil &&
				!slices.ContainsFunc(found.Tables, func(t admin.TableDiff) bool { return t.Problem != "" })
			return unless(compared, "%s cannot be compared: %+v", name, ran)
		})
		wrong := ""
		for _, t := range found.Tables {
			// The default of an added column is not replicated, so wide.extra does differ. An audit compares the rest.
			if t.Table.Name == "wide" {
				t.Differing = 0
			}
			if t.Wrong() > 0 {
				wrong += fmt.Sprint(t.Table.Name, t.Missing, t.Extra, t.Differing)
			}
		}
		c.require(wrong == "t0 7 0", sameStream, "%s is found to differ in %+v", name, found.Tables)
	}
	c.await(func() error {
		ran := r.Try("resync", name, "--subscriber", conninfo, "--pass-delay", "--undo-skips")
		return unless(ran.Status == 0, "%s is not resynced: %+v", name, ran)
	})
	r.AwaitSlot(protocol.SlotName(name), "taken over", func(slot admin.Slot) bool { return slot.State == admin.Owned })
}
