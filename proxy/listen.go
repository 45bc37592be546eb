package proxy

import (
	"context"
	"errors"
	"fmt"
	"net"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/monitor"
)

// sockets are where a relay listens.
type sockets struct {
	consumers net.Listener
	operators net.Listener
	// http is nil unless it was asked for.
	http net.Listener
}

// statusFunc takes a snapshot of a running relay.
type statusFunc func() (admin.Status, error)

// listen opens the sockets, has start add the goroutines that serve and close those
// of consumers and operators, and waits for them.
func listen(ctx context.Context, options Options, name protocol.SlotName, start func(context.Context, *errgroup.Group, sockets) statusFunc) error {
	settings := options.Config
	var s sockets
	var err error
	if s.consumers, err = new(net.ListenConfig).Listen(context.WithoutCancel(ctx), "tcp", settings.Listen); err != nil {
		return fmt.Errorf("could not listen for consumers: %w", err)
	}
	if settings.HTTP != "" {
		if s.http, err = new(net.ListenConfig).Listen(context.WithoutCancel(ctx), "tcp", settings.HTTP); err != nil {
			return errors.Join(fmt.Errorf("could not listen for HTTP: %w", err), s.consumers.Close())
		}
	}
	if s.operators, err = adminsock.Listen(settings.DataDir); err != nil {
		return errors.Join(fmt.Errorf("could not listen for commands: %w", err), s.consumers.Close())
	}
	options.Log.Info("walrelay is listening", zap.Stringer("address", s.consumers.Addr()),
		zap.String("name", string(name)), zap.String("version", options.Version))
	group, ctx := errgroup.WithContext(ctx)
	status := start(ctx, group, s)
	if s.http != nil {
		group.Go(func() error { return monitor.Serve(ctx, s.http, status, options.Log) })
	}
	return errors.Join(group.Wait(), adminsock.Remove(settings.DataDir))
}
