package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// releasePoll is how often slot release asks how far the relay has come.
const releasePoll = 200 * time.Millisecond

func (a *app) slotCommand() *cobra.Command {
	list := &cobra.Command{
		Use: "list", Short: "List the slots with their lag", Args: noArgs,
		RunE: a.withRelay(func(command *cobra.Command, relay *admin.Client, _ []string) error {
			status, err := askStatus(command.Context(), relay)
			if err != nil {
				return err
			}
			return show(a, command, status.Slots, slotTable(status.Slots))
		}),
	}
	create := a.slotAction("create", "Create a physical slot that reserves WAL from now on", "created slot %s\n",
		func(command *cobra.Command, relay *admin.Client, name protocol.SlotName) (admin.Slot, error) {
			return relay.CreateSlot(command.Context(), name)
		})
	drop := a.slotAction("drop", "Drop an inactive slot, and let go of its WAL and xmin", "dropped slot %s\n",
		func(command *cobra.Command, relay *admin.Client, name protocol.SlotName) (admin.Slot, error) {
			return relay.DropSlot(command.Context(), name)
		})
	release := a.slotAction("release", "Put a slot back on the upstream, and wait until its consumer can move there",
		"released slot %s; now point its consumer at the upstream\n", releaseSlot)
	return group("slot", "List and change the relay's slots", list, create, drop, release)
}

func (a *app) slotAction(
	verb, summary, done string, act func(*cobra.Command, *admin.Client, protocol.SlotName) (admin.Slot, error),
) *cobra.Command {
	return &cobra.Command{
		Use: verb + " NAME", Short: summary,
		Args: oneName("slot "+verb, "slot"),
		RunE: a.withRelay(func(command *cobra.Command, relay *admin.Client, args []string) error {
			slot, err := act(command, relay, protocol.SlotName(args[0]))
			if err != nil {
				return err
			}
			return show(a, command, slot, fmt.Sprintf(done, slot.Name))
		}),
	}
}

func oneName(command, thing string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes the name of one %s", command, thing)
		}
		return nil
	}
}

func releaseSlot(command *cobra.Command, relay *admin.Client, name protocol.SlotName) (admin.Slot, error) {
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
		select {
		case <-time.After(releasePoll):
		case <-ctx.Done():
		}
	}
}
