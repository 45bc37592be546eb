package upstream

import (
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// PublicationNames returns the names of the database's publications, in order.
func (c *Conn) PublicationNames() (names []string, err error) {
	rows, err := c.Query("SELECT pubname FROM pg_catalog.pg_publication")
	for _, row := range rows {
		names = append(names, row[0])
	}
	slices.Sort(names)
	return names, err
}

// SettingsAfter gives the session some settings, and returns all of feedback.ShapingSettings as the server then spells
// them.
func (c *Conn) SettingsAfter(given map[string]string) (map[string]string, error) {
	for _, name := range slices.Sorted(maps.Keys(given)) {
		_, err := c.exec(fmt.Sprintf("SELECT pg_catalog.set_config(%s, false)", textList([]string{name, given[name]})))
		if err != nil {
			return nil, err
		}
	}
	settings := map[string]string{}
	for _, name := range feedback.ShapingSettings {
		value, err := c.Show(name)
		if err != nil {
			return nil, err
		}
		settings[name] = value
	}
	return settings, nil
}

// HorizonOf returns a slot's xmins with their epochs, which pg_replication_slots leaves out.
func (c *Conn) HorizonOf(slot feedback.ServerSlot) (protocol.Horizon, error) {
	row, err := c.queryRow("SELECT pg_catalog.pg_snapshot_xmax(pg_catalog.pg_current_snapshot())", 1)
	if err != nil {
		return protocol.Horizon{}, err
	}
	number, err := strconv.ParseUint(row[0], 10, 64)
	now := protocol.FullXID(number)
	return protocol.Horizon{Xmin: now.Widen(slot.Xmin), CatalogXmin: now.Widen(slot.CatalogXmin)}, err
}
