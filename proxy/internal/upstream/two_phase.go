package upstream

import (
	"context"
	"fmt"

	"github.com/walrelay/walrelay/protocol"
)

// PreparedTransactions returns those of the connection's database, and a position of the server's WAL by which all
// others that were ever prepared have ended.
func (c *Conn) PreparedTransactions() (prepared []protocol.XID, othersEnded protocol.LSN, err error) {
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
	end, err := c.queryRow("SELECT CASE WHEN pg_catalog.pg_is_in_recovery() "+
		"THEN pg_catalog.pg_last_wal_replay_lsn() ELSE pg_catalog.pg_current_wal_flush_lsn() END", 1)
	if err != nil {
		return nil, 0, err
	}
	othersEnded, err = protocol.ParseLSN(end[0])
	return prepared, othersEnded, err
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
