package main

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// cellWidth is where a table cuts a value.
	cellWidth = 60
	// A table's columns are aligned for so many lines, or bytes, at a time.
	tableLines, tableBytes = 500, 1 << 20
)

func (a *app) queueShow() *cobra.Command {
	var (
		selector admin.Selector
		page     admin.RowsRequest
		sql      bool
	)
	command := a.onSlot("queue", "show SLOT", "Show the rows of a transaction, by default the next",
		func(command *cobra.Command, relay *admin.Client, slot protocol.SlotName) error {
			found, err := relay.Find(command.Context(), slot, selector)
			if err != nil {
				return err
			}
			page.CommitLSN = found.CommitLSN
			form := rowTable(found.Transaction)
			if a.json {
				form = jsonArray[admin.Row]()
			} else if sql {
				form = sqlScript(found)
			}
			return form.print(command.OutOrStdout(), relay.Rows(command.Context(), slot, page))
		})
	command.Long = command.Short + ".\n\n" + fmt.Sprintf("The table cuts values at %d characters; --json and --sql have them whole.\n", cellWidth) + timeHelp
	selectorFlags(command, &selector, false)
	flags := command.Flags()
	flags.BoolVar(&sql, "sql", false, "print statements that make the same changes")
	flags.Var(one("TABLE", &page.Table, protocol.ParseQualifiedName), "table", "only the rows of this table")
	flags.Var(one("OP", &page.Op, parseOp), "op", "only inserts, updates, deletes, truncates or messages")
	flags.Var(one("N", &page.Limit, parseCount), "limit", "at most so many rows")
	flags.Var(one("N", &page.After, parseCount), "after", "begin after the row with this number")
	command.PreRunE = func(*cobra.Command, []string) error {
		if sql && a.json {
			return errors.New("give either --sql or --json")
		}
		return nil
	}
	return command
}

func title(t admin.Transaction) string {
	return fmt.Sprintf("%s, committed %s: %s%s", admin.Ref{XID: t.XID, CommitLSN: t.CommitLSN}, admin.Point{Time: t.CommitTime}, t.Brief(), marks(t))
}

// rowTable prints a table for each run of rows with the same columns.
func rowTable(t admin.Transaction) form[admin.Row] {
	var (
		heading []string
		lines   [][]string
		size    int
	)
	flush := func() (text string) {
		if len(lines) > 0 {
			text = "\n" + table(append([][]string{slices.Clone(heading)}, lines...))
		}
		lines, size = nil, 0
		return text
	}
	head := harmless(title(t)) + "\n"
	return form[admin.Row]{
		head: head,
		item: func(row admin.Row) (text string, err error) {
			columns := row.New
			if columns == nil {
				columns = row.Old
			}
			next := []string{"ROW", "OP", "TABLE"}
			for _, c := range columns {
				next = append(next, c.Name)
			}
			if !slices.Equal(next, heading) || len(lines) >= tableLines || size >= tableBytes {
				text, heading = flush(), next
			}
			op := string(row.Op)
			if row.Skipped {
				op += " (skipped)"
			}
			lines = append(lines, append([]string{fmt.Sprint(row.Row), op, orDash(row.Table.String())}, cells(columns, columns)...))
			if row.New != nil && row.Old != nil {
				lines = append(lines, append([]string{"", "  was", ""}, cells(columns, row.Old)...))
			}
			size += len(columns) * cellWidth
			return text, nil
		},
		tail: func(items int) string { return ifNone(head+"no rows\n")(items) + flush() },
	}
}

// cells puts values under their columns. They are in the same order, but some may be missing.
func cells(columns, values []admin.Column) []string {
	texts := make([]string, len(columns))
	for i, c := range columns {
		if len(values) > 0 && values[0].Name == c.Name {
			texts[i], values = cell(values[0]), values[1:]
		}
	}
	return texts
}

// cell quotes a value that could be taken for something else.
func cell(c admin.Column) string {
	switch {
	case c.Unchanged:
		return "(unchanged)"
	case c.Value == nil:
		return "NULL"
	}
	text, cut := *c.Value, ""
	if short := fmt.Sprintf("%.*s", cellWidth, text); len(short) < len(text) {
		text, cut = short, fmt.Sprintf("... (%d characters)", utf8.RuneCountInString(text))
	}
	if c.Format != "" {
		return fmt.Sprintf("(%s) %s%s", c.Format, text, cut)
	}
	if text == "" || text == "NULL" || text == "(unchanged)" || text != strings.TrimSpace(harmless(text)) || text[0] == '"' {
		text = strconv.QuoteToGraphic(text)
	}
	return text + cut
}
