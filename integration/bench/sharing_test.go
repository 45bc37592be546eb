package bench

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// audience is some consumers, each with a publication of its own on a few of some tables.
type audience struct {
	name                          string
	consumers, tables, tablesEach int
	// cpu, slots and spool are the aims of its rows.
	cpu, slots, spool aim
}

var audiences = []audience{
	{"8 disjoint publications", 8, 8, 1, atMost(0.35), atMost(1.0 / 8), atMost(1.2)},
	{"8 publications of 3 tables in 8", 8, 8, 3, atMost(0.2), atMost(1.0 / 8), atMost(1.2)},
	{name: "64 disjoint publications", consumers: 64, tables: 64, tablesEach: 1},
	{name: "64 publications of 3 tables in 8", consumers: 64, tables: 8, tablesEach: 3},
}

// publish creates the tables t0 and so on, the consumers' publications p0 and so on, and the publication "whole" of
// all those tables.
func (a audience) publish(primary *harness.Server) {
	tables := func(first, count int) string {
		var names []string
		for i := range count {
			names = append(names, fmt.Sprint("t", (first+i)%a.tables))
		}
		return strings.Join(names, ", ")
	}
	var sql strings.Builder
	for i := range a.tables {
		fmt.Fprintf(&sql, "CREATE TABLE t%d (LIKE t INCLUDING ALL);", i)
	}
	for i := range a.consumers {
		fmt.Fprintf(&sql, "CREATE PUBLICATION p%d FOR TABLE %s;", i, tables(i, a.tablesEach))
	}
	primary.Exec(sql.String() + "CREATE PUBLICATION whole FOR TABLE " + tables(0, a.tables))
}

// write commits as much as writeChanges, with each transaction in the next table, and returns the end of the WAL.
func (a audience) write(primary *harness.Server) protocol.LSN {
	primary.Exec(fmt.Sprintf(`DO $$ BEGIN FOR n IN 1..%d LOOP
		EXECUTE format('INSERT INTO t%%s (v) SELECT repeat(md5($1::text || i), 3) FROM generate_series(1, %d) i', n %% %d)
		USING n; COMMIT; END LOOP; END $$`, transactions, rowsEach, a.tables))
	return primary.Insert(1)
}

// join gives a relay the slots relayed0 and so on, and waits until they have left all feeds but one.
func (a audience) join(b *testing.B, w *harness.World, primary *harness.Server, relay *harness.Relay) {
	for i := range a.consumers {
		slot := fmt.Sprint("relayed", i)
		w.Run("pg_recvlogical", "--dbname", harness.DatabaseConninfo(relay), "--slot", slot,
			"--create-slot", "--plugin", "pgoutput")
		// The key has the client's settings, so the client that is measured has to be the first.
		awaitSuccess(b, spawnRecvLogical(w, relay, os.DevNull, primary.Insert(1), slot, fmt.Sprint("p", i)))
		relay.AwaitSlot(protocol.SlotName(slot), "taken over", func(s admin.Slot) bool {
			return s.State == admin.Owned && !s.Active
		})
	}
	session := w.Login(relay)
	w.Until("the slots share a feed", func() bool {
		end, status := primary.Insert(1), relay.Status()
		for _, slot := range status.Slots {
			_, err := session.Try(fmt.Sprintf("SELECT pg_replication_slot_advance('%s', '%s')", slot.Name, end))
			w.Must(err)
		}
		return len(harness.LiveFeeds(status)) == 1
	})
}

// read has each consumer get its changes before end, all at once. Their slots' names begin with prefix.
func (a audience) read(b *testing.B, w *harness.World, source harness.Endpoint, prefix string, end protocol.LSN) {
	var running []*harness.Process
	for i := range a.consumers {
		running = append(running, spawnRecvLogical(w, source, os.DevNull, end, fmt.Sprint(prefix, i), fmt.Sprint("p", i)))
	}
	awaitSuccess(b, running...)
}

// feedGrowth returns a function that says how many MiB a relay's feeds have grown since it was last called, once they
// reach end. That restarts the relay, which moves all data from Pebble's logs into its tables.
func feedGrowth(relay *harness.Relay) func(end protocol.LSN) float64 {
	var size float64
	return func(end protocol.LSN) float64 {
		relay.AwaitFed(end)
		relay.Stop()
		relay.Start()
		before := size
		size = 0
		for _, feed := range relay.AwaitState("streaming").Feeds {
			size += mebibytes(feed.SizeBytes)
		}
		return size - before
	}
}

