package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

const timeHelp = "A TIME is written as in '2026-01-31 14:05:00+01', '14:05' or '10min ago'."

func (a *app) queueCommand() *cobra.Command {
	return group("queue", "Read and steer what a logical slot has yet to send",
		a.queueList(), a.queueShow(), a.queueStopBefore(), a.queueStep(), a.queueSkip("skip"), a.queueSkip("unskip"),
		a.queueUndo())
}

func (a *app) queueList() *cobra.Command {
	var filter admin.Filter
	command := a.onSlot("queue", "list SLOT", "List the transactions that the slot's consumer has not applied",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
			defer noteIfParked(command, relay, slot)
			transactions := relay.Queue(command.Context(), slot, filter)
			if a.json {
				return jsonArray[admin.Transaction]().print(command.OutOrStdout(), transactions)
			}
			return transactionTable(filter.Limit).print(command.OutOrStdout(), transactions)
		})
	command.Long = command.Short + ", oldest first.\n\n" + timeHelp
	command.Example = "  walrelay queue list reporting --op delete --min-rows 1000 --since '15min ago'"
	flags := command.Flags()
	flags.Var(one("TABLE", &filter.Table, protocol.ParseQualifiedName), "table", "only those that change this table")
	flags.Var(one("OP", &filter.Op, parseMatchOp), "op",
		"only those with an insert, update, delete, truncate or message; or schema, for a table with other columns")
	flags.Var(one("N", &filter.MinRows, parseCount), "min-rows",
		"only those with so many such rows, or with such a TRUNCATE")
	flags.Var(one("TIME", &filter.Since, parseSince), "since", "only those that committed then or later")
	flags.Var(one("TIME", &filter.Until, parseTime), "until", "only those that committed before then")
	flags.BoolVar(&filter.Skipped, "skipped", false, "only those that have a skip")
	flags.BoolVar(&filter.Applied, "applied", false, "also those that are applied, as far as the spool has them")
	flags.Var(one("N", &filter.Limit, parseCount), "limit", "at most so many")
	flags.Var(one("LSN", &filter.After, parseLSN), "after", "begin after this commit LSN")
	return command
}

// noteIfParked says so if a listing lacks what still waits on the upstream.
func noteIfParked(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) {
	status, _ := relay.Status(command.Context()) // If this fails, so has the listing.
	for _, slot := range status.Slots {
		if slot.Name == name && slot.Type == "logical" && slot.Parked != nil {
			command.PrintErrf("note: the slot is parked, so its transactions from %s on are not listed\n", slot.Parked.FromLSN)
		}
	}
}

// transactionTable returns the text form of queue list. Its columns have fixed widths, so that each transaction can be
// printed as it arrives.
func transactionTable(limit uint64) form[admin.Transaction] {
	const line = "%-10s  %-12s  %-23s  %-19s  %8s  %s\n"
	var last protocol.LSN
	commitTime := "COMMIT_TIME (" + time.Now().Format("MST") + ")"
	return form[admin.Transaction]{
		head: fmt.Sprintf(line, "XID", "COMMIT_LSN", commitTime, "RELEASE_TIME", "ROWS", "CHANGES"),
		item: func(t admin.Transaction) (string, error) {
			last = t.CommitLSN
			rows := fmt.Sprint(t.Rows)
			if t.Plugin != "" {
				rows = "-"
			}
			return fmt.Sprintf(line, orDash(t.XID), t.CommitLSN, t.CommitTime.Local().Format(time.DateTime+".000"),
				t.ReleaseTime.Local().Format(time.DateTime), rows, harmless(t.Brief()+labels(t))), nil
		},
		tail: func(items int) string {
			if limit != 0 && uint64(items) == limit {
				return fmt.Sprintf("(for the next page add --after %s)\n", last)
			}
			return ifNone("no transactions\n")(items)
		},
	}
}

// labels returns the bracketed words that end a transaction's line, such as [skipped].
func labels(t admin.Transaction) (text string) {
	add := func(applies bool, label string) {
		if applies {
			text += "  [" + label + "]"
		}
	}
	add(t.TwoPhase != "", strings.ReplaceAll(t.TwoPhase, "_", " ")+" "+strconv.Quote(t.GID))
	for _, table := range t.SchemaChanges {
		add(true, "schema "+table.String())
	}
	add(t.State != "waiting", t.State)
	add(t.Stop, "stop point")
	add(t.Hold != "", "hold")
	add(t.Skip != nil && t.Skip.Whole, "skipped")
	add(t.Skip != nil && !t.Skip.Whole, "partly skipped")
	add(t.Origin != "", "origin "+t.Origin)
	return text
}
