package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
)

func (a *app) restoreCommand() *cobra.Command {
	var force bool
	command := &cobra.Command{
		Use: "restore", Short: "Build an empty data directory from the archive, in place of a lost one", Args: noArgs,
		Long: "Build an empty data directory from the archive, in place of a lost one.\n\n" +
			"It takes the settings of walrelay run. The old relay is fenced, and will not serve again.",
		Example: "  walrelay restore --config /etc/walrelay/walrelay.toml",
		RunE: func(command *cobra.Command, _ []string) error {
			settings, err := a.runSettings(command)
			if err != nil {
				return err
			}
			a.understood = true
			restored, err := proxy.Restore(command.Context(),
				proxy.RestoreOptions{Config: settings, Force: force, Reason: a.reason})
			if err != nil {
				return err
			}
			for _, warning := range restored.Warnings {
				_, _ = fmt.Fprintf(command.ErrOrStderr(), "warning: %s\n", harmless(warning))
			}
			return show(a, command, restored, restoredText(restored))
		},
	}
	for _, s := range settingFlags(command) {
		command.Flag(s.Flag).Hidden = true
	}
	command.Flags().BoolVar(&force, "force", false, "replace a relay that still streams from the upstream")
	command.Flags().StringVar(&a.reason, "reason", "", "why, for the audit log")
	return command
}

func restoredText(r admin.Restored) string {
	return fmt.Sprintf("restored the relay %s as it was at %s (slots: %d, feeds: %d)\n"+
		"Start it now. It gets the rest from the upstream.\n",
		harmless(string(r.Name)), r.Time.UTC().Format(time.DateTime+" MST"), r.Slots, r.Feeds)
}
