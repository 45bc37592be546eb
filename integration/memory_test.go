package integration

import (
	"bytes"
	"fmt"
	"slices"
	"testing"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/walrelay/walrelay/integration/internal/harness"
	"github.com/walrelay/walrelay/protocol"
)

// The smallest budget has 4 turns, and room to park what about 40 streams have read.
func TestConsumersThatStopReadingHoldNobodyUpAndLoseNothing(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher("wal_keep_size = 64MB")
	relay := w.Relay(publisher, "--max-memory", "128MB")
	takenOver(w, publisher, relay, "live", "messages 'true'")
	logicalSlot(publisher, "direct")
	from := publisher.Flushed()
	publisher.Exec(`INSERT INTO t (v) SELECT string_agg(md5(i::text), '') FROM generate_series(1, 28000) i;
		SELECT pg_logical_emit_message(true, 'long', repeat('in', 100000))`)
	publisher.Exec("SELECT pg_logical_emit_message(false, 'long', repeat('out', 300000))")
	publisher.Exec("INSERT INTO t (v) SELECT repeat(md5(i::text), i) FROM generate_series(1, 300) i")
	end := publisher.Insert(1)
	relay.AwaitFed(end)
	relay.AwaitDurable(end)
	want := w.ConnectLogical(publisher).StartChanges("direct", 0, "messages 'true'").ReadTo(end).Changes
	expectChanges := func(c *harness.Client) {
		t.Helper()
		equal(t, "the messages are those of a direct slot", slices.EqualFunc(c.ReadTo(end).Changes, want,
			func(a, b protocol.XLogData) bool { return a.Start == b.Start && bytes.Equal(a.Data, b.Data) }), true)
		c.Changes = nil
	}

	var stalled []*harness.Client
	session := w.Login(relay)
	for i := range 70 {
		_, err := session.Try(fmt.Sprintf("SELECT pg_copy_logical_replication_slot('live', 's%d')", i))
		w.Must(err)
		stalled = append(stalled, w.ConnectLogical(relay).StartChanges(fmt.Sprint("s", i), 0, "messages 'true'"))
	}

	expectChanges(w.ConnectLogical(relay).StartChanges("live", 0, "messages 'true'"))
	equal(t, "WAL in small messages", bytes.Equal(walOf(w, relay, from, end), walOf(w, publisher, from, end)), true)
	for _, c := range stalled {
		expectChanges(c)
	}
}

func TestWhatWouldNotFitTheMemoryBudgetIsRefused(t *testing.T) {
	w := newWorld(t)
	publisher := w.Publisher()
	relay := w.Relay(publisher, "--max-memory", "128MB", "--auth-timeout", "5min")
	logicalSlot(publisher, "late")
	late := w.ConnectLogical(relay)

	for sessions := 1; ; sessions++ {
		_, answer := knock(w, relay)
		if refusal, is := answer.(*pgproto3.ErrorResponse); is {
			equal(t, "the refusal", refusal.Code, "53300")
			contains(t, refusal.Detail, fmt.Sprintf("max_memory of 128MB leaves room for %d sessions", sessions))
			break
		}
	}

	equal(t, "the tunnelled stream", late.StartChanges("late", 0).ReadTo(publisher.Insert(1)).Kinds(), "BRIC")
	contains(t, relay.Log(), "max_memory of 128MB has no room for 1 feeds")
}
