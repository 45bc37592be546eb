package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
)

func (a *app) verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "verify", Short: "Read the whole spool and the archive, and name any damage", Args: noArgs,
		Long: "Read the whole spool and the archive, and name any damage. The exit status is 1 if there is some.\n\n" +
			"A running relay goes on serving, and then fetches again what it can. A stopped relay's\n" +
			"directory is not changed. Progress goes to standard error.",
		RunE: func(command *cobra.Command, _ []string) error {
			settings, err := a.loadConfig(command)
			if err != nil {
				return err
			}
			a.understood = true
			meter := progressMeter{out: command.ErrOrStderr()}
			progress := func(p admin.VerifyProgress) { meter.show("reading", p.DoneBytes, p.TotalBytes) }
			result, err := proxy.Verify(command.Context(), settings.DataDir, progress)
			if err != nil {
				return err
			}
			if err := show(a, command, result, verificationText(result)); err != nil || result.OK {
				return err
			}
			inSpool := func(d admin.Damage) bool { return !d.InArchive }
			if len(result.Faults) == 0 && !slices.ContainsFunc(result.Damage, inSpool) {
				return errors.New("the archive is damaged")
			}
			return errors.New("the spool is damaged")
		},
	}
}

func verificationText(v admin.Verification) (text string) {
	for _, d := range v.Damage {
		text += "damaged: " + harmless(damageText(d)) + "\n"
	}
	for _, fault := range v.Faults {
		text += "damaged: " + harmless(fault) + "\n"
	}
	if v.OK {
		return fmt.Sprintf("no damage in %s\n", size(v.CheckedBytes))
	}
	return text
}

func damageText(d admin.Damage) string {
	text := fmt.Sprintf("%s from %s to %s: %s", d.Part(), d.StartLSN, d.EndLSN, d.Cause)
	if d.Note != "" {
		text += "; " + d.Note
	}
	return text
}
