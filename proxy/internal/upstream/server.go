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

// Slots returns all of the server's.
func (c *Conn) Slots() (ServerSlots, error) {
	rows, err := c.Query(`SELECT slot_name, database, plugin, CASE slot_type WHEN 'logical' THEN confirmed_flush_lsn ELSE restart_lsn END,
		catalog_xmin, active, temporary, two_phase, j @> '{"failover": true}', j @> '{"synced": true}',
		wal_status = 'lost' OR j @> '{"conflicting": true}' OR j ->> 'invalidation_reason' IS NOT NULL, xmin
		FROM pg_catalog.pg_replication_slots s, to_jsonb(s) j`)
	slots := ServerSlots{}
	for _, row := range rows {
		// Each of these is zero for NULL.
		position, _ := protocol.ParseLSN(row[3])
		catalogXmin, _ := strconv.ParseUint(row[4], 10, 32)
		xmin, _ := strconv.ParseUint(row[11], 10, 32)
		slots[protocol.SlotName(row[0])] = feedback.ServerSlot{
			Name: protocol.SlotName(row[0]), Database: row[1], Plugin: row[2], Position: position, CatalogXmin: protocol.XID(catalogXmin),
			Active: row[5] == "t", Temporary: row[6] == "t", TwoPhase: row[7] == "t", Failover: row[8] == "t", Synced: row[9] == "t",
			Invalidated: row[10] == "t", Xmin: protocol.XID(xmin),
		}
	}
	return slots, err
}

// Server is what decides whether a server can keep slots for a promotion.
type Server struct {
	SystemID protocol.SystemID
	Major    int
	Standby  bool
	// Replayed is zero on a server that never was a standby. It keeps all WAL from Redo on.
	Replayed, Redo protocol.LSN
	// OwnSlot is its primary_slot_name.
	OwnSlot protocol.SlotName
	// Logical is for wal_level, Feedback for hot_standby_feedback, and Native for sync_replication_slots.
	Logical, Feedback, Native bool
	MaxSlots                  int
	Slots                     ServerSlots
}

// SystemID asks by SQL.
func (c *Conn) SystemID() (protocol.SystemID, error) {
	row, err := c.queryRow("SELECT system_identifier FROM pg_catalog.pg_control_system()", 1)
	if err != nil {
		return 0, err
	}
	return parseSystemID(row[0]), nil
}

// parseSystemID takes the unsigned number that SQL shows as a bigint.
func parseSystemID(text string) protocol.SystemID {
	id, _ := strconv.ParseInt(text, 10, 64)
	return protocol.SystemID(id)
}

// Describe looks at the server.
func (c *Conn) Describe() (Server, error) {
	row, err := c.queryRow(`SELECT system_identifier, pg_is_in_recovery(), pg_last_wal_replay_lsn(), redo_lsn, current_setting('primary_slot_name'),
		current_setting('wal_level'), current_setting('hot_standby_feedback'), current_setting('sync_replication_slots', true),
		current_setting('max_replication_slots') FROM pg_control_system(), pg_control_checkpoint()`, 9)
	if err != nil {
		return Server{}, err
	}
	s := Server{
		SystemID: parseSystemID(row[0]), Major: c.MajorVersion(), Standby: row[1] == "t", OwnSlot: protocol.SlotName(row[4]),
		Logical: row[5] == "logical", Feedback: row[6] == "on", Native: row[7] == "on",
	}
	s.Replayed, _ = protocol.ParseLSN(row[2])
	s.Redo, _ = protocol.ParseLSN(row[3])
	s.MaxSlots, _ = strconv.Atoi(row[8])
	s.Slots, err = c.Slots()
	return s, err
}

// errPromoted says that a command for a standby found a primary, and did nothing.
var errPromoted error = protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the standby was promoted")

// onStandby calls a slot function, for as long as that takes, unless the server has left recovery. Names must be valid.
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

// CreateCopy makes a permanent slot like source on a standby: a logical one where a seed stands, or a physical one.
func (c *Conn) CreateCopy(ctx context.Context, source feedback.ServerSlot, seed protocol.SlotName) error {
	if source.Database == "" {
		return c.onStandby(ctx, "pg_create_physical_replication_slot('%s', true)", source.Name)
	}
	return c.onStandby(ctx, "pg_copy_logical_replication_slot('%s', '%s', false, %s::name)", seed, source.Name, textList([]string{source.Plugin}))
}

// AdvanceCopy never passes the standby's replay position, which after a promotion in mid-call is the fork.
func (c *Conn) AdvanceCopy(ctx context.Context, name protocol.SlotName, to protocol.LSN) error {
	return c.onStandby(ctx, "pg_replication_slot_advance('%s', least('%s', pg_last_wal_replay_lsn()))", name, to)
}

// ClearXmins has a physical slot on a standby hold no rows. No SQL function does that.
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

// LogRunningTransactions has a primary write the record without which no slot is created on
// a standby, and no slot's catalog_xmin rises. By itself it does so only while it is written to.
func (c *Conn) LogRunningTransactions(scratch protocol.SlotName) error {
	_, err := c.exec("SELECT pg_log_standby_snapshot()")
	if protocol.CodeOf(err) != protocol.InsufficientPrivilege {
		return err
	}
	// Creating a slot writes it too, before it waits for anything.
	_, err = c.exec(fmt.Sprintf("SET LOCAL lock_timeout = 10; SELECT pg_create_logical_replication_slot('%s', 'pgoutput', true); "+
		"SELECT pg_drop_replication_slot('%[1]s')", scratch))
	if protocol.CodeOf(err) == protocol.LockNotAvailable {
		return nil
	}
	return err
}
