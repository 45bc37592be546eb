package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// PeerDB stores where the commit record of its last transaction begins. It acknowledges that very position, which
// leaves the transaction in the slot, and after a restart it begins one byte further on.
func TestPeerDBsConversation(t *testing.T) {
	m := imitate(t, "timezone=UTC DateStyle='ISO, DMY' intervalstyle=postgres bytea_output=hex statement_timeout=0 "+
		"idle_in_transaction_session_timeout=0 standard_conforming_strings=on wal_sender_timeout=120s")
	start := func(from protocol.LSN) string {
		return fmt.Sprintf(`START_REPLICATION SLOT "NAME" LOGICAL %s `+
			`(proto_version '1', publication_names 'NAME', messages 'true')`, from)
	}
	synced := func(pos protocol.LSN) protocol.StandbyStatus {
		return protocol.StandbyStatus{Write: pos, Flush: pos, Apply: pos}
	}
	const exists = "SELECT slot_name FROM pg_replication_slots WHERE slot_name = $1"
	m.publisher.Insert(5)

	// It validates a mirror before it creates one.
	m.each(func(c *instance) { contains(t, c.run("IDENTIFY_SYSTEM"), "|postgres; complete") })
	m.command("SHOW wal_sender_timeout", "row 2min")
	m.query("SHOW wal_level", "logical")
	m.query("SELECT rolreplication, pg_is_in_recovery() FROM pg_roles WHERE rolname = current_user", "t|f")
	m.query("SELECT setting::int >= 2 FROM pg_settings WHERE name = 'max_wal_senders'", "t")
	m.query("CREATE PUBLICATION trial_NAME FOR TABLE t", "")
	m.query("DROP PUBLICATION trial_NAME", "")
	m.query(exists, "")
	m.query("CREATE PUBLICATION NAME FOR TABLE t WITH (publish_via_partition_root = true)", "")

	// One connection creates the slot and keeps its snapshot for the copy. Another streams.
	m.command("SET idle_in_transaction_session_timeout=0", "complete SET")
	m.command("SET lock_timeout=0", "complete SET")
	snapshots := map[*instance]string{}
	m.each(func(c *instance) { snapshots[c] = c.createSlot("CREATE_REPLICATION_SLOT NAME  LOGICAL pgoutput ") })
	m.publisher.Insert(2)
	m.each(func(c *instance) { equal(t, "rows in the snapshot of "+c.name, c.countIn(snapshots[c]), "5") })
	m.each((*instance).hangUp)
	m.each((*instance).reconnect)
	m.query(exists, "NAME")
	m.command(start(0), "copy both")
	m.acknowledge(synced(commitLSN(m.expect("BRIIC")[4])))
	m.relay.AwaitSlot("cdc_relayed", "taken over", owned)

	// Its metrics come from a join on the consumer's process.
	m.query(`SELECT s.active, s.wal_status, s.restart_lsn <= s.confirmed_flush_lsn, r.sent_lsn >= s.confirmed_flush_lsn,
			round((pg_current_wal_lsn() - s.confirmed_flush_lsn) / 1024 / 1024), c.redo_lsn IS NOT NULL
		FROM pg_control_checkpoint() c, (pg_replication_slots s LEFT JOIN pg_stat_activity a ON a.pid = s.active_pid
			LEFT JOIN pg_stat_replication r ON r.pid = s.active_pid
			LEFT JOIN pg_stat_replication_slots n ON n.slot_name = s.slot_name)
		WHERE s.slot_name = $1`, "t|reserved|t|t|0|t")

	// Its heartbeat is a message, whose position it acknowledges if no batch is open.
	m.query("SELECT pg_logical_emit_message(true, 'peerdb_heartbeat', '') IS NOT NULL", "t")
	m.acknowledge(synced(m.expect("BMCBMC")[4].Start))

	// The last batch is in the destination but not acknowledged, and the one before is acknowledged.
	for rows := range 3 {
		m.publisher.Insert(1 + rows)
	}
	batches := m.expect("BICBIICBIIIC")
	m.acknowledge(synced(commitLSN(batches[2])))
	stored := commitLSN(batches[6])
	m.restart()
	m.query(exists, "NAME")
	m.command(start(stored+1), "copy both")
	m.acknowledge(synced(commitLSN(m.expect("BRIIIC")[5])))

	// A mirror that has lost its position gets the acknowledged transaction again.
	m.each((*instance).hangUp)
	m.each((*instance).reconnect)
	m.command(start(0), "copy both")
	m.expect("BRIIIC")

	const drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = $1"
	m.query(drop, "55006")
	m.each((*instance).hangUp)
	m.query(drop, "")
	m.query(exists, "")
	m.query("DROP PUBLICATION IF EXISTS NAME", "")
}
