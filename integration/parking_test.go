package integration

import (
	"bytes"
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// These scenarios park a slot by a limit of its own, which takes little WAL. The spool retains nothing, so it has
// only what it keeps for slots.
var tightSpool = []string{"--spool-max-size", "64MB", "--spool-retain", "0"}

const binaryRows = "binary 'true'"

// laggardAt creates the physical slot laggard, with a limit of 1MB, and returns its position.
func laggardAt(relay *harness.Relay) protocol.LSN {
	relay.Run("slot", "create", "laggard")
	relay.Run("slot", "set", "laggard", "--max-size", "1MB")
	return relay.AwaitSlot("laggard", "placed", owned).FlushLSN
}

// digHole writes until the slot laggard is parked, and the spool has trimmed WAL that it needs. It returns the WAL from
// a position on, which it reads from the primary as it goes.
func digHole(w *harness.World, primary *harness.Server, relay *harness.Relay, from protocol.LSN) (all []byte) {
	end := writeBulk(primary, 5)
	until := relay.AwaitSlot("laggard", "parked", parked).Parked.FromLSN
	end = max(end, primary.WriteSegments(3))
	relay.Await("has a hole", func(s admin.Status) bool { return s.Spool.StartLSN > until+1<<20 })
	return walOf(w, primary, from, end)
}

// expectWAL checks that the slot laggard gives that WAL of the first timeline, and confirms it.
func expectWAL(t *testing.T, w *harness.World, relay *harness.Relay, from protocol.LSN, want []byte) *harness.Client {
	t.Helper()
	c := w.Connect(relay).Start("SLOT laggard %s TIMELINE 1", from)
	c.ReadUntil(func() bool { return len(c.WAL) >= len(want) })
	c.Write(protocol.StandbyStatus{Flush: from + protocol.LSN(len(want))}.Append(nil, time.Now()))
	equal(t, "the laggard got the primary's WAL", bytes.Equal(c.WAL[:len(want)], want), true)
	return c
}

// crashAt calls cause, and kills the relay once the upstream has got a command from it.
func crashAt(link *harness.Link, relay *harness.Relay, command string, cause func()) {
	running := make(chan *harness.Process, 1)
	link.Intercept(command, true, func() { (<-running).Signal(syscall.SIGKILL) })
	cause()
	running <- relay.Process
	relay.Wait()
}

func TestParkingWALSurvivesACrashAtEachStep(t *testing.T) {
	w := newWorld(t)
	primary := bulkPublisher(w)
	link := w.Link(primary)
	relay := w.Relay(link, tightSpool...)
	relay.Run("slot", "create", "laggard")
	from := relay.AwaitSlot("laggard", "placed", owned).FlushLSN
	relay.AwaitDurable(writeBulk(primary, 5))

	crashAt(link, relay, `CREATE_REPLICATION_SLOT "walrelay_p`, func() {
		relay.Run("slot", "set", "laggard", "--max-size", "1MB")
	})
	crashAt(link, relay, `START_REPLICATION SLOT "walrelay_p`, relay.Launch)
	relay.Start()
	want := digHole(w, primary, relay, from)
	primary.Await(slotNames, "walrelay,"+string(relay.AwaitSlot("laggard", "parked", parked).Parked.UpstreamSlot))
	primary.RemoveWAL()

	crashAt(link, relay, `DROP_REPLICATION_SLOT "walrelay_p`, func() {
		c := expectWAL(t, w, relay, from, want)
		c.Write(protocol.StandbyStatus{Flush: primary.Flushed()}.Append(nil, time.Now()))
	})
	relay.Start()
	relay.AwaitSlot("laggard", "back in the spool", unparked)
	primary.Await(slotNames, "walrelay")
}

func TestThePrimaryKeepsNoMoreThanAParkedSlotNeeds(t *testing.T) {
	w := newWorld(t)
	primary := bulkPublisher(w)
	relay := w.Relay(primary, tightSpool...)
	from := laggardAt(relay)
	want := digHole(w, primary, relay, from)
	reached := from + protocol.LSN(len(want))
	primary.WriteSegments(3)
	relay.Await("has moved on", func(s admin.Status) bool { return s.Spool.StartLSN > reached })

	c := expectWAL(t, w, relay, from, want)
	// A socket that is closed with WAL unread is reset, and a reply that the relay has not read by then is lost.
	relay.AwaitSlot("laggard", "confirmed", func(s admin.Slot) bool { return s.FlushLSN == reached })
	c.Close()

	primary.Await(harness.SlotQuery("walrelay_p1", "restart_lsn"), reached.Text(site.Version))
	relay.AwaitSlot("laggard", "inactive", inactive)
	relay.Run("slot", "drop", "laggard")
	primary.Await(slotNames, "walrelay")
}

// Patroni drops the slots that it does not know.
func TestNothingIsLostIfSomethingDropsAParkedSlotsUpstreamSlot(t *testing.T) {
	w := newWorld(t)
	primary := bulkPublisher(w)
	relay := watch(t, w, primary, "--spool-max-size", "64MB")
	from := laggardAt(relay.Relay)
	writeBulk(primary, 5)
	relay.awaitProblem(admin.KindSlotParked, "slot laggard", "on the slot walrelay_p1")
	lacks(t, relay.Try("check").Stdout, "does not know it")

	primary.Await("SELECT count(pg_drop_replication_slot('walrelay_p1'))", "1")

	relay.awaitProblem(admin.KindCannotPark, "slot laggard", `has dropped the upstream slot "walrelay_p1"`)
	primary.Expect(slotNames, "walrelay")
	equal(t, "what the spool keeps", relay.Status().Oldest.LSN, from)
	relay.Reload()
	relay.AwaitSlot("laggard", "parked again", parked)
}

func TestAMirrorHasWhatIsKeptForAParkedSlot(t *testing.T) {
	for _, when := range []string{"before", "after"} {
		t.Run("it began "+when, func(t *testing.T) {
			w := newWorld(t)
			primary := bulkPublisher(w)
			first := w.Relay(primary, tightSpool...)
			var mirror *harness.Relay
			if when == "before" {
				mirror = w.Mirror(first, "second")
			}
			from := laggardAt(first)
			want := digHole(w, primary, first, from)
			primary.RemoveWAL()
			if when == "after" {
				mirror = w.Mirror(first, "second")
			}
			start := first.Status().Spool.StartLSN
			mirror.Await("has trimmed", func(s admin.Status) bool { return s.Spool.StartLSN >= start })
			first.Kill()

			mirror.Run("mirror", "promote", "--force")

			contains(t, mirror.Run("verify"), "no damage")
			expectWAL(t, w, mirror, from, want)
		})
	}
}

func TestParkedSlotsFollowAPromotion(t *testing.T) {
	h, heir := clonedPair(newWorld(t), tightSpool...)
	w, relay, publisher := h.World, h.relay, h.publisher
	both(bulkTable, publisher, h.subscriber)
	publisher.Exec("ALTER PUBLICATION p ADD TABLE bulk")
	h.subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
	h.subscriber.AwaitCopied()
	h.subscriber.Disable("s")
	relay.Run("slot", "set", "s", "--max-size", "1MB")
	from := laggardAt(relay)
	want := digHole(w, publisher, relay, from)
	relay.AwaitSlot("s", "parked", parked)
	publisher.Stop()

	heir.Promote()

	heir.Await(harness.SlotQuery("walrelay_p1", "restart_lsn"),
		relay.AwaitSlot("laggard", "parked", parked).Parked.FromLSN.String())
	heir.Insert(1)
	heir.Configure("wal_keep_size = 0")
	heir.RemoveWAL()
	expectWAL(t, w, relay, from, want)
	h.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	h.subscriber.AwaitSame(heir, "t", "bulk")
}

func TestALaggardIsParkedThroughTwoRelays(t *testing.T) {
	w := newWorld(t)
	publisher := bulkPublisher(w)
	hub := w.Relay(publisher, append([]string{"--config", w.File("hub.toml",
		"[[slot]]\nname = 'leaf_p*'\nmax_size = '1MB'")}, tightSpool...)...)
	leaf := w.Relay(hub, append([]string{"--name", "leaf"}, tightSpool...)...)
	sharer := bulkSubscriber(w, leaf, "sharer", "p")
	takenOver(w, publisher, leaf, "s", binaryRows)
	leaf.Run("slot", "set", "s", "--max-size", "1MB")
	from := laggardAt(leaf)
	want := digHole(w, publisher, leaf, from)
	leaf.AwaitSlot("s", "parked", parked)

	end := writeBulk(publisher, 5)

	hub.AwaitSlot("leaf_p1", "parked", parked)
	sharer.AwaitSame(publisher, "t", "bulk")
	publisher.RemoveWAL()
	expectWAL(t, w, leaf, from, want)
	rows := drain(w.ConnectLogical(leaf).StartChanges("s", 0, binaryRows), end)
	equal(t, "rows", fmt.Sprint(strings.Count(rows.Kinds(), "I")),
		publisher.Exec("SELECT (SELECT count(*) FROM t) + count(*) FROM bulk"))
}

// sharedFeed is a relay whose slots s and sharer share a feed. Only sharer has a consumer. direct is the twin of s.
type sharedFeed struct {
	*harness.World
	t                 *testing.T
	publisher, sharer *harness.Server
	link              *harness.Link
	relay             *harness.Relay
}

func newSharedFeed(t *testing.T) sharedFeed {
	w := newWorld(t)
	s := sharedFeed{World: w, t: t, publisher: bulkPublisher(w)}
	s.link = w.Link(s.publisher)
	s.relay = w.Relay(s.link, tightSpool...)
	s.sharer = bulkSubscriber(w, s.relay, "sharer", "p")
	twinSlots(w, s.publisher, s.relay, "p", binaryRows)
	s.relay.AwaitFeeds(1)
	return s
}

// expectAsDirectly checks that s gives what its twin does for some publications, and that sharer lacks nothing.
func (s sharedFeed) expectAsDirectly(publications string) {
	s.t.Helper()
	end := s.publisher.Insert(1)
	got := rowsOf(drain(stream(s.World, s.relay, "s", publications, binaryRows), end))
	want := rowsOf(stream(s.World, s.publisher, "direct", publications, binaryRows).ReadTo(end))
	equal(s.t, "rows", len(got), len(want))
	equal(s.t, "they are a direct slot's", strings.Join(got, "") == strings.Join(want, ""), true)
	s.sharer.AwaitSame(s.publisher, "t", "bulk")
}

func TestSplittingAFeedSurvivesACrashAtEachStep(t *testing.T) {
	s := newSharedFeed(t)
	end := writeBulk(s.publisher, 4)
	s.relay.AwaitSlot("sharer", "caught up", func(slot admin.Slot) bool { return slot.FlushLSN >= end })
	s.relay.Stop() // Its position is stored then.
	s.relay.Start()

	crashAt(s.link, s.relay, "pg_copy_logical_replication_slot", func() {
		s.relay.Run("slot", "set", "s", "--max-size", "1MB")
	})
	crashAt(s.link, s.relay, "pg_replication_slot_advance", s.relay.Launch)
	crashAt(s.link, s.relay, `START_REPLICATION SLOT "walrelay_f4"`, s.relay.Launch)
	s.relay.Start()

	s.relay.AwaitSlot("s", "parked", parked)
	writeBulk(s.publisher, 4)
	s.sharer.AwaitSame(s.publisher, "t", "bulk")
	s.publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE slot_name ~ '^walrelay_f'", "2")
	s.expectAsDirectly("p")
}

func TestWithoutASlotToSpareOnlyTheFeedsOwnSlotsWait(t *testing.T) {
	s := newSharedFeed(t)
	other := bulkSubscriber(s.World, s.relay, "other", "q")
	takeFreeSlots(s.publisher)
	s.relay.Run("slot", "set", "s", "--max-size", "1MB")

	writeBulk(s.publisher, 4)
	s.relay.AwaitSlot("s", "parked", parked)
	writeBulk(s.publisher, 1)

	other.AwaitEqual(s.publisher)
	waiting := s.relay.AwaitSlot("sharer", "waiting", func(slot admin.Slot) bool { return slot.Obstacle != nil })
	equal(t, "the obstacle", waiting.Obstacle.Message, "all replication slots are in use")
	s.publisher.Exec("SELECT pg_drop_replication_slot('filler1')")
	s.relay.AwaitSlot("sharer", "on a feed of its own", unparked)
	s.expectAsDirectly("p")
}

func TestOneOfTwoLaggardsReturnsAlone(t *testing.T) {
	s := newSharedFeed(t)
	s.sharer.Disable("sharer")
	s.relay.AwaitFed(writeBulk(s.publisher, 4))
	s.relay.Stop()
	s.relay.Flags = append(s.relay.Flags, "--config", s.File("relay.toml", "[[slot]]\nname = '*'\nmax_size = '1MB'"))
	s.relay.Start()
	s.relay.AwaitSlot("sharer", "parked", parked)
	writeBulk(s.publisher, 4)

	// A new subscriber does not join them either.
	bulkSubscriber(s.World, s.relay, "newcomer", "p").AwaitSame(s.publisher, "t", "bulk")
	s.sharer.Exec("ALTER SUBSCRIPTION sharer ENABLE")

	s.sharer.AwaitSame(s.publisher, "t", "bulk")
	equal(t, "the other is still parked", parked(s.relay.AwaitSlot("s", "listed", inactive)), true)
	s.expectAsDirectly("p")
}

func TestAParkedSlotChangesItsPublications(t *testing.T) {
	s := newSharedFeed(t)
	s.relay.Run("slot", "set", "s", "--max-size", "1MB")
	writeBulk(s.publisher, 4)
	s.relay.AwaitSlot("s", "parked", parked)
	s.publisher.Insert(10)
	bulkSubscriber(s.World, s.relay, "other", "q") // Its feed starts long after the parked one ends.

	s.expectAsDirectly("q")
}

func TestADelayDoesNotBeginAnewForWhatWaitedOnThePrimary(t *testing.T) {
	w := newWorld(t)
	publisher := bulkPublisher(w)
	relay := w.NewRelay(publisher, append([]string{"--upstream-physical", "false"}, tightSpool...)...)
	relay.Start()
	takenOver(w, publisher, relay, "s", binaryRows)
	relay.Run("slot", "set", "s", "--delay", "1h", "--max-size", "1MB")
	writeBulk(publisher, 4)
	awaitWaiting(publisher, relay)
	before := time.Now()
	xid := publisher.Commit("INSERT INTO t VALUES (-1)")
	// The feed's stream begins with a look at the primary too, so the test must be sure of an earlier one.
	relay.Await("has seen the commit", func(s admin.Status) bool {
		return s.Feeds[0].UpstreamLSN >= publisher.Flushed()
	})
	seen := time.Now()

	relay.Run("slot", "set", "s", "--max-size", "0")

	relay.AwaitFed(publisher.Flushed())
	queue := relay.Queue("s")
	last := queue[len(queue)-1]
	equal(t, "the transaction", fmt.Sprint(last.XID), xid)
	equal(t, "it is not released early", last.ReleaseTime.After(before.Add(time.Hour)), true)
	equal(t, "nor late", last.ReleaseTime.Before(seen.Add(time.Hour)), true)
}
