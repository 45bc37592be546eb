package integration

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const bulkTable = "CREATE TABLE bulk (id serial PRIMARY KEY, v bytea); ALTER TABLE bulk ALTER v SET STORAGE external"

// writeBulk adds rows that do not compress to the table bulk, in transactions of 256 kB. It returns the end of the WAL.
func writeBulk(publisher *harness.Server, megabytes int) protocol.LSN {
	publisher.Exec(fmt.Sprintf(`DO $$DECLARE noise bytea := string_agg(sha512(i::text::bytea), '')
		FROM generate_series(1, 4096) i;
		BEGIN FOR i IN 1..%d LOOP INSERT INTO bulk (v) VALUES (noise); COMMIT; END LOOP; END$$`, 4*megabytes))
	return publisher.Insert(1)
}

// bulkPublisher starts a primary whose publication p has the tables t and bulk, and whose publication q has only t.
func bulkPublisher(w *harness.World, settings ...string) *harness.Server {
	publisher := w.Publisher(settings...)
	publisher.Exec(bulkTable + "; ALTER PUBLICATION p ADD TABLE bulk; CREATE PUBLICATION q FOR TABLE t")
	// Any client then has a subscriber's settings, and so can share its feed.
	publisher.Exec(fmt.Sprintf(`SELECT set_config('search_path', '', true); ALTER ROLE %s SET search_path FROM CURRENT;
		ALTER ROLE %[1]s SET extra_float_digits = 3`, harness.Role))
	return publisher
}

// bulkSubscriber subscribes a new server to a publication, and waits until the relay has taken its slot over.
func bulkSubscriber(w *harness.World, relay *harness.Relay, name, publication string) *harness.Server {
	s := w.Primary()
	s.Exec(bulkTable)
	s.Subscribe(relay, name, publication, quickFlush, "binary = true")
	relay.AwaitSlot(protocol.SlotName(name), "taken over", owned)
	return s
}

// takeFreeSlots leaves a primary no slot to spare, so that no physical slot can be parked and no feed be split.
func takeFreeSlots(primary *harness.Server) {
	primary.Exec(`SELECT pg_create_physical_replication_slot('filler' || i) FROM generate_series(1,
		current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots)) i`)
}

func parked(s admin.Slot) bool   { return s.Parked != nil }
func unparked(s admin.Slot) bool { return s.Parked == nil }

// crowdedScene is a relay with the smallest spool, whose disk commits wait for. Its consumers all keep up.
type crowdedScene struct {
	*harness.World
	t     *testing.T
	relay *harness.Relay
	// sharer subscribes to p, and other to q.
	publisher, standby, sharer, other *harness.Server
}

func newCrowdedScene(t *testing.T, settings ...string) *crowdedScene {
	w := newWorld(t)
	s := &crowdedScene{World: w, t: t, publisher: bulkPublisher(w, settings...)}
	s.relay = w.Relay(s.publisher, "--spool-max-size", "64MB")
	s.standby = w.Standby(s.relay, "standby", "synchronous_standby_names = ''")
	s.sharer, s.other = bulkSubscriber(w, s.relay, "sharer", "p"), bulkSubscriber(w, s.relay, "other", "q")
	s.publisher.Configure("synchronous_standby_names = 'walrelay'")
	s.publisher.Await("SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'", "walrelay")
	return s
}

// overfill writes more than the spool can take. The consumers must get each round, and the limit must hold.
func (s *crowdedScene) overfill() {
	peak := watchDisk(s.t, s.relay.Dir)
	for range 36 {
		end := writeBulk(s.publisher, 2)
		for _, name := range []protocol.SlotName{"standby", "sharer", "other"} {
			s.relay.AwaitSlot(name, "caught up", func(slot admin.Slot) bool { return slot.FlushLSN+4<<20 >= end })
		}
		s.publisher.Exec("CHECKPOINT")
	}
	s.expectServed()
	equal(s.t, "the limit held", peak() <= 64<<20, true)
}

