package main

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// readingSettings are the settings of a feed that decide how the text of its values must be parsed.
var readingSettings = []string{"datestyle", "intervalstyle", "lc_monetary", "timezone"}

// noEquality matches the built-in types, and their arrays, that have no = operator or one that does not test equality.
var noEquality = regexp.MustCompile(`^_?(json|jsonpath|xml|point|line|lseg|box|path|polygon|circle)$`)

// sqlScript returns the form that prints a transaction as SQL statements that make the same changes. The script has no
// control characters in its names and values, and means the same whatever standard_conforming_strings says.
func sqlScript(found admin.Found) form[admin.Row] {
	head := "-- " + harmless(title(found.Transaction)) + "\nSET client_encoding = 'UTF8';\nBEGIN;\n" +
		"-- The rows that triggers changed are below, so the next line keeps triggers from acting again.\n" +
		silenceTriggers(found.Tables) + ";\n"
	for _, name := range readingSettings {
		if value, set := found.Settings[name]; set {
			head += fmt.Sprintf("SET LOCAL %s = %s;\n", name, protocol.PrintableText(value))
		}
	}
	// Tables that refer to each other can only be truncated together, so a run of TRUNCATEs becomes one statement.
	var truncating []admin.Row
	truncate := func() string {
		defer func() { truncating = nil }()
		return truncateStatement(truncating)
	}
	return form[admin.Row]{
		head: head,
		item: func(row admin.Row) (text string, err error) {
			if row.Op != protocol.OpTruncate || len(truncating) > 0 && truncating[0].RestartIdentity != row.RestartIdentity {
				text = truncate()
			}
			if row.Op == protocol.OpTruncate {
				truncating = append(truncating, row)
				return text, nil
			}
			statement, err := rowStatement(row)
			return text + statement + "; -- row " + rowNote(row) + "\n", err
		},
		tail: func(items int) string { return ifNone(head)(items) + truncate() + "COMMIT;\n" },
	}
}

func rowNote(row admin.Row) string {
	if row.Skipped {
		return fmt.Sprint(row.Row, " (skipped)")
	}
	return fmt.Sprint(row.Row)
}

func truncateStatement(rows []admin.Row) string {
	if len(rows) == 0 {
		return ""
	}
	var (
		tables []protocol.QualifiedName
		notes  []string
	)
	for _, row := range rows {
		tables, notes = append(tables, row.Table), append(notes, rowNote(row))
	}
	option := ""
	if rows[0].RestartIdentity {
		option = " RESTART IDENTITY"
	}
	return fmt.Sprintf("%s; -- row %s\n", truncateOwnRows(tables, option), strings.Join(notes, ", "))
}

func rowStatement(row admin.Row) (string, error) {
	for _, c := range slices.Concat(row.Old, row.New) {
		if c.Format == admin.HexBinary {
			return "", protocol.Errorf(protocol.FeatureNotSupported,
				"row %d cannot be written as SQL: the column %q came in the binary format of its type",
				row.Row, c.Name).
				WithHint("Use --json, which has the bytes, or a slot without the option binary.")
		}
	}
	table := row.Table.Printable()
	switch row.Op {
	case protocol.OpInsert:
		if len(row.New) == 0 {
			return "INSERT INTO " + table + " DEFAULT VALUES", nil
		}
		// A publication's row filter can turn an update into an insert, which then lacks the unchanged TOASTed values.
		if i := slices.IndexFunc(row.New, func(c admin.Column) bool { return c.Unchanged }); i >= 0 {
			return "", protocol.Errorf(protocol.FeatureNotSupported,
				"row %d cannot be written as SQL: PostgreSQL did not send the value of the column %q",
				row.Row, row.New[i].Name).
				WithHint("Copy that row from the publisher, and pass over it with --limit and --after.")
		}
		names := join(row.New, ", ", func(c admin.Column) string { return protocol.PrintableIdentifier(c.Name) })
		values := join(row.New, ", ", literal)
		return fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE VALUES (%s)", table, names, values), nil
	case protocol.OpUpdate:
		return fmt.Sprintf("UPDATE %s SET %s WHERE %s", table, assignments(row), where(row)), nil
	case protocol.OpDelete:
		return fmt.Sprintf("DELETE FROM %s WHERE %s", table, where(row)), nil
	default:
		return "-- a logical message: " + join(row.New, ", ", literal), nil
	}
}

// identity returns the values of a row's replica identity, as they were before the change.
func identity(row admin.Row) []admin.Column {
	if row.Old != nil {
		return row.Old
	}
	return slices.DeleteFunc(slices.Clone(row.New), func(c admin.Column) bool { return !c.Key })
}

// assignments returns an UPDATE's SET list. It leaves out the columns that are known to stay the same, since an
// identity column cannot be set.
func assignments(row admin.Row) string {
	before := map[string]string{}
	for _, c := range identity(row) {
		before[c.Name] = literal(c)
	}
	stays := func(c admin.Column) bool { return c.Unchanged || before[c.Name] == literal(c) }
	changed := slices.DeleteFunc(slices.Clone(row.New), stays)
	if len(changed) == 0 && len(row.New) > 0 {
		name := protocol.PrintableIdentifier(row.New[len(row.New)-1].Name)
		return name + " = " + name
	}
	return join(changed, ", ", func(c admin.Column) string {
		return protocol.PrintableIdentifier(c.Name) + " = " + literal(c)
	})
}

// where returns the condition that finds the row to update or delete. Under REPLICA IDENTITY FULL a table can have
// equal rows, and the condition then picks one of them.
func where(row admin.Row) string {
	known := slices.DeleteFunc(slices.Clone(identity(row)), func(c admin.Column) bool { return c.Unchanged })
	conditions := join(known, " AND ", func(c admin.Column) string {
		name := protocol.PrintableIdentifier(c.Name)
		switch own := c.Type.Schema == protocol.CatalogSchema; {
		case c.Value == nil:
			return name + " IS NOT DISTINCT FROM NULL" // IS NULL would also fit a composite value of NULLs.
		case own && noEquality.MatchString(c.Type.Name):
			return fmt.Sprintf("%s::text = %s::%s::text", name, literal(c), c.Type.Printable())
		case own || c.Type.Name == "":
			return name + " = " + literal(c)
		}
		return fmt.Sprintf("%s::%s = %s::%[2]s", name, c.Type.Printable(), literal(c))
	})
	if !row.OldIsWhole {
		return conditions + " AND " + ownRows(row.Table)
	}
	return fmt.Sprintf("(tableoid, ctid) = (SELECT tableoid, ctid FROM %s WHERE %s AND %s LIMIT 1)",
		row.Table.Printable(), cmp.Or(conditions, "true"), ownRows(row.Table))
}

func join(columns []admin.Column, separator string, text func(admin.Column) string) string {
	texts := make([]string, len(columns))
	for i, c := range columns {
		texts[i] = text(c)
	}
	return strings.Join(texts, separator)
}

var hexByte = regexp.MustCompile("..")

func literal(c admin.Column) string {
	switch {
	case c.Value == nil:
		return "NULL"
	case c.Format == admin.HexText: // The server takes these bytes in its own encoding.
		return "E'" + hexByte.ReplaceAllString(*c.Value, `\x$0`) + "'"
	}
	return protocol.PrintableText(*c.Value)
}
