package upstream

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// The commands in this file need a connection in Logical mode, ForControl. They are ones that a
// relay understands too, so that it can be the upstream.

// advanceTimeout is how long the upstream may read WAL to advance a slot.
const advanceTimeout = 10 * time.Minute

// LogicalSlot describes a slot on the upstream.
type LogicalSlot struct {
	// Exists says that there is a logical slot of that name. It is false for a physical slot.
	Exists bool
	// Plugin is zero also for a plugin that no feed can have.
	Plugin protocol.Plugin
	// Usable says that it is a permanent slot of this database, with a plugin that a feed can have, and neither
	// synchronized from elsewhere nor invalidated. Only one of pgoutput may be two-phase.
	Usable    bool
	Active    bool
	Failover  bool
	Confirmed protocol.LSN
	TwoPhase  bool
	// TwoPhaseAt is zero if the upstream does not tell, as PostgreSQL before 18.
	TwoPhaseAt protocol.LSN
}

// logicalSlotQuery goes through JSON, since not every version has every column.
const logicalSlotQuery = `SELECT plugin = 'pgoutput' AND database = pg_catalog.current_database() ` +
	`AND NOT temporary AND NOT two_phase AND restart_lsn IS NOT NULL AND wal_status <> 'lost' ` +
	`AND NOT j @> '{"synced": true}' AND NOT j @> '{"conflicting": true}', ` +
	`active, j @> '{"failover": true}', confirmed_flush_lsn ` +
	`FROM pg_catalog.pg_replication_slots s, pg_catalog.to_jsonb(s) j ` +
	`WHERE slot_type = 'logical' AND slot_name = '%s'`

var logicalSlotPattern = slotQueryPattern(logicalSlotQuery)

// InspectedSlot returns the slot that sql is about, if it is one of InspectLogicalSlot's queries.
// A relay answers those itself, so that a relay downstream can drain it during an outage of the primary.
func InspectedSlot(sql string) (name protocol.SlotName, found bool) {
	if match := logicalSlotPattern.FindStringSubmatch(sql); match != nil {
		return protocol.SlotName(match[1]), true
	}
	if match := pluginPattern.FindStringSubmatch(sql); match != nil {
		return protocol.SlotName(match[1]), true
	}
	return "", false
}

// Row returns the answer to one of InspectLogicalSlot's queries.
func (s LogicalSlot) Row(sql string) []protocol.Field {
	if pluginPattern.MatchString(sql) {
		return s.pluginRow()
	}
	flag := func(name string, value bool) protocol.Field {
		return protocol.NewField(name, protocol.Text, strconv.FormatBool(value)[:1])
	}
	return []protocol.Field{
		flag("usable", s.Usable && !s.Plugin.Opaque() && !s.TwoPhase),
		flag("active", s.Active), flag("failover", s.Failover),
		protocol.NewField("confirmed_flush_lsn", protocol.Text, s.Confirmed.String()),
	}
}

// InspectLogicalSlot looks a slot up without changing it.
func (c *Conn) InspectLogicalSlot(name protocol.SlotName) (LogicalSlot, error) {
	if name.Validate() != nil {
		return LogicalSlot{}, nil //nolint:nilerr // No slot can have that name, and any other needs no escaping.
	}
	result, err := c.exec(fmt.Sprintf(logicalSlotQuery, name))
	if err != nil || len(result) < 4 {
		return LogicalSlot{}, err
	}
	slot := LogicalSlot{Exists: true, Active: result[1] == "t", Failover: result[2] == "t"}
	if result[3] != "" { // A slot has no confirmed position while it is being created.
		slot.Usable = result[0] == "t"
		slot.Confirmed, err = protocol.ParseLSN(result[3])
		if err == nil && !slot.Usable {
			err = c.inspectPlugin(name, &slot)
		}
	}
	return slot, err
}

// OwnSlots returns the names of the upstream's slots that belong to this relay.
func (c *Conn) OwnSlots() (names []protocol.SlotName, err error) {
	rows, err := c.Query(fmt.Sprintf(
		"SELECT slot_name FROM pg_catalog.pg_replication_slots WHERE slot_name ~ '%s'", c.dialer.OwnSlots()))
	for _, row := range rows {
		names = append(names, protocol.SlotName(row[0]))
	}
	return names, err
}

// CopyLogicalSlot makes a permanent copy, which is neither two-phase nor for failover.
// Both names must be valid.
func (c *Conn) CopyLogicalSlot(from, to protocol.SlotName) error {
	c.makeRoomForSlot(to)
	_, err := c.exec(fmt.Sprintf(
		"SELECT FROM pg_catalog.pg_copy_logical_replication_slot('%s', '%s', false)", from, to))
	return err
}

