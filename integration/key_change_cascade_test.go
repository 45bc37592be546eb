package integration

import (
	"fmt"
	"slices"
	"testing"

	"github.com/walrelay/walrelay/proxy/admin"
)

func TestChangedKeyIsExactBehindACascade(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	publisher.Exec("CREATE TABLE u (id int); CREATE PUBLICATION q FOR TABLE u")
	hub := w.Relay(publisher)
	leaf := w.Relay(hub, "--name", "leaf")
	twinSlots(w, publisher, leaf, "p")
	publisher.Exec("INSERT INTO u VALUES (1), (2)")
	leaf.AwaitFed(publisher.Insert(1))

	expectAsDirectly(t, w, publisher, leaf, 2, "q")
	expectAsDirectly(t, w, publisher, leaf, 3, "p,q")
}

// The leaf's slot on the hub stands at the subscriber's position, but the hub cannot decode from there.
func TestLeafJudgesTheBacklogThatItsHubCannotDecodeAgain(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	addTable(publisher, "u")
	hub := w.Relay(publisher, noMargin)
	leaf := w.Relay(hub, "--name", "leaf")
	twinSlots(w, publisher, leaf, "p")
	publisher.Exec("INSERT INTO u VALUES (1)")
	leaf.AwaitFed(publisher.Insert(1))
	beyondTheMargin(publisher)

	subscriber := stream(w, leaf, "s", "p,pu")

	contains(t, awaitHold(leaf).Cause, "public.u")
	beginCopy(t, w, leaf, 1, "u")("p,pu")
	publisher.Exec("INSERT INTO u VALUES (2)")
	equal(t, "the backlog's row, and the one after the copy", len(rowsOf(subscriber.ReadTo(publisher.Flushed()))), 2)
}

// Before PostgreSQL 18 a feed that began before its publication was created would fail for good.
func TestNeighboursCopyDoesNotDateAPublicationInACascade(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	addTable(publisher, "x")
	leaf := chain(w, publisher, 2)
	twinSlots(w, publisher, leaf, "p")
	leaf.Run("slot", "set", "s", "--delay", "1h")
	beginCopy(t, w, leaf, 2, "x")("px")
	publisher.Insert(1)
	addTable(publisher, "u")
	leaf.AwaitFed(publisher.Insert(1))

	subscriber := stream(w, leaf, "s", "p,pu")
	beginCopy(t, w, leaf, 1, "u")("p,pu")
	publisher.Exec("INSERT INTO u VALUES (1)")
	leaf.Run("slot", "set", "s", "--delay", "0")

	equal(t, "rows of both tables", len(rowsOf(subscriber.ReadTo(publisher.Flushed()))), 3)
}

// A hub from before the command takes it for SQL, and would serve the old backlog under the new key.
func TestChangeOfKeyIsRefusedBehindAnOlderHub(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	addTable(publisher, "u")
	link := w.Link(w.Relay(publisher))
	link.Garble("WALRELAY_PLACE")
	leaf := w.Relay(link, "--name", "leaf")
	twinSlots(w, publisher, leaf, "p")
	publisher.Exec("INSERT INTO u VALUES (1)")
	leaf.AwaitFed(publisher.Insert(1))

	c := w.ConnectLogical(leaf)
	answer := c.Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'p,pu')")

	contains(t, answer, "ERROR 0A000")
	contains(t, c.Error.Message, "the upstream relay is too old")
	link.Garble("")
	expectAsDirectly(t, w, publisher, leaf, 2, "p,pu")
}

// A leaf's feed is shared, so it must not begin with a backlog that is whole only for one subscriber.
func TestLeafTakesNoSlotOverWhoseBacklogLacksATable(t *testing.T) {
	for name, c := range map[string]struct {
		changedOnTheHub bool
		leaves          int
	}{
		"changed on the hub": {true, 1},
		"changed on its way": {false, 1},
		"behind two relays":  {true, 2},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			addTable(publisher, "u")
			hub := w.Relay(publisher, noMargin)
			leaf := hub
			for i := range c.leaves {
				leaf = w.Relay(leaf, "--name", fmt.Sprint("leaf", i))
			}
			twinSlots(w, publisher, hub, "p")
			logicalSlot(publisher, "neighbour")
			publisher.Exec("INSERT INTO u VALUES (1)")
			publisher.Insert(1)
			end := beyondTheMargin(publisher)
			if c.changedOnTheHub {
				subscriber := stream(w, hub, "s", "p,pu")
				awaitHold(hub)
				subscriber.Close()
				hub.AwaitSlot("s", "inactive", inactive)
			}

			subscriber := stream(w, leaf, "s", "p,pu")

			held := hub.Await("holds a slot", func(s admin.Status) bool { return slices.ContainsFunc(s.Slots, isHeld) })
			hub.Run("slot", "resume", string(held.Slots[slices.IndexFunc(held.Slots, isHeld)].Name))
			equal(t, "the subscriber's rows", len(rowsOf(subscriber.ReadTo(end))), 1)
			equal(t, "its neighbour's rows", len(rowsOf(stream(w, leaf, "neighbour", "p,pu").ReadTo(end))), 2)
		})
	}
}
