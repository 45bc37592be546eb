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
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ops/adminsock"
	"github.com/walrelay/walrelay/proxy/internal/ops/monitor"
	"github.com/walrelay/walrelay/proxy/internal/serve/session"
)

// sockets are where a relay listens.
type sockets struct {
	// consumers has the TCP listener, and then the Unix one, if any.
	consumers []net.Listener
	operators net.Listener
	// http is nil unless the setting http has an address.
	http net.Listener
}

// statusFunc takes a snapshot of a running relay.
type statusFunc func() (admin.Status, error)

// listen opens the relay's sockets and serves them until ctx ends or a goroutine fails. start must add to the group the
// goroutines that serve and close the sockets of consumers and operators. listen itself serves the HTTP socket, from
// the status function that start returns.
func listen(
	ctx context.Context, live *settings, name protocol.SlotName,
	start func(context.Context, *errgroup.Group, sockets) statusFunc,
) error {
	settings := live.Load()
	var s sockets
	defer s.close()
	if err := s.open(context.WithoutCancel(ctx), settings.Config); err != nil {
		return err
	}
	live.Log.Info("walrelay is listening", zap.Stringer("address", s.consumers[0].Addr()),
		zap.String("name", string(name)), zap.String("version", live.Version))
	group, ctx := errgroup.WithContext(ctx)
	status := start(ctx, group, s)
	if s.http != nil {
		group.Go(func() error { return monitor.Serve(ctx, s.http, status, live.Log) })
	}
	return errors.Join(group.Wait(), adminsock.Remove(settings.DataDir))
}

func (s *sockets) open(ctx context.Context, settings *config.Config) error {
	tcp, err := new(net.ListenConfig).Listen(ctx, "tcp", settings.Listen)
	if err != nil {
		return fmt.Errorf("could not listen for consumers: %w", err)
	}
	s.consumers = append(s.consumers, tcp)
	if address, _ := tcp.Addr().(*net.TCPAddr); settings.SocketDir != "" {
		unix, err := session.ListenUnix(ctx, settings.SocketDir, address.Port)
		if err != nil {
			return fmt.Errorf("could not listen in unix_socket_directory: %w", err)
		}
		s.consumers = append(s.consumers, unix)
	}
	if settings.HTTP != "" {
		if s.http, err = new(net.ListenConfig).Listen(ctx, "tcp", settings.HTTP); err != nil {
			return fmt.Errorf("could not listen for HTTP: %w", err)
		}
	}
	if s.operators, err = adminsock.Listen(settings.DataDir); err != nil {
		return fmt.Errorf("could not listen for commands: %w", err)
	}
	return nil
}

// close makes sure that the consumers' and the HTTP addresses are free again. Usually the goroutines that served those
// listeners have closed them already.
func (s *sockets) close() {
	for _, listener := range append(s.consumers, s.http) {
		if listener != nil {
			_ = listener.Close()
		}
	}
}
