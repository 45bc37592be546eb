package integration

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

func TestPromotingAStandbyThatIsBehindTheSpool(t *testing.T) {
	w := newWorld(t)
	h, heir := clonedPair(w)
	relay := h.relay
	lower := w.Relay(relay, "--name", "lower")
	away := w.Subscriber(relay, "away", quickFlush)
	below := w.Subscriber(lower, "below", quickFlush)
	standby := w.Standby(relay, "standby")
	h.insert(1)
	heir.Await(rowIDs, "1")
	for name, s := range map[string]*harness.Server{"away": away, "below": below} {
		s.Await(rowIDs, "1")
		s.Disable(name)
	}
	heir.Detach()
	ghost := h.insert(2)[0]
	relay.Run("queue", "skip", "away", "--xid", h.insert(3)[0])
	lower.AwaitFed(h.publisher.Flushed())
	h.subscriber.Await(rowIDs, "1,2,3")
	standby.Await(rowIDs, "1,2,3")
	relay.AwaitSlot("standby", "has reported", func(s admin.Slot) bool { return s.LagBytes == 0 })
	h.publisher.Kill()
	contains(t, relay.Try("failover", "ready").Stdout, "refuses the consumers that have some: lower_f1, s")
	heir.Promote()
	heir.Exec("INSERT INTO t VALUES (4); INSERT INTO t SELECT generate_series(100, 200)")

	refused := relay.AwaitSlot("s", "is refused", func(s admin.Slot) bool { return s.State == admin.Forked })
	h.subscriber.AwaitLog(`the consumer of replication slot "s" has transactions that the new primary lacks`)
	named := relay.AwaitSlot("standby", "is named", func(s admin.Slot) bool { return s.Note != "" })
	contains(t, named.Note, "past the fork")
	relay.Crash()
	for name, s := range map[string]*harness.Server{"away": away, "below": below} {
		s.Exec("ALTER SUBSCRIPTION " + name + " ENABLE")
		s.AwaitEqual(heir)
	}
	relay.Crash() // It may have lost the last positions, and the subscribers' own count.
	heir.Exec("INSERT INTO t VALUES (5)")
	away.AwaitEqual(heir)
	contains(t, relay.Refused("slot", "release", "s"), "the new primary lacks")
	equal(t, "skips of lost transactions", xidsOf(relay.Queue("away", "--applied", "--skipped")), "")

	// The lost transactions can be read and undone on the subscriber, which then carries on.
	aside := relay.Status().Feeds[1]
	equal(t, "state", aside.State, "set_aside")
	equal(t, "lost transactions", len(relay.Queue(string(aside.Name))), 2)
	contains(t, relay.Run("queue", "show", string(aside.Name), "--xid", ghost, "--sql"), "VALUES ('2', NULL)")
	contains(t, relay.Refused("slot", "pause", string(aside.Name)), "can only be read")
	h.subscriber.Disable("s")
	h.subscriber.Expect(rowIDs, "1,2,3")
	h.subscriber.Exec("DELETE FROM t WHERE id > 1")
	relay.AwaitSlot("s", "is inactive", inactive)
	_, sql, _ := strings.Cut(relay.Run("slot", "rewind", "s", "--to", refused.FlushLSN.String()), "database:")
	h.subscriber.Exec(sql)
	h.subscriber.Exec("ALTER SUBSCRIPTION s ENABLE")
	h.subscriber.AwaitEqual(heir)
	relay.Run("feed", "drop", string(aside.Name))
	relay.AwaitFeeds(1)
}

// TestAnIdlePositionPastTheForkLosesNothing has a client come back with the highest position that it has seen.
func TestAnIdlePositionPastTheForkLosesNothing(t *testing.T) {
	w := newWorld(t)
	h, heir := clonedPair(w, "--upstream-physical", "false")
	h.subscriber.Disable("s")
	h.relay.AwaitSlot("s", "is inactive", inactive)
	heir.Detach()
	h.publisher.Exec("CREATE TABLE unpublished AS SELECT generate_series(1, 20000)")
	client := w.ConnectLogical(h.relay, likeASubscriber(h.relay)).StartChanges("s", 0).ReadTo(h.publisher.Flushed())
	seen := client.Reached()
	client.Report(protocol.StandbyStatus{Flush: seen}, protocol.Horizon{})
	h.publisher.Kill()
	heir.Promote()
	equal(t, "the end of its stream", client.Read(), "complete COPY 0; closed")
	// What was sent may not have arrived, so the client gets everything again until the feed has passed its position.
	for _, want := range []string{"BRIC", "BRICBIC"} {
		end := heir.Insert(1)
		h.relay.Await("follows", func(s admin.Status) bool {
			return s.Feeds[0].EndLSN >= end && s.Feeds[0].EndLSN < seen && !s.Slots[0].Active
		})
		client = w.ConnectLogical(h.relay, likeASubscriber(h.relay)).StartChanges("s", seen).ReadTo(end)
		client.Report(protocol.StandbyStatus{Flush: seen}, protocol.Horizon{})
		equal(t, "changes", client.Kinds(), want)
		client.Close()
	}
	h.relay.AwaitFeeds(1)
}

