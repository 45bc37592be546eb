package upstream

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// SlotInfo describes a slot on the upstream.
type SlotInfo struct {
	Exists  bool
	Logical bool
	// Position is the slot's restart_lsn. It is zero if the slot reserves no WAL, or is Hidden.
	Position protocol.LSN
	// Hidden says that the relay could find out only that the slot exists.
	Hidden bool
}

// CanReadSlots reports whether the upstream has READ_REPLICATION_SLOT.
func (c *Conn) CanReadSlots() bool { return c.MajorVersion() >= 15 }

// InspectSlot looks a slot up without changing it.
func (c *Conn) InspectSlot(ctx context.Context, name protocol.SlotName) (SlotInfo, error) {
	if name.Validate() != nil {
		return SlotInfo{}, nil // No slot can have that name.
	}
	if c.CanReadSlots() {
		result, err := c.queryRow("READ_REPLICATION_SLOT "+name.Quoted(), 2)
		if protocol.CodeOf(err) == protocol.FeatureNotSupported {
			return SlotInfo{Exists: true, Logical: true}, nil
		}
		return slotInfo(result, err)
	}
	sql, err := c.dialer.To(Target{Mode: Ordinary}).Dial(ctx, ForControl) // pg_hba.conf may well refuse it.
	if err != nil {
		return c.probeSlot(name)
	}
	defer sql.Close()
	// The name is valid, so it needs no escaping.
	return slotInfo(sql.exec(fmt.Sprintf("SELECT slot_type, restart_lsn FROM pg_catalog.pg_replication_slots "+
		"WHERE slot_name OPERATOR(pg_catalog.=) '%s'", name)))
}

// slotInfo reads a row of slot type and restart_lsn.
func slotInfo(result row, err error) (SlotInfo, error) {
	if err != nil || len(result) < 2 || result[0] == "" {
		return SlotInfo{}, err
	}
	info := SlotInfo{Exists: true, Logical: result[0] == "logical"}
	if result[1] != "" {
		info.Position, err = protocol.ParseLSN(result[1])
	}
	return info, err
}

// probeSlot finds out whether a name is taken by trying to take it.
func (c *Conn) probeSlot(name protocol.SlotName) (SlotInfo, error) {
	_, err := c.exec("CREATE_REPLICATION_SLOT " + name.Quoted() + " TEMPORARY PHYSICAL")
	switch code := protocol.CodeOf(err); {
	case err == nil:
		return SlotInfo{}, c.DropSlot(name)
	case code == protocol.DuplicateObject:
		return SlotInfo{Exists: true, Hidden: true}, nil
	case code == protocol.ConfigurationLimitExceeded: // The name is checked first.
		return SlotInfo{}, nil
	}
	return SlotInfo{}, err
}

// CreateSlot creates a permanent physical slot that reserves WAL at once.
func (c *Conn) CreateSlot(name protocol.SlotName) error {
	c.makeRoomForSlot(name)
	// Every version takes the old syntax.
	_, err := c.exec("CREATE_REPLICATION_SLOT " + name.Quoted() + " PHYSICAL RESERVE_WAL")
	return err
}

// DropSlot drops a slot, unless it is active. A missing one is no error.
func (c *Conn) DropSlot(name protocol.SlotName) error {
	_, err := c.exec("DROP_REPLICATION_SLOT " + name.Quoted())
	return unlessMissing(err)
}

// DropSlotWhenIdle drops a slot, and first waits for any walsender that uses it to exit.
func (c *Conn) DropSlotWhenIdle(ctx context.Context, name protocol.SlotName) error {
	_, err := c.execWaiting(ctx, commandTimeout, "DROP_REPLICATION_SLOT "+name.Quoted()+" WAIT")
	return unlessMissing(err)
}

func unlessMissing(err error) error {
	if protocol.CodeOf(err) == protocol.UndefinedObject {
		return nil
	}
	return err
}

// VisitSlot streams from a slot for a moment, without moving it. That fails as it would for a consumer: if the slot
// is active, logical or unusable. If horizon is not nil, it is sent as hot standby feedback, and so is left on the
// slot as far as it is no lower than the slot's own.
func (c *Conn) VisitSlot(name protocol.SlotName, horizon *protocol.Horizon) error {
	stream, err := c.StartAtEnd(name)
	if err != nil {
		return err
	}
	if horizon != nil {
		if err := c.Write(horizon.Append(nil, time.Now())); err != nil {
			return err
		}
	}
	return stream.Finish()
}

// MoveSlot puts a physical slot at a position, which may lie before its own. Like Stream.AcknowledgeUnseen, it casts
// no vote for any commit.
func (c *Conn) MoveSlot(name protocol.SlotName, pos protocol.LSN) error {
	identity, err := c.Identify()
	if err != nil {
		return err
	}
	if err := c.Write(appendUnseenStart(nil, name, identity.Flushed, identity.Timeline, pos)); err != nil {
		return lost(err)
	}
	_, streaming, err := c.readResult()
	if err != nil {
		return err
	}
	if !streaming {
		return protocol.Errorf(protocol.CannotConnectNow, "the upstream is moving to a new timeline")
	}
	return (&Stream{conn: c, sending: true, receiving: true}).Finish()
}

// CreateEmptySlot creates a permanent physical slot that keeps no WAL and no xmin until something streams from it.
func (c *Conn) CreateEmptySlot(name protocol.SlotName) error {
	_, err := c.exec("CREATE_REPLICATION_SLOT " + name.Quoted() + " PHYSICAL")
	return err
}

// ActiveSlot returns one of the relay's slots that is in use on the upstream, or "" if none is.
func (d *Dialer) ActiveSlot(ctx context.Context) (protocol.SlotName, error) {
	conn, err := d.To(Target{Mode: Logical}).Dial(ctx, ForControl)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	result, err := conn.exec(fmt.Sprintf(
		"SELECT slot_name FROM pg_replication_slots WHERE active AND slot_name ~ '%s' LIMIT 1", d.OwnSlots()))
	if len(result) == 0 {
		return "", err
	}
	return protocol.SlotName(result[0]), err
}

// EndOwnStreams ends whatever streams from the slots that have the relay's names.
func (d *Dialer) EndOwnStreams(ctx context.Context) error {
	conn, err := d.To(Target{Mode: Logical}).Dial(ctx, ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.exec(fmt.Sprintf(
		"SELECT pg_terminate_backend(active_pid, 1000) FROM pg_replication_slots WHERE slot_name ~ '%s'", d.OwnSlots()))
	return err
}
