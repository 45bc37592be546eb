package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/adminclient"
)

// noArgs refuses any argument. Its error does not repeat the argument, which may be the password of a connection string
// that lacks its quotes.
func noArgs(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return errors.New("this command takes only flags; put a value that has spaces in quotes")
	}
	return nil
}

// oneName requires exactly one argument. In the error, thing says what the argument names: a slot or a feed.
func oneName(command, thing string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes the name of one %s", command, thing)
		}
		return nil
	}
}

// optionalArg admits one argument or none. For more, usage is the error's text.
func optionalArg(usage string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) > 1 {
			return errors.New(usage)
		}
		return nil
	}
}

// argOrEmpty returns the argument that optionalArg admitted, or "" if there is none.
func argOrEmpty(args []string) string {
	if len(args) == 0 {
		return ""
	}
	return args[0]
}

// group returns a command that only has subcommands. Running it without one of them is a usage error.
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

// withRelay turns run into a command's body, and gives it a client of the relay that runs in the data directory.
func (a *app) withRelay(
	run func(*cobra.Command, *adminclient.Client, []string) error,
) func(*cobra.Command, []string) error {
	return func(command *cobra.Command, args []string) error {
		settings, err := a.loadConfig(command)
		if err != nil {
			return err
		}
		a.understood = true
		relay := adminclient.New(settings.DataDir)
		relay.Reason = a.reason
		return run(command, relay, args)
	}
}

// onSlot returns a command whose one argument is a slot's name.
func (a *app) onSlot(
	parent, use, summary string, run func(*cobra.Command, *adminclient.Client, protocol.SlotName) error,
) *cobra.Command {
	verb, _, _ := strings.Cut(use, " ")
	return &cobra.Command{
		Use: use, Short: summary, Args: oneName(parent+" "+verb, "slot"),
		RunE: a.withRelay(func(command *cobra.Command, relay *adminclient.Client, args []string) error {
			return run(command, relay, protocol.SlotName(args[0]))
		}),
	}
}

// audited adds --reason to a command whose action goes into the audit log.
func (a *app) audited(command *cobra.Command) *cobra.Command {
	command.Flags().StringVar(&a.reason, "reason", "", "`text` for the audit log")
	return command
}

// pause waits between two polls of the relay. It returns early if ctx ends.
func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
