package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/adminclient"
	"github.com/walrelay/walrelay/proxy/config"
)

func (a *app) checkCommand() *cobra.Command {
	var local, triggerSQL bool
	command := &cobra.Command{
		Use: "check", Short: "Test the settings and the upstream, and say how to fix what is wrong",
		Long: "Test the settings and the upstream, and say how to fix what is wrong. It changes nothing.\n\n" +
			"A running relay checks the settings that it has in force. If none runs, or with --local or a flag of\n" +
			"run, the settings are read as run would. The exit status is 1 for a failure, and 0 for warnings alone.",
		Example: "  walrelay check --upstream 'host=db1 user=replicator' --data-dir /var/lib/walrelay",
		Args:    noArgs,
	}
	flagged := settingFlags(command)
	command.Flags().BoolVar(&local, "local", false,
		"check the config file and the environment, even if a relay is running")
	command.Flags().BoolVar(&triggerSQL, "trigger-sql", false,
		"only print the event trigger that lets a relay without WAL share its feeds")
	command.RunE = func(command *cobra.Command, _ []string) error {
		if triggerSQL {
			_, err := fmt.Fprint(command.OutOrStdout(), protocol.DDLTriggerSQL)
			return err
		}
		given := slices.ContainsFunc(flagged, func(s config.Setting) bool { return command.Flag(s.Flag).Changed })
		report, err := a.check(command, local || given)
		if err != nil {
			return err
		}
		if err := show(a, command, report, reportText(report)); err != nil || report.OK {
			return err
		}
		return errors.New("the check has found failures")
	}
	return command
}

// check asks the running relay to check its settings. If local is set, or if no relay runs, it checks the settings of
// this command line instead.
func (a *app) check(command *cobra.Command, local bool) (admin.Report, error) {
	settings, err := a.loadConfig(command)
	if err != nil {
		return admin.Report{}, err
	}
	hasUpstream := settings.Upstream.Conninfo != ""
	if local && !hasUpstream {
		return admin.Report{}, errNoUpstream
	}
	a.understood = true
	if !local {
		report, err := adminclient.New(settings.DataDir).Check(command.Context())
		if protocol.CodeOf(err) != protocol.ConnectionFailure {
			return report, err
		}
		if !hasUpstream {
			return report, protocol.Describe(err).
				WithHint("Check --data-dir. To check a relay that is not running, give the settings of walrelay run.")
		}
	}
	return proxy.Check(command.Context(), settings)
}

func reportText(report admin.Report) string {
	text, server, counts := "the given settings:\n", "", map[admin.Level]int{}
	if report.ByRelay {
		text = "the running relay's settings:\n"
	}
	for _, f := range report.Findings {
		counts[f.Level]++
		if f.Server != server && f.Server != "" {
			server = f.Server
			text += harmless(server) + ":\n"
		}
		text += entryText(f.Level, f.Message, f.Detail, f.Hint)
	}
	return text + fmt.Sprintf("failures: %d, warnings: %d\n", counts[admin.Failure], counts[admin.Warning])
}
