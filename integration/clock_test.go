package integration

import (
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestNothingComesEarlyWhenTheClockJumps(t *testing.T) {
	w := newWorld(t).WithJumpyClock()
	h := hubIn(w, "--spool-retain", "1d", "--feedback-xmin-timeout", "1d")
	relay, publisher := h.relay, h.publisher
	applied := h.insert(-1)[0]
	h.subscriber.Await(rowIDs, "-1")
	relay.Run("slot", "set", "s", "--delay", "1d")
	delayed := h.insert(-2)[0]

	// A feed lives on for a dropped slot, and a slot without its standby has an xmin.
	publisher.Exec("SELECT pg_create_logical_replication_slot('dropped', 'pgoutput')")
	w.ConnectLogical(relay).StartChanges("dropped", 0, "messages 'true'").Close()
	relay.AwaitSlot("dropped", "is taken over", func(s admin.Slot) bool { return owned(s) && inactive(s) })
	relay.Run("slot", "drop", "dropped")
	end := publisher.WriteSegments(3)
	relay.AwaitDurable(end)
	standby, horizon := streamFrom(w, relay, "standby"), protocol.Horizon{Xmin: newXID(w, publisher)}
	standby.Report(protocol.StandbyStatus{Flush: end}, horizon)
	awaitHorizon(publisher, horizon)
	standby.Close()
	relay.AwaitSlot("standby", "is inactive", inactive)

	// What comes from the disk has only a time of day.
	relay.Stop()
	relay.Start()
	relay.AwaitGate("s", "delayed", delayed)
	before := relay.Status()
	relay.JumpClock()

	// A short delay on another slot still ends. It also outlasts the intervals of all that expires.
	const short = 6 * time.Second
	publisher.Exec("SELECT pg_create_logical_replication_slot('short', 'pgoutput')")
	w.ConnectLogical(relay).StartChanges("short", 0).Close()
	relay.AwaitSlot("short", "is inactive", inactive)
	relay.Run("slot", "set", "short", "--delay", short.String())
	began := time.Now()
	h.insert(-3)
	c := w.ConnectLogical(relay).StartChanges("short", 0)
	c.ReadUntil(func() bool { return len(c.Changes) > 0 })
	equal(t, "the short delay was kept", time.Since(began) >= short, true)

	equal(t, "rows of the delayed subscriber", h.subscriber.Exec(rowIDs), "-1")
	after := relay.Status()
	equal(t, "start of the WAL", after.Spool.StartLSN, before.Spool.StartLSN)
	equal(t, "feeds", len(after.Feeds), 3)
	equal(t, "dropped slots", len(after.DroppedSlots), 1)
	equal(t, "the oldest transaction", xidsOf(relay.Queue("s", "--applied", "--limit", "1")), applied)
	equal(t, "xmin", publisher.Exec(harness.SlotQuery("walrelay", "xmin IS NOT NULL")), "t")
	equal(t, "lag", relay.AwaitSlot("s", "exists", owned).LagBytes, 0)
}
