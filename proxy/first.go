package proxy

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool"
)

// housekeepingInterval is how often the consumers' progress and the failover guard are stored.
const housekeepingInterval = time.Second

// verdictPatience is how long a reload waits for the upstream.
const verdictPatience = 2 * time.Second

// runFirst runs a relay that serves.
func runFirst(ctx context.Context, live *settings, store *spool.Spool) (err error) {
	r := &relay{live: live, store: store, log: live.Log}
	if err := r.openArchive(ctx); err != nil {
		return err
	}
	defer r.archiver.Close()
	if err := r.openFeeds(); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.feeds.Close()) }()
	if err := r.assemble(); err != nil {
		return err
	}
	defer func() {
		r.streams.Close()
		err = errors.Join(err, r.slots.Store(), r.guard.Store())
		r.archiver.Flush(ctx)
	}()
	return listen(ctx, live, r.dialer.Name(), func(ctx context.Context, group *errgroup.Group, s sockets) statusFunc {
		r.control.Listen = s.consumers[0].Addr()
		r.start(ctx, group, s)
		return r.control.Status
	})
}

// start runs the relay's parts in a group, until ctx ends.
func (r *relay) start(ctx context.Context, group *errgroup.Group, s sockets) {
	run := func(ctx context.Context, part func(context.Context)) {
		group.Go(func() error {
			part(ctx)
			return nil
		})
	}
	group.Go(func() error { return r.pair.Run(ctx, r.sessions.EndAll) })
	group.Go(func() error { return r.archiver.Run(ctx) })
	r.streams.StartAll()
	// Sessions outlive the streams from the upstream, which would report their end as claims let go.
	serving, stopServing := context.WithCancel(context.WithoutCancel(ctx))
	group.Go(func() error {
		defer stopServing()
		defer r.slots.BeginShutdown()
		return r.receiver.Run(ctx)
	})
	context.AfterFunc(ctx, r.streams.Close)
	for _, listener := range s.consumers {
		run(serving, func(ctx context.Context) { r.sessions.Serve(ctx, listener) })
	}
	run(serving, r.logins.Run)
	run(ctx, r.retention.Run)
	run(ctx, r.overflow.Run)
	run(ctx, r.repairer.Run)
	run(ctx, r.failover.Run)
	run(ctx, r.standIns.Run)
	run(ctx, r.mover.Run)
	run(ctx, r.baselines.Run)
	run(ctx, r.copyWatch.Run)
	run(ctx, r.upkeep.Run)
	run(ctx, r.room.Run)
	run(ctx, r.sharer.Run)
	run(ctx, r.resyncer.Run)
	run(ctx, r.recovery.Run)
	group.Go(func() error { return r.ledger.Run(ctx) })
	group.Go(func() error { return r.keepHouse(ctx) })
	group.Go(func() error { return r.control.Serve(ctx, s.operators) })
	group.Go(func() error { return r.live.serveReloads(ctx, r.apply) })
	if replaced := r.live.Load().first; replaced != nil && r.pair.Role().Promoted() {
		run(ctx, func(ctx context.Context) { mirror.GiveNotice(ctx, replaced, r.pair.Role(), r.live.Version, r.log) })
	}
}

// keepHouse stores what is only stored now and then, and lets go of what has run out, until ctx ends.
func (r *relay) keepHouse(ctx context.Context) error {
	for notify.Pause(ctx, housekeepingInterval, nil) {
		if err := errors.Join(r.slots.Expire(), r.guard.Store()); err != nil {
			return err
		}
	}
	return nil
}

// apply hands reloaded settings to the parts that take any.
func (r *relay) apply(ctx context.Context, next *loaded) error {
	r.sessions.Apply(next.Consumer)
	r.retention.Apply(next.Config)
	if err := r.pair.Apply(next.Mirror); err != nil {
		return err
	}
	r.guard.Apply(next.Failover)
	r.overflow.Reload()
	rules := r.slots.Rules()
	if err := errors.Join(r.slots.Apply(next.Config), r.logins.Apply(next.policy)); err != nil {
		return err
	}
	r.baselines.TakeAll(ctx) // A migration may follow a new hold rule at once.
	if !rules.Equal(r.slots.Rules()) {
		r.copyRules(ctx)
	}
	// Without a verdict on a new password nobody could log in during an outage.
	// A failure only says that an outage has begun.
	ctx, cancel := context.WithTimeout(ctx, verdictPatience)
	defer cancel()
	_ = r.logins.Prepare(ctx, nil)
	return nil
}

// copyRules waits for the mirror and the archive to have reloaded rules, as a command would. So a mirror that lacks
// them does not take over by itself.
func (r *relay) copyRules(ctx context.Context) {
	if err := r.slots.Update(ctx, commit.Mirrored, slots.NoChange); err != nil {
		r.log.Warn("the reloaded rules are in force, but a successor may lack them", zap.Error(err))
	}
}
