package integration

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// logicalSlot creates a slot on a publisher.
func logicalSlot(publisher *harness.Server, name string) {
	publisher.Exec(fmt.Sprintf("SELECT pg_create_logical_replication_slot('%s', 'pgoutput')", name))
}

// takenOver creates a slot, has the relay take it over, and leaves it inactive.
func takenOver(w *harness.World, publisher *harness.Server, relay *harness.Relay, name string, options ...string) {
	logicalSlot(publisher, name)
	w.ConnectLogical(relay).StartChanges(name, 0, options...).Close()
	relay.AwaitSlot(protocol.SlotName(name), "taken over and inactive", func(s admin.Slot) bool {
		return owned(s) && !s.Active
	})
}

func moveSubscription(subscriber *harness.Server, name string, to harness.Endpoint) {
	subscriber.Exec(fmt.Sprintf("ALTER SUBSCRIPTION %s CONNECTION '%s'", name, harness.DatabaseConninfo(to)))
}

func TestLaggingSubscriptionMovesBehindTheRelayAndBack(t *testing.T) {
	for _, mode := range []string{"spool", "downstream"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			lagging := w.Subscriber(publisher, "lagging")
			lagging.Disable("lagging")
			publisher.Insert(5000)
			relay := w.Relay(publisher, "--upstream-ack", mode)
			live := w.Subscriber(relay, "live")
			stop := keepWriting(w, publisher, "t")

			moveSubscription(lagging, "lagging", relay)
			lagging.Exec("ALTER SUBSCRIPTION lagging ENABLE")

			// Its feed begins earlier than the other, and the two merge.
			relay.AwaitSlot("lagging", "taken over", owned)
			contains(t, relay.Log(), "walrelay_f2")
			publisher.Await(logicalSlots, string(relay.AwaitFeeds(1)[0].Name))

			contains(t, relay.Run("slot", "release", "lagging"), "released slot lagging")
			relay.AwaitSlot("lagging", "tunnelled", func(s admin.Slot) bool { return s.State == admin.Tunnelled && s.Active })
			relay.Kill()
			relay.Start()
			relay.AwaitSlot("lagging", "still tunnelled", func(s admin.Slot) bool {
				return s.State == admin.Tunnelled && s.Active
			})
			moveSubscription(lagging, "lagging", publisher)
			relay.Await("it has left", func(s admin.Status) bool { return len(s.Slots) == 1 })
			stop()
			lagging.AwaitEqual(publisher)
			live.AwaitEqual(publisher)
			lacks(t, lagging.Log()+live.Log(), "duplicate key")
		})
	}
}

func TestLogicalReleaseWaitsAndResumesExactly(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, noMargin)
	takenOver(w, publisher, relay, "s")
	publisher.Await(feedConfirmed(">=", publisher.Insert(1)), "t")

	slot, err := adminclient.New(relay.Dir).ReleaseSlot(t.Context(), "s")
	w.Must(err)
	contains(t, slot.Note, "waiting for the consumer to pass")
	// A consumer that moves too early finds no slot, instead of one that is past its backlog.
	equal(t, "the upstream meanwhile",
		w.ConnectLogical(publisher).Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'p')"),
		"ERROR 42704; ready")
	relay.Kill()
	relay.Start()
	confirmed, end := publisher.Insert(2), publisher.Insert(3)
	c := w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(end)
	c.Write(protocol.StandbyStatus{Flush: confirmed}.Append(nil, time.Now()))

	equal(t, "the stream", c.Read(), "complete COPY 0; closed")
	relay.Run("slot", "release", "s")
	c = w.ConnectLogical(publisher).StartChanges("s", 0).ReadTo(end)
	equal(t, "what the upstream's slot has", kindsSent(c), "BRIIIC")
	publisher.Await(logicalSlots, "s")
}

