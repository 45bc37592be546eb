// Walrelay is a PostgreSQL replication relay. It streams WAL and logical changes from
// an upstream once, makes them durable, and serves standbys and subscribers from there.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
)

const (
	exitFailed = 1
	exitUsage  = 2
	// exitAbortRecovery stands for both in wal fetch. PostgreSQL takes any status up to 125 for a
	// missing file, and those just above for the shell's.
	exitAbortRecovery = 200
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(execute(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// app is what the commands share.
type app struct {
	configFile string
	json       bool
	reason     string
	// forStandby says that wal fetch serves a standby, which must outlive the relay.
	forStandby bool
	// understood says that the command line and the settings were accepted.
	understood bool
}

func execute(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	a := &app{}
	root := a.rootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	command, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if errors.Is(err, admin.ErrNoWALFile) {
		return exitFailed
	}
	if !errors.Is(err, errLogged) {
		printError(stderr, "walrelay: ", protocol.Describe(err))
	}
	if !a.understood {
		_, _ = fmt.Fprintf(stderr, "Run '%s --help' for usage.\n", command.CommandPath())
	}
	if a.abortsRecovery(command) {
		return exitAbortRecovery
	}
	if !a.understood || errors.Is(err, proxy.ErrSettings) {
		return exitUsage
	}
	return exitFailed
}

func (a *app) rootCommand() *cobra.Command {
	root := group("walrelay", "Stream from PostgreSQL once, keep it durably, and serve any number of standbys and subscribers",
		a.runCommand(), a.statusCommand(), a.slotCommand(), a.queueCommand(), a.feedCommand(), a.auditCommand(),
		a.checkCommand(), a.verifyCommand(), a.salvageCommand(), a.walCommand(), a.failoverCommand(), a.mirrorCommand(), a.versionCommand())
	root.SilenceErrors, root.SilenceUsage = true, true
	root.CompletionOptions.HiddenDefaultCmd = true
	flags := root.PersistentFlags()
	flags.StringVar(&a.configFile, "config", "", "TOML `file` of settings")
	flags.BoolVar(&a.json, "json", false, "print JSON")
	for _, s := range config.Settings() {
		if s.Key == "data_dir" {
			flags.String(s.Flag, "", s.Help)
		}
	}
	return root
}

// group returns a command that is wrong usage without one of its children.
func group(name, summary string, children ...*cobra.Command) *cobra.Command {
	command := &cobra.Command{
		Use: name, Short: summary, Args: cobra.ArbitraryArgs, SuggestionsMinimumDistance: 2,
		RunE: func(command *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("a command is missing")
			}
			if near := command.SuggestionsFor(args[0]); len(near) > 0 {
				return fmt.Errorf("unknown command %q; did you mean %q?", args[0], near[0])
			}
			return fmt.Errorf("unknown command %q", args[0])
		},
	}
	command.AddCommand(children...)
	return command
}

func (a *app) loadConfig(command *cobra.Command) (*config.Config, error) {
	given := map[string]string{}
	for _, s := range config.Settings() {
		if flag := command.Flag(s.Flag); flag != nil && flag.Changed {
			given[s.Flag] = flag.Value.String()
		}
	}
	return config.Load(config.Sources{File: a.configFile, Getenv: os.Getenv, Flags: given})
}

// withRelay makes the body of a command that talks to the running relay.
func (a *app) withRelay(run func(*cobra.Command, *admin.Client, []string) error) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		settings, err := a.loadConfig(command)
		if err != nil {
			return err
		}
		a.understood = true
		relay := admin.NewClient(settings.DataDir)
		relay.Reason = a.reason
		return run(command, relay, args)
	}
}
