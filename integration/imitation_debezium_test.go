package integration

import (
	"fmt"
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
)

// Debezium stores the position of the last event that Kafka has, which may be within a transaction, and acknowledges
// that of the last commit. After a restart it streams once to find that event, and once more to go on.
func TestDebeziumsConversation(t *testing.T) {
	m := imitate(t, "application_name='Debezium Streaming' client_encoding=UTF8 DateStyle=ISO TimeZone=Europe/Berlin")
	const slot = " FROM pg_replication_slots WHERE slot_name = $1 AND database = 'postgres' AND plugin = 'pgoutput'"
	start := func(from protocol.LSN) string {
		return fmt.Sprintf(`START_REPLICATION SLOT "NAME" LOGICAL %s `+
			`("proto_version" '1', "publication_names" 'NAME', "messages" 'true')`, from)
	}
	flushed := func(pos protocol.LSN) protocol.StandbyStatus {
		return protocol.StandbyStatus{Write: pos, Flush: pos, Apply: pos}
	}
	m.publisher.Insert(5)

	// It checks the server and its own role, and makes its publication in a transaction on the replication connection.
	m.query("SHOW wal_level", "logical")
	m.query("SELECT rolreplication FROM pg_roles WHERE pg_has_role(current_user, oid, 'member') AND rolcanlogin", "t")
	m.query("SELECT *"+slot, "")
	m.command("SET extra_float_digits = 3", "complete SET")
	contains(t, m.compare("the publication", func(c *instance) (answers string) {
		for _, sql := range []string{
			"BEGIN", "SELECT puballtables FROM pg_publication WHERE pubname = 'NAME'", "select pg_is_in_recovery()",
			"SHOW statement_timeout;", "SET statement_timeout = 90000; CREATE PUBLICATION NAME FOR TABLE t;",
			"SET statement_timeout = '0';", "COMMIT",
		} {
			answers += c.run(sql) + "\n"
		}
		return answers
	}), "SELECT 0", "row f", "complete CREATE PUBLICATION", "complete COMMIT")

	// The slot's snapshot has the rows from before it, and its stream those from after.
	snapshots := map[*instance]string{}
	m.each(func(c *instance) { snapshots[c] = c.createSlot(`CREATE_REPLICATION_SLOT "NAME"  LOGICAL pgoutput `) })
	m.publisher.Insert(2)
	m.each(func(c *instance) { equal(t, "rows in the snapshot of "+c.name, c.countIn(snapshots[c]), "5") })
	m.each(func(c *instance) { contains(t, c.run("IDENTIFY_SYSTEM"), "xlogpos", "|postgres; complete") })
	m.command(start(0), "copy both")
	first := m.expect("BRIIC")
	m.acknowledge(flushed(first[4].Start))
	m.relay.AwaitSlot("cdc_relayed", "taken over", owned)
	m.query("SELECT active, restart_lsn <= confirmed_flush_lsn"+slot, "t|t")

	// It knows a second connector on its slot by the error's text.
	contains(t, m.compare("a second connector", func(c *instance) string {
		other := *c
		other.reconnect()
		defer other.stream.Close()
		return strings.TrimRight(other.run(start(0)), "0123456789")
	}), "ERROR 55006", `replication slot "NAME" is active for PID `)

	// A heartbeat's action is a message or a write, which moves the slot of a database that is otherwise quiet.
	m.each(func(c *instance) { c.ask("SELECT pg_logical_emit_message(false, 'heartbeat', now()::text)") })
	m.each(func(c *instance) { c.ask("UPDATE t SET v = now() WHERE id = 1") })
	committed := m.expect("MMBUCBUC")[7].Start
	m.acknowledge(flushed(committed))

	// It stops with two rows of a transaction in Kafka, and with the commit before that stored but not acknowledged.
	m.publisher.Insert(1)
	m.publisher.Insert(3)
	unacknowledged := m.expect("BICBIIIC")
	lastCommit, lastEvent := unacknowledged[2].Start, unacknowledged[5].Start
	m.restart()

	// The slot must not have passed the stored position, which it may be told to seek to.
	m.query(fmt.Sprintf("SELECT active, confirmed_flush_lsn - '%s', restart_lsn <= '%s'%s", committed, lastEvent, slot),
		"f|0|t")
	seek := func(pos protocol.LSN) string {
		return fmt.Sprintf("SELECT pg_replication_slot_advance('NAME', '%s')", pos)
	}
	m.query(seek(committed-1), "55000")
	m.command(seek(lastCommit), "row (NAME,"+lastCommit.Text(m.Version)+")")
	m.command(start(lastEvent), "copy both")
	m.expect("BRIIIC")
	m.each((*instance).hangUp)
	m.each((*instance).reconnect)
	m.command(start(lastEvent), "copy both")
	again := m.expect("BRIIIC")
	equal(t, "the position of the last event in Kafka", again[3].Start, lastEvent)
	m.acknowledge(flushed(again[5].Start))

	// With slot.drop.on.stop it drops the slot on another connection, and tries again while that is in use.
	const drop = "select pg_drop_replication_slot('NAME')"
	m.query(drop, "55006")
	m.each((*instance).hangUp)
	m.query(drop, "")
	m.query(drop, "42704")
}