func TestPublicationsChangeWhileASubscriberLags(t *testing.T) {
	for _, mode := range []string{"spool", "downstream"} {
		t.Run(mode, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			relay, subscriber := w.Relay(publisher, "--upstream-ack", mode), w.Primary()
			both("CREATE TABLE u (id serial PRIMARY KEY, v text); CREATE TABLE x (LIKE u INCLUDING ALL)", publisher, subscriber)
			subscriber.Subscribe(relay, "s", "p")
			relay.AwaitSlot("s", "taken over", owned)
			stop := keepWriting(w, publisher, "t", "u", "x")
			// whileLagging makes the change with the subscriber behind, and a publication that is newer than that.
			whileLagging := func(onPublisher, change string) {
				subscriber.Disable("s")
				publisher.Insert(100)
				publisher.Exec(onPublisher)
				subscriber.Exec("ALTER SUBSCRIPTION s " + change + " WITH (refresh = false)")
				subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
				subscriber.Exec("ALTER SUBSCRIPTION s REFRESH PUBLICATION")
				subscriber.AwaitCopied()
			}

			whileLagging("CREATE PUBLICATION pu FOR TABLE u", "ADD PUBLICATION pu")
			whileLagging("CREATE PUBLICATION px FOR TABLE t, x", "SET PUBLICATION px, pu")
			stop()
			subscriber.AwaitSame(publisher, "t", "u", "x")

			// Changes to a table that it no longer has are in the spool already.
			subscriber.Disable("s")
			const unwanted = "INSERT INTO u (v) VALUES ('unwanted'); TRUNCATE u, x; COMMIT; SELECT pg_current_wal_flush_lsn()"
			relay.AwaitFed(publisher.LSN(unwanted))
			subscriber.Exec("ALTER SUBSCRIPTION s DROP PUBLICATION pu WITH (refresh = false)")
			subscriber.Exec("DROP TABLE u CASCADE; ALTER SUBSCRIPTION s ENABLE")
			publisher.Insert(10)
			subscriber.AwaitSame(publisher, "t", "x")

			feed := relay.AwaitFeeds(1)[0]
			equal(t, "publications", fmt.Sprint(feed.Publications), "[px]")
			publisher.Await(logicalSlots, string(feed.Name))
			lacks(t, subscriber.Log(), "ERROR")
			lacks(t, relay.Log(), "the upstream warns")
		})
	}
}

func TestMistypedPublicationLosesNothing(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "s")
	relay.AwaitSlot("s", "taken over", owned)
	subscriber.Disable("s")
	relay.AwaitFed(publisher.Insert(100))

	subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION typo WITH (refresh = false); ALTER SUBSCRIPTION s ENABLE")
	subscriber.AwaitLog(`publication "typo" does not exist`)
	subscriber.Exec("ALTER SUBSCRIPTION s SET PUBLICATION p WITH (refresh = false)")

	subscriber.AwaitEqual(publisher)
}

func TestFeedFailsOnAPromotedServerThatLacksItsSlot(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("wal_keep_size = 1GB")
	publisher.Exec("CREATE PUBLICATION q FOR TABLE t")
	link, heir := w.Link(publisher), w.Standby(publisher, "")
	relay := w.NewRelay(link, "--upstream-physical", "false")
	relay.Start()
	takenOver(w, publisher, relay, "s")
	publisher.Insert(2)
	heir.AwaitEqual(publisher)
	heir.Detach()
	relay.AwaitFed(publisher.Insert(1))
	heir.Promote()
	heir.Insert(1000)

	link.Switch(heir)

	relay.Await("the feed has failed", func(s admin.Status) bool { return s.Feeds[0].State == "failed" })
	c := w.ConnectLogical(relay).StartChanges("s", 0)
	equal(t, "the stream", c.Read()+" "+c.Kinds(), "ERROR 55000; ready BRIIC")
	contains(t, c.Error.Message, "does not exist")
	equal(t, "another key", c.Run("START_REPLICATION SLOT s LOGICAL 0/0 (proto_version '1', publication_names 'q')"),
		"ERROR 55000; ready")
	contains(t, relay.Try("slot", "release", "s").Stderr, "does not exist")
	heir.Expect(slotNames, "")
}

