package main

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func (a *app) failoverCommand() *cobra.Command {
	ready := &cobra.Command{
		Use:   "ready [HOST[:PORT]]",
		Short: "Exit with 0 only if promoting a standby now would lose nothing, and else say why",
		Long: "Exit with 0 only if promoting a standby now would lose nothing, and else say why.\n\n" +
			"Without an argument, every standby must be ready. It also works with the primary dead.",
		Args: optionalArg("failover ready takes one standby, or none"),
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, args []string) error {
			result, err := relay.FailoverReady(command.Context(), argOrEmpty(args))
			if err != nil {
				return err
			}
			if err := show(a, command, result, readinessText(result)); err != nil || result.Ready {
				return err
			}
			return errors.New("not ready for a promotion")
		}),
	}
	return group("failover", "Check the standbys that may be promoted", ready)
}

func readinessText(r admin.Readiness) (text string) {
	line := func(format string, args ...any) { text += harmless(fmt.Sprintf(format, args...)) + "\n" }
	if r.PrimaryLSN == 0 && len(r.Reasons) == 0 {
		line("the primary does not answer")
	}
	for _, c := range r.Candidates {
		if c.Ready {
			line("%s is ready, with WAL up to %s", c.Address, c.LSN)
			continue
		}
		line("%s is not ready:", c.Address)
		for _, reason := range c.Reasons {
			line("  - %s", reason.Text)
		}
	}
	for _, reason := range r.Reasons {
		line("%s", reason.Text)
	}
	for _, warning := range r.Warnings {
		line("note: %s", warning)
	}
	return text
}

// failoverRows returns the rows of walrelay status that describe the failover guard and the mirror.
func failoverRows(s admin.Status) (rows [][]string) {
	if g := s.Guard; g != nil {
		count := "all"
		if g.Any != 0 {
			count = fmt.Sprint("any ", g.Any)
		}
		text := fmt.Sprintf("waits for %s of %s", count, strings.Trim(fmt.Sprint(g.WaitFor), "[]"))
		if g.Exempt != "" {
			text += fmt.Sprintf(", but not for %s, which is the primary's", g.Exempt)
		}
		if g.Holder != "" {
			text += "; " + guardHolderText(*g)
		}
		rows = append(rows, []string{"failover guard", text})
	}
	if m := s.Mirror; m != nil {
		rows = append(rows, []string{"mirror", mirrorText(*m)})
	}
	return rows
}

// guardHolderText says how far the standby that the failover guard waits for has come, and how much waits for it.
func guardHolderText(g admin.Guard) string {
	if g.SafeLSN == 0 {
		return fmt.Sprintf("standby %s has not reported a position, so %s of changes wait", g.Holder, size(g.HeldBytes))
	}
	return fmt.Sprintf("%s is at %s, which holds back %s", g.Holder, g.SafeLSN, size(g.HeldBytes))
}

func standbyTable(standbys []admin.Standby) string {
	rows, notes := [][]string{{"SERVER", "STATE", "SYNC", "SLOTS READY"}}, ""
	for _, s := range standbys {
		ready := 0
		for _, slot := range s.Slots {
			switch slot.State {
			case "ready":
				ready++
			case "waiting": // A slot that is blocked is among the problems.
				notes += fmt.Sprintf("%s: %s is %s: %s\n", s.Address, slot.Name, slot.State, harmless(slot.Note))
			}
		}
		count := "-"
		if s.State == "standby" {
			count = fmt.Sprintf("%d of %d", ready, len(s.Slots))
		}
		rows = append(rows, []string{s.Address, s.State, orDash(s.Sync), count})
	}
	return table(rows) + notes
}
