package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/undo"
)

// The statements of an undo call their table t, so that no column is taken for a variable of PL/pgSQL. They compare
// values by their text, which every type has, and which tells 1.0 from 1.00.

// plainEquality matches the types whose = is true wherever their texts are equal, and may find a row by an index.
var plainEquality = regexp.MustCompile(`^(smallint|integer|bigint|uuid|date|text|character varying.*|timestamp.*zone)$`)

// exactEquality matches the types whose = is true only where their texts are equal.
var exactEquality = regexp.MustCompile(`^(smallint|integer|bigint|uuid|date|timestamp.*zone)$`)

// undoStatement returns the statement that takes a step back, or "" if the step has changed nothing.
func undoStatement(step undo.Step) string {
	t := step.Table
	if step.After == nil {
		return insertInto(t, stored(t), func(place int) string { return literal(step.Before[place]) }, "")
	}
	if step.Before == nil {
		return expectRow(step, "DELETE FROM "+ownTable(t.TableRef)+" t WHERE "+findRow(step, stored(t)))
	}
	changed := slices.DeleteFunc(stored(t), func(place int) bool { return !step.ChangesAt(place) })
	if len(changed) == 0 {
		return ""
	}
	where := findRow(step, guarded(step, changed))
	if replacesRow(step) {
		value := func(place int) string {
			if step.ChangesAt(place) {
				return typed(t, step.Before, place)
			}
			return column(t, place)
		}
		return expectRow(step, fmt.Sprintf("WITH gone AS (DELETE FROM %s t WHERE %s RETURNING t.*) %s",
			ownTable(t.TableRef), where, insertInto(t, stored(t), value, "gone t")))
	}
	set := commaList(changed, func(place int) string {
		return protocol.PrintableIdentifier(t.Columns[place].Name) + " = " + literal(step.Before[place])
	})
	return expectRow(step, fmt.Sprintf("UPDATE %s t SET %s WHERE %s", ownTable(t.TableRef), set, where))
}

// replacesRow reports whether the step is an update whose undo deletes the row and inserts it again. No UPDATE can set
// a column that is always generated as an identity.
func replacesRow(step undo.Step) bool {
	return step.Before != nil && step.After != nil && slices.ContainsFunc(step.Table.Columns,
		func(c protocol.ColumnFacts) bool { return c.AlwaysIdentity && step.Changes(c.Name) })
}

// stored returns the places of the columns that are not generated.
func stored(t *protocol.TableFacts) (places []int) {
	for place, c := range t.Columns {
		if !c.Generated {
			places = append(places, place)
		}
	}
	return places
}

// guarded returns the columns that must be as an update has left them: those that it has changed, and the rest of any
// foreign key that it has changed a part of.
func guarded(step undo.Step, changed []int) []int {
	places := slices.Clone(changed)
	add := func(columns []string) {
		for _, name := range columns {
			if step.Changes(columns...) {
				places = append(places, step.Table.Column(name))
			}
		}
	}
	for _, key := range step.Table.References {
		add(key.ChildColumns)
	}
	for _, key := range step.Table.Referenced {
		add(key.ParentColumns)
	}
	slices.Sort(places)
	return slices.Compact(places)
}

// insertInto returns an INSERT of one row. If from is not empty, the values are selected from that.
func insertInto(t *protocol.TableFacts, places []int, value func(place int) string, from string) string {
	if len(places) == 0 {
		return "INSERT INTO " + t.Name.Printable() + " DEFAULT VALUES"
	}
	names := commaList(places, func(place int) string { return protocol.PrintableIdentifier(t.Columns[place].Name) })
	source := "VALUES (" + commaList(places, value) + ")"
	if from != "" {
		source = "SELECT " + commaList(places, value) + " FROM " + from
	}
	return fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE %s", t.Name.Printable(), names, source)
}

// findRow returns the condition for the row that a step has left, provided that some columns still have their values.
// The key is among those, since its index may tell values apart that = takes for equal.
//
// In a table without a key all columns must have their values. Of equal rows the condition picks the first that was
// written since the step's transaction began, so that an older one is not taken for it. It locks that row, since some
// releases of PostgreSQL do not check a ctid again after they have waited for another update.
func findRow(step undo.Step, guard []int) string {
	t, row := step.Table, step.After
	var conditions []string
	for place, c := range t.Columns {
		narrows := len(t.Key) == 0 && !c.Generated && row[place].Value != nil && plainEquality.MatchString(c.TypeSQL)
		if narrows || slices.Contains(t.Key, c.Name) {
			conditions = append(conditions, column(t, place)+equals(c)+typed(t, row, place))
		}
		if slices.Contains(t.Key, c.Name) && !exactEquality.MatchString(c.TypeSQL) && !slices.Contains(guard, place) {
			guard = append(slices.Clone(guard), place)
		}
	}
	if len(t.Key) == 0 {
		guard = stored(t)
	}
	where := strings.Join(append(conditions, columnsText(t, guard)+" = "+rowText(t, row, guard)), " AND ")
	if len(t.Key) > 0 {
		return where
	}
	return fmt.Sprintf("(t.tableoid, t.ctid) = (SELECT t.tableoid, t.ctid FROM %s t WHERE %s "+
		"AND age(t.xmin) <= age('%d'::xid) ORDER BY age(t.xmin) DESC LIMIT 1 FOR UPDATE)",
		ownTable(t.TableRef), where, step.XID)
}