func TestFeedErrorComesAfterTheSpoolAndSparesOthers(t *testing.T) {
	cases := map[string]struct {
		breakFeed func(*harness.Server, *harness.Relay)
		code      protocol.SQLState
	}{
		"gap in the feed": {func(publisher *harness.Server, relay *harness.Relay) {
			relay.Stop()
			publisher.Await(harness.SlotQuery("walrelay_f1", "active"), "f")
			publisher.Exec("SELECT pg_drop_replication_slot('walrelay_f1')")
			publisher.Insert(1000)
			logicalSlot(publisher, "walrelay_f1")
			relay.Start()
		}, protocol.ObjectNotInPrerequisiteState},
		`"walrelay_f1" does not exist`: {func(publisher *harness.Server, relay *harness.Relay) {
			relay.Stop()
			publisher.Await(harness.SlotQuery("walrelay_f1", "active"), "f")
			publisher.Exec("SELECT pg_drop_replication_slot('walrelay_f1')")
			relay.Start()
		}, protocol.ObjectNotInPrerequisiteState},
		`slot "walrelay_f1"`: {func(publisher *harness.Server, relay *harness.Relay) {
			relay.Stop()
			publisher.Await("SELECT count(*) FROM pg_replication_slots WHERE active", "0")
			publisher.Configure("max_slot_wal_keep_size = 0", "wal_keep_size = 0")
			publisher.RemoveWAL()
			publisher.Await(harness.SlotQuery("walrelay_f1", "wal_status"), "lost")
			publisher.Configure("max_slot_wal_keep_size = -1")
			relay.Start()
		}, protocol.ObjectNotInPrerequisiteState},
		`publication "p" does not exist`: {func(publisher *harness.Server, _ *harness.Relay) {
			publisher.Exec("DROP PUBLICATION p")
		}, protocol.UndefinedObject},
	}
	for cause, c := range cases {
		t.Run(cause, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.Publisher()
			publisher.Exec("CREATE PUBLICATION q FOR TABLE t")
			relay := w.Relay(publisher)
			takenOver(w, publisher, relay, "s")
			relay.AwaitFed(publisher.Insert(2))

			c.breakFeed(publisher, relay)
			logicalSlot(publisher, "other")
			end := publisher.Insert(1)

			if site.Version >= 18 && c.code == protocol.UndefinedObject {
				relay.Await("a warning", func(s admin.Status) bool {
					return strings.Contains(s.Feeds[0].Warning, `publication "p"`)
				})
				return
			}
			stream := w.ConnectLogical(relay).StartChanges("s", 0)
			equal(t, "the stream", stream.Read(), fmt.Sprintf("ERROR %s; ready", c.code))
			contains(t, stream.Error.Message, cause)
			equal(t, "what came first", strings.ReplaceAll(stream.Kinds(), "CB", ""), "BRIIC")
			contains(t, relay.Run("status"), "s: its feed has failed", cause)
			equal(t, "lost", outcome(w.Login(relay), harness.SlotQuery("s", "wal_status")) == "lost",
				c.code != protocol.UndefinedObject)
			const q = "SLOT %s LOGICAL 0/0 (proto_version '1', publication_names 'q')"
			contains(t, w.ConnectLogical(relay).Start(q, "other").ReadTo(end).Kinds(), "BRIC")

			// A good publication cures only a missing one. It must not hide a gap.
			got := stream.Run("START_REPLICATION "+q, "s")
			if c.code == protocol.UndefinedObject {
				equal(t, "rows under another publication", strings.Count(stream.ReadTo(end).Kinds(), "I"), 5)
			} else {
				contains(t, got, "ERROR")
			}
		})
	}
}

