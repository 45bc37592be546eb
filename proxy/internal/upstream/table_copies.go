package upstream

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// EndOfTableCopies returns a position by which all the subscribers' table copies in the connection's database have
// ended, or zero if one still has its slot.
func (c *Conn) EndOfTableCopies() (protocol.LSN, error) {
	names, err := c.Query("SELECT slot_name FROM pg_catalog.pg_replication_slots " +
		"WHERE database = pg_catalog.current_database() AND pg_catalog.starts_with(slot_name, 'pg_')")
	if err != nil || slices.ContainsFunc(names, func(row []string) bool { return protocol.SlotName(row[0]).TableSync() }) {
		return 0, err
	}
	return c.WALEnd()
}
