package feedback

import (
	"fmt"
	"slices"
	"strconv"

	"github.com/walrelay/walrelay/protocol"
)

const publishRows = protocol.PublishInsert | protocol.PublishUpdate | protocol.PublishDelete

// UndoView is how a slot sees the tables of the transactions that are to be undone.
type UndoView struct {
	Publications map[string]protocol.Publication
	// Oldest is the oldest of those transactions.
	Oldest protocol.FullXID
	// Settings are those that the values were written under.
	Settings map[string]string
}

// CannotUndo returns the refusal to undo the changes to a table, for the formatted cause.
func CannotUndo(table protocol.QualifiedName, format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"cannot undo the changes to %s: %s", table, fmt.Sprintf(format, args...))
}

// Admit returns a table with only the columns that are published, or the reason why the slot's stream may not show all
// that a transaction has done to it.
func (v UndoView) Admit(table protocol.TableFacts, published []string) (protocol.TableFacts, error) {
	const otherSlot = "Use a slot whose publications have all rows, columns and operations of the table."
	if cause := v.narrowing(table.ID); cause != "" {
		return table, CannotUndo(table.Name, "%s", cause).WithHint(otherSlot)
	}
	digits, err := strconv.Atoi(v.Settings["extra_float_digits"])
	rounds := err == nil && digits < 1
	var kept []protocol.ColumnFacts
	for _, c := range table.Columns {
		switch sent := slices.Contains(published, c.Name); {
		case !sent && !c.Generated:
			return table, CannotUndo(table.Name, "a column list leaves out its column %q", c.Name).WithHint(otherSlot)
		case sent && rounds && protocol.Shapes("extra_float_digits", c.Type):
			return table, CannotUndo(table.Name,
				"the slot's consumer has extra_float_digits = %d, which may have rounded the column %q", digits, c.Name)
		case sent:
			kept = append(kept, c)
		}
	}
	table.Columns = kept
	if slices.ContainsFunc(table.Key, func(name string) bool { return table.Column(name) < 0 }) {
		table.Key = nil
	}
	table.Referenced = slices.Clone(table.Referenced)
	for i, key := range table.Referenced {
		table.Referenced[i].Hidden = slices.ContainsFunc(key.ChildLeaves, func(leaf protocol.RelationID) bool {
			return v.whole(leaf)&publishRows != publishRows
		})
	}
	if table.Always != "" {
		return table, CannotUndo(table.Name, "its trigger or rule %q is enabled ALWAYS, and would act again", table.Always).
			WithHint("Enable it in the ordinary way until the undo is over.")
	}
	return table, checkForeignKeys(&table)
}

// whole returns the operations that are published for all rows of a table, under its name or an ancestor's.
func (v UndoView) whole(id protocol.RelationID) (actions protocol.Actions) {
	for _, p := range v.Publications {
		for _, t := range p.Tables {
			if t.Filter == "" && (t.ID == id || slices.Contains(t.Partitions, id)) {
				actions |= p.Actions
			}
		}
	}
	return actions
}

// narrowing says why some changes to a table may be missing or disguised. It returns "" if none are.
func (v UndoView) narrowing(id protocol.RelationID) string {
	var published protocol.Actions
	for name, p := range v.Publications {
		for _, t := range p.Tables {
			if t.ID != id {
				continue
			}
			if t.Joined > v.Oldest {
				return fmt.Sprintf("the publication %q has been altered since, and may have left something out", name)
			}
			published |= p.Actions
		}
	}
	switch {
	case published&publishRows != publishRows:
		return "its inserts, updates and deletes are not all published"
	case v.whole(id)&publishRows != publishRows:
		return "its row filter hides rows, and makes inserts and deletes of some updates"
	}
	return ""
}

// checkForeignKeys refuses a table with a foreign key that cannot be checked by the values in the stream.
func checkForeignKeys(table *protocol.TableFacts) error {
	unknown := func(name string) bool { return table.Column(name) < 0 || table.Columns[table.Column(name)].Generated }
	for i, key := range slices.Concat(table.References, table.Referenced) {
		own := key.ParentColumns
		if i < len(table.References) {
			own = key.ChildColumns
		}
		if key.Temporal || slices.ContainsFunc(own, unknown) {
			return CannotUndo(table.Name, "the foreign key %q has a PERIOD or a generated column", key.Name)
		}
	}
	return nil
}
