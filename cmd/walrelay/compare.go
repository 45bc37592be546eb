package main

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// restartPatience is how long resync waits for a relay that has gone away.
const restartPatience = 5 * time.Minute

func (a *app) compareCommand() *cobra.Command {
	var request admin.CompareRequest
	command := a.onSlot("walrelay", "compare SLOT", "Find out whether a slot's subscriber equals the primary",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
			result, err := relay.Compare(command.Context(), slot, request, stepPrinter(command.ErrOrStderr()))
			if err != nil {
				return err
			}
			text := diffText(result.Tables, "MISSING", "EXTRA", "DIFFERING")
			if result.Equal {
				return show(a, command, result, text+"the subscriber equals the primary\n")
			}
			if err := show(a, command, result, text); err != nil {
				return err
			}
			return protocol.Errorf(protocol.DataCorrupted, "the subscriber is not shown to equal the primary").
				WithHint("walrelay resync %s writes the rows that differ.", slot)
		})
	command.Long = command.Short + ".\n\nBoth may take writes meanwhile. The exit status is 1 if they differ."
	subscriberFlags(command, &request)
	return command
}

func (a *app) resyncCommand() *cobra.Command {
	var request admin.ResyncRequest
	command := a.audited(a.onSlot("walrelay", "resync SLOT", "Make a slot's subscriber equal to the primary",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
			result, err := resyncThroughRestarts(command, relay, slot, request)
			if err != nil {
				return err
			}
			if err := show(a, command, result, resyncText(result)); err != nil || result.Complete() {
				return err
			}
			return errors.New("some tables were left out")
		}))
	command.Long = command.Short + ".\n\nIt writes only the rows that differ, and deletes those that the primary lacks. " +
		"A subscription that cannot go on gets a new slot. If it is interrupted, run it again."
	subscriberFlags(command, &request.CompareRequest)
	flags := command.Flags()
	flags.BoolVar(&request.DryRun, "dry-run", false, "only say what would be done")
	flags.BoolVar(&request.UndoSkips, "undo-skips", false, "although that undoes what was skipped")
	flags.BoolVar(&request.PassDelay, "pass-delay", false, "although that passes a delay, a pause, a stop point or a hold")
	return command
}

func subscriberFlags(command *cobra.Command, request *admin.CompareRequest) {
	command.Flags().StringVar(&request.Subscriber, "subscriber", "",
		"`conninfo` of the subscription's database, for the relay to connect with (default: that of the slot's rule)")
	command.Flags().Var(parsedFlag{kind: "NAME", set: func(text string) error {
		name, err := protocol.ParseQualifiedName(text)
		request.Tables = append(request.Tables, name)
		return err
	}}, "table", "only this table; can be given several times")
}

// resyncThroughRestarts runs a resync, and asks for it again if the relay goes away meanwhile.
func resyncThroughRestarts(
	command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName, request admin.ResyncRequest,
) (admin.Resync, error) {
	var heard time.Time
	ctx, printStep := command.Context(), stepPrinter(command.ErrOrStderr())
	for told := false; ; pause(ctx, time.Second) {
		result, err := relay.Resync(ctx, slot, request, func(p admin.CompareProgress) {
			heard, told = time.Now(), false
			printStep(p)
		})
		// A relay that has restarted takes this for a new resync, and waits for no server that it has not reached yet.
		code := string(protocol.CodeOf(err))
		serverAway := told && (strings.HasPrefix(code, "08") || strings.HasPrefix(code, "57P"))
		away := adminclient.RelayAway(err) || serverAway
		if !away || heard.IsZero() || told && time.Since(heard) > restartPatience || ctx.Err() != nil {
			return result, err
		}
		if !told {
			heard, told = time.Now(), true
			command.PrintErrln("the relay has gone away; the resync goes on when it is back")
		} else if !adminclient.RelayAway(err) {
			printStep(admin.CompareProgress{Text: "the relay is back, and is asked again: " + err.Error()})
		}
	}
}

// stepPrinter prints a job's first report, and then at most one a second.
func stepPrinter(out io.Writer) func(admin.CompareProgress) {
	var last time.Time
	return func(p admin.CompareProgress) {
		if time.Since(last) >= time.Second {
			last = time.Now()
			_, _ = fmt.Fprintln(out, harmless(p.Text))
		}
	}
}

// diffText has a row for each table, and then the samples, notes and problems.
func diffText(tables []admin.TableDiff, missing, extra, differing string) string {
	var details strings.Builder
	rows := [][]string{{"TABLE", "ROWS", missing, extra, differing}}
	for _, t := range tables {
		row := append([]string{t.Table.String()}, strings.Fields(fmt.Sprint(t.Rows, t.Missing, t.Extra, t.Differing))...)
		lines := t.Notes
		if t.Problem != "" {
			lines = append(lines, t.Problem)
			if t.Wrong() == 0 {
				row = append(row[:1], "-", "-", "-", "-")
			}
		}
		for _, sample := range t.Samples {
			lines = append(lines, sampleText(t.Key, sample))
		}
		for _, line := range lines {
			details.WriteString(harmless(t.Table.String()+": "+line) + "\n")
		}
		rows = append(rows, row)
	}
	return table(rows) + details.String()
}

func sampleText(key []string, sample admin.RowSample) string {
	value := func(text *string) string {
		if text == nil {
			return "NULL"
		}
		return protocol.PrintableText(*text)
	}
	text := fmt.Sprintf("%s (%s)=%s", sample.Kind, strings.Join(key, ", "), sample.Key)
	for _, c := range sample.Columns {
		text += fmt.Sprintf("; %s is %s, and %s on the primary", c.Name, value(c.Subscriber), value(c.Primary))
	}
	return text
}

func resyncText(r admin.Resync) string {
	text, sequence, slot := diffText(r.Tables, "INSERTED", "DELETED", "UPDATED"), "set", "runs on"
	if r.DryRun {
		text, sequence, slot = diffText(r.Tables, "TO INSERT", "TO DELETE", "TO UPDATE"), "would set", "would run on"
	}
	for _, s := range r.Sequences {
		if s.Problem != "" {
			text += harmless(fmt.Sprintf("left the sequence %s as it is: %s", s.Name, s.Problem)) + "\n"
		} else {
			text += harmless(fmt.Sprintf("%s the sequence %s to %d", sequence, s.Name, s.Value)) + "\n"
		}
	}
	if r.Revived != "" {
		text += harmless(fmt.Sprintf("the subscription %s %s a new slot, since %s", r.Subscription, slot, r.Revived)) + "\n"
	}
	return text
}