// BenchmarkSharing compares consumers with publications of their own in the relay and on the primary. All consumers of
// a round read the same new backlog.
func BenchmarkSharing(b *testing.B) {
	for _, a := range audiences {
		b.Run(a.name, a.compare)
	}
}

func (a audience) compare(b *testing.B) {
	w := newWorld(b)
	primary := publisher(w)
	a.publish(primary)
	relay, plain := w.Relay(primary), w.Relay(primary, "--name", "plain")
	a.join(b, w, primary, relay)
	feedSlot(w, plain, "whole", "whole")
	ourGrowth, plainGrowth, start := feedGrowth(relay), feedGrowth(plain), primary.Insert(1)
	ourGrowth(start)
	plainGrowth(start)
	plain.Stop()
	countSlots := func(prefix string) float64 {
		n, err := strconv.Atoi(primary.Exec(
			"SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical' AND slot_name ^@ '" + prefix + "'"))
		w.Must(err)
		return float64(n)
	}

	direct := fmt.Sprint(a.consumers, " direct slots")
	cpu := newRow(peers, "The primary's CPU for "+a.name, direct, "s", a.cpu)
	slots := newRow(peers, "Its logical slots for "+a.name, direct, "slots", a.slots)
	spool := newRow(peers, "Disk for the changes of "+a.name, "one publication's feed of the same tables", "MiB", a.spool)
	for round := range min(rounds, 3) {
		stopCaughtUp(w, primary, relay)
		primary.Exec("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name ^@ 'direct'")
		for i := range a.consumers {
			primary.Exec(fmt.Sprintf("SELECT FROM pg_create_logical_replication_slot('direct%d', 'pgoutput')", i))
		}
		end := a.write(primary)
		primary.Exec("VACUUM ANALYZE")
		primary.Exec("CHECKPOINT")
		inTurns(round, func() {
			before := primary.CPU()
			relay.Launch()
			relay.AwaitPromptly("the feeds and the WAL", func(s admin.Status) bool {
				return fedTo(end)(s) && s.Spool.EndLSN >= end
			})
			a.read(b, w, relay, "relayed", end)
			cpu.addOurs((primary.CPU() - before).Seconds())
			slots.addOurs(countSlots("walrelay"))
		}, func() {
			before := primary.CPU()
			a.read(b, w, primary, "direct", end)
			cpu.addTheirs((primary.CPU() - before).Seconds())
			slots.addTheirs(countSlots("direct"))
		})
		spool.addOurs(ourGrowth(end))
		plain.Start()
		spool.addTheirs(plainGrowth(end))
		plain.Stop()
	}
}

// BenchmarkSharedLatency compares a live consumer on a feed of nine keys with one on a feed of its own. Each has a
// relay on the same primary, which is frozen during the other's turn.
func BenchmarkSharedLatency(b *testing.B) {
	w, others := newWorld(b), audiences[1]
	primary := w.PrimaryWithSegments(16, append(durable, "wal_level = logical", "max_replication_slots = 30",
		"max_wal_senders = 30")...)
	primary.Exec("CREATE PUBLICATION p FOR TABLE t")
	others.publish(primary)
	shared := w.Relay(primary, "--upstream-timeout", "10min")
	single := w.Relay(primary, "--upstream-timeout", "10min", "--name", "single")
	feedSlot(w, shared, "live", "p")
	feedSlot(w, single, "alone", "p")
	others.join(b, w, primary, shared)
	ours := w.ConnectLogical(shared).StartChanges("live", 0).CommitSink()
	theirs := w.ConnectLogical(single).StartChanges("alone", 0).CommitSink()

	turn := func(sink *harness.Sink, other *harness.Relay) float64 {
		ours.Await(primary.Flushed())
		theirs.Await(primary.Flushed())
		defer other.Freeze()()
		return quantile(latencies(w, primary, sink), 0.5)
	}
	p50 := newRow(peers, "Commit to arrival from a shared feed, p50", "a feed of its own", "ms", atMost(1.05))
	for round := range 2*rounds - 1 {
		inTurns(round, func() { p50.addOurs(turn(ours, single)) }, func() { p50.addTheirs(turn(theirs, shared)) })
		feeds := shared.Status().Feeds
		if len(feeds) != 1 || slices.ContainsFunc(feeds[0].Shares, func(s admin.Share) bool { return s.EndLSN != 0 }) {
			b.Fatalf("a key has left the feed: %s", shared.Run("feed", "list"))
		}
	}
}
