package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func (a *app) slotAdopt() *cobra.Command {
	var (
		adoption admin.Adoption
		settings settingsFlag
	)
	command := a.slotAction("adopt NAME", "Take over a slot of the upstream's whose consumer is away",
		func(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
			adoption.Settings = settings
			if _, err := relay.AdoptSlot(command.Context(), name, adoption); err != nil {
				return admin.Slot{}, err
			}
			return awaitAdoption(command, relay, name)
		},
		func(slot admin.Slot) string {
			return fmt.Sprintf("adopted slot %s at %s, and dropped it on the upstream; "+
				"its consumer must now connect to the relay\n", slot.Name, orDash(slot.FlushLSN))
		})
	command.Long = command.Short +
		".\n\nThe relay then keeps what the consumer needs, and the upstream no longer does.\n" +
		"For a logical slot, only the changes of the publications that it is adopted for are kept.\n" +
		"A slot of test_decoding, wal2json or decoderbufs is decoded with the options that it is adopted for."
	flags := command.Flags()
	flags.StringSliceVar(&adoption.Publications, "publication", nil,
		"the `names` of all that its consumer asks for; may be a list, and be repeated")
	flags.StringArrayVar(&adoption.Options, "option", nil,
		"an option that its consumer gives another plugin than pgoutput, as `NAME[=VALUE]`; may be repeated")
	flags.BoolVar(&adoption.NoOptions, "no-options", false, "its consumer gives such a plugin no options")
	command.MarkFlagsMutuallyExclusive("publication", "option", "no-options")
	flags.Var(&settings, "set", "a setting of its consumer's session that differs from a subscriber's; may be repeated")
	return a.audited(command)
}

// settingsFlag collects settings of a session. A value may have commas, as search_path and DateStyle do.
type settingsFlag map[string]string

func (*settingsFlag) String() string { return "" }
func (*settingsFlag) Type() string   { return "NAME=VALUE" }

func (f *settingsFlag) Set(text string) error {
	name, value, found := strings.Cut(text, "=")
	if !found {
		return fmt.Errorf("%q is not of the form NAME=VALUE", text)
	}
	if *f == nil {
		*f = settingsFlag{}
	}
	(*f)[strings.ToLower(name)] = value
	return nil
}

// awaitAdoption waits until the original is dropped, or until something stands in the way of that.
func awaitAdoption(command *cobra.Command, relay *adminclient.Client, name protocol.SlotName) (admin.Slot, error) {
	for ctx := command.Context(); ; pause(ctx, releasePoll) {
		status, err := askStatus(ctx, relay)
		if err != nil {
			return admin.Slot{}, fmt.Errorf("stopped waiting; the relay carries on with the takeover: %w", err)
		}
		i := slices.IndexFunc(status.Slots, func(slot admin.Slot) bool { return slot.Name == name })
		if i < 0 {
			return admin.Slot{}, fmt.Errorf("slot %s has left the relay meanwhile", name)
		}
		slot := status.Slots[i]
		switch cause := takeoverObstacle(status, slot); {
		case slot.State == admin.Owned:
			return slot, nil
		case slot.State != admin.TakingOver:
			return slot, fmt.Errorf("slot %s has become %s meanwhile", name, slot.State)
		case cause != "":
			return slot, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the takeover is held up: %s", cause).
				WithHint("The relay serves the slot, and drops the original by itself once that cause is gone.")
		}
	}
}

// takeoverObstacle says what keeps a slot's takeover from ending. It returns "" for one that is just under way.
func takeoverObstacle(status admin.Status, slot admin.Slot) string {
	for _, p := range status.Problems {
		stopped := p.Kind == admin.KindFeedDown || p.Kind == admin.KindFeedFailed || p.Kind == admin.KindSpoolFull
		if stopped && p.Subject == "feed "+string(slot.Feed) {
			return p.Cause
		}
	}
	return slot.Note
}
