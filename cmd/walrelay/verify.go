package main

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
)

const progressInterval = time.Second

func (a *app) verifyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "verify", Short: "Read the whole spool, and name any damage", Args: noArgs,
		Long: "Read the whole spool, and name any damage. The exit status is 1 if there is some.\n\n" +
			"A running relay goes on serving, and then fetches again what it can. A stopped relay's\n" +
			"directory is not changed. Progress goes to standard error.",
		RunE: func(command *cobra.Command, _ []string) error {
			settings, err := a.loadConfig(command)
			if err != nil {
				return err
			}
			a.understood = true
			result, err := proxy.Verify(command.Context(), settings.DataDir, progressLines(command.ErrOrStderr()))
			if err != nil {
				return err
			}
			if err := show(a, command, result, verificationText(result)); err != nil || result.OK {
				return err
			}
			return errors.New("the spool is damaged")
		},
	}
}

// progressLines prints the first report, and then one in each interval.
func progressLines(out io.Writer) func(admin.VerifyProgress) {
	var last time.Time
	return func(p admin.VerifyProgress) {
		if time.Since(last) >= progressInterval {
			last = time.Now()
			_, _ = fmt.Fprintf(out, "%s of %s (%d%%) read\n", size(p.DoneBytes), size(p.TotalBytes), 100*p.DoneBytes/max(1, p.TotalBytes))
		}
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
