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
	"github.com/walrelay/walrelay/proxy/adminclient"
)

const (
	// cellWidth is the number of characters after which a table cuts a value off.
	cellWidth = 60
	// A table's columns are aligned over at most tableLines lines, or about tableBytes bytes. Then a new table begins.
	tableLines, tableBytes = 500, 1 << 20
)

func (a *app) queueShow() *cobra.Command {
	var (
		selector admin.Selector
		page     admin.RowsRequest
		sql      bool
	)
	command := a.onSlot("queue", "show SLOT", "Show the rows of a transaction, by default the next",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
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
	command.Long = command.Short + ".\n\n" +
		fmt.Sprintf("The table cuts values at %d characters; --json and --sql have them whole.\n", cellWidth) + timeHelp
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

// title describes a transaction in the line above its rows.
func title(t admin.Transaction) string {
	ref, committed := admin.Ref{XID: t.XID, CommitLSN: t.CommitLSN}, admin.Point{Time: t.CommitTime}
	return fmt.Sprintf("%s, committed %s: %s%s", ref, committed, t.Brief(), labels(t))
}

// rowTable returns the text form of queue show: one table for each run of rows that have the same columns.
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
			line := []string{fmt.Sprint(row.Row), op, orDash(row.Table.String())}
			lines = append(lines, append(line, cells(columns, columns)...))
			if row.New != nil && row.Old != nil {
				lines = append(lines, append([]string{"", "  was", ""}, cells(columns, row.Old)...))
			}
			size += len(columns) * cellWidth
			return text, nil
		},
		tail: func(items int) string { return ifNone(head+"no rows\n")(items) + flush() },
	}
}

// cells returns a text for each column. The values are in the columns' order, and a column that has no value gets an
// empty text.
func cells(columns, values []admin.Column) []string {
	texts := make([]string, len(columns))
	for i, c := range columns {
		if len(values) > 0 && values[0].Name == c.Name {
			texts[i], values = cell(values[0]), values[1:]
		}
	}
	return texts
}

// cell formats a value for a table. It quotes text that could be misread, such as the word NULL or an empty string.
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
	looksSpecial := text == "" || text == "NULL" || text == "(unchanged)" || text[0] == '"'
	if looksSpecial || text != strings.TrimSpace(harmless(text)) {
		text = strconv.QuoteToGraphic(text)
	}
	return text + cut
}
