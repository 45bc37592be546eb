package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const withoutWAL = "--upstream-physical=false"

// restoredScene is a relay with the slot s, behind a link that can hide from it what happens to the publisher.
type restoredScene struct {
	*harness.World
	t         *testing.T
	publisher *harness.Server
	link      *harness.Link
	relay     *harness.Relay
}

func newRestoredScene(t *testing.T, flags ...string) restoredScene {
	w := newWorld(t)
	s := restoredScene{World: w, t: t, publisher: w.Publisher()}
	s.publisher.Exec("CREATE PUBLICATION q FOR TABLE t")
	s.link = w.Link(s.publisher)
	s.relay = s.startRelay(s.link, flags...)
	takenOver(w, s.publisher, s.relay, "s")
	return s
}

func (s restoredScene) startRelay(upstream harness.Endpoint, flags ...string) *harness.Relay {
	relay := s.NewRelay(upstream, flags...)
	relay.Start()
	relay.Await("has reached its upstream", func(s admin.Status) bool { return s.Spool.SystemID != 0 })
	return relay
}

// unseen runs steps while the relay cannot reach the publisher, and returns where the first feed ended before them.
func (s restoredScene) unseen(steps func(end protocol.LSN)) protocol.LSN {
	defer s.link.Cut()()
	end := s.relay.Await("has lost its stream", func(s admin.Status) bool {
		return s.Feeds[0].State != "streaming"
	}).Feeds[0].EndLSN
	steps(end)
	return end
}

// expectStopped checks that a relay's first feed fails for that cause, without growing past end.
func (s restoredScene) expectStopped(relay *harness.Relay, end protocol.LSN, cause string) {
	s.t.Helper()
	feed := relay.Await("its feed fails or grows", func(s admin.Status) bool {
		return s.Feeds[0].EndLSN > end || s.Feeds[0].State == "failed" && strings.Contains(s.Feeds[0].Problem.Message, cause)
	}).Feeds[0]
	if feed.EndLSN > end {
		s.t.Fatalf("the feed has gone on from %s to %s, on another history", end, feed.EndLSN)
	}
}

// expectDrained checks that a slot's consumer gets the given number of rows, and then an error with that cause.
func (s restoredScene) expectDrained(relay *harness.Relay, slot string, rows int, cause string) {
	s.t.Helper()
	stream := s.ConnectLogical(relay).StartChanges(slot, 0)
	equal(s.t, "the end of the stream", stream.Read(), "ERROR 55000; ready")
	contains(s.t, stream.Error.Message, cause)
	equal(s.t, "rows", strings.Count(stream.Kinds(), "I"), rows)
}

func TestARestoredPrimaryStopsTheFeedsOfACascade(t *testing.T) {
	const cause = "on the same timeline"
	for _, physical := range []string{"--upstream-physical=true", withoutWAL} {
		t.Run(physical, func(t *testing.T) {
			s := newRestoredScene(t, physical)
			lower := s.startRelay(s.relay, "--name", "lower", physical)
			takenOver(s.World, s.publisher, lower, "below")
			older := s.publisher.ColdCopy()
			lower.AwaitFed(s.publisher.Insert(2))
			lower.Stop()
			s.relay.AwaitFed(s.publisher.Insert(1))

			end := s.unseen(func(end protocol.LSN) {
				s.publisher.Restore(older)
				s.publisher.Insert(2)
				s.publisher.WritePast(end)
				s.publisher.Insert(1)
			})

			s.expectStopped(s.relay, end, cause)
			s.expectDrained(s.relay, "s", 3, cause)
			lower.Start()
			s.expectStopped(lower, end, cause)
			s.expectDrained(lower, "below", 3, cause)
			otherKey := s.ConnectLogical(s.relay)
			equal(t, "a change of key",
				otherKey.Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'q')"),
				"ERROR 55000; ready")
			contains(t, s.relay.Refused("slot", "release", "s"), cause)
		})
	}
}

