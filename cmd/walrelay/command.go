package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// noArgs does not repeat the argument: it may be the password of a connection string that lacks its quotes.
func noArgs(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return errors.New("this command takes only flags; put a value that has spaces in quotes")
	}
	return nil
}

func oneName(command, thing string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) != 1 {
			return fmt.Errorf("%s takes the name of one %s", command, thing)
		}
		return nil
	}
}

// optionalArg admits one argument or none, and refuses more with that text.
func optionalArg(usage string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		if len(args) > 1 {
			return errors.New(usage)
		}
		return nil
	}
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

// onSlot returns a command whose one argument is a slot's name.
func (a *app) onSlot(parent, use, summary string, run func(*cobra.Command, *admin.Client, protocol.SlotName) error) *cobra.Command {
	verb, _, _ := strings.Cut(use, " ")
	return &cobra.Command{
		Use: use, Short: summary, Args: oneName(parent+" "+verb, "slot"),
		RunE: a.withRelay(func(command *cobra.Command, relay *admin.Client, args []string) error {
			return run(command, relay, protocol.SlotName(args[0]))
		}),
	}
}

// audited adds the flag of a command that goes into the audit log.
func (a *app) audited(command *cobra.Command) *cobra.Command {
	command.Flags().StringVar(&a.reason, "reason", "", "`text` for the audit log")
	return command
}

// pause comes between two questions to the relay, and ends early with ctx.
func pause(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
