package proxy

import (
	"context"
	"errors"
	"fmt"
	"os"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/recovery"
	"github.com/walrelay/walrelay/spool"
)

// Recover fills an unused data directory from what a lost relay has left on the upstream. The Fatal of log must end the
// process.
func Recover(
	ctx context.Context, settings *config.Config, request admin.RecoverRequest, log *zap.Logger,
) (_ admin.Recovery, err error) {
	checked, err := checkSettings(settings)
	if err == nil && settings.Mirror.Of != "" {
		err = protocol.Errorf(protocol.InvalidParameterValue, "a relay with mirror.of cannot be recovered").
			WithHint("If the other relay runs, start this one as its mirror. " +
				"If both are lost, take mirror.of out, and give the name that the first relay had.")
	}
	if err == nil && settings.Mirror.WaitFor != "" {
		err = protocol.Errorf(protocol.InvalidParameterValue, "a relay with mirror.wait_for cannot be recovered").
			WithHint("Run walrelay mirror promote on its mirror, which loses less. " +
				"If that is lost too, take mirror.wait_for out.")
	}
	if err != nil {
		return admin.Recovery{}, settingsError{err}
	}
	var store *spool.Spool
	if !request.DryRun {
		store, err = spool.Open(settings.DataDir, spool.Options{
			Log: log, Stopping: ctx.Done(), DescribeFormat1: protocol.DescribePgoutputItem, MaxSize: settings.Spool.MaxSize,
		})
		if err != nil {
			return admin.Recovery{}, err
		}
		defer func() { err = errors.Join(err, store.Close()) }()
		if err := recovery.CheckUnused(store); err != nil {
			return admin.Recovery{}, err
		}
	}
	if err := recovery.CheckNoArchive(ctx, settings.Archive, store); err != nil {
		return admin.Recovery{}, err
	}
	found, err := recovery.Survey(ctx, settings, checked.upstream, request)
	switch {
	case err != nil:
		return admin.Recovery{}, err
	case request.DryRun:
		return found.Preview(), nil
	}
	by := audit.Actor{Who: fmt.Sprintf("uid %d, pid %d", os.Getuid(), os.Getpid()), Reason: request.Reason}
	return found.Begin(ctx, store, by)
}
