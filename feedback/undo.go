package feedback

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

const publishRows = protocol.PublishInsert | protocol.PublishUpdate | protocol.PublishDelete

// Listings has, for the tables that a publication lists, the last transaction that listed the table, an ancestor of it
// or a schema of those.
type Listings map[protocol.RelationID]protocol.FullXID

// UndoView is how a slot sees the tables of the transactions that are to be undone.
type UndoView struct {
	Publications map[string]protocol.Publication
	Listings     map[string]Listings
	// Oldest is the oldest of those transactions.
	Oldest protocol.FullXID
	// Settings are those that the values were written under, as text unless Binary is set.
	Settings map[string]string
	Binary   bool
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
	var kept []protocol.ColumnFacts
	for _, c := range table.Columns {
		switch sent, setting := slices.Contains(published, c.Name), v.inexact(c.Type); {
		case !sent && !c.Generated:
			return table, CannotUndo(table.Name, "a column list leaves out its column %q", c.Name).WithHint(otherSlot)
		case sent && setting != "":
			return table, CannotUndo(table.Name, "the slot's consumer has %s = %s, so the column %q may not come back the same",
				setting, v.Settings[setting], c.Name).WithHint("Use a subscription's slot.")
		case sent:
			kept = append(kept, c)
		}
	}
	table.Columns = kept
	if slices.ContainsFunc(table.Key, func(name string) bool { return table.Column(name) < 0 }) {
		table.Key = nil
	}
	table.HiddenSibling = slices.ContainsFunc(table.Siblings, v.hides)
	table.DoubtfulIdentity = table.PartitionsAltered >= v.Oldest
	table.Referenced = slices.Clone(table.Referenced)
	for i, key := range table.Referenced {
		table.Referenced[i].Hidden = slices.ContainsFunc(key.ChildLeaves, v.hides)
		table.Referenced[i].HiddenTruncate = slices.ContainsFunc(key.ChildLeaves, func(leaf protocol.RelationID) bool {
			return !v.showsTruncate(key.Child.ID, leaf)
		})
	}
	if table.Always != "" {
		return table, CannotUndo(table.Name, "its trigger or rule %q is enabled ALWAYS, and would act again", table.Always).
			WithHint("Enable it in the ordinary way until the undo is over.")
	}
	return table, checkForeignKeys(&table)
}

// inexact returns a setting under which the text of a type's values may be read as other values, or "". Floats are
// rounded. Other styles of dates than ISO abbreviate time zones, and may be read with day and month swapped.
func (v UndoView) inexact(typeOID uint32) string {
	digits, err := strconv.Atoi(v.Settings["extra_float_digits"])
	style := strings.ToUpper(v.Settings["datestyle"])
	switch {
	case v.Binary:
	case err == nil && digits < 1 && protocol.Shapes("extra_float_digits", typeOID):
		return "extra_float_digits"
	case style != "" && !strings.HasPrefix(style, "ISO") && protocol.Shapes("datestyle", typeOID):
		return "datestyle"
	}
	return ""
}

// UndoSettings returns the settings under which an undo writes and reads values, for those of a stream. They are always
// exact: a binary stream's may not be, and would then spoil a subscriber's values.
func UndoSettings(stream map[string]string) map[string]string {
	settings := map[string]string{}
	maps.Copy(settings, stream)
	settings["datestyle"], settings["extra_float_digits"] = "ISO", "3"
	delete(settings, "client_encoding")
	return settings
}

// SplitSettings parts the settings that change how names are written, in a catalog query too, from all others.
func SplitSettings(settings map[string]string) (values, names map[string]string) {
	values, names = map[string]string{}, map[string]string{}
	for name, value := range settings {
		if name == "search_path" || name == "quote_all_identifiers" {
			names[name] = value
		} else {
			values[name] = value
		}
	}
	return values, names
}

// alteredSince reports whether a publication may have had a table in another way, or not at all, at the time.
func (v UndoView) alteredSince(name string, t protocol.PublishedTable) bool {
	return max(t.Joined, v.Listings[name][t.ID], v.Publications[name].Altered) >= v.Oldest
}

// actions returns the operations of the publications that have had a fitting table, without a filter, all along.
func (v UndoView) actions(fits func(protocol.PublishedTable) bool) (actions protocol.Actions) {
	for name, p := range v.Publications {
		for _, t := range p.Tables {
			if t.Filter == "" && fits(t) && !v.alteredSince(name, t) {
				actions |= p.Actions
			}
		}
	}
	return actions
}

// hides reports whether the stream may lack a change to a row of a table, under its name and its ancestors'.
func (v UndoView) hides(id protocol.RelationID) bool {
	has := func(t protocol.PublishedTable) bool { return t.ID == id || slices.Contains(t.Partitions, id) }
	return v.actions(has)&publishRows != publishRows
}

// showsTruncate reports whether the stream shows that a TRUNCATE of a table has emptied one of its leaves. It has none
// under the name of an ancestor that was not truncated itself.
func (v UndoView) showsTruncate(table, leaf protocol.RelationID) bool {
	has := func(t protocol.PublishedTable) bool {
		return t.ID == leaf || slices.Contains(t.Partitions, leaf) && !slices.Contains(t.Partitions, table)
	}
	return v.actions(has)&protocol.PublishTruncate != 0
}

// narrowing says why some changes to a table may be missing or disguised. It returns "" if none are.
func (v UndoView) narrowing(id protocol.RelationID) string {
	var published protocol.Actions
	for name, p := range v.Publications {
		for _, t := range p.Tables {
			if t.ID != id {
				continue
			}
			if v.alteredSince(name, t) {
				return fmt.Sprintf("the publication %q has been altered since, and may have left something out", name)
			}
			published |= p.Actions
		}
	}
	switch {
	case published&publishRows != publishRows:
		return "its inserts, updates and deletes are not all published"
	case v.hides(id):
		return "its row filter hides rows, and makes inserts and deletes of some updates"
	}
	return ""
}

// WhyConsumerDiffers says why a slot's consumer may not have the primary's rows in any table, or returns "". skipsGone
// says that the gate still has a skip of an item that has left the spool.
func (g Gate) WhyConsumerDiffers(skipsGone bool) string {
	switch {
	case g.Skipped, skipsGone:
		return "a skipped transaction has left the spool, so that its tables are not known"
	case g.Accepted != Stretch{}:
		return "the slot was resumed past a backlog that did not fit its publications or options"
	}
	return ""
}

// Recoded reports whether a consumer's bytes are neither UTF-8 nor those that the database has, and whether their text
// is then still known.
func Recoded(client, server string) (recoded, known bool) {
	recoded = client != "UTF8" && client != server
	return recoded, !recoded || server == "UTF8" || client != "SQL_ASCII" && server != "SQL_ASCII"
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