// CopyLogicalSlotForNow makes a temporary copy, which ends with the connection, and returns its position.
// Both names must be valid.
func (c *Conn) CopyLogicalSlotForNow(from, to protocol.SlotName) (protocol.LSN, error) {
	c.makeRoomForSlot(to)
	result, err := c.queryRow(fmt.Sprintf(
		"SELECT lsn FROM pg_catalog.pg_copy_logical_replication_slot('%s', '%s', true)", from, to), 1)
	if err != nil {
		return 0, err
	}
	return protocol.ParseLSN(result[0])
}

// CreateTemporaryLogicalSlot creates a slot that ends with the connection. That waits for the transactions that are
// running. The name must be valid.
func (c *Conn) CreateTemporaryLogicalSlot(ctx context.Context, name protocol.SlotName) error {
	c.dialer.MakeRoomForSlot(ctx, name)
	_, err := c.execWaiting(ctx, advanceTimeout, fmt.Sprintf(
		"SELECT FROM pg_catalog.pg_create_logical_replication_slot('%s', 'pgoutput', true)", name))
	return err
}

// AdvanceLogicalSlot moves an inactive slot up to pos unless it is there already, and
// returns where it stands.
func (c *Conn) AdvanceLogicalSlot(ctx context.Context, name protocol.SlotName, pos protocol.LSN) (protocol.LSN, error) {
	slot, err := c.InspectLogicalSlot(name)
	if err == nil && !slot.Exists {
		err = protocol.Errorf(protocol.UndefinedObject, "replication slot %q does not exist on the upstream", name)
	}
	if err != nil || slot.Confirmed >= pos {
		return slot.Confirmed, err
	}
	defer c.BindReads(ctx, advanceTimeout)()
	result, err := c.queryRow(fmt.Sprintf(
		"SELECT end_lsn FROM pg_catalog.pg_replication_slot_advance('%s', '%s')", name, pos), 1)
	if err != nil {
		return 0, err
	}
	return protocol.ParseLSN(result[0])
}

// TouchLogicalSlot uses an inactive slot for a moment, so that idle_replication_slot_timeout begins anew for it.
// confirmed is its position. It does nothing where there is no such setting.
func (c *Conn) TouchLogicalSlot(name protocol.SlotName, confirmed protocol.LSN) error {
	if c.MajorVersion() < 18 || c.Relay() {
		return nil
	}
	_, err := c.exec(fmt.Sprintf("SELECT FROM pg_catalog.pg_replication_slot_advance('%s', '%s')", name, confirmed))
	return err
}

// SetFailover sets the failover property of an inactive slot. It does nothing on a standby or before PostgreSQL 17.
func (c *Conn) SetFailover(name protocol.SlotName, on bool) error {
	if c.MajorVersion() < 17 || c.Standby() {
		return nil
	}
	_, err := c.exec(fmt.Sprintf("ALTER_REPLICATION_SLOT %s (FAILOVER %t)", name.Quoted(), on))
	return err
}

// StartTime returns when the server was started, as a text that is good only for comparing.
func (c *Conn) StartTime() (string, error) {
	result, err := c.queryRow(
		"SELECT pg_catalog.date_part('epoch', pg_catalog.pg_postmaster_start_time())::pg_catalog.numeric(20, 6)", 1)
	if err != nil {
		return "", err
	}
	return result[0], nil
}

// Running reports whether a top-level transaction has written and not ended. A standby knows of none.
func (c *Conn) Running(xid protocol.XID) (bool, error) {
	result, err := c.exec(fmt.Sprintf("SELECT true FROM pg_catalog.pg_stat_activity WHERE backend_xid = '%d' "+
		"UNION SELECT true FROM pg_catalog.pg_prepared_xacts WHERE transaction = '%[1]d'", xid))
	return len(result) > 0, err
}

// SampleSlot returns a logical slot's two positions, and its catalog_xmin in the newest epoch that it can have.
// Each is zero if the slot has none. The name must be valid.
func (c *Conn) SampleSlot(name protocol.SlotName) (sample feedback.Restart, catalogXmin protocol.FullXID, err error) {
	result, err := c.exec(fmt.Sprintf("SELECT confirmed_flush_lsn, restart_lsn, "+
		"greatest(next - ((next - catalog_xmin::text::int8) & 4294967295), 0) "+
		"FROM pg_catalog.pg_replication_slots, (SELECT pg_snapshot_xmax(pg_current_snapshot())::text::int8 AS next) e "+
		"WHERE slot_name = '%s' AND confirmed_flush_lsn IS NOT NULL AND restart_lsn IS NOT NULL", name))
	if err != nil || len(result) < 3 {
		return sample, 0, err
	}
	_, err = fmt.Sscan(result[2], &catalogXmin)
	return sample, catalogXmin, errors.Join(err,
		sample.Confirmed.UnmarshalText([]byte(result[0])), sample.Restart.UnmarshalText([]byte(result[1])))
}