// TestOnlyARelayIsTakenForOne has a client with a feed's name confirm a transaction that a promotion loses.
func TestOnlyARelayIsTakenForOne(t *testing.T) {
	w := newWorld(t)
	h, heir := clonedPair(w)
	h.relay.Run("slot", "create", "orders_f1", "--feed", "walrelay_f1")
	before := h.publisher.Flushed()
	heir.Await("SELECT pg_last_wal_replay_lsn() >= '"+before.String()+"'", "t")
	heir.Detach()
	connect := func() *harness.Client {
		return w.ConnectLogical(h.relay, likeASubscriber(h.relay), "application_name=orders_f1")
	}
	h.insert(1)
	client := connect().StartChanges("orders_f1", 0).ReadTo(h.publisher.Flushed())
	client.Report(protocol.StandbyStatus{Flush: client.Reached()}, protocol.Horizon{})
	client.Close()
	h.publisher.Kill()
	heir.Promote()
	h.relay.AwaitSlot("orders_f1", "is refused", func(s admin.Slot) bool { return s.State == admin.Forked })
	end := heir.Insert(1)
	h.relay.Await("follows", func(s admin.Status) bool {
		return s.Feeds[0].EndLSN >= end && s.Feeds[0].State == "streaming"
	})

	equal(t, "its next stream",
		connect().Run("START_REPLICATION SLOT orders_f1 LOGICAL %s (proto_version '1', publication_names 'p')", before),
		"ERROR 55000; ready")
}

func TestNoFeedThatWasSetAsideIsDeletedToMakeRoom(t *testing.T) {
	const limit = 64
	w := newWorld(t)
	h, heir := clonedPair(w, withoutWAL)
	heir.Detach()
	h.insert(1)
	h.relay.Stop()
	h.publisher.Kill()
	heir.Promote()
	store, err := spool.Open(h.relay.Dir, spool.Options{Log: zap.NewNop()})
	w.Must(err)
	for i := range feedback.FeedID(limit) {
		w.Must(store.Catalog().AddFeed(catalog.Feed{
			ID: 2 + i, Phase: feedback.FeedSetAside, History: protocol.History{{ID: 1}},
		}))
	}
	w.Must(store.Close())

	h.relay.Start()

	status := h.relay.Await("its feed waits, or has made room", func(s admin.Status) bool {
		problem := s.Feeds[0].Problem
		return problem != nil && problem.Code == protocol.ConfigurationLimitExceeded || s.Feeds[1].Name != "walrelay_f2"
	})
	equal(t, "the oldest", status.Feeds[1].Name, "walrelay_f2")
	h.relay.Run("feed", "drop", "walrelay_f3")
	h.relay.Await("has followed", func(s admin.Status) bool { return s.Feeds[0].State == "streaming" })
	equal(t, "lost transactions", len(h.relay.Queue(fmt.Sprint("walrelay_f", limit+2))), 1)
}

// likeASubscriber returns the settings with which a client has the key of the relay's first feed.
func likeASubscriber(relay *harness.Relay) string {
	options := ""
	for name, value := range relay.Status().Feeds[0].Settings {
		options += fmt.Sprintf("%s='%s' ", name, value)
	}
	return options
}

func TestAFeedOnAStandbyOutlivesItsPromotion(t *testing.T) {
	if site.Version < 16 {
		t.Skip("this version cannot decode on a standby")
	}
	w := newWorld(t)
	publisher := w.Publisher()
	standby := w.Standby(publisher, "standby", "hot_standby_feedback = on")
	creating := w.ConnectLogical(standby)
	creating.Send(&pgproto3.Query{String: "CREATE_REPLICATION_SLOT s LOGICAL pgoutput"})
	w.Until("the slot is created", func() bool {
		publisher.Exec("SELECT pg_log_standby_snapshot()")
		return standby.Exec(harness.SlotQuery("s", "NOT active")) == "t"
	})
	// Without WAL the relay learns of the promotion only at its next check, so the feed streams on across it.
	relay := w.NewRelay(standby, "--upstream-physical", "false")
	relay.Start()
	subscriber := w.Subscriber(relay, "s", onExistingSlot)
	relay.AwaitSlot("s", "taken over", owned)
	publisher.Insert(1)
	subscriber.Await(rowCount, "1")
	standby.Promote()
	standby.Insert(1)
	subscriber.Await(rowCount, "2")
	relay.Stop()
	relay.Start()
	standby.Insert(1)
	subscriber.AwaitEqual(standby)
	relay.AwaitFeeds(1)
}

// TestAForkIsFinishedAfterACrash starts the relay on what a crash leaves before and after the cut of a feed's log.
func TestAForkIsFinishedAfterACrash(t *testing.T) {
	for name, logIsCut := range map[string]bool{"recorded": false, "cut": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t)
			h, heir := clonedPair(w)
			h.relay.Run("slot", "create", "behind", "--feed", "walrelay_f1")
			heir.Detach()
			h.insert(1)
			lost := h.relay.Queue("behind")[0]
			h.relay.AwaitSlot("s", "has confirmed it", func(s admin.Slot) bool { return s.FlushLSN >= lost.EndLSN })
			h.relay.Stop()
			h.publisher.Kill()
			heir.Promote()
			fork := heir.LSN("SELECT pg_last_wal_replay_lsn()")
			heir.Exec("INSERT INTO t VALUES (2)")

			store, err := spool.Open(h.relay.Dir, spool.Options{Log: zap.NewNop()})
			w.Must(err)
			feeds, err := store.Catalog().Feeds()
			w.Must(err)
			log, err := store.FeedLogs().Open(feeds[0])
			w.Must(err)
			feeds[0].Cut = feedback.Cut{At: fork, End: log.View().End, Lost: lost.CommitLSN}
			w.Must(store.Catalog().PutFeed(feeds[0]))
			if logIsCut {
				w.Must(log.Cut(fork))
			}
			w.Must(errors.Join(log.Close(), store.Close()))

			h.relay.Start()
			h.relay.AwaitSlot("s", "is refused", func(s admin.Slot) bool { return s.State == admin.Forked })
			w.Subscriber(h.relay, "behind", onExistingSlot).Await(rowIDs, "2")
			h.subscriber.Expect(rowIDs, "1")
		})
	}
}
