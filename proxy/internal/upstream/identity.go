package upstream

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/walrelay/walrelay/protocol"
)

// Identity says which WAL the upstream has.
type Identity struct {
	SystemID protocol.SystemID
	Timeline protocol.TimelineID
	// Flushed is the position up to which the upstream can send WAL.
	Flushed protocol.LSN
}

// Identify runs IDENTIFY_SYSTEM.
func (c *Conn) Identify() (Identity, error) {
	result, err := c.queryRow("IDENTIFY_SYSTEM", 3)
	if err != nil {
		return Identity{}, err
	}
	systemID, err1 := strconv.ParseUint(result[0], 10, 64)
	timeline, err2 := strconv.ParseUint(result[1], 10, 32)
	flushed, err3 := protocol.ParseLSN(result[2])
	if err := errors.Join(err1, err2, err3); err != nil {
		return Identity{}, fmt.Errorf("invalid answer to IDENTIFY_SYSTEM: %w", err)
	}
	return Identity{
		SystemID: protocol.SystemID(systemID), Timeline: protocol.TimelineID(timeline), Flushed: flushed,
	}, nil
}

// HistoryFile fetches a timeline's history file. The first timeline has none, and a
// server may lack others.
func (c *Conn) HistoryFile(timeline protocol.TimelineID) (content []byte, found bool, err error) {
	if timeline == 1 {
		return nil, false, nil
	}
	result, err := c.queryRow(fmt.Sprintf("TIMELINE_HISTORY %d", timeline), 2)
	if protocol.CodeOf(err) == protocol.UndefinedFile {
		return nil, false, nil
	}
	if err != nil {
		return nil, false, err
	}
	return []byte(result[1]), true, nil
}

// History fetches and parses a timeline's history.
func (c *Conn) History(timeline protocol.TimelineID) (protocol.History, error) {
	content, _, err := c.HistoryFile(timeline)
	if err != nil {
		return nil, err
	}
	return protocol.ParseHistory(timeline, content)
}

// Verify returns an error unless the server belongs to the cluster system, and has the WAL of history up to end.
func (c *Conn) Verify(system protocol.SystemID, history protocol.History, end protocol.LSN) error {
	identity, err := c.Identify()
	if err != nil {
		return err
	}
	theirs, err := c.History(identity.Timeline)
	if err == nil && (identity.SystemID != system || theirs.Fork(history) < end || identity.Flushed < end) {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the server at %s does not have the WAL that the spool came from", c.RemoteAddr())
	}
	return err
}

// Show returns the value of a setting. The name is not quoted, so it must not come from a client.
func (c *Conn) Show(name string) (string, error) {
	result, err := c.queryRow("SHOW "+name, 1)
	if err != nil {
		return "", err
	}
	return result[0], nil
}

// SynchronizedSlotsSetting names the physical slots that logical failover slots wait for.
const SynchronizedSlotsSetting = "synchronized_standby_slots"

// StandbyNamesSetting names the standbys that commits wait for.
const StandbyNamesSetting = "synchronous_standby_names"

// OwnSlotSetting names the slot that a server uses when it is a standby.
const OwnSlotSetting = "primary_slot_name"

// HasSynchronizedSlots reports whether the upstream knows SynchronizedSlotsSetting.
func (c *Conn) HasSynchronizedSlots() bool { return c.MajorVersion() >= 17 }

// Lists reports whether a setting that lists slots or standbys has the name.
func Lists(list, name string) bool { return protocol.ParseStandbyNames(list).Has(name) }