func (s *crowdedScene) expectServed() {
	s.publisher.Insert(1)
	s.standby.AwaitEqual(s.publisher)
	s.sharer.AwaitSame(s.publisher, "t", "bulk")
	s.other.AwaitEqual(s.publisher)
}

// awaitOwnSlots waits until the primary has only the relay's slot for WAL, and that many slots of feeds.
func awaitOwnSlots(publisher *harness.Server, feeds int) {
	const sql = "SELECT count(*) FILTER (WHERE slot_name ~ '^walrelay_f'), count(*) FROM pg_replication_slots"
	publisher.Await(sql, fmt.Sprint(feeds, "|", feeds+1))
}

func TestAnAbandonedStandbyCostsNobodyAnything(t *testing.T) {
	s := newCrowdedScene(t)
	laggard := s.Standby(s.relay, "laggard", "synchronous_standby_names = ''")
	laggard.Stop()

	s.overfill()

	slot := s.relay.AwaitSlot("laggard", "parked", parked)
	equal(t, "where the primary keeps its WAL from",
		s.publisher.LSN(harness.SlotQuery(string(slot.Parked.UpstreamSlot), "restart_lsn")) <= slot.Parked.FromLSN, true)
	s.relay.Crash()
	s.publisher.RemoveWAL()
	equal(t, "the primary still has the WAL at the slot", s.Connect(s.publisher).Start("%s", slot.FlushLSN).Read(),
		"ERROR 58P01; ready")
	equal(t, "the spool has a hole", s.relay.Status().Spool.StartLSN > slot.Parked.FromLSN, true)
	contains(t, s.relay.Run("verify"), "no damage")

	laggard.Start()
	laggard.AwaitSame(s.publisher, "t", "bulk")
	s.relay.AwaitSlot("laggard", "back in the spool", unparked)
	awaitOwnSlots(s.publisher, 1)
	s.expectServed()
}

func TestAnAbandonedSubscriberCostsNobodyAnything(t *testing.T) {
	for _, how := range []string{"disabled", "delayed"} {
		t.Run(how, func(t *testing.T) {
			s := newCrowdedScene(t)
			laggard := bulkSubscriber(s.World, s.relay, "laggard", "p")
			if how == "disabled" {
				laggard.Disable("laggard")
			} else {
				s.relay.Run("slot", "set", "laggard", "--delay", "1h")
			}

			s.overfill()

			s.relay.AwaitSlot("laggard", "parked", parked)
			s.relay.Crash()
			s.publisher.RemoveWAL()
			s.expectServed()

			laggard.Exec("ALTER SUBSCRIPTION laggard ENABLE")
			s.relay.Run("slot", "set", "laggard", "--delay", "0")
			laggard.AwaitSame(s.publisher, "t", "bulk")
			s.relay.AwaitSlot("laggard", "back in the spool", unparked)
			s.Until("one feed serves all", func() bool {
				s.publisher.Insert(1)
				slots := s.relay.Status().Slots
				return slots[0].Feed == slots[1].Feed && slots[1].Feed == slots[2].Feed
			})
			awaitOwnSlots(s.publisher, 1)
			s.expectServed()
			laggard.AwaitSame(s.publisher, "t", "bulk")
		})
	}
}

func TestThePrimarysOwnLimitLosesOnlyTheDeadConsumers(t *testing.T) {
	s := newCrowdedScene(t, "max_slot_wal_keep_size = 32MB")
	s.relay.Run("slot", "create", "dead_standby")
	from := s.relay.AwaitSlot("dead_standby", "placed", owned).FlushLSN
	takenOver(s.World, s.publisher, s.relay, "dead_subscriber", "binary 'true'")

	s.overfill()

	lost := s.relay.AwaitSlot("dead_standby", "lost", func(slot admin.Slot) bool {
		return parked(slot) && slot.Parked.UpstreamSlot == ""
	})
	s.relay.AwaitSlot("dead_subscriber", "lost", func(slot admin.Slot) bool { return slot.Note == "its feed has failed" })
	session := s.Login(s.relay)
	equal(t, "lost slots", outcome(session, slotNames+" WHERE wal_status = 'lost' AND slot_name !~ '^walrelay'"),
		outcome(session, "SELECT 'dead_standby,dead_subscriber'"))
	c := s.Connect(s.relay).Start("SLOT dead_standby %s", from)
	equal(t, "after what the spool has kept", c.Read(), "ERROR 58P01; ready")
	equal(t, "it got all of that", from+protocol.LSN(len(c.WAL)) >= lost.Parked.FromLSN, true)
	s.expectServed()
}

