package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/walrelay/walrelay/proxy/config"
)

// notify sends a state to systemd, if systemd started the relay. It ignores a failure, which systemd reports as a
// timeout.
func notify(state string) { _, _ = daemon.SdNotify(false, state) }

// reloadOnHangup returns the channel for proxy.Options.Reloads. At each SIGHUP until ctx ends, it sends a function that
// tells systemd of the reload and then calls read.
func reloadOnHangup(ctx context.Context, read func() (*config.Config, error)) <-chan func() (*config.Config, error) {
	hangups, reloads := make(chan os.Signal, 1), make(chan func() (*config.Config, error))
	signal.Notify(hangups, syscall.SIGHUP)
	announced := func() (*config.Config, error) {
		notify(daemon.SdNotifyReloading + "\n" + daemon.SdNotifyMonotonicUsec())
		return read()
	}
	go func() {
		for range hangups {
			select {
			case reloads <- announced:
			case <-ctx.Done():
				return
			}
		}
	}()
	return reloads
}
