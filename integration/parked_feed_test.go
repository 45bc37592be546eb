package integration

import (
	"fmt"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// twoSlots is a relay whose slots s and m share a feed. s has a backlog of 4 MB, and m none. Neither has a consumer.
type twoSlots struct {
	*harness.World
	publisher *harness.Server
	link      *harness.Link
	relay     *harness.Relay
}

func newTwoSlots(t *testing.T) twoSlots {
	w := newWorld(t)
	s := twoSlots{World: w, publisher: bulkPublisher(w)}
	s.link = w.Link(s.publisher)
	s.relay = w.Relay(s.link, "--spool-max-size", "64MB")
	takenOver(w, s.publisher, s.relay, "s", binaryRows)
	takenOver(w, s.publisher, s.relay, "m", binaryRows)
	s.catchUp(writeBulk(s.publisher, 4))
	return s
}

// catchUp has m confirm a position.
func (s twoSlots) catchUp(end protocol.LSN) {
	c := drain(stream(s.World, s.relay, "m", "p", binaryRows), end)
	s.relay.AwaitSlot("m", "caught up", func(slot admin.Slot) bool { return slot.FlushLSN >= end })
	c.Close()
	s.relay.AwaitSlot("m", "inactive", inactive)
}

func (s twoSlots) park() {
	s.relay.Run("slot", "set", "s", "--max-size", "1MB")
	s.relay.AwaitSlot("s", "parked", parked)
	awaitWaiting(s.publisher, s.relay)
}

// awaitWaiting waits until a relay's first feed is parked and has stopped, which it does at its next message.
func awaitWaiting(publisher *harness.Server, relay *harness.Relay) {
	relay.Await("has a feed that waits", func(status admin.Status) bool {
		publisher.Exec("SELECT pg_logical_emit_message(true, 'nudge', '')")
		return status.Feeds[0].State == "parked"
	})
}

func TestASplitTakesNothingFromAnotherSlot(t *testing.T) {
	s := newTwoSlots(t)
	s.relay.Run("slot", "set", "m", "--delay", "1h")
	s.publisher.Insert(1)
	s.relay.AwaitFed(s.publisher.Insert(1))
	before := s.relay.Queue("m")
	s.link.Intercept(`START_REPLICATION SLOT "walrelay_f2"`, false, func() { s.link.Cut() })

	s.relay.Run("slot", "set", "s", "--max-size", "1MB")

	s.relay.AwaitSlot("s", "parked", parked)
	after := s.relay.Queue("m")
	equal(t, "transactions in its queue, with the primary gone", len(after), 2)
	equal(t, "their release", after[1].ReleaseTime.Sub(before[1].ReleaseTime).Abs() < time.Millisecond, true)
}

func TestAFeedThatCommitsWaitForIsNotParked(t *testing.T) {
	s := newTwoSlots(t)
	s.publisher.Configure("synchronous_standby_names = 'walrelay_f1'")
	s.publisher.Await("SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'", "walrelay_f1")
	s.relay.Crash() // So it has read the setting.
	s.relay.AwaitState("streaming")

	s.relay.Run("slot", "set", "s", "--max-size", "1MB")

	other := s.relay.AwaitSlot("m", "told why", func(slot admin.Slot) bool { return slot.Obstacle != nil })
	contains(t, other.Obstacle.Message, "synchronous_standby_names names the feed")
	s.relay.AwaitFed(s.publisher.Insert(1))
}

func TestCommandsKnowThatAParkedFeedIsBehind(t *testing.T) {
	s := newTwoSlots(t)
	spooled := s.publisher.Commit("INSERT INTO t VALUES (-1)")
	s.relay.AwaitFed(s.publisher.Flushed())
	s.park()
	waiting := s.publisher.Commit("UPDATE t SET id = -2 WHERE id = -1")
	end := s.publisher.Flushed()
	s.catchUp(end)

	contains(t, s.relay.Try("queue", "list", "s", "--op", "update").Stderr, "the slot is parked")
	contains(t, s.relay.Refused("queue", "stop-before", "s", "--xid", waiting), "still on the upstream", "--time")
	contains(t, s.relay.Refused("queue", "skip", "s", "--xid", spooled), "still on the upstream", "--force")
	contains(t, s.relay.Try("queue", "skip", "s", "--xid", spooled, "--force").Stderr, "may build on skipped ones")
	contains(t, s.relay.Refused("slot", "create", "stale", "--feed", "walrelay_f1"), "ends in the past")
	s.relay.Run("slot", "create", "fresh", "--database", "postgres", "--publication", "p")
	equal(t, "a new slot begins at the present", s.relay.AwaitSlot("fresh", "listed", unparked).FlushLSN >= end, true)
}

func TestAParkedSlotChangesToANewerPublication(t *testing.T) {
	s := newTwoSlots(t)
	s.park()
	s.publisher.Insert(1)
	s.publisher.Exec("CREATE PUBLICATION newer FOR TABLE t")
	end := s.publisher.Insert(1)

	c := s.ConnectLogical(s.relay)
	answer := c.Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'newer', %s)", binaryRows)

	if s.Version < 18 { // A direct slot fails too.
		contains(t, c.Error.Hint, "catch up with the earlier publications")
		return
	}
	equal(t, "the answer", answer, "copy both")
	rows := rowsOf(drain(c, end))
	contains(t, rows[len(rows)-1], s.publisher.Exec("SELECT v FROM t ORDER BY id DESC LIMIT 1"))
}

// PostgreSQL 18 invalidates a slot that is idle for idle_replication_slot_timeout.
func TestTheUpstreamSlotsOfConnectedLaggardsAreNotIdle(t *testing.T) {
	s := newTwoSlots(t)
	s.relay.Run("slot", "pause", "s")
	stream(s.World, s.relay, "s", "p", binaryRows)
	s.Connect(s.relay).Start("SLOT laggard %s", laggardAt(s.relay))
	writeBulk(s.publisher, 5)
	s.relay.AwaitSlot("laggard", "parked", parked)
	s.park()

	const slots = "SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^walrelay_[fp]1$' AND NOT active"
	s.publisher.Await(slots, "2")
	if s.Version >= 18 {
		s.publisher.Await(fmt.Sprintf("%s AND inactive_since > '%s'", slots, s.publisher.Exec("SELECT now()")), "2")
	}
}

func TestAParkedSlotSurvivesAMoveToAnotherServerOfTheTimeline(t *testing.T) {
	w := newWorld(t)
	primary := bulkPublisher(w, "wal_keep_size = 1GB")
	link := w.Link(w.Standby(primary, "standby"))
	relay := w.Relay(link, tightSpool...)
	from := laggardAt(relay)
	want := digHole(w, primary, relay, from)

	link.Switch(primary)

	until := relay.AwaitSlot("laggard", "parked", parked).Parked.FromLSN
	primary.Await(harness.SlotQuery("walrelay_p1", "restart_lsn"), until.Text(site.Version))
	primary.Configure("wal_keep_size = 0")
	primary.RemoveWAL()
	expectWAL(t, w, relay, from, want)
}