func TestTunnelledSlotsWorkAsTheyDoDirectly(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_prepared_transactions = 2")
	relay := w.Relay(publisher)
	const pgoutput = "(proto_version '1', publication_names 'p')"
	for _, c := range []struct{ create, options string }{
		{"LOGICAL test_decoding", `("stream-changes" '1')`},
		{"TEMPORARY LOGICAL pgoutput", pgoutput},
		{"LOGICAL test_decoding TWO_PHASE", `("include-xids" '1')`},
	} {
		if site.Version < 15 && strings.Contains(c.create, "TWO_PHASE") {
			continue
		}
		clients := map[string]*harness.Client{"direct": w.ConnectLogical(publisher), "relayed": w.ConnectLogical(relay)}
		for name, client := range clients {
			contains(t, client.Run("CREATE_REPLICATION_SLOT %s %s", name, c.create), "complete CREATE_REPLICATION_SLOT")
		}
		publisher.Exec("BEGIN; INSERT INTO t (v) VALUES ('x'); PREPARE TRANSACTION 'x'")
		publisher.Exec("COMMIT PREPARED 'x'")
		end := publisher.Flushed()
		for name, client := range clients {
			client.Start("SLOT %s LOGICAL 0/0 %s", name, c.options).ReadTo(end)
		}

		got, want := clients["relayed"].Changes, clients["direct"].Changes
		if len(want) < 3 || !slices.EqualFunc(got, want, sameMessage) {
			t.Errorf("%s: got %q, want %q", c.create, clients["relayed"].Kinds(), clients["direct"].Kinds())
		}
		status := relay.Status()
		equal(t, c.create, fmt.Sprint(len(status.Feeds), status.Slots[0].State, status.Slots[0].Active), "0tunnelledtrue")
		for name, client := range clients {
			client.Send(&pgproto3.CopyDone{})
			equal(t, "the end", client.Read(), "copy done; complete COPY 0; complete START_REPLICATION; ready")
			equal(t, "the drop", client.Run("DROP_REPLICATION_SLOT %s", name), "complete DROP_REPLICATION_SLOT; ready")
		}
		equal(t, "slots", len(relay.Status().Slots), 0)
	}
}

func TestSlotIsTunnelledIfThePrimaryHasNoneFree(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("max_replication_slots = 2")
	relay := w.Relay(publisher)
	subscriber := w.Subscriber(relay, "s", "copy_data = false")
	publisher.Insert(10)
	subscriber.AwaitEqual(publisher)
	equal(t, "state", relay.Status().Slots[0].State, admin.Tunnelled)
	equal(t, "feeds", len(relay.Status().Feeds), 0)
}

func TestFeedsAreTrimmedAndEndAfterRetain(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, "--spool-retain", "1s")
	takenOver(w, publisher, relay, "s")
	middle := publisher.Insert(5000)
	end := publisher.Insert(3)
	c := w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(end)
	c.Report(protocol.StandbyStatus{Flush: middle}, protocol.Horizon{})
	c.Close()

	relay.Await("trimmed", func(s admin.Status) bool { return s.Feeds[0].StartLSN > middle-1000 && !s.Slots[0].Active })
	relay.Kill()
	relay.Start()
	c = w.ConnectLogical(relay).StartChanges("s", 0).ReadTo(end)
	equal(t, "what is left", c.Kinds(), "BRIIIC")
	contains(t, relay.Try("feed", "drop", "walrelay_f1").Stderr, `needed by replication slot "s"`)

	c.Close()
	w.ConnectLogical(relay).Run("DROP_REPLICATION_SLOT s WAIT")
	relay.AwaitFeeds(0)
	publisher.Expect(logicalSlots, "")
}

func TestFullSpoolParksOrEvictsAFeed(t *testing.T) {
	for _, whenFull := range []string{"wait", "evict"} {
		t.Run(whenFull, func(t *testing.T) {
			w := newWorld(t)
			publisher := w.PrimaryWithSegments(16, "wal_level = logical")
			publisher.Exec("CREATE PUBLICATION p")
			relay := w.NewRelay(publisher, "--upstream-physical", "false", "--spool-max-size", "64MB",
				"--spool-when-full", whenFull)
			relay.Start()
			takenOver(w, publisher, relay, "s", "messages 'true'")

			publisher.WriteNoise(96)

			if whenFull == "evict" {
				relay.AwaitSlot("s", "invalidated", func(s admin.Slot) bool { return s.State == admin.Invalidated })
				publisher.Await(logicalSlots, "")
				return
			}
			relay.Await("parked", func(s admin.Status) bool { return s.Feeds[0].State == "parked" })
			c := drain(w.ConnectLogical(relay).StartChanges("s", 0, "messages 'true'"), publisher.Insert(1))
			equal(t, "messages", strings.Count(c.Kinds(), "M"), 96)
		})
	}
}
