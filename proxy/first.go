package proxy

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/proxy/internal/ha/failover"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/jobs/salvage"
	"github.com/walrelay/walrelay/proxy/internal/ops/control"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/serve/session"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool"
)

// runFirst runs a relay that serves.
func runFirst(ctx context.Context, live *settings, store *spool.Spool) (err error) {
	settings, log := live.Load(), live.Log
	pair, err := pair.Open(settings.Mirror.WaitFor, store, log)
	if err != nil {
		return err
	}
	name, role := settings.Name, pair.Role()
	if name == role.FormerName { // A promoted mirror has the name of the relay that it replaced.
		record, err := store.Catalog().Upstream()
		if name = record.Slot; err != nil {
			return err
		}
	}
	dialer := settings.upstream.Named(name)
	guard, err := guard.Open(settings.Failover, store.Catalog())
	if err != nil {
		return err
	}
	set, err := feeds.Open(feeds.Options{Config: settings.Upstream, Dialer: dialer, Spool: store, Guard: guard, Pair: pair, Log: log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, set.Close()) }()
	r, err := assemble(live, set)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.slots.Store(), guard.Store()) }()
	return listen(ctx, live, name, func(ctx context.Context, group *errgroup.Group, s sockets) statusFunc {
		r.control.Listen = s.consumers[0].Addr()
		r.start(ctx, group, s)
		group.Go(func() error { return live.serveReloads(ctx, r.apply) })
		if replaced := settings.first; replaced != nil {
			group.Go(func() error { mirror.GiveNotice(ctx, replaced, role, live.Version, log); return nil })
		}
		return r.control.Status
	})
}

// relay is the parts of a relay that serves.
type relay struct {
	logins   *auth.Authenticator
	slots    *slots.Registry
	keeper   *retention.Keeper
	receiver *physical.Receiver
	sessions *session.Server
	control  *control.Server
	failover *failover.Failover
}

func assemble(live *settings, set *feeds.Set) (r relay, err error) {
	settings, log, dialer, store := live.Load(), live.Log, set.Dialer, set.Spool
	r.logins, err = auth.New(auth.Options{Dialer: dialer, Catalog: store.Catalog(), Timeout: settings.Upstream.Timeout, Log: log}, settings.policy)
	if err != nil {
		return r, err
	}
	r.slots, err = slots.Open(slots.Options{Config: settings.Config, Dialer: dialer, Spool: store, Feeds: set, Guard: set.Guard, Pair: set.Pair, Log: log})
	if err != nil {
		return r, err
	}
	if r.keeper, err = retention.New(settings.Spool, store, r.slots, log); err != nil {
		return r, err
	}
	r.receiver, err = physical.New(physical.Options{
		Config: settings.Upstream, Dialer: dialer, Spool: store, Claims: r.slots, Room: &r.keeper.WAL, Tenure: set.Pair,
		BeforeDial: r.logins.Prepare, Log: log,
	})
	if err != nil {
		return r, err
	}
	r.slots.Receiver, set.Receiver, set.Claims, set.Room = r.receiver, r.receiver, r.slots, &r.keeper.Feeds
	r.sessions = session.NewServer(session.Options{
		Auth: r.logins, Receiver: r.receiver, Slots: r.slots, WAL: store.WAL(), Release: live.Version, Log: log,
	}, settings.Consumer)
	if err := salvage.RemoveScratch(settings.DataDir); err != nil {
		log.Warn("could not remove the scratch directory of a salvage", zap.Error(err))
	}
	if err := r.slots.EndInterruptedSalvages(); err != nil {
		return r, err
	}
	if r.failover, err = failover.New(r.slots, settings.standbys); err != nil {
		return r, err
	}
	r.control = &control.Server{
		Host: live.host(dialer.Name(), &repair.Repairer{Spool: store, Dialer: dialer, Feeds: set, Log: log}),
		WAL:  store.WAL(), Receiver: r.receiver, Keeper: r.keeper, Slots: r.slots, Failover: r.failover,
		Salvager: &salvage.Salvager{Slots: r.slots, Log: log},
	}
	return r, nil
}

// apply hands reloaded settings to the parts that take any.
func (r relay) apply(ctx context.Context, next *loaded) error {
	r.sessions.Apply(next.Consumer)
	r.keeper.Apply(next.Spool)
	if err := errors.Join(r.slots.Apply(next.Config), r.logins.Apply(next.policy)); err != nil {
		return err
	}
	// Without a verdict on a new password nobody could log in during an outage. A failure only says that one has begun.
	ctx, cancel := context.WithTimeout(ctx, verdictPatience)
	defer cancel()
	_ = r.logins.Prepare(ctx, nil)
	return nil
}

// verdictPatience is how long a reload waits for the upstream.
const verdictPatience = 2 * time.Second

func (r relay) start(ctx context.Context, group *errgroup.Group, s sockets) {
	group.Go(func() error { return r.slots.Pair.Run(ctx, r.slots.Dialer) })
	r.slots.Feeds.Start(ctx)
	// Sessions outlive the receiver, which would report their end as claims let go.
	serving, stopServing := context.WithCancel(context.WithoutCancel(ctx))
	group.Go(func() error {
		defer stopServing()
		defer r.slots.BeginShutdown()
		return r.receiver.Run(ctx)
	})
	for _, listener := range s.consumers {
		group.Go(func() error { r.sessions.Serve(serving, listener); return nil })
	}
	group.Go(func() error { r.logins.Run(serving); return nil })
	group.Go(func() error { r.keeper.Run(ctx); return nil })
	group.Go(func() error { r.control.Repairer.Run(ctx); return nil })
	group.Go(func() error { r.failover.Run(ctx); return nil })
	group.Go(func() error { r.slots.Move(ctx); return nil })
	group.Go(func() error { return r.slots.Maintain(ctx) })
	group.Go(func() error { return r.control.Serve(ctx, s.operators) })
}
