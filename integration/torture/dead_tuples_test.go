//go:build torture

package torture

import (
	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// subscriptionOptions has each subscriber keep asking for the primary's status, where the version has that.
func (c *cluster) subscriptionOptions() []string {
	if !protocol.HasPrimaryStatus(c.Version) {
		return nil
	}
	return []string{"retain_dead_tuples"}
}

// checkDeadTuples waits until each subscriber has let go of the rows that are dead by now. One whose request for the
// primary's status was lost in a fault never would.
func (c *cluster) checkDeadTuples() {
	if !protocol.HasPrimaryStatus(c.Version) {
		return
	}
	for name, s := range c.subscribers {
		xid := s.Exec("SELECT pg_current_xact_id()")
		c.await(func() error {
			passed, err := s.Try(harness.SlotQuery(string(protocol.ConflictDetectionSlot), "xmin::text::int8 > "+xid))
			return unless(passed == "t", "promise %s: %s still retains the dead rows of transaction %s (%v)",
				sameStream, name, xid, err)
		})
	}
}