func TestAHubWithoutWALNoticesAnotherHistory(t *testing.T) {
	const cause = "differ from the feed's"
	t.Run("the lost transaction was trimmed", func(t *testing.T) {
		s := newRestoredScene(t, withoutWAL, "--spool-retain", "0")
		older := s.publisher.ColdCopy()
		lost := s.publisher.Insert(1)
		s.relay.AwaitFed(lost)
		s.publisher.WritePast(lost)
		consumer := s.ConnectLogical(s.relay).StartChanges("s", 0).ReadTo(s.publisher.Flushed())
		consumer.Report(protocol.StandbyStatus{Flush: consumer.Reached()}, protocol.Horizon{})
		s.relay.Await("has trimmed it", func(s admin.Status) bool { return s.Feeds[0].StartLSN >= lost })
		s.relay.Crash()
		end := s.unseen(func(end protocol.LSN) {
			s.publisher.Restore(older)
			s.publisher.WritePast(end)
		})
		s.expectStopped(s.relay, end, cause)
	})
	t.Run("the feed was idle", func(t *testing.T) {
		s := newRestoredScene(t, withoutWAL)
		older := s.publisher.ColdCopy()
		s.publisher.Exec("SELECT pg_switch_wal()")
		s.relay.AwaitFed(s.publisher.Flushed())
		end := s.unseen(func(end protocol.LSN) {
			s.publisher.Restore(older)
			s.publisher.Insert(1)
			s.publisher.Exec("SELECT pg_switch_wal()")
			s.publisher.WritePast(end)
		})
		s.expectStopped(s.relay, end, cause)
	})
	t.Run("the tail was lost, and a new feed covers the old", func(t *testing.T) {
		s := newRestoredScene(t, withoutWAL)
		lower := s.startRelay(s.relay, "--name", "lower", withoutWAL)
		takenOver(s.World, s.publisher, lower, "below")
		kept := s.publisher.Insert(1)
		s.publisher.WritePast(kept)
		s.relay.AwaitFed(s.publisher.Insert(2))
		end := s.unseen(func(end protocol.LSN) {
			s.publisher.LoseWAL(kept)
			s.publisher.Exec("SELECT pg_copy_logical_replication_slot('walrelay_f1', 'anew')")
			s.publisher.WritePast(end)
		})
		s.expectStopped(s.relay, end, cause)
		s.expectStopped(lower, end, cause)
		s.ConnectLogical(lower).StartChanges("anew", 0).ReadTo(s.publisher.Insert(4))
		lower.AwaitSlot("anew", "taken over", owned)

		// Feeds are merged in the pass that ends a takeover, so one pass is over when a later takeover is.
		takenOver(s.World, s.publisher, s.relay, "later")
		takenOver(s.World, s.publisher, lower, "later_below")
		for slot, relay := range map[protocol.SlotName]*harness.Relay{"s": s.relay, "below": lower} {
			if feed := relay.AwaitSlot(slot, "exists", owned).Feed; !strings.HasSuffix(string(feed), "_f1") {
				t.Fatalf("the slot %s has moved to %s, which has the other history", slot, feed)
			}
			s.expectDrained(relay, string(slot), 3, cause)
		}
	})
	t.Run("the slot has outlived the WAL", func(t *testing.T) {
		s := newRestoredScene(t, withoutWAL)
		older := s.publisher.ColdCopy()
		s.relay.AwaitFed(s.publisher.Insert(200))
		end := s.unseen(func(end protocol.LSN) {
			s.publisher.Await(harness.SlotQuery("walrelay_f1", "active"), "f")
			s.publisher.Exec(fmt.Sprintf("SELECT pg_replication_slot_advance('walrelay_f1', '%s'); CHECKPOINT", end))
			s.publisher.Kill()
			s.ReplaceDir(filepath.Join(older, "pg_replslot"), filepath.Join(s.publisher.Dir, "pg_replslot"))
			s.publisher.Restore(older)
		})
		s.expectStopped(s.relay, end, "has lost WAL")
		s.relay.Stop()
		s.publisher.WritePast(end)
		s.relay.Start()
		s.relay.AwaitState("reachable")
		s.expectDrained(s.relay, "s", 200, "has lost WAL")
		equal(t, "a change of key",
			s.ConnectLogical(s.relay).Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'q')"),
			"ERROR 55000; ready")
	})
}