// expectRow returns a statement that runs another, and fails if that finds no row.
func expectRow(step undo.Step, statement string) string {
	t, which := step.Table, "row"
	if len(t.Key) > 0 {
		var values []string
		for _, name := range t.Key {
			values = append(values, cell(step.After[t.Column(name)]))
		}
		which = "row (" + strings.Join(values, ", ") + ")"
	}
	message := fmt.Sprintf("cannot undo row %d of transaction %d: its %s in %s has changed since, or is gone",
		step.Row, step.XID, which, t.Name)
	return doBlock("%s; IF NOT FOUND THEN RAISE USING MESSAGE = %s; END IF;", statement, protocol.PrintableText(message))
}

// checkNotBack returns a statement that fails if another transaction has written one of some rows since one has
// deleted them. It does for a table without a key what the unique index does for others.
func checkNotBack(t *protocol.TableFacts, xid protocol.XID, rows string) string {
	message := fmt.Sprintf("cannot undo transaction %d: a row that it has removed from %s is there again", xid, t.Name)
	return doBlock("IF EXISTS (SELECT FROM %s t WHERE age(t.xmin) BETWEEN 1 AND age('%d'::xid) - 1 AND %s IN "+
		"(SELECT unnest(ARRAY[%s]))) THEN RAISE USING MESSAGE = %s; END IF;",
		ownTable(t.TableRef), xid, columnsText(t, stored(t)), rows, protocol.PrintableText(message))
}

// checkForeignKey returns a statement that fails if the child has one of some values and the parent has not. It locks
// the parent's rows as the foreign key itself would. The values have the types of some columns of t.
func checkForeignKey(t *protocol.TableFacts, columns []string, key protocol.ForeignKey, rows string) string {
	has := func(table protocol.TableRef, names []string) string {
		conditions := make([]string, len(names))
		for i, name := range names {
			operator := equals(t.Columns[t.Column(columns[i])])
			conditions[i] = fmt.Sprint("t.", protocol.PrintableIdentifier(name), operator, "v.column", i+1)
		}
		return "SELECT FROM " + ownTable(table) + " t WHERE " + strings.Join(conditions, " AND ")
	}
	message := fmt.Sprintf("cannot undo: by the foreign key %q, %s would refer to a row that %s lacks: ",
		key.Name, key.Child.Name, key.Parent.Name)
	return doBlock("DECLARE lacking text; BEGIN SELECT v::text INTO lacking FROM (VALUES %s) v "+
		"WHERE CASE WHEN EXISTS (%s FOR KEY SHARE) THEN false ELSE EXISTS (%s) END LIMIT 1; "+
		"IF FOUND THEN RAISE foreign_key_violation USING MESSAGE = %s || lacking; END IF; END;",
		rows, has(key.Parent, key.ParentColumns), has(key.Child, key.ChildColumns), protocol.PrintableText(message))
}

// advanceSequences returns statements that move a table's sequences past the values in their columns.
func advanceSequences(t *protocol.TableFacts) (sql string) {
	for place, c := range t.Columns {
		if c.Sequence.Name == "" {
			continue
		}
		sql += doBlock("PERFORM setval(q.seqrelid, v.last) FROM pg_sequence q, %s s, LATERAL (SELECT "+
			"CASE WHEN q.seqincrement > 0 THEN max(%s) ELSE min(%[2]s) END AS last FROM %s t) v "+
			"WHERE q.seqrelid = %s::regclass AND v.last BETWEEN q.seqmin AND q.seqmax "+
			"AND sign(v.last::numeric - s.last_value) * q.seqincrement >= 0;",
			c.Sequence.Printable(), column(t, place), ownTable(t.TableRef), nameLiteral(c.Sequence)) + ";\n"
	}
	return sql
}

// ownTable names a table with its partitions, and without the tables that inherit from it.
func ownTable(t protocol.TableRef) string {
	if t.Partitioned {
		return t.Name.Printable()
	}
	return "ONLY " + t.Name.Printable()
}

func column(t *protocol.TableFacts, place int) string {
	return "t." + protocol.PrintableIdentifier(t.Columns[place].Name)
}

func equals(c protocol.ColumnFacts) string {
	if c.EqualityIn == "" {
		return " = "
	}
	return " OPERATOR(" + protocol.PrintableIdentifier(c.EqualityIn) + ".=) "
}

var quotedIdentifier = regexp.MustCompile(`"([^"]|"")+"`)

// typed returns a value as a literal of its column's type.
func typed(t *protocol.TableFacts, row undo.Row, place int) string {
	name := t.Columns[place].TypeSQL
	if strings.ContainsFunc(name, unicode.IsControl) {
		name = quotedIdentifier.ReplaceAllStringFunc(name, func(quoted string) string {
			return protocol.PrintableIdentifier(strings.ReplaceAll(quoted[1:len(quoted)-1], `""`, `"`))
		})
	}
	return literal(row[place]) + "::" + name
}

func columnsText(t *protocol.TableFacts, places []int) string {
	return "ROW(" + commaList(places, func(place int) string { return column(t, place) }) + `)::text COLLATE "C"`
}

func rowText(t *protocol.TableFacts, row undo.Row, places []int) string {
	return "ROW(" + commaList(places, func(place int) string { return typed(t, row, place) }) + ")::text"
}

func commaList(places []int, text func(place int) string) string {
	texts := make([]string, len(places))
	for i, place := range places {
		texts[i] = text(place)
	}
	return strings.Join(texts, ", ")
}
