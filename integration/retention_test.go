package integration

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func TestSpoolKeepsWhatIsNeededOrRecent(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary, "--spool-retain", "1d")
	first := relay.Status().Spool.StartLSN
	relay.AwaitDurable(primary.WriteSegments(4))
	relay.Run("slot", "create", "s1")
	needed := relay.Status().Slots[0].FlushLSN
	end := primary.WriteSegments(4)
	relay.AwaitDurable(end)
	relay.Kill()
	relay.Start()
	primary.Await(relaySlot("restart_lsn >= '%s'", end), "t")
	primary.RemoveWAL()
	recent := w.Connect(relay).Start("%s", first)
	recent.ReadUntil(func() bool { return len(recent.WAL) >= int(end-first) })

	relay.Stop()
	relay.Flags = []string{"--spool-retain", "1s"}
	relay.Start()
	status := relay.Await("trimmed", func(s admin.Status) bool {
		return s.Spool.StartLSN == segment.Floor(needed)-protocol.LSN(segment)
	})
	equal(t, "oldest", status.Oldest, admin.Oldest{LSN: needed, LSNHolder: "s1"})
	equal(t, "trimmed WAL", w.Connect(relay).Start("%s", first).Read(), "ERROR 58P01; ready")
	catchUp(w, relay, "s1", needed, end)
	relay.Await("trimmed again", func(s admin.Status) bool { return s.Spool.StartLSN > needed })
}

// fullRelay starts a relay with the smallest spool, and a slot that holds all of it and cannot be parked.
func fullRelay(w *harness.World, primary *harness.Server, whenFull string) (relay *harness.Relay, from protocol.LSN) {
	relay = w.Relay(primary, "--spool-max-size", "64MB", "--spool-when-full", whenFull, "--feedback-xmin-timeout", "1s")
	relay.Run("slot", "create", "laggard")
	takeFreeSlots(primary)
	return relay, relay.Status().Slots[0].FlushLSN
}

func TestFullSpoolWaitsIfThePrimaryHasNoSlotToSpare(t *testing.T) {
	w := newWorld(t)
	primary := w.PrimaryWithSegments(16)
	relay, from := fullRelay(w, primary, "wait")
	holder, horizon := streamFrom(w, relay, "holder"), protocol.Horizon{Xmin: newXID(w, primary)}
	holder.Report(protocol.StandbyStatus{Flush: 1 << 40}, horizon)
	awaitHorizon(primary, horizon)

	primary.WriteNoise(96)
	status := relay.AwaitState("paused")
	holder.Close()
	awaitHorizon(primary, protocol.Horizon{}) // VACUUM need not wait for room.
	end := primary.Insert(1)

	contains(t, status.Upstream.Problem.Message, "spool.max_size")
	equal(t, "a start that the spool will not reach", w.Connect(relay).Start("%s", end).Read(), "ERROR 53400; ready")
	primary.Await(relaySlot("active"), "f")
	c := catchUp(w, relay, "laggard", from, status.Spool.EndLSN)
	for reached := from; reached < end; {
		c.ReadUntil(func() bool { return len(c.WAL) > int(reached-from) })
		reached = from + protocol.LSN(len(c.WAL))
		c.Report(protocol.StandbyStatus{Flush: reached}, protocol.Horizon{})
	}
	relay.Await("spool.retain given up", func(s admin.Status) bool { return s.Spool.SizeBytes <= s.Spool.MaxSizeBytes })
}

func TestFullSpoolEvicts(t *testing.T) {
	w := newWorld(t)
	primary := w.PrimaryWithSegments(16)
	relay, from := fullRelay(w, primary, "evict")
	stuck := w.Connect(relay, "application_name=stuck").Start("%s", from)

	relay.AwaitDurable(primary.WriteNoise(96))

	relay.Await("room", func(s admin.Status) bool { return s.Spool.SizeBytes <= s.Spool.MaxSizeBytes })
	contains(t, stuck.Read(), harness.Closed)
	relay.Kill()
	relay.Start()
	equal(t, "state", relay.Status().Slots[0].State, admin.Invalidated)
	equal(t, "streaming from it", w.Connect(relay).Run("START_REPLICATION SLOT laggard %s", from), "ERROR 55000; ready")
	equal(t, "evictions", strings.Count(relay.Log(), "invalidating the slot"), 1)
}

func TestEvictionSparesASlotWhoseOriginalHoldsItsWAL(t *testing.T) {
	w := newWorld(t)
	primary := w.PrimaryWithSegments(16)
	relay := w.Relay(primary, "--spool-max-size", "64MB", "--spool-when-full", "evict")
	from := original(primary, "s1")
	w.Connect(relay).Start("SLOT s1 %s", from).Close()

	end := primary.WriteNoise(96)
	relay.Await("trimmed", func(s admin.Status) bool {
		return s.Spool.EndLSN >= end && s.Spool.StartLSN > from && s.Spool.SizeBytes <= s.Spool.MaxSizeBytes
	})
	primary.RemoveWAL()

	// The spool is near its limit, where any flush could have the stream evicted again.
	relay.Flags = nil
	relay.Crash()
	catchUp(w, relay, "s1", from, end)
	relay.AwaitSlot("s1", "taken over", owned)
}
