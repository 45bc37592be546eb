package integration

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const onExistingSlot = "create_slot = false, copy_data = false"

func TestSlotsInThePast(t *testing.T) {
	h := newHub(t)
	relay := h.relay
	h.insert(1, 2, 3)
	history := relay.Queue("s", "--applied")
	create := func(name, at string) []string {
		return []string{"slot", "create", name, "--database", "postgres", "--publication", "p", "--at", at}
	}
	relay.Run(create("by_lsn", history[1].CommitLSN.String())...)
	relay.Run(create("by_time", history[2].CommitTime.Format(time.RFC3339Nano))...)
	relay.Crash()
	h.insert(4)
	equal(t, "from a time", xidsOf(relay.Queue("by_time", "--limit", "1")), xidsOf(history[2:]))
	late := h.Subscriber(relay, "by_lsn", onExistingSlot)
	late.Await(rowIDs, "2,3,4")
	feed := relay.AwaitFeeds(1)[0]
	h.publisher.Expect(slotNames, "walrelay,"+string(feed.Name))

	for _, at := range []string{(feed.StartLSN - 1).String(), "FF/0", "1h ago", "2999-01-01"} {
		contains(t, relay.Refused(create("outside", at)...),
			"is outside the spool, which has "+feed.StartLSN.String(), "until now")
	}
	contains(t, relay.Refused(create("s", "now")...), "already exists")
	contains(t, relay.Refused("slot", "create", "other", "--database", "postgres", "--publication", "p,q"), "no feed")
}

// TestRewindASubscriber runs the SQL that the command prints.
func TestRewindASubscriber(t *testing.T) {
	h := newHub(t)
	relay, subscriber := h.relay, h.subscriber
	relay.Run("slot", "pause", "s")
	x := h.insert(1, 2, 3, 4)
	to := relay.Queue("s")[1].CommitLSN.String()
	relay.Run("queue", "skip", "s", "--xid", x[2])
	for range 3 {
		relay.Run("queue", "step", "s")
	}
	subscriber.Await(rowIDs, "1,2,4")
	contains(t, relay.Refused("slot", "rewind", "s", "--to", to), "is active", "DISABLE")
	rewind := func() (sql string) {
		subscriber.Disable("s")
		relay.AwaitSlot("s", "is inactive", inactive)
		_, sql, _ = strings.Cut(relay.Run("slot", "rewind", "s", "--to", to), "database:")
		return sql
	}

	// Without the step the subscriber goes on where it was, and the relay says so.
	rewind()
	subscriber.Exec("DELETE FROM t; ALTER SUBSCRIPTION s ENABLE")
	relay.AwaitLog("set a subscriber's origin back too")

	sql := rewind()
	contains(t, relay.Refused("slot", "rewind", "s", "--to", "0/1"), "outside the spool")
	contains(t, relay.Refused("slot", "rewind", "s", "--to", "now"), "it is only at "+to)
	relay.Crash()
	subscriber.Exec(sql)
	subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	relay.AwaitGate("s", "paused", x[1]) // The steps are forgotten, and the skip is not.
	relay.Run("slot", "resume", "s")
	subscriber.Await(rowIDs, "2,4")
}

func TestRestoreADroppedSubscription(t *testing.T) {
	w := newWorld(t)
	h := hub{World: w, publisher: w.Publisher()}
	h.relay = w.Relay(h.publisher)
	// This subscriber applies at once and flushes much later, so its slot lies behind what it has.
	h.subscriber = w.Primary("wal_writer_delay = 10s")
	h.subscriber.Subscribe(h.relay, "s", "p")
	relay := h.relay
	relay.AwaitSlot("s", "taken over", owned)
	h.insert(1)
	end := relay.Queue("s", "--applied")[0].EndLSN
	relay.AwaitSlot("s", "has applied it", func(s admin.Slot) bool { return s.ReplayLSN >= end })
	relay.Run("slot", "pause", "s")
	relay.Run("queue", "skip", "s", "--xid", h.insert(2, 3)[0])

	h.subscriber.Exec("DROP SUBSCRIPTION s")
	relay.Crash()
	h.insert(4)
	contains(t, relay.Run("slot", "list", "--dropped"), "walrelay_f1")
	contains(t, relay.Refused("slot", "restore", "other"), "remembers no dropped slot")
	contains(t, relay.Run("slot", "restore", "s"), onExistingSlot)
	relay.Crash()
	equal(t, "dropped slots", len(relay.Status().DroppedSlots), 0)
	h.subscriber.Subscribe(relay, "s", "p", onExistingSlot)
	equal(t, "its gate", relay.AwaitSlot("s", "streams", func(s admin.Slot) bool { return s.Active }).Gate.State, "paused")
	relay.Run("slot", "resume", "s")
	h.subscriber.Await(rowIDs, "1,3,4")
	log := harness.Decode[[]admin.AuditEntry](relay, "audit")
	equal(t, "actions", actionsOf(log), "pause skip drop restore resume")
	contains(t, log[2].Who, "role "+harness.Role)

	// A new slot of the same name has nothing of the old one's.
	relay.Run("slot", "pause", "s")
	h.subscriber.Exec("DROP SUBSCRIPTION s")
	h.subscriber.Subscribe(relay, "s", "p", "copy_data = false")
	h.insert(5)
	h.subscriber.Await(rowIDs, "1,3,4,5")
	contains(t, relay.Refused("slot", "restore", "s"), "already exists")
	h.subscriber.Exec("DROP SUBSCRIPTION s")
	contains(t, relay.Refused("slot", "restore", "s"), "2 slots named", "--at")
	older := relay.Status().DroppedSlots[0]
	relay.Run("slot", "restore", "s", "--at", max(older.FlushLSN, older.ReplayLSN).String())
	equal(t, "what the older one lacks", len(relay.Queue("s")), 1)
}

