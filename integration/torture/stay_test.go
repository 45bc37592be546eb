//go:build torture

package torture

import (
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// crowdOut has a slot's stream tunnelled, by leaving the primary no slot for its feed. Once there is room again the
// relay must take the slot over by itself, with the backlog that its consumer has left.
func (c *cluster) crowdOut() {
	const slot, publications = "crowded", "p,q,side"
	c.primary().Exec("SELECT pg_create_logical_replication_slot('" + slot + "', 'pgoutput')")
	crowd, hangUp, err := connect(c.ctx, c.primaryConninfo())
	c.Must(err)
	for i := 0; err == nil; i++ {
		_, err = crowd.Try(fmt.Sprintf("SELECT pg_create_physical_replication_slot('crowd%d', false, true)", i))
	}
	c.startOn(slot, publications).Close()
	end := c.mark()
	later := c.mark()
	hangUp()

	c.first().AwaitSlot(slot, "taken over", func(s admin.Slot) bool { return s.State == admin.Owned && !s.Active })
	consumer := c.startOn(slot, publications).ReadTo(later)
	got := slices.ContainsFunc(consumer.Changes, func(m protocol.XLogData) bool {
		return strings.Contains(string(m.Data), "auditor")
	})
	c.require(got, sameStream, "a slot that was tunnelled passed %s without the change before that", end)
	consumer.Close()
	c.first().AwaitSlot(slot, "inactive", func(s admin.Slot) bool { return !s.Active })
	c.first().Run("slot", "drop", slot, "--purge")
}
