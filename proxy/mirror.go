package proxy

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/certs"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
	"github.com/walrelay/walrelay/proxy/internal/ops/control"
	"github.com/walrelay/walrelay/proxy/internal/serve/session"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

// isMirror reports whether the relay starts as a mirror. It refuses settings that do not fit the directory's role.
func isMirror(settings *config.Config, cat *catalog.Catalog) (bool, error) {
	role, err := cat.Role()
	if err != nil {
		return false, err
	}
	record, err := cat.Upstream()
	if err != nil {
		return false, err
	}
	// This only previews the role's step. mirror.Open or pair.Open takes the step, and reports any other refusal.
	step := role.Step(mirror.StartEvent(settings, record))
	if step.Refusal == feedback.RefusedIsMirror {
		return false, settingsError{protocol.Errorf(protocol.InvalidParameterValue,
			"the data directory is a mirror's, and mirror.of is not set").
			WithHint("Set it again. To have the mirror serve, start it so, and run walrelay mirror promote.")}
	}
	if step.Refusal == feedback.RefusedIsFirst {
		return false, settingsError{protocol.Errorf(protocol.InvalidParameterValue,
			"the data directory is that of the relay %q, and not a mirror's", record.Slot).
			WithHint("Start a mirror on an empty one.")}
	}
	return step.Next.State.Mirror(), nil
}

// runMirror runs a mirror until ctx ends, or until it comes to another outcome.
func runMirror(ctx context.Context, live *settings, store *spool.Spool) (outcome mirror.Outcome, err error) {
	settings := live.Load()
	m, err := mirror.Open(mirror.Options{
		Config: settings.Config, Release: live.Version, Spool: store, First: settings.first, Upstream: settings.upstream,
		Log: live.Log,
	})
	if err != nil {
		return mirror.Stopped, err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	err = listen(ctx, live, m.Name(), func(ctx context.Context, group *errgroup.Group, s sockets) statusFunc {
		first := settings.first.Named(m.Name())
		repairer := &repair.Repairer{Spool: store, Dialer: first, Refetch: m.Refetch, Log: live.Log}
		host := live.host(m.Name(), m.Upstream(), repairer)
		host.Listen = s.consumers[0].Addr()
		server := &control.MirrorServer{Host: host, First: first, Mirror: m}
		group.Go(func() error { host.Repairer.Run(ctx); return nil })
		group.Go(func() error { return server.Serve(ctx, s.operators) })
		certificates := func() *certs.Server { return live.Load().policy.TLS }
		for _, listener := range s.consumers {
			group.Go(func() error {
				session.Refuse(ctx, listener, certificates, mirror.ErrNotPromoted, live.Log)
				return nil
			})
		}
		group.Go(func() error {
			return live.serveReloads(ctx, func(_ context.Context, next *loaded) error {
				m.Apply(next.Config)
				return nil
			})
		})
		group.Go(func() (err error) {
			defer stop()
			outcome, err = m.Run(ctx)
			return err
		})
		return server.Status
	})
	return outcome, err
}