// TestADroppedSlotKeepsItsBacklog drops slots whose backlog is older than spool.retain.
func TestADroppedSlotKeepsItsBacklog(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	for _, slot := range []string{"logical", "anchor"} {
		publisher.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", slot))
		w.ConnectLogical(relay).StartChanges(slot, 0).Close()
		relay.AwaitSlot(protocol.SlotName(slot), "taken over", func(s admin.Slot) bool { return owned(s) && inactive(s) })
	}
	publisher.WriteSegments(3)
	relay.AwaitFed(publisher.Flushed())
	advance := func(slot string) {
		_, err := w.Login(relay).Try(fmt.Sprintf("SELECT pg_replication_slot_advance('%s', '%s')", slot, publisher.Flushed()))
		w.Must(err)
	}
	relay.AwaitDurable(publisher.Flushed())
	physical := harness.Decode[admin.Slot](relay, "slot", "create", "physical", "--at", publisher.Flushed().String())
	advance("logical")
	end := publisher.WriteSegments(3)
	relay.AwaitFed(end)
	advance("anchor")
	pending := xidsOf(relay.Queue("logical"))
	spooled, before := time.Now(), relay.Status()
	restart := func(flags ...string) {
		relay.Stop()
		relay.Flags = flags
		relay.Start()
	}
	// The backlog must be older than spool.retain, and the drop younger. So that is short only while the
	// relay trims, and the backlog is several times as old as that takes.
	restart()
	retain := 4*time.Second + 8*time.Since(spooled)
	w.Until("the backlog is old", func() bool { return time.Since(spooled) > retain })
	relay.Run("slot", "drop", "logical")
	relay.Run("slot", "drop", "physical")
	restart("--spool-retain", retain.Round(time.Millisecond).String())
	relay.Await("trimmed", func(s admin.Status) bool {
		return s.Spool.StartLSN > before.Spool.StartLSN && s.Feeds[0].StartLSN > before.Feeds[0].StartLSN
	})
	restart()
	relay.Run("slot", "restore", "logical")
	equal(t, "pending", xidsOf(relay.Queue("logical")), pending)
	equal(t, "position", harness.Decode[admin.Slot](relay, "slot", "restore", "physical").FlushLSN, physical.FlushLSN)

	relay.Run("slot", "drop", "physical", "--purge")
	relay.Run("slot", "drop", "logical")
	relay.Run("slot", "drop", "logical", "--purge")
	relay.Crash()
	equal(t, "dropped slots", relay.Run("slot", "list", "--dropped", "--json"), "[]\n")
}

func TestPhysicalSlotsInThePast(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	relay := w.Relay(primary)
	middle := primary.WriteSegments(2)
	relay.AwaitDurable(middle)
	then := time.Now()
	end := primary.WriteSegments(2)
	relay.AwaitDurable(end)
	start := relay.Status().Spool.StartLSN

	equal(t,
		"by time", harness.Decode[admin.Slot](relay, "slot", "create", "s", "--at", then.Format(time.RFC3339Nano)).FlushLSN,
		segment.Floor(middle))
	equal(t, "rewound", harness.Decode[admin.Slot](relay, "slot", "rewind", "s", "--to", start.String()).FlushLSN, start)
	relay.Crash()
	equal(t, "oldest", relay.Status().Oldest.LSN, start)
	client := w.Connect(relay).Start("SLOT s PHYSICAL %s", start)
	client.ReadUntil(func() bool { return uint64(len(client.WAL)) >= end.Since(start) })
	for _, at := range []string{(start - 1).String(), "FF/0", "1h ago"} {
		contains(t, relay.Refused("slot", "create", "outside", "--at", at), "is outside the spool, which has "+start.String())
	}
}
