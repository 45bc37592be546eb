package main

import (
	"context"
	"errors"
	"os/signal"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/config"
)

// errLogged is joined to an error that is in the log already, so that it is not printed again.
var errLogged = errors.New("see the log")

var errNoUpstream = errors.New(
	"no upstream: give --upstream, WALRELAY_UPSTREAM or upstream.conninfo in the config file")

func (a *app) runCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "run",
		Short: "Run the relay until SIGTERM or SIGINT",
		Long: "Run the relay until SIGTERM or SIGINT. SIGHUP reloads the settings.\n\n" +
			"A flag such as --spool-retain overrides the variable WALRELAY_SPOOL_RETAIN,\n" +
			"which overrides the config file.",
		Example: "  walrelay run --upstream 'host=db1 user=replicator' --data-dir /var/lib/walrelay",
		Args:    noArgs,
		RunE:    a.run,
	}
	settingFlags(command)
	return command
}

func (a *app) runSettings(command *cobra.Command) (*config.Config, error) {
	settings, err := a.loadConfig(command)
	if err != nil {
		return nil, err
	}
	if settings.Upstream.Conninfo == "" {
		return nil, errNoUpstream
	}
	if a.json {
		settings.Log.Format = config.JSON
	}
	return settings, nil
}

func (a *app) run(command *cobra.Command, _ []string) error {
	ctx := command.Context()
	reloads := reloadOnHangup(ctx, func() (*config.Config, error) { return a.runSettings(command) })
	signal.Ignore(syscall.SIGPIPE) // A log reader that has gone must not end the relay.
	settings, err := a.runSettings(command)
	if err != nil {
		return err
	}
	a.understood = true
	defer profile()()
	defer context.AfterFunc(ctx, func() { notify(daemon.SdNotifyStopping) })()

	level := zap.NewAtomicLevelAt(settings.Log.Level)
	log, queue := newLogger(settings.Log.Format, level, command.ErrOrStderr())
	a.logQueue = queue
	err = proxy.Run(ctx, proxy.Options{
		Config: settings, Log: log, Version: version(), Reloads: reloads,
		Ready: func(inForce *config.Config) {
			level.SetLevel(inForce.Log.Level)
			notify(daemon.SdNotifyReady)
		},
	})
	switch {
	case err == nil:
		log.Info("walrelay has stopped")
	case settings.Log.Format == config.JSON:
		e := protocol.Describe(err)
		log.Error("walrelay cannot run",
			zap.String("error", e.Message), zap.String("detail", e.Detail), zap.String("hint", e.Hint))
		return errors.Join(err, errLogged)
	}
	return err
}
