package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const transactions, rowsEach = 30_000, 10

// writeChanges commits rows of about 100 bytes, and returns the end of the WAL.
func writeChanges(primary *harness.Server, transactions, rowsEach int) protocol.LSN {
	primary.Exec(fmt.Sprintf(`DO $$ BEGIN FOR n IN 1..%d LOOP
		INSERT INTO t (v) SELECT repeat(md5(n::text || i), 3) FROM generate_series(1, %d) i; COMMIT; END LOOP; END $$`,
		transactions, rowsEach))
	return primary.Insert(1)
}

// recvLogical runs a pg_recvlogical for each slot, all at once, until they have the changes before end.
func recvLogical(
	b *testing.B, w *harness.World, source harness.Endpoint, file string, end protocol.LSN, slots ...string,
) {
	var running []*harness.Process
	for _, slot := range slots {
		running = append(running, spawnRecvLogical(w, source, file, end, slot, "p"))
	}
	awaitSuccess(b, running...)
}

func spawnRecvLogical(
	w *harness.World, source harness.Endpoint, file string, end protocol.LSN, slot, publication string,
) *harness.Process {
	return w.Spawn("pg_recvlogical", "--dbname", harness.DatabaseConninfo(source), "--slot", slot, "--start", "--no-loop",
		"--option", "proto_version=1", "--option", "publication_names="+publication, "--endpos", end.String(), "--file", file)
}

func awaitSuccess(b *testing.B, running ...*harness.Process) {
	for _, p := range running {
		if p.Wait() != 0 {
			b.Fatal(p.Log())
		}
	}
}

// feedSlot creates a logical slot through the relay, and waits until the relay has taken it over for a publication.
func feedSlot(w *harness.World, relay *harness.Relay, name, publication string) {
	c := w.ConnectLogical(relay)
	c.Run("CREATE_REPLICATION_SLOT %s LOGICAL pgoutput NOEXPORT_SNAPSHOT", name)
	c.Start("SLOT %s LOGICAL 0/0 (proto_version '1', publication_names '%s')", name, publication).Close()
	relay.AwaitSlot(protocol.SlotName(name), "taken over", func(s admin.Slot) bool {
		return s.State == admin.Owned && !s.Active
	})
}

// stopCaughtUp stops a relay once no feed's walsender would have to read the last round's WAL again. The feeds'
// upstream slots wait for the relay's slots, so it moves those as consumers that keep up would.
func stopCaughtUp(w *harness.World, primary *harness.Server, relay *harness.Relay) {
	present, session := primary.Insert(1), w.Login(relay)
	w.Until("the feeds' slots have moved", func() bool {
		primary.Exec("CHECKPOINT")
		end := primary.Insert(1)
		relay.AwaitFed(end)
		for _, slot := range relay.Status().Slots {
			_, err := session.Try(fmt.Sprintf("SELECT pg_replication_slot_advance('%s', '%s')", slot.Name, end))
			w.Must(err)
		}
		return primary.LSN("SELECT min(restart_lsn) FROM pg_replication_slots WHERE slot_name LIKE 'walrelay_f%'") >= present
	})
	relay.Stop()
}

// fedTo returns a condition that holds once a relay has feeds and all of them reach end.
func fedTo(end protocol.LSN) func(admin.Status) bool {
	return func(s admin.Status) bool {
		for _, feed := range s.Feeds {
			if feed.EndLSN < end {
				return false
			}
		}
		return len(s.Feeds) > 0
	}
}

// BenchmarkLogical compares logical slots in the relay with slots on the primary. All consumers of a round
// read the same new backlog.
func BenchmarkLogical(b *testing.B) {
	w := newWorld(b)
	primary := w.PrimaryWithSegments(16, "wal_level = logical", "shared_buffers = 128MB", "log_replication_commands = off")
	primary.Exec("CREATE PUBLICATION p FOR TABLE t")
	relay := w.Relay(primary)
	var relayed, direct []string
	for i := range 10 {
		relayed, direct = append(relayed, fmt.Sprint("relayed", i)), append(direct, fmt.Sprint("direct", i))
		w.Run("pg_recvlogical", "--dbname", harness.DatabaseConninfo(relay), "--slot", relayed[i],
			"--create-slot", "--plugin", "pgoutput")
		recvLogical(b, w, relay, os.DevNull, primary.Insert(1), relayed[i])
	}
	relay.AwaitFeeds(1)
	cpu := newRow(peers, "The primary's CPU for 8 logical consumers", "8 direct slots", "s", aim{})
	out := newRow(peers, "Rows to pg_recvlogical from a backlog", "a direct slot", "k/s", atLeast(3))
	in := newRow(peers, "Rows from the primary into a feed", "pg_recvlogical to a file", "k/s", atLeast(1.5))
	rate := func(run func()) float64 { return transactions * rowsEach / 1000 / timed(run) }
	for round := range rounds {
		stopCaughtUp(w, primary, relay)
		primary.Exec("TRUNCATE t; " +
			"SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name LIKE 'direct%'")
		for _, slot := range direct {
			primary.Exec(fmt.Sprintf("SELECT FROM pg_create_logical_replication_slot('%s', 'pgoutput')", slot))
		}
		end := writeChanges(primary, transactions, rowsEach)
		primary.Exec("CHECKPOINT")
		inTurns(round, func() {
			before := primary.CPU()
			in.addOurs(rate(func() { relay.Launch(); relay.AwaitPromptly("the feed", fedTo(end)) }))
			recvLogical(b, w, relay, os.DevNull, end, relayed[:8]...)
			cpu.addOurs((primary.CPU() - before).Seconds())
			out.addOurs(rate(func() { recvLogical(b, w, relay, os.DevNull, end, relayed[8]) }))
		}, func() {
			before := primary.CPU()
			recvLogical(b, w, primary, os.DevNull, end, direct[:8]...)
			cpu.addTheirs((primary.CPU() - before).Seconds())
			out.addTheirs(rate(func() { recvLogical(b, w, primary, os.DevNull, end, direct[8]) }))
			in.addTheirs(rate(func() { recvLogical(b, w, primary, filepath.Join(w.Dir(), "changes"), end, direct[9]) }))
		})
	}
}