func TestASandboxIsEvictedAndBillingNever(t *testing.T) {
	w := newWorld(t)
	publisher := bulkPublisher(w)
	relay := w.Relay(publisher, "--spool-max-size", "64MB", "--config", w.File("relay.toml",
		"[[slot]]\nname = 'sandbox_*'\nmax_size = '2MB'\nwhen_full = 'evict'\n"))
	for _, name := range []string{"billing", "sandbox"} {
		relay.Run("slot", "create", name+"_wal")
		takenOver(w, publisher, relay, name+"_rows", "binary 'true'")
	}
	relay.Run("slot", "create", "scratch")
	contains(t, relay.Run("slot", "set", "scratch", "--when-full", "evict"),
		"set max_size none and when_full evict; it had max_size none and when_full wait")
	contains(t, relay.Refused("slot", "set", "absent", "--max-size", "1GB"), "does not exist")
	contains(t, relay.Try("slot", "set", "scratch", "--max-size", "10").Stderr, "has no unit")
	contains(t, relay.Try("slot", "set", "scratch", "--max-size", "10kB").Stderr, "at least 1MB")
	from := relay.AwaitSlot("billing_wal", "placed", owned).FlushLSN
	relay.Crash()
	evicted := func(s admin.Slot) bool { return s.State == admin.Invalidated }

	relay.AwaitFed(writeBulk(publisher, 6))
	relay.AwaitSlot("sandbox_wal", "evicted", evicted)
	relay.AwaitSlot("sandbox_rows", "evicted", evicted)
	equal(t, "a slot without a limit of its own", relay.AwaitSlot("scratch", "listed", inactive).State, admin.Owned)
	end := writeBulk(publisher, 64)
	relay.AwaitDurable(end)
	relay.AwaitSlot("scratch", "evicted", evicted)

	want := walOf(w, publisher, from, end)
	publisher.RemoveWAL()
	equal(t, "billing's WAL", bytes.Equal(catchUp(w, relay, "billing_wal", from, end).WAL[:end-from], want), true)
	rows := drain(w.ConnectLogical(relay).StartChanges("billing_rows", 0, "binary 'true'"), end)
	equal(t, "billing's rows", strings.Count(rows.Kinds(), "I"), 4*70+2)
}

// drain reads a logical stream up to a position, and confirms what it reads, as a parked slot's consumer must.
func drain(c *harness.Client, end protocol.LSN) *harness.Client {
	for c.Reached() < end {
		confirm(c.ReadTo(c.Reached() + 1))
	}
	return c
}

// A feed is retired only once the archive knows that its slots are gone. Until then it goes on receiving.
func TestAFeedThatWaitsForTheArchiveToRetireFillsNoSpool(t *testing.T) {
	w := newWorld(t)
	publisher, archive := bulkPublisher(w), w.Dir()
	relay := w.Relay(publisher, "--archive-url=file://"+archive, "--spool-max-size=64MB", unshared)
	live := bulkSubscriber(w, relay, "live", "q")
	bulkSubscriber(w, relay, "gone", "p").Disable("gone")
	relay.AwaitSlot("gone", "inactive", inactive)
	awaitArchived(relay, publisher.Flushed())
	w.Must(os.Rename(archive, w.Path("unmounted")))
	relay.Run("slot", "drop", "gone", "--purge")

	relay.AwaitFed(writeBulk(publisher, 70))

	live.AwaitSame(publisher, "t")
	equal(t, "feeds", len(relay.Status().Feeds), 2)
}
