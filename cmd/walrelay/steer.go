package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// steering returns a command that changes a slot's gate or its quota.
func (a *app) steering(
	parent, use, summary string, act func(*cobra.Command, *adminclient.Client, protocol.SlotName) (admin.Outcome, error),
) *cobra.Command {
	run := func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
		outcome, err := act(command, relay, slot)
		if err != nil {
			return err
		}
		return a.showOutcome(command, outcome)
	}
	return a.audited(a.onSlot(parent, use, summary, run))
}

func (a *app) showOutcome(command *cobra.Command, outcome admin.Outcome) error {
	var text strings.Builder
	for _, done := range outcome.Done {
		fmt.Fprintf(&text, "%s: %s\n", outcome.Name, harmless(done))
	}
	for _, t := range outcome.Dependents {
		ref := admin.Ref{XID: t.XID, CommitLSN: t.CommitLSN}
		fmt.Fprintf(&text, "%s: %s builds on what is skipped: %s\n", outcome.Name, ref, harmless(t.Brief()))
	}
	err := show(a, command, outcome, text.String())
	for _, warning := range outcome.Warnings {
		command.PrintErrln("note:", harmless(warning))
	}
	return err
}

func (a *app) slotPause() *cobra.Command {
	return a.steering("slot", "pause NAME", "Stop a logical slot before its next transaction",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) (admin.Outcome, error) {
			return relay.Pause(command.Context(), slot)
		})
}

func (a *app) slotResume() *cobra.Command {
	return a.steering("slot", "resume NAME", "Lift a slot's pause, or else its hold, or else its stop point",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) (admin.Outcome, error) {
			return relay.Resume(command.Context(), slot)
		})
}

func (a *app) queueStep() *cobra.Command {
	var expected admin.Selector
	command := a.steering("queue", "step SLOT", "Let the next transaction through, whatever keeps it",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) (admin.Outcome, error) {
			return relay.Step(command.Context(), slot, expected)
		})
	command.Long = command.Short + ".\n\nSkipped ones are passed over. If a transaction is named, it must be the next."
	selectorFlags(command, &expected, false)
	return command
}

// queueSkip returns the command queue skip or queue unskip, as verb says.
func (a *app) queueSkip(verb string) *cobra.Command {
	var request admin.SkipRequest
	summary, act := "Have the slot leave out transactions, or some of their changes", (*adminclient.Client).Skip
	if verb == "unskip" {
		summary, act = "Take a skip back, before the slot has passed it", (*adminclient.Client).Unskip
	}
	run := func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) (admin.Outcome, error) {
		outcome, err := act(relay, command.Context(), slot, request)
		if gate := outcome.Gate; gate != nil && !outcome.DryRun && (gate.State == "held" || gate.State == "stopped") {
			outcome.Warnings = append(outcome.Warnings,
				fmt.Sprintf("the slot stays %s until walrelay slot resume %s", gate.State, slot))
		}
		return outcome, err
	}
	command := a.steering("queue", verb+" SLOT", summary, run)
	command.Long = summary + ".\n\nIt does all that is asked, or nothing. " +
		"It is refused if a change that is sent would build on a skipped one.\n" + timeHelp
	command.Example = fmt.Sprintf("  walrelay queue %[1]s reporting --xid 745,751\n"+
		"  walrelay queue %[1]s reporting --xid 745 --table orders --dry-run", verb)
	selectorFlags(command, &request.Selector, true)
	flags := command.Flags()
	flags.Var(parsedFlag{kind: "TABLE", set: func(text string) error {
		table, err := protocol.ParseQualifiedName(text)
		request.Tables = append(request.Tables, table)
		return err
	}}, "table", "only its changes to this table; may be repeated")
	flags.Var(many("N", &request.Rows, parseCount), "row",
		"only the row with this number in queue show; may be a list, and be repeated")
	flags.BoolVar(&request.DryRun, "dry-run", false,
		"say what would be done and which transactions build on it, and do nothing")
	flags.BoolVar(&request.Force, "force", false, "go ahead although queued changes build on skipped ones")
	command.MarkFlagsOneRequired("xid", "lsn", "time")
	command.MarkFlagsMutuallyExclusive("table", "row")
	return command
}
