package proxy

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
	"github.com/walrelay/walrelay/proxy/internal/ops/control"
	"github.com/walrelay/walrelay/proxy/internal/serve/session"
	"github.com/walrelay/walrelay/spool"
)

// isMirror refuses a directory whose role is not the one that the settings ask for.
func isMirror(settings *config.Config, catalog *spool.Catalog) (bool, error) {
	role, err := catalog.Role()
	if err != nil {
		return false, err
	}
	record, err := catalog.Upstream()
	switch wanted := settings.Mirror.Of != ""; {
	case err != nil || role.FormerName != "" || role.Replaced:
		return false, err
	case role.Copy != nil && !wanted:
		return false, settingsError{protocol.Errorf(protocol.InvalidParameterValue, "the data directory is a mirror's, and mirror.of is not set").
			WithHint("Set it again. To have the mirror serve, start it so, and run walrelay mirror promote.")}
	case role.Copy == nil && wanted && record.Slot != "":
		return false, settingsError{protocol.Errorf(protocol.InvalidParameterValue, "the data directory is that of the relay %q, and not a mirror's", record.Slot).
			WithHint("Start a mirror on an empty one.")}
	default:
		return wanted, nil
	}
}

// runMirror returns when ctx ends, or once the directory is a first relay's.
func runMirror(ctx context.Context, live *settings, store *spool.Spool) (promoted bool, err error) {
	settings := live.Load()
	m, err := mirror.Open(settings.Config, store, settings.first, live.Log)
	if err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	err = listen(ctx, live, settings.Name, func(ctx context.Context, group *errgroup.Group, s sockets) statusFunc {
		host := live.host(settings.Name, &repair.Repairer{Spool: store, Dialer: settings.first, Log: live.Log})
		host.Listen = s.consumers[0].Addr()
		server := &control.MirrorServer{Host: host, WAL: store.WAL(), Mirror: m}
		group.Go(func() error { host.Repairer.Run(ctx); return nil })
		group.Go(func() error { return server.Serve(ctx, s.operators) })
		for _, listener := range s.consumers {
			group.Go(func() error {
				session.Refuse(ctx, listener, func() *certs.Server { return live.Load().policy.TLS }, mirror.ErrNotPromoted, live.Log)
				return nil
			})
		}
		group.Go(func() error { return live.serveReloads(ctx, func(context.Context, *loaded) error { return nil }) })
		group.Go(func() (err error) {
			defer stop()
			promoted, err = m.Run(ctx)
			return err
		})
		return server.Status
	})
	return promoted, err
}
