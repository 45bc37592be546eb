package main

import (
	"cmp"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

func (a *app) auditCommand() *cobra.Command {
	var since time.Time
	command := &cobra.Command{
		Use: "audit [SLOT]", Short: "Show who has delayed, stopped, skipped, rewound or dropped what, oldest first",
		Args: optionalArg("audit takes the name of one slot, or none"),
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, args []string) error {
			form := form[admin.AuditEntry]{item: auditLine, tail: ifNone("no entries\n")}
			if a.json {
				form = jsonArray[admin.AuditEntry]()
			}
			slot := protocol.SlotName(argOrEmpty(args))
			return form.print(command.OutOrStdout(), relay.Audit(command.Context(), slot, since))
		}),
	}
	command.Flags().Var(one("TIME", &since, parseSince), "since", "only from then on")
	return command
}

func auditLine(e admin.AuditEntry) (string, error) {
	when := e.Time.Local().Format(time.DateTime + " MST")
	line := fmt.Sprintf("%s  %s  %s: %s", when, e.Who, cmp.Or(e.Slot, "relay"), e.What)
	if e.Reason != "" {
		line += fmt.Sprintf("  (reason: %s)", e.Reason)
	}
	return harmless(line) + "\n", nil
}
