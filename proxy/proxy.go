// Package proxy runs a relay. It only wires its sub-packages together.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"net"

	"github.com/walrelay/walrelay/proxy/internal/mirror"
	"github.com/walrelay/walrelay/proxy/internal/pair"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/auth"
	"github.com/walrelay/walrelay/proxy/internal/control"
	"github.com/walrelay/walrelay/proxy/internal/failover"
	"github.com/walrelay/walrelay/proxy/internal/feeds"
	"github.com/walrelay/walrelay/proxy/internal/guard"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/retention"
	"github.com/walrelay/walrelay/proxy/internal/session"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Options say how to run a relay.
type Options struct {
	Config *config.Config
	// Log's Fatal must end the process; see spool.Options.
	Log *zap.Logger
	// Version is what status reports.
	Version string
}

// ErrSettings marks a refusal to start that only other settings can cure.
var ErrSettings = errors.New("invalid settings")

type settingsError struct{ error }

func (e settingsError) Unwrap() []error { return []error{e.error, ErrSettings} }

// Run runs a relay until ctx ends, or until it must not go on. When it returns all
// is durable, and every goroutine has ended.
func Run(ctx context.Context, options Options) (err error) {
	first, err := checkSettings(options.Config)
	if err != nil {
		return settingsError{err}
	}
	store, err := spool.Open(options.Config.DataDir, spool.Options{Log: options.Log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	mirroring, err := isMirror(options.Config, store.Catalog())
	if err != nil {
		return err
	}
	if mirroring {
		if promoted, err := runMirror(ctx, options, store, first); !promoted || err != nil {
			return err
		}
	}
	return runFirst(ctx, options, store, first)
}

// checkSettings returns a dialer for mirror.of, if that is set.
func checkSettings(settings *config.Config) (first *upstream.Dialer, err error) {
	dialer, err := upstream.NewDialer(settings.Upstream.Conninfo, settings.Name)
	if err == nil {
		err = cmp.Or(auth.CheckMethod(settings.Auth.Method, dialer), failover.CheckSettings(settings))
	}
	if err != nil || settings.Mirror.Of == "" {
		return nil, err
	}
	return mirror.NewDialer(settings)
}

// runFirst runs a relay that serves. If it was a mirror, replaced leads to the relay that it copied.
func runFirst(ctx context.Context, options Options, store *spool.Spool, replaced *upstream.Dialer) (err error) {
	settings, log := options.Config, options.Log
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
	dialer, err := upstream.NewDialer(settings.Upstream.Conninfo, name)
	if err != nil {
		return err
	}
	guard, err := guard.Open(settings.Failover, store.Catalog())
	if err != nil {
		return err
	}
	set, err := feeds.Open(feeds.Options{Config: settings.Upstream, Dialer: dialer, Spool: store, Guard: guard, Pair: pair, Log: log})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, set.Close()) }()
	r, err := assemble(options, set)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, r.slots.Store(), guard.Store()) }()
	return listen(ctx, options, name, func(ctx context.Context, group *errgroup.Group, s sockets) statusFunc {
		r.control.Listen = s.consumers.Addr()
		r.start(ctx, group, s.consumers, s.operators)
		if replaced != nil {
			group.Go(func() error { mirror.GiveNotice(ctx, replaced, role, log); return nil })
		}
		return r.control.Status
	})
}

type relay struct {
	slots    *slots.Registry
	keeper   *retention.Keeper
	receiver *receiver.Receiver
	sessions *session.Server
	control  *control.Server
	failover *failover.Failover
}

func assemble(options Options, set *feeds.Set) (r relay, err error) {
	settings, log, dialer, store := options.Config, options.Log, set.Dialer, set.Spool
	logins, err := auth.New(auth.Options{Method: settings.Auth.Method, Dialer: dialer, Catalog: store.Catalog(), Log: log})
	if err != nil {
		return r, err
	}
	r.slots, err = slots.Open(slots.Options{Config: settings, Dialer: dialer, Spool: store, Feeds: set, Guard: set.Guard, Pair: set.Pair, Log: log})
	if err != nil {
		return r, err
	}
	if r.keeper, err = retention.New(settings.Spool, store, r.slots, log); err != nil {
		return r, err
	}
	r.receiver, err = receiver.New(receiver.Options{
		Config: settings.Upstream, Dialer: dialer, Spool: store, Claims: r.slots, Room: &r.keeper.WAL, Tenure: set.Pair,
		BeforeDial: logins.Prepare, Log: log,
	})
	if err != nil {
		return r, err
	}
	r.slots.Receiver, set.Receiver, set.Claims, set.Room = r.receiver, r.receiver, r.slots, &r.keeper.Feeds
	r.sessions = session.NewServer(session.Options{
		Config: settings.Consumer, Auth: logins, Receiver: r.receiver, Slots: r.slots, WAL: store.WAL(), Log: log,
	})
	if r.failover, err = failover.New(r.slots); err != nil {
		return r, err
	}
	r.control = &control.Server{
		Name: dialer.Name(), Version: options.Version,
		WAL: store.WAL(), Receiver: r.receiver, Keeper: r.keeper, Slots: r.slots, Failover: r.failover, Log: log,
	}
	return r, nil
}

func (r relay) start(ctx context.Context, group *errgroup.Group, consumers, operators net.Listener) {
	group.Go(func() error { return r.slots.Pair.Run(ctx, r.slots.Dialer) })
	r.slots.Feeds.Start(ctx)
	// Sessions outlive the receiver, which would report their end as claims let go.
	serving, stopServing := context.WithCancel(context.WithoutCancel(ctx))
	group.Go(func() error {
		defer stopServing()
		defer r.slots.BeginShutdown()
		return r.receiver.Run(ctx)
	})
	group.Go(func() error { r.sessions.Serve(serving, consumers); return nil })
	group.Go(func() error { r.keeper.Run(ctx); return nil })
	group.Go(func() error { r.failover.Run(ctx); return nil })
	group.Go(func() error { r.slots.Move(ctx); return nil })
	group.Go(func() error { return r.slots.Maintain(ctx) })
	group.Go(func() error { return r.control.Serve(ctx, operators) })
}
