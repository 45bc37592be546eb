//go:build torture

package torture

import (
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// keyCards returns the faults in which a slot's stream asks for other publications than its previous stream did.
func (c *cluster) keyCards() []card {
	return []card{
		c.keyCard("live", liveSubscriber), c.keyCard("tiered", tierSubscriber),
		// The audit shows whether the subscriber has missed anything.
		{
			kind: "look", target: "at the delayed subscriber's slot", holds: trunk | delayedSubscriber, probe: true,
			inject: func(*rand.Rand) func() {
				c.subscribers["delayed"].Disable("delayed")
				c.startOn("delayed", "side").Close()
				return func() { c.subscribers["delayed"].Exec("ALTER SUBSCRIPTION delayed ENABLE") }
			},
		},
		{kind: "changed key", target: "with a backlog", holds: trunk, probe: true, inject: func(*rand.Rand) func() {
			c.widenBacklog()
			return nil
		}},
	}
}

// keyCard returns the fault in which a subscriber goes from one set of publications to the other.
func (c *cluster) keyCard(name string, holds parts) card {
	sets := []string{"p", "p, q"} // Both sets publish the same changes.
	inject := func(*rand.Rand) func() {
		slices.Reverse(sets)
		c.subscribers[name].Exec("ALTER SUBSCRIPTION " + name + " SET PUBLICATION " + sets[0] + " WITH (refresh = false)")
		return nil
	}
	// The new feed's slot could appear between a promotion's check for readiness and the promotion itself.
	return card{kind: "changed key", target: "of the " + name + " subscriber", holds: holds | newSlots, inject: inject}
}

// resumeRekeyed accepts the backlog of a subscriber that is held after a change of key, as an operator would. Beyond
// the margin a relay cannot tell that it was another publication than the subscriber's that has lost a table.
func (c *cluster) resumeRekeyed() {
	c.resumeIfRekeyed(c.first(), "live")
	c.resumeIfRekeyed(c.tier, "tiered")
}

// resumeIfRekeyed is resumeRekeyed for one subscriber, while the other's relay may be under a fault.
func (c *cluster) resumeIfRekeyed(r *relay, name string) {
	held := slices.ContainsFunc(r.Status().Slots, func(s admin.Slot) bool {
		return string(s.Name) == name && s.Gate != nil && s.Gate.Hold != nil
	})
	if held && c.altered > 0 {
		c.t.Logf("%s is held, and is resumed", name)
		r.Run("slot", "resume", name)
	}
}

// unshared is an option that no lasting consumer has, so that a slot with it keeps a feed to itself.
const unshared = ", binary 'true'"

// startOn streams a publication from a slot, through the first relay. Each further option begins with a comma.
func (c *cluster) startOn(slot protocol.SlotName, publication string, options ...string) *harness.Client {
	consumer := c.ConnectLogical(c.first())
	c.await(func() error {
		answer := consumer.Run("START_REPLICATION SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%s'%s)",
			slot, publication, strings.Join(options, ""))
		return unless(answer == "copy both", "%s: %s", answer, consumer.Error.Message)
	})
	return consumer
}

// takeOverOn creates a slot on the primary, and has the first relay take it over onto a feed of the publication.
func (c *cluster) takeOverOn(slot protocol.SlotName, publication string, options ...string) admin.Slot {
	c.primary().Exec("SELECT pg_create_logical_replication_slot('" + string(slot) + "', 'pgoutput')")
	c.startOn(slot, publication, options...).Close()
	return c.first().AwaitSlot(slot, "taken over", func(s admin.Slot) bool { return s.State == admin.Owned && !s.Active })
}

// widenBacklog has a slot with a backlog ask for changes that its feed never had. The relay must send those
// changes or hold the slot.
func (c *cluster) widenBacklog() {
	c.takeOverOn("widened", "side")
	end := c.mark()
	consumer, held := c.startOn("widened", "p"), false
	c.await(func() error {
		consumer.Report(protocol.StandbyStatus{}, protocol.Horizon{})
		held = slices.ContainsFunc(c.first().Status().Slots, func(s admin.Slot) bool {
			return s.Name == "widened" && s.Gate != nil && s.Gate.Hold != nil
		})
		return unless(held || consumer.Reached() > end, "the slot is neither held nor past %s", end)
	})
	got := slices.ContainsFunc(consumer.Changes, func(m protocol.XLogData) bool {
		return strings.Contains(string(m.Data), "auditor")
	})
	c.require(held || got, sameStream, "a slot with other publications passed %s without the change before that", end)
	consumer.Close()
	c.first().AwaitSlot("widened", "inactive", func(s admin.Slot) bool { return !s.Active })
	c.first().Run("slot", "drop", "widened", "--purge")
}
