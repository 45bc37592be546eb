package main

import (
	"context"
	"slices"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
	"github.com/walrelay/walrelay/proxy/config"
)

// slotSettings are the flags of slot set.
type slotSettings struct {
	// setsDelay says that delay counts. Nil then stands for the default.
	setsDelay bool
	delay     *admin.Duration
	parallel  string
	quota     admin.QuotaChange
}

func (a *app) slotSet() *cobra.Command {
	var settings slotSettings
	command := a.steering("slot", "set NAME",
		"Set a logical slot's delay or workers, or any slot's share of the spool, also while it streams",
		func(command *cobra.Command, relay *adminclient.Client, slot protocol.SlotName) (admin.Outcome, error) {
			settings.setsDelay = command.Flags().Changed("delay")
			return settings.apply(command.Context(), relay, slot)
		})
	flags := command.Flags()
	flags.Var(one("DURATION", &settings.delay, func(text string) (*admin.Duration, error) {
		if text == admin.Default {
			return nil, nil
		}
		d, err := admin.ParseDelay(text)
		return &d, err
	}), "delay", "as in 500ms, 1h or 2w; 0 for none, or default for that of its [[slot]] rule")
	flags.Var(one("N", &settings.parallel, defaultOr(config.ParseParallel)), "parallel",
		"with how many workers its subscriber applies a backlog; 1 for serial apply, or default")
	flags.Var(one("SIZE", &settings.quota.MaxSize, defaultOr(config.ParseSlotSize)), "max-size",
		"the most that its backlog may take, as in 10GB; 0 for no limit of its own, or default")
	flags.Var(one("ACTION", &settings.quota.WhenFull, defaultOr(config.ParseWhenFull)), "when-full",
		"when its backlog does not fit: wait, evict or default")
	command.MarkFlagsOneRequired("delay", "parallel", "max-size", "when-full")
	return command
}

// defaultOr returns a function that passes a text on, if that is the word default or else can be parsed.
func defaultOr[T comparable](parse func(string) (T, error)) func(string) (string, error) {
	return func(text string) (_ string, err error) {
		if text != admin.Default {
			_, err = parse(text)
		}
		return text, err
	}
}

// apply sets the quota last, since a slot that takes any other setting also takes a quota.
func (s slotSettings) apply(
	ctx context.Context, relay *adminclient.Client, slot protocol.SlotName,
) (all admin.Outcome, err error) {
	add := func(next admin.Outcome, failure error) {
		next.Done = slices.Concat(all.Done, next.Done)
		next.Warnings = slices.Compact(slices.Concat(all.Warnings, next.Warnings))
		all, err = next, failure
	}
	if s.setsDelay {
		add(relay.SetDelay(ctx, slot, s.delay))
	}
	if err == nil && s.parallel != "" {
		add(relay.SetParallel(ctx, slot, s.parallel))
	}
	if err == nil && s.quota != (admin.QuotaChange{}) {
		add(relay.SetQuota(ctx, slot, s.quota))
	}
	return all, err
}
