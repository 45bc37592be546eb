package integration

import (
	"fmt"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// Electric holds an advisory lock on its replication connection, keeps no position of its own, and acknowledges one
// byte past what it has. Its publication begins empty, and gets a table when a shape first needs that.
func TestElectricsConversation(t *testing.T) {
	m := imitate(t, "")
	const (
		lock   = "SELECT pg_advisory_lock(hashtext('NAME'))"
		create = `CREATE_REPLICATION_SLOT "NAME" LOGICAL pgoutput NOEXPORT_SNAPSHOT`
		// holders finds the sessions that have the lock.
		holders = `FROM pg_locks WHERE locktype = 'advisory' AND granted
			AND (classid::bigint << 32 | objid::bigint) = hashtext('NAME')`
		// breakLock ends a session that has the lock and does not stream.
		breakLock = `WITH idle AS (SELECT FROM pg_replication_slots WHERE slot_name = 'NAME' AND NOT active)
			SELECT pg_terminate_backend(pid) FROM (SELECT pid ` + holders + `) holder, idle`
	)
	stream := func() {
		t.Helper()
		for _, setting := range []string{
			"bytea_output = 'hex'", "DateStyle = 'ISO, DMY'", "TimeZone = 'UTC'", "extra_float_digits = 1",
			"IntervalStyle = 'iso_8601'",
		} {
			m.command("SET "+setting, "complete SET")
		}
		m.command(`START_REPLICATION SLOT "NAME" LOGICAL 0/0 (proto_version '1', publication_names 'NAME')`, "copy both")
		// It counts as started only with the stream's first message, and asks for none.
		m.each(func(c *instance) {
			c.stream.ReadUntil(func() bool { return len(c.stream.Keepalives)+len(c.stream.Changes) > 0 })
		})
	}
	past := func(pos protocol.LSN) protocol.StandbyStatus {
		return protocol.StandbyStatus{Write: pos + 1, Flush: pos + 1, Apply: pos + 1}
	}
	m.publisher.Exec("ALTER TABLE t ADD lasts interval DEFAULT '26 hours'")

	m.each(func(c *instance) { contains(t, c.run("IDENTIFY_SYSTEM"), "|postgres; complete") })
	m.command("SELECT current_setting('server_version_num')::int / 10000, pg_backend_pid() > 0",
		fmt.Sprintf("row %d|t", m.Version))
	m.command(lock, "complete SELECT 1")
	m.command(`CREATE PUBLICATION "NAME"`, "complete CREATE PUBLICATION")
	m.each(func(c *instance) { equal(t, "snapshot", c.createSlot(create), "NULL") })
	stream()
	m.relay.AwaitSlot("cdc_relayed", "taken over", owned)

	// While it streams, no other instance gets the lock, and none breaks it.
	m.query("SELECT pg_try_advisory_lock(hashtext('NAME'))", "f")
	m.query(breakLock, "")

	m.publisher.Insert(1)
	m.query(`ALTER PUBLICATION "NAME" ADD TABLE t`, "")
	m.query("ALTER TABLE t REPLICA IDENTITY FULL", "")
	m.publisher.Exec("UPDATE t SET v = 'changed'")
	update := m.expect("BRUC")
	contains(t, string(update[2].Data), "PT26H")
	m.acknowledge(past(commitLSN(update[3])))

	// Between transactions it acknowledges keepalives, and so a byte that the publisher has yet to write.
	m.publisher.Exec("CREATE TABLE unpublished AS SELECT 1")
	m.expect("")
	m.acknowledge(past(m.publisher.Flushed()))
	m.query("SELECT pg_current_wal_lsn() - confirmed_flush_lsn < 1e6 FROM pg_replication_slots WHERE slot_name = $1", "t")

	// What it has received and not flushed comes again after a restart, at which it knows its objects by the errors.
	m.publisher.Insert(1)
	m.publisher.Insert(2)
	two := m.expect("BICBIIC")
	status := past(commitLSN(two[2]))
	status.Write = commitLSN(two[6]) + 1
	m.acknowledge(status)
	m.restart()
	m.command(lock, "complete SELECT 1")
	m.command(`CREATE PUBLICATION "NAME"`, "ERROR 42710", `publication "NAME" already exists`)
	m.command(create, "ERROR 42710", `replication slot "NAME" already exists`)
	m.command("SELECT confirmed_flush_lsn FROM pg_replication_slots WHERE slot_name = 'NAME'",
		status.Flush.Text(m.Version))

	// A new instance breaks the lock of one that hangs before its stream.
	m.query(breakLock, "t")
	equal(t, "the old instance", m.compare("the old instance", func(c *instance) string { return c.stream.Read() }),
		"FATAL 57P01; closed")
	m.each((*instance).reconnect)
	m.command(lock, "complete SELECT 1")
	stream()
	m.acknowledge(past(commitLSN(m.expect("BRIIC")[4])))

	// An instance that loses the lock loses its stream with it.
	m.query("SELECT pg_terminate_backend(pid) "+holders, "t")
	equal(t, "the stream's end", m.compare("the stream's end", func(c *instance) string { return c.stream.Read() }),
		"FATAL 57P01; closed")
	m.each((*instance).reconnect)
	m.command(`DROP_REPLICATION_SLOT "NAME" WAIT`, "complete DROP_REPLICATION_SLOT")
	m.query("SELECT count(*) FROM pg_replication_slots WHERE slot_name = $1", "0")
}
