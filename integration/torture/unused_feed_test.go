//go:build torture

package torture

import (
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/proxy/admin"
)

// unusedFeedCard returns the fault in which a direct client takes the primary's last slots while a feed has none but a
// dropped one. The audit shows whether a feed that a live slot needs has suffered.
func (c *cluster) unusedFeedCard() card {
	inject := func(*rand.Rand) func() {
		c.takeOverOn("unused", "unused", unshared)
		c.first().Run("slot", "drop", "unused")
		// Two slots stay free, which is less than unused feeds must leave.
		c.primary().Exec(`SELECT pg_create_physical_replication_slot('crowd_' || i) FROM generate_series(1,
			current_setting('max_replication_slots')::int - 2 - (SELECT count(*) FROM pg_replication_slots)) i`)
		c.await(func() error {
			stays := slices.ContainsFunc(c.first().Status().Feeds, func(f admin.Feed) bool {
				return slices.Contains(f.Publications, "unused")
			})
			return unless(!stays, "the unused feed keeps its upstream slot")
		})
		c.primary().Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name ~ '^crowd_'")
		// With a short spool.retain the dropped slot may have run out before it was given up, its feed a moment earlier.
		refusal := c.first().Refused("slot", "restore", "unused")
		told := strings.Contains(refusal, "can no longer be restored") || strings.Contains(refusal, "no dropped slot") ||
			strings.Contains(refusal, "has ended")
		c.require(told, sameStream, "a slot whose feed has gone was refused with: %s", refusal)
		return nil
	}
	return card{kind: "unused feed", target: "at a crowded primary", holds: trunk | newSlots, probe: true, inject: inject}
}
