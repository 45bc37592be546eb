package feedback

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// Count is how many changes of one kind a transaction makes to one table.
type Count struct {
	Relation protocol.RelationID
	Table    protocol.QualifiedName
	Op       protocol.Op
	Rows     uint64
}

// Tally counts a transaction's changes, by table and kind.
type Tally []Count

// Match picks transactions by their changes. It serves as a hold rule, and as a filter when a queue is listed. A zero
// field allows anything.
type Match struct {
	Op      protocol.Op            `json:"op,omitzero"`
	Table   protocol.QualifiedName `json:"table,omitzero"`
	MinRows uint64                 `json:"min_rows,omitzero"`
}

// Matches reports whether a transaction has enough changes that fit, over all its
// tables. A TRUNCATE does not say how many rows it removes, so it is always enough. So is a table with other
// columns, which only a match of that kind looks at.
func (m Match) Matches(tally Tally) bool {
	var rows uint64
	for _, c := range tally {
		anyOp := m.Op == "" && c.Op != protocol.OpSchema
		if !anyOp && m.Op != c.Op || m.Table.Name != "" && !m.Table.Selects(c.Table) {
			continue
		}
		rows += c.Rows
		if rows >= m.MinRows || c.Op == protocol.OpTruncate || c.Op == protocol.OpSchema {
			return true
		}
	}
	return false
}

// String writes a hold rule as the config file does.
func (m Match) String() string {
	var parts []string
	if m.Op != "" {
		parts = append(parts, fmt.Sprintf("op = %q", m.Op))
	}
	if m.Table.Name != "" {
		parts = append(parts, fmt.Sprintf("table = %q", m.Table))
	}
	if m.MinRows != 0 {
		parts = append(parts, fmt.Sprintf("min_rows = %d", m.MinRows))
	}
	return "{ " + strings.Join(parts, ", ") + " }"
}

// HoldRulesNeedRows is the error for a stream of an opaque plugin whose slot has hold rules. Sending it unchecked would
// let through what they are to stop.
func HoldRulesNeedRows(slot protocol.SlotName, plugin protocol.Plugin) error {
	return protocol.Errorf(protocol.FeatureNotSupported,
		"replication slot %q has a hold rule, which needs the rows of pgoutput, and its output plugin is %s", slot, plugin).
		WithHint("Remove the slot's hold rules from the relay's config file. A delay and a stop point work with any plugin.")
}
