package upstream

import (
	"context"
	"fmt"
	"strconv"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// The commands in this file are SQL, for a primary or a standby. Their connection needs an empty search_path.

// ServerSlots are a server's slots, by name.
type ServerSlots map[protocol.SlotName]feedback.ServerSlot

// Slots returns all of the server's replication slots.
func (c *Conn) Slots() (ServerSlots, error) {
	rows, err := c.Query(`SELECT slot_name, database, plugin,
		CASE slot_type WHEN 'logical' THEN confirmed_flush_lsn ELSE restart_lsn END,
		catalog_xmin, active, temporary, two_phase, j @> '{"failover": true}', j @> '{"synced": true}',
		wal_status = 'lost' OR j @> '{"conflicting": true}' OR j ->> 'invalidation_reason' IS NOT NULL, xmin,
		restart_lsn
		FROM pg_catalog.pg_replication_slots s, to_jsonb(s) j`)
	slots := ServerSlots{}
	for _, row := range rows {
		// Each of these is zero for NULL.
		position, _ := protocol.ParseLSN(row[3])
		restart, _ := protocol.ParseLSN(row[12])
		catalogXmin, _ := strconv.ParseUint(row[4], 10, 32)
		xmin, _ := strconv.ParseUint(row[11], 10, 32)
		slots[protocol.SlotName(row[0])] = feedback.ServerSlot{
			Name: protocol.SlotName(row[0]), Database: row[1], Plugin: row[2], Position: position, Restart: restart,
			Xmin: protocol.XID(xmin), CatalogXmin: protocol.XID(catalogXmin),
			Active: row[5] == "t", Temporary: row[6] == "t", TwoPhase: row[7] == "t",
			Failover: row[8] == "t", Synced: row[9] == "t", Invalidated: row[10] == "t",
		}
	}
	return slots, err
}

// CheckFreeSlot returns the error that creating a slot would give if the server has none free.
func (c *Conn) CheckFreeSlot() error {
	row, err := c.queryRow("SELECT "+slotsInUse+" < current_setting('max_replication_slots')::int", 1)
	if err == nil && row[0] != "t" {
		return protocol.Errorf(protocol.ConfigurationLimitExceeded, "all replication slots are in use")
	}
	return err
}

// Server has the facts that decide whether a server can keep slots for a promotion.
type Server struct {
	SystemID protocol.SystemID
	Major    int
	Standby  bool
	// Replayed is zero on a server that never was a standby. The server keeps all WAL from Redo on.
	Replayed, Redo protocol.LSN
	// OwnSlot is the server's primary_slot_name.
	OwnSlot protocol.SlotName
	// Logical says that wal_level allows logical slots, Feedback that hot_standby_feedback is on, and Native that
	// sync_replication_slots is on.
	Logical, Feedback, Native bool
	MaxSlots                  int
	Slots                     ServerSlots
}

// SystemID returns the cluster's system identifier. Unlike Identify, it needs no replication connection.
func (c *Conn) SystemID() (protocol.SystemID, error) {
	row, err := c.queryRow("SELECT system_identifier FROM pg_catalog.pg_control_system()", 1)
	if err != nil {
		return 0, err
	}
	return parseSystemID(row[0]), nil
}

// parseSystemID parses a system identifier, which is unsigned but which SQL shows as a signed bigint.
func parseSystemID(text string) protocol.SystemID {
	id, _ := strconv.ParseInt(text, 10, 64)
	return protocol.SystemID(id)
}

// Describe returns the server's state, its settings and its slots.
func (c *Conn) Describe() (Server, error) {
	row, err := c.queryRow(`SELECT system_identifier, pg_is_in_recovery(), pg_last_wal_replay_lsn(), redo_lsn,
		current_setting('primary_slot_name'), current_setting('wal_level'), current_setting('hot_standby_feedback'),
		current_setting('sync_replication_slots', true), current_setting('max_replication_slots')
		FROM pg_control_system(), pg_control_checkpoint()`, 9)
	if err != nil {
		return Server{}, err
	}
	s := Server{
		SystemID: parseSystemID(row[0]), Major: c.MajorVersion(), Standby: row[1] == "t",
		OwnSlot: protocol.SlotName(row[4]),
		Logical: feedback.AllowsDecoding(c.MajorVersion(), row[5]), Feedback: row[6] == "on", Native: row[7] == "on",
	}
	s.Replayed, _ = protocol.ParseLSN(row[2])
	s.Redo, _ = protocol.ParseLSN(row[3])
	s.MaxSlots, _ = strconv.Atoi(row[8])
	s.Slots, err = c.Slots()
	return s, err
}

// errPromoted says that a command for a standby found a primary, and did nothing.
var errPromoted error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the standby was promoted")

// onStandby calls a slot function without a time limit, unless the server has left recovery. Slot names among the
// arguments must be valid.
func (c *Conn) onStandby(ctx context.Context, format string, args ...any) error {
	row, err := c.execWaiting(ctx, 0, "SELECT "+fmt.Sprintf(format, args...)+" IS NULL WHERE pg_is_in_recovery()")
	if err == nil && row == nil {
		return errPromoted
	}
	return err
}

// CreateSeed makes a temporary logical slot on a standby. That waits for a record of the
// primary's running transactions, and for those to end.
func (c *Conn) CreateSeed(ctx context.Context, name protocol.SlotName) error {
	return c.onStandby(ctx, "pg_create_logical_replication_slot('%s', 'pgoutput', true)", name)
}

// CreateCopy makes a permanent slot like source on a standby. A logical one is copied from the slot seed.
func (c *Conn) CreateCopy(ctx context.Context, source feedback.ServerSlot, seed protocol.SlotName) error {
	if source.Database == "" {
		return c.onStandby(ctx, "pg_create_physical_replication_slot('%s', true)", source.Name)
	}
	return c.onStandby(ctx, "pg_copy_logical_replication_slot('%s', '%s', false, %s::name)",
		seed, source.Name, textList([]string{source.Plugin}))
}

// AdvanceCopy advances a slot on a standby, but never past the replay position. If the standby is promoted during
// the call, that position is the fork.
func (c *Conn) AdvanceCopy(ctx context.Context, name protocol.SlotName, to protocol.LSN) error {
	return c.onStandby(ctx, "pg_replication_slot_advance('%s', least('%s', pg_last_wal_replay_lsn()))", name, to)
}

// ClearXmins clears the xmin and catalog_xmin of a physical slot on a standby. No SQL function does that.
func (d *Dialer) ClearXmins(ctx context.Context, name protocol.SlotName) error {
	conn, err := d.To(Target{Mode: Logical}).Dial(ctx, ForSlotSync)
	if err != nil {
		return err
	}
	defer conn.Close()
	if !conn.Standby() {
		return errPromoted
	}
	return conn.VisitSlot(name, &protocol.Horizon{})
}

// DropCopy drops a slot on a standby.
func (c *Conn) DropCopy(ctx context.Context, name protocol.SlotName) error {
	return c.onStandby(ctx, "pg_drop_replication_slot('%s')", name)
}

// LogRunningTransactions makes a primary write a record of its running transactions. Without one, no logical slot can
// be created on a standby, and no slot's catalog_xmin rises. An idle primary writes none by itself.
func (c *Conn) LogRunningTransactions(scratch protocol.SlotName) error {
	_, err := c.exec("SELECT pg_log_standby_snapshot()")
	if protocol.CodeOf(err) != protocol.InsufficientPrivilege {
		return err
	}
	// Creating a slot writes the record too, before it waits for anything.
	_, err = c.exec(fmt.Sprintf("SET LOCAL lock_timeout = 10; "+
		"SELECT pg_create_logical_replication_slot('%s', 'pgoutput', true); "+
		"SELECT pg_drop_replication_slot('%[1]s')", scratch))
	if protocol.CodeOf(err) == protocol.LockNotAvailable {
		return nil
	}
	return err
}
