package upstream

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// runningPatience is how long PreparedTransactions waits for the transactions that a standby knows to be running.
const runningPatience = time.Second

// ErrPreparedHidden says that a standby has a transaction which may be prepared.
var ErrPreparedHidden error = protocol.Errorf(protocol.ObjectInUse,
	"waiting for the running transactions to end, since a standby does not show which are prepared")

// runningQuery has a row only on a standby: the oldest transaction ID that may be running, and the next one.
const runningQuery = `SELECT x, x::text::int8 + age(x::xid) FROM pg_snapshot_xmin(pg_current_snapshot()) x
	WHERE pg_is_in_recovery()`

// awaitRunningEnded waits until the transactions have ended that are running now, if the server is a standby.
func (c *Conn) awaitRunningEnded(ctx context.Context) error {
	var awaited protocol.FullXID
	for began := time.Now(); ; {
		row, err := c.exec(runningQuery)
		if err != nil || len(row) == 0 {
			return err
		}
		var oldest, next protocol.FullXID
		if _, err := fmt.Sscan(strings.Join(row, " "), &oldest, &next); err != nil {
			return err
		}
		awaited = cmp.Or(awaited, next)
		if oldest >= awaited {
			return nil
		}
		if time.Since(began) > runningPatience || !notify.Pause(ctx, runningPatience/20, nil) {
			return cmp.Or(context.Cause(ctx), ErrPreparedHidden)
		}
	}
}

// PreparedTransactions returns those of the connection's database, and a position of the server's WAL by which all
// others that were prepared before the call have ended. It can fail with ErrPreparedHidden.
func (c *Conn) PreparedTransactions(
	ctx context.Context,
) (prepared []protocol.XID, othersEnded protocol.LSN, err error) {
	if err := c.awaitRunningEnded(ctx); err != nil {
		return nil, 0, err
	}
	rows, err := c.Query(
		"SELECT transaction FROM pg_catalog.pg_prepared_xacts WHERE database = pg_catalog.current_database()")
	if err != nil {
		return nil, 0, err
	}
	prepared = make([]protocol.XID, len(rows))
	for i, row := range rows {
		if _, err := fmt.Sscan(row[0], &prepared[i]); err != nil {
			return nil, 0, err
		}
	}
	othersEnded, err = c.WALEnd()
	return prepared, othersEnded, err
}

// WALEnd returns how far a primary has flushed its WAL, or a standby has replayed it. Unlike Identify, it needs no
// replication connection.
func (c *Conn) WALEnd() (protocol.LSN, error) {
	end, err := c.queryRow("SELECT CASE WHEN pg_catalog.pg_is_in_recovery() "+
		"THEN pg_catalog.pg_last_wal_replay_lsn() ELSE pg_catalog.pg_current_wal_flush_lsn() END", 1)
	if err != nil {
		return 0, err
	}
	return protocol.ParseLSN(end[0])
}

// BeginTwoPhase makes an inactive slot of pgoutput two-phase since its position. It decodes nothing. The server must
// have the slot itself, and not a relay.
func (c *Conn) BeginTwoPhase(ctx context.Context, slot protocol.SlotName) error {
	_, err := c.execWaiting(ctx, advanceTimeout, fmt.Sprintf(
		"SELECT count(*) FROM pg_catalog.pg_logical_slot_peek_binary_changes('%s', '0/1', 1, "+
			"'proto_version', '3', 'publication_names', 'any', 'two_phase', 'on')", slot))
	return err
}

// AlterTwoPhase sets the two_phase property of an inactive slot, which takes PostgreSQL 18.
func (c *Conn) AlterTwoPhase(slot protocol.SlotName, on bool) error {
	_, err := c.exec(fmt.Sprintf("ALTER_REPLICATION_SLOT %s (TWO_PHASE %t)", slot.Quoted(), on))
	return err
}
