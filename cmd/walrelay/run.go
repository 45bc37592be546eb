package main

import (
	"errors"
	"io"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy"
	"github.com/walrelay/walrelay/proxy/config"
)

// errLogged marks an error that is in the log already.
var errLogged = errors.New("see the log")

func (a *app) runCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "run",
		Short: "Run the relay until SIGTERM or SIGINT",
		Long: "Run the relay until SIGTERM or SIGINT.\n\n" +
			"A flag such as --spool-retain overrides the variable WALRELAY_SPOOL_RETAIN,\nwhich overrides the config file.",
		Example: "  walrelay run --upstream 'host=db1 user=replicator' --data-dir /var/lib/walrelay",
		Args:    noArgs,
		RunE:    a.run,
	}
	for _, s := range config.Settings() {
		if s.Key != "data_dir" {
			command.Flags().String(s.Flag, s.Default, s.Help)
		}
	}
	return command
}

// noArgs does not repeat the argument: it may be the password of a connection string that lacks its quotes.
func noArgs(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return errors.New("this command takes only flags; put a value that has spaces in quotes")
	}
	return nil
}

func (a *app) run(command *cobra.Command, _ []string) error {
	settings, err := a.loadConfig(command)
	if err != nil {
		return err
	}
	if settings.Upstream.Conninfo == "" {
		return errors.New("no upstream: give --upstream, WALRELAY_UPSTREAM or upstream.conninfo in the config file")
	}
	a.understood = true
	if a.json {
		settings.Log.Format = config.JSON
	}
	// Neither a reload out of habit nor a log reader that has gone may end the relay.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)

	log := newLogger(settings.Log, command.ErrOrStderr())
	err = proxy.Run(command.Context(), proxy.Options{Config: settings, Log: log, Version: version()})
	switch {
	case err == nil:
		log.Info("walrelay has stopped")
	case settings.Log.Format == config.JSON:
		e := protocol.Describe(err)
		log.Error("walrelay cannot run", zap.String("error", e.Message), zap.String("detail", e.Detail), zap.String("hint", e.Hint))
		return errors.Join(err, errLogged)
	}
	return err
}

func newLogger(settings config.Log, out io.Writer) *zap.Logger {
	encoding := zapcore.EncoderConfig{
		TimeKey: "time", LevelKey: "level", MessageKey: "message",
		EncodeTime: zapcore.ISO8601TimeEncoder, EncodeLevel: zapcore.LowercaseLevelEncoder, EncodeDuration: zapcore.StringDurationEncoder,
	}
	encoder := zapcore.NewConsoleEncoder(encoding)
	if settings.Format == config.JSON {
		encoder = zapcore.NewJSONEncoder(encoding)
	}
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(out)), settings.Level))
}