// TestASlotThatWentBackInACrashStopsNoFeed has each kind of item be the last before a crash, and so be sent again.
func TestASlotThatWentBackInACrashStopsNoFeed(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.NewRelay(publisher, withoutWAL)
	relay.Start()
	const messages = "messages 'true'"
	takenOver(w, publisher, relay, "s", messages)
	for _, last := range []string{
		"INSERT INTO t (v) VALUES ('small')",
		"INSERT INTO t (v) SELECT md5(i::text) FROM generate_series(1, 5000) i",
		"SELECT pg_logical_emit_message(false, 'large', repeat('x', 2000000)), pg_logical_emit_message(false, 'small', 'x')",
	} {
		publisher.Exec(last)
		publisher.Exec("SELECT pg_switch_wal()")
		relay.AwaitFed(publisher.Flushed())
		publisher.Kill()
		publisher.Start()
		relay.AwaitFed(publisher.Insert(1))
	}
	kinds := w.ConnectLogical(relay).StartChanges("s", 0, messages).ReadTo(publisher.Flushed()).Kinds()
	equal(t, "rows", strings.Count(kinds, "I"), 5004)
	equal(t, "messages", strings.Count(kinds, "M"), 2)
	lacks(t, relay.Log(), "same timeline")
}

func TestFeedsGoOnBesidePausedWAL(t *testing.T) {
	s := newRestoredScene(t, "--spool-max-size", "64MB")
	s.relay.Run("slot", "create", "laggard")
	takeFreeSlots(s.publisher)
	s.publisher.WriteNoise(72)
	s.relay.AwaitState("paused")

	// The feeds follow a promotion.
	s.publisher.Stop()
	s.publisher.WriteFile("standby.signal", nil)
	s.unseen(func(protocol.LSN) {
		s.publisher.Start()
		s.publisher.Promote()
	})
	s.relay.AwaitFed(s.publisher.Insert(1))
	equal(t, "the state", s.relay.Status().Upstream.State, "paused")

	// A fork past the end of the spool's WAL shows only in the feed.
	older := s.publisher.ColdCopy()
	s.relay.AwaitFed(s.publisher.Insert(2))
	end := s.unseen(func(end protocol.LSN) {
		s.publisher.Restore(older)
		s.publisher.WritePast(end)
	})
	s.expectStopped(s.relay, end, "differ from the feed's")

	// Nor does a pause hide that the WAL is gone.
	s.publisher.Configure("max_slot_wal_keep_size = 0")
	s.publisher.RemoveWAL()
	contains(t, s.relay.AwaitState("halted").Upstream.Problem.Message, "gap in WAL")
}

func TestStandbysLearnThatTheRelaysSlotWasInvalidated(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	link := w.Link(primary)
	relay := w.Relay(link)
	lower := w.Relay(relay, "--name", "lower")
	standby := w.Standby(lower, "standby")
	relay.AwaitDurable(primary.Insert(10))
	spooled := primary.Exec(harness.Digest)

	mend := link.Cut()
	primary.Await(relaySlot("active"), "f")
	primary.Configure("max_slot_wal_keep_size = 0")
	primary.WriteSegments(2)
	primary.RemoveWAL()
	primary.Await(relaySlot("wal_status"), "lost")
	mend()

	end := relay.AwaitState("halted").Spool.EndLSN
	equal(t, "wal_status", outcome(w.Login(relay), harness.SlotQuery("lower", "wal_status")), "lost")
	contains(t, relay.Run("status"), "lower: it is lost once its consumer has drained the spool")
	stream := w.Connect(relay).Start("%s", end-100)
	equal(t, "the end of a stream", stream.Read(), "ERROR 58P01; ready")
	equal(t, "what came first", len(stream.WAL), 100)
	standby.AwaitLog(fmt.Sprintf("the relay cannot get the WAL after %s: gap in WAL", end))
	standby.Await(harness.Digest, spooled)
	equal(t, "wal_status further down", outcome(w.Login(lower), harness.SlotQuery("standby", "wal_status")), "lost")
}
