package upstream

import (
	"fmt"
	"strconv"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Activity returns where the server's WAL ends, and then the transactions that have an ID. Any role can see those.
func (c *Conn) Activity() (activity feedback.Activity, err error) {
	activity.End, err = c.WALEnd()
	if err != nil {
		return activity, err
	}
	// A snapshot would not do, since it lists no ID above the latest that has completed.
	rows, err := c.Query("SELECT transactionid FROM pg_locks " +
		"WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND granted")
	if err != nil {
		return activity, err
	}
	for _, columns := range rows {
		for _, text := range columns {
			xid, err := strconv.ParseUint(text, 10, 32)
			if err != nil {
				return activity, err
			}
			activity.Running = append(activity.Running, protocol.XID(xid))
		}
	}
	return activity, nil
}

// Walsenders returns the application_name of each row of pg_stat_replication, by its pid. Any role can see those.
func (c *Conn) Walsenders() (map[uint32]string, error) {
	rows, err := c.Query("SELECT pid, application_name FROM pg_stat_replication")
	names := map[uint32]string{}
	for _, columns := range rows {
		if len(columns) == 2 {
			pid, _ := strconv.ParseUint(columns[0], 10, 32) // Zero is nobody's.
			names[uint32(pid)] = columns[1]
		}
	}
	return names, err
}

// ActivePID returns the process that is using a slot, or zero if there is none or the upstream does not say. The name
// must be valid, and the connection in Logical mode.
func (c *Conn) ActivePID(name protocol.SlotName) (pid uint32) {
	result, _ := c.exec(fmt.Sprintf("SELECT active_pid FROM pg_catalog.pg_replication_slots WHERE slot_name = '%s'", name))
	if len(result) > 0 {
		_, _ = fmt.Sscan(result[0], &pid) // It may be NULL.
	}
	return pid
}
