package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
)

func (a *app) recoverCommand() *cobra.Command {
	var (
		request admin.RecoverRequest
		named   []string
	)
	command := &cobra.Command{
		Use: "recover", Short: "Start over from what a lost relay has left on the primary", Args: noArgs,
		Long: "Start over from what a lost relay has left on the primary. This is for a relay without a mirror\n" +
			"or an archive. Give it that relay's settings and an empty data directory, and then use walrelay run.\n\n" +
			"Each consumer that lacks only what the primary still has goes on. Any other is held.",
		Example: "  walrelay recover --config /etc/walrelay/walrelay.toml",
		RunE: func(command *cobra.Command, _ []string) error {
			settings, err := a.runSettings(command)
			if err != nil {
				return err
			}
			for _, text := range named {
				slot, err := admin.ParseNamedSlot(text)
				if err != nil {
					return fmt.Errorf("--slot %q: %w", text, err)
				}
				request.Slots = append(request.Slots, slot)
			}
			a.understood, request.Reason = true, a.reason
			log, queue := newLogger(settings.Log.Format, zap.NewAtomicLevelAt(zap.WarnLevel), command.ErrOrStderr())
			a.logQueue = queue
			result, err := proxy.Recover(command.Context(), settings, request, log)
			if err != nil {
				return err
			}
			return show(a, command, result, recoveryText(result))
		},
	}
	settingFlags(command)
	command.Flags().StringArrayVar(&named, "slot", nil,
		"a slot that the ledger lacks, as `[DATABASE/]NAME`, with the database if it is logical; may be repeated")
	command.Flags().BoolVar(&request.DryRun, "dry-run", false, "only say what would become of each slot")
	command.Flags().BoolVar(&request.Guarded, "guarded", false,
		"the primary is a promoted standby that was never taken out of failover.wait_for")
	return a.audited(command)
}

func recoveryText(r admin.Recovery) string {
	rows := [][]string{{"SLOT", "TYPE", "OUTCOME", "NOTE"}}
	for _, slot := range r.Slots {
		outcome := strings.ReplaceAll(string(slot.Outcome), "_", " ")
		rows = append(rows, []string{string(slot.Name), slot.Type, outcome, slot.Note})
	}
	text := table(rows)
	inDoubt := func(s admin.RecoveredSlot) bool { return s.Type == "logical" && s.Outcome != admin.GoesOn }
	if slices.ContainsFunc(r.Slots, inDoubt) {
		text += "For a subscriber that is held, walrelay compare shows what it lacks, and walrelay resync revives it.\n"
	}
	if r.DryRun {
		return text + "Nothing was changed.\n"
	}
	return text + "Now start the relay. It drops the lost relay's slots on the primary once it has their changes.\n"
}
