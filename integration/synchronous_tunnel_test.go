package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/integration/internal/harness"
)

func TestTunnelledWALSlotOfALowerRelayMovesWithoutAVote(t *testing.T) {
	w := newWorld(t)
	primary := w.Primary()
	upper, leaf := w.Relay(primary, "--upstream-take-over=false"), w.Relay(primary, "--name", "leaf")
	leaf.Follow(upper)
	leaf.AwaitDurable(primary.Insert(1))
	waitFor(primary, "*")
	primary.Await("SELECT count(flush_lsn) FROM pg_stat_replication", "0")
	await, waitsAt := beginCommit(w, primary, "on"), primary.Flushed()

	for range 70 {
		primary.Exec("SET synchronous_commit = local; INSERT INTO t (v) VALUES ('local'); SELECT pg_switch_wal()")
		leaf.AwaitDurable(primary.Flushed())
	}

	primary.Await(harness.SlotQuery("leaf", fmt.Sprintf("restart_lsn > '%s'", waitsAt)), "t")
	expectWaiting(primary)
	namedClient(w, leaf, "any", primary.Flushed())
	await()
}
