// Walrelay is a PostgreSQL replication relay. It streams WAL and logical changes from
// an upstream once, makes them durable, and serves standbys and subscribers from there.
//
// This package has only flags and printing. Results go to standard output, and notes and progress to standard error.
// Text from a server or a user goes through the function harmless before it reaches a terminal.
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
	// exitAbortRecovery replaces both of those statuses in wal fetch, so that PostgreSQL aborts its recovery. PostgreSQL
	// takes any status up to 125 from restore_command for a missing file, and those just above for the shell's errors.
	exitAbortRecovery = 200
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	context.AfterFunc(ctx, stop) // A second signal ends the process at once.
	os.Exit(execute(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// app has the flags and the state that all commands share.
type app struct {
	configFile string
	json       bool
	reason     string
	// forStandby says that wal fetch runs for a standby, which must keep running if the relay fails.
	forStandby bool
	// understood says that the command line and the settings were accepted, so a later failure is no usage error.
	understood bool
	// logQueue takes the place of standard error once the run command has begun to log. It is nil until then.
	logQueue *logQueue
}

// execute runs one command line, prints its error if it fails, and returns the process's exit status.
func execute(ctx context.Context, args []string, stdout, stderr io.Writer) (status int) {
	a := &app{}
	root := a.rootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	command, err := root.ExecuteContextC(ctx)
	if a.logQueue != nil {
		stderr = a.logQueue
		defer func() { _ = a.logQueue.Sync() }() // A stalled reader must not keep the process from ending.
	}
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
	root := group("walrelay",
		"Stream from PostgreSQL once, keep it durably, and serve any number of standbys and subscribers",
		a.runCommand(), a.statusCommand(), a.slotCommand(), a.queueCommand(), a.feedCommand(), a.auditCommand(),
		a.checkCommand(), a.verifyCommand(), a.salvageCommand(), a.walCommand(), a.failoverCommand(),
		a.compareCommand(), a.resyncCommand(), a.restoreCommand(), a.recoverCommand(), a.mirrorCommand(),
		a.versionCommand())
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

func (a *app) loadConfig(command *cobra.Command) (*config.Config, error) {
	return config.Load(a.sources(command))
}

func (a *app) sources(command *cobra.Command) config.Sources {
	given := map[string]string{}
	for _, s := range config.Settings() {
		if flag := command.Flag(s.Flag); flag != nil && flag.Changed {
			given[s.Flag] = flag.Value.String()
		}
	}
	return config.Sources{File: a.configFile, Getenv: os.Getenv, Flags: given}
}
