package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// releasePoll is how often slot release asks how far the relay has come.
const releasePoll = 200 * time.Millisecond

func (a *app) slotCommand() *cobra.Command {
	release := a.slotAction("release NAME", "Put a slot back on the upstream, and wait until its consumer can move there",
		releaseSlot,
		func(slot admin.Slot) string {
			return fmt.Sprintf("released slot %s; now point its consumer at the upstream\n", slot.Name)
		})
	return group("slot", "List and change the relay's slots",
		a.slotList(), a.slotCreate(), a.slotDrop(), a.slotRestore(), a.slotRewind(), a.slotAdopt(), release,
		a.slotSet(), a.slotPause(), a.slotResume())
}

func (a *app) slotList() *cobra.Command {
	var dropped bool
	command := &cobra.Command{
		Use: "list", Short: "List the slots with their lag", Args: noArgs,
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, _ []string) error {
			status, err := askStatus(command.Context(), relay)
			if err != nil {
				return err
			}
			if dropped {
				return show(a, command, status.DroppedSlots, droppedTable(status.DroppedSlots))
			}
			return show(a, command, status.Slots, slotTable(status.Slots)+problemsOf("slot", status.Problems))
		}),
	}
	command.Flags().BoolVar(&dropped, "dropped", false, "list the dropped slots that can be restored instead")
	return command
}

// slotAction returns a subcommand of slot that runs act on the named slot, and prints the text that done makes of the
// result.
func (a *app) slotAction(
	use, summary string, act func(*cobra.Command, *adminclient.Client, protocol.SlotName) (admin.Slot, error),
	done func(admin.Slot) string,
) *cobra.Command {
	run := func(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) error {
		slot, err := act(command, relay, name)
		if err != nil {
			return err
		}
		if slot.Note != "" {
			command.PrintErrln("note:", harmless(slot.Note))
		}
		return show(a, command, slot, done(slot))
	}
	return a.onSlot("slot", use, summary, run)
}

func (a *app) slotCreate() *cobra.Command {
	var slot admin.NewSlot
	command := a.slotAction("create NAME", "Create a slot, now or anywhere in the spool",
		func(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
			return relay.CreateSlot(command.Context(), name, slot)
		},
		func(slot admin.Slot) string {
			return fmt.Sprintf("created slot %s at %s\n", slot.Name, slot.FlushLSN) + subscribeHint(slot)
		})
	command.Long = command.Short +
		".\n\nIt is physical, unless a database and publications are given of which the relay has a feed.\n" + timeHelp
	flags := command.Flags()
	flags.StringVar(&slot.Database, "database", "", "the `name` of a logical slot's database")
	flags.StringSliceVar(&slot.Publications, "publication", nil,
		"the `names` of all its publications; may be a list, and be repeated")
	flags.StringVar((*string)(&slot.Feed), "feed", "", "the `name` of its feed, in place of those two")
	flags.Var(one("LSN|TIME", &slot.At, parsePoint), "at", "where it starts (default: the spool's end)")
	command.MarkFlagsRequiredTogether("database", "publication")
	command.MarkFlagsMutuallyExclusive("database", "feed")
	return a.audited(command)
}

// subscribeHint says how a new subscription can use a logical slot. It is empty for a slot that none can use.
func subscribeHint(slot admin.Slot) string {
	if slot.Plugin != protocol.Pgoutput.String() {
		return ""
	}
	return fmt.Sprintf("it is on the feed %s; "+
		"a new subscription uses it WITH (slot_name = '%s', create_slot = false, copy_data = false)\n",
		slot.Feed, slot.Name)
}

func (a *app) slotDrop() *cobra.Command {
	var purge bool
	command := a.slotAction("drop NAME", "Drop an inactive slot, and let go of its WAL and xmin",
		func(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
			if purge {
				return relay.PurgeSlot(command.Context(), name)
			}
			return relay.DropSlot(command.Context(), name)
		},
		func(slot admin.Slot) string { return fmt.Sprintf("dropped slot %s\n", slot.Name) })
	command.Long = command.Short +
		".\n\nFor spool.retain it can be restored, and the spool keeps what it needs while there is room."
	command.Flags().BoolVar(&purge, "purge", false, "keep nothing for a restore; also for a slot that is dropped already")
	return a.audited(command)
}

func (a *app) slotRestore() *cobra.Command {
	var at protocol.LSN
	command := a.slotAction("restore NAME", "Undo a drop: bring a slot back with all that has happened since",
		func(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
			return relay.RestoreSlot(command.Context(), name, at)
		},
		func(slot admin.Slot) string {
			return fmt.Sprintf("restored slot %s at %s\n", slot.Name, max(slot.FlushLSN, slot.ReplayLSN)) + subscribeHint(slot)
		})
	command.Flags().Var(one("LSN", &at, parseLSN), "at", "which of several dropped slots of that name, by its position")
	return a.audited(command)
}

func (a *app) slotRewind() *cobra.Command {
	var to admin.Point
	command := a.slotAction("rewind NAME --to LSN|TIME", "Move an inactive slot back within the spool",
		func(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
			return relay.RewindSlot(command.Context(), name, to)
		},
		func(slot admin.Slot) string {
			text := fmt.Sprintf("rewound slot %s to %s\n", slot.Name, slot.FlushLSN)
			if slot.Database == "" {
				return text
			}
			return text + fmt.Sprintf("a subscription keeps its own position, so before you enable it, run in its database:\n"+
				"  SELECT pg_replication_origin_advance('pg_' || oid, '%s') FROM pg_subscription WHERE subslotname = '%s'"+
				" AND subdbid = (SELECT oid FROM pg_database WHERE datname = current_database());\n", slot.FlushLSN, slot.Name)
		})
	command.Long = command.Short + ".\n\n" + timeHelp
	command.Flags().Var(one("LSN|TIME", &to, parsePoint), "to",
		"the transactions that committed from there on are sent again")
	_ = command.MarkFlagRequired("to")
	return a.audited(command)
}

// releaseSlot begins a slot's release and waits for its end. It prints the relay's note whenever that changes.
func releaseSlot(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
	ctx := command.Context()
	for note := ""; ; {
		slot, err := relay.ReleaseSlot(ctx, name)
		if errors.Is(ctx.Err(), context.Canceled) {
			return slot, errors.New("stopped waiting; the relay carries on with the release")
		}
		if err != nil || slot.State == admin.Released {
			return slot, err
		}
		if slot.Note != note {
			note = slot.Note
			command.PrintErrln(harmless(note))
		}
		pause(ctx, releasePoll)
	}
}
