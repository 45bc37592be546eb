package upstream

import (
	"context"
	"fmt"
	"regexp"
	"strconv"

	"github.com/walrelay/walrelay/protocol"
)

// pluginQuery is about a slot that logicalSlotQuery does not call usable. It gives the slot's plugin, and whether the
// slot is usable apart from that and from being two-phase. It is a query of its own so that an older relay still knows
// the other.
const pluginQuery = `SELECT plugin, database = pg_catalog.current_database() ` +
	`AND NOT temporary AND restart_lsn IS NOT NULL AND wal_status <> 'lost' ` +
	`AND NOT j @> '{"synced": true}' AND NOT j @> '{"conflicting": true}', two_phase, j ->> 'two_phase_at' ` +
	`FROM pg_catalog.pg_replication_slots s, pg_catalog.to_jsonb(s) j ` +
	`WHERE slot_type = 'logical' AND slot_name = '%s'`

var pluginPattern = slotQueryPattern(pluginQuery)

// inspectPlugin fills in the plugin of a slot, whether it is two-phase, and whether it is usable all the same.
func (c *Conn) inspectPlugin(name protocol.SlotName, slot *LogicalSlot) error {
	result, err := c.exec(fmt.Sprintf(pluginQuery, name))
	if err != nil || len(result) < 4 {
		return err
	}
	plugin, known := protocol.PluginNamed(result[0])
	slot.Plugin, slot.TwoPhase = plugin, result[2] == "t"
	slot.Usable = known && result[1] == "t" && plugin.Opaque() != slot.TwoPhase
	if slot.TwoPhase && result[3] != "" {
		slot.TwoPhaseAt, err = protocol.ParseLSN(result[3])
	}
	return err
}

// pluginRow returns the answer to pluginQuery.
func (s LogicalSlot) pluginRow() []protocol.Field {
	return []protocol.Field{
		protocol.NewField("plugin", protocol.Text, s.Plugin.String()),
		protocol.NewField("usable", protocol.Text, strconv.FormatBool(s.Usable)[:1]),
		protocol.NewField("two_phase", protocol.Text, strconv.FormatBool(s.TwoPhase)[:1]),
		protocol.NewField("two_phase_at", protocol.Text, s.TwoPhaseAt.String()),
	}
}

// slotQueryPattern matches a query whose only argument is a slot's name.
func slotQueryPattern(query string) *regexp.Regexp {
	return regexp.MustCompile("^" + fmt.Sprintf(regexp.QuoteMeta(query), "([a-z0-9_]+)") + "$")
}

// CheckPluginOptions returns the error that the opaque plugin of an inactive slot has for a selection's options. It
// decodes nothing. The server must have the slot itself, and not a relay.
func (c *Conn) CheckPluginOptions(ctx context.Context, slot protocol.SlotName, selection protocol.Selection) error {
	var texts []string
	for _, option := range selection.FeedOptions() {
		texts = append(texts, option.Name, option.Value)
	}
	_, err := c.execWaiting(ctx, advanceTimeout, fmt.Sprintf(
		"SELECT count(*) FROM pg_catalog.pg_logical_slot_peek_binary_changes('%s', '0/1', 1, VARIADIC ARRAY[%s]::text[])",
		slot, textList(texts)))
	return err
}
