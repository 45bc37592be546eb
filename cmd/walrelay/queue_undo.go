package main

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
	"github.com/walrelay/walrelay/proxy/undo"
)

func (a *app) queueUndo() *cobra.Command {
	var (
		selector admin.Selector
		from     string
	)
	command := a.onSlot("queue", "undo SLOT", "Print SQL that takes transactions back on the primary",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) error {
			ctx := command.Context()
			plan, err := relay.PlanUndo(ctx, slot, admin.UndoRequest{Selector: selector, FromSubscriber: from != ""})
			if err != nil {
				return err
			}
			script, err := newUndoScript(plan)
			if err != nil {
				return err
			}
			defer script.close()
			if err := undo.Steps(ctx, undo.Request{Relay: relay, Slot: slot, Plan: plan, From: from}, script.add); err != nil {
				return err
			}
			return script.print(command.OutOrStdout())
		})
	command.Long = command.Short + ".\n\n" +
		"The SQL is one transaction. It sets only the columns that were changed, and fails if one of those has\n" +
		"changed since. This command changes nothing. It needs --from for a TRUNCATE, and for an update or a\n" +
		"delete in a table without REPLICA IDENTITY FULL.\n" + timeHelp
	command.Example = "  walrelay queue stop-before reporting --xid 745 --catch-up\n" +
		"  walrelay queue undo reporting --xid 745 --from 'host=replica dbname=shop' > undo.sql"
	selectorFlags(command, &selector, true)
	command.Flags().StringVar(&from, "from", "",
		"read old values from the slot's subscriber at this `conninfo`, which stands right before the first transaction")
	command.MarkFlagsOneRequired("xid", "lsn", "time")
	command.PreRunE = func(*cobra.Command, []string) error {
		if a.json {
			return errors.New("queue undo prints SQL, and has no --json")
		}
		return nil
	}
	return command
}
