package proxy

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/descriptors"
	"github.com/walrelay/walrelay/proxy/internal/ha/failover"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/ha/mirror"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/ha/standin"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/ingest/logical"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/archiver"
	"github.com/walrelay/walrelay/proxy/internal/jobs/attach"
	"github.com/walrelay/walrelay/proxy/internal/jobs/baseline"
	"github.com/walrelay/walrelay/proxy/internal/jobs/copywatch"
	"github.com/walrelay/walrelay/proxy/internal/jobs/ledger"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/jobs/overflow"
	"github.com/walrelay/walrelay/proxy/internal/jobs/place"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/jobs/recovery"
	"github.com/walrelay/walrelay/proxy/internal/jobs/rekey"
	"github.com/walrelay/walrelay/proxy/internal/jobs/repair"
	"github.com/walrelay/walrelay/proxy/internal/jobs/resync"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/jobs/salvage"
	"github.com/walrelay/walrelay/proxy/internal/jobs/share"
	"github.com/walrelay/walrelay/proxy/internal/jobs/upkeep"
	"github.com/walrelay/walrelay/proxy/internal/ops/control"
	"github.com/walrelay/walrelay/proxy/internal/serve/auth"
	"github.com/walrelay/walrelay/proxy/internal/serve/overlay"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/serve/session"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
)

// relay is the parts of a relay that serves, in the order in which they are built.
// A part gets only parts that come before it, and gets them when it is built.
type relay struct {
	live  *settings
	store *spool.Spool
	log   *zap.Logger

	// The tables and the state that they rest on.
	pair     *pair.Pair
	dialer   *upstream.Dialer
	guard    *guard.Guard
	cluster  *cluster.Cluster
	conns    *cluster.Control
	archiver *archiver.Archiver
	files    *descriptors.Budget
	feeds    *feeds.Set
	slots    *slots.Table
	logins   *auth.Authenticator

	// The streams from the upstream.
	walRoom, feedsRoom *ingest.Room
	receiver           *physical.Receiver
	streams            *logical.Streams

	// The jobs.
	present   present.Waiter
	baselines *baseline.Taker
	copyWatch copywatch.Watcher
	upkeep    *upkeep.Keeper
	room      *upkeep.RoomMaker
	creator   *upkeep.Creator
	sharer    *share.Keeper
	ledger    *ledger.Keeper
	mover     *move.Mover
	recovery  *recovery.Finisher
	placer    *place.Placer
	overflow  *overflow.Keeper
	retention *retention.Keeper
	repairer  *repair.Repairer
	salvager  *salvage.Salvager
	resyncer  *resync.Runner
	failover  *failover.Failover
	standIns  *standin.Set

	// What answers consumers and operators.
	sessions *session.Server
	control  *control.Server
}

func (r *relay) commits() commit.Path {
	return commit.Path{Mirror: r.pair, Archive: r.archiver, Permit: r.pair, Log: r.log}
}

// openArchive opens the parts up to the archiver. If it succeeds, that must be closed.
func (r *relay) openArchive(ctx context.Context) (err error) {
	settings, catalog := r.live.Load(), r.store.Catalog()
	if r.pair, err = pair.Open(settings.Mirror, r.store, r.log); err != nil {
		return err
	}
	name := settings.Name
	if name == r.pair.Role().FormerName { // A promoted mirror has the name of the relay that it replaced.
		record, err := catalog.Upstream()
		if err != nil {
			return err
		}
		name = record.Slot
	}
	r.dialer = settings.upstream.Named(name)
	if r.guard, err = guard.Open(settings.Failover, catalog); err != nil {
		return err
	}
	r.cluster, err = cluster.Open(cluster.Options{
		Config: settings.Upstream, Dialer: r.dialer, Catalog: catalog, WAL: r.store.WAL(), Role: r.pair, Log: r.log,
	})
	if err != nil {
		return err
	}
	r.pair.Attach(pair.Upstream{Dialer: r.dialer, Cluster: r.cluster, Standbys: settings.standbys})
	r.conns = cluster.NewControl(r.cluster)
	r.archiver, err = archiver.Open(ctx, archiver.Options{
		Settings: settings.Archive, Memory: r.live.memory, Spool: r.store, Role: r.pair, Dialer: r.dialer,
		Cluster: r.cluster, Control: r.conns, Log: r.log,
	})
	return err
}

// openFeeds opens the feeds. If it succeeds, they must be closed.
func (r *relay) openFeeds() (err error) {
	r.files = descriptors.NewBudget(descriptors.Limit())
	r.feeds, err = feeds.Open(feeds.Options{
		Spool: r.store, Commits: r.commits(), SlotName: r.dialer.FeedSlot, Admit: r.admitFeed,
	})
	r.archiver.Feeds = r.feeds
	return err
}

// assemble builds the parts that come after the feeds. It starts none of them.
func (r *relay) assemble() (err error) {
	settings := r.live.Load()
	r.slots, err = slots.Open(slots.Options{
		Config: settings.Config, Catalog: r.store.Catalog(), WAL: r.store.WAL(), Feeds: r.feeds, Commits: r.commits(),
		Names: r.dialer, Follower: follower{pair: r.pair, guard: r.guard},
		DeadEnd: func() *protocol.Error { return r.cluster.Status().DeadEnd }, Now: time.Now, Log: r.log,
	})
	if err != nil {
		return err
	}
	r.logins, err = auth.New(auth.Options{
		Dialer: r.dialer, Catalog: r.store.Catalog(), Timeout: settings.Upstream.Timeout, Log: r.log,
	}, settings.policy)
	if err != nil {
		return err
	}
	r.assembleStreams(settings)
	if err := r.assembleJobs(settings); err != nil {
		return err
	}
	r.assembleServers(settings)
	return r.clearUpAfterCrash(settings)
}

func (r *relay) assembleStreams(settings *loaded) {
	claims, forks := slots.NewClaims(r.slots), slots.NewForks(r.slots, r.guard)
	r.walRoom, r.feedsRoom = ingest.NewRoom(r.store), ingest.NewRoom(r.store)
	r.receiver = physical.New(physical.Options{
		Cluster: r.cluster, Dialer: r.dialer, WAL: r.store.WAL(), Room: r.walRoom, Claims: claims, Forks: forks,
		Mirror: r.pair, Archive: r.archiver, BeforeDial: r.beforeDial, Log: r.log,
	})
	r.streams = logical.New(logical.Options{
		Config: settings.Upstream, Cluster: r.cluster, Dialer: r.dialer, WAL: r.store.WAL(), Room: r.feedsRoom,
		Feeds: r.feeds, Claims: claims, Forks: forks, Guard: r.guard, Mirror: r.pair, Log: r.log,
		Awaited: slots.NewVoters(r.slots).LogicalAwaited, Archive: r.archiver,
		// Retention is built later, since it parks feeds.
		Evacuate: func(ctx context.Context, feed *feeds.Feed, least protocol.LSN) (bool, error) {
			return r.retention.Evacuate(ctx, feed, least)
		},
	})
}

// beforeDial comes before each connection of the WAL stream. A store that fails is no reason not to try the upstream.
func (r *relay) beforeDial(ctx context.Context, previous error) error {
	if err := r.archiver.ExtendWAL(ctx, r.walRoom.Full); err != nil {
		r.log.Warn("could not get the WAL that the archive has past the spool's end", zap.Error(err))
	}
	return r.logins.Prepare(ctx, previous)
}

func (r *relay) assembleJobs(settings *loaded) (err error) {
	claims, moves, commands := slots.NewClaims(r.slots), slots.NewMoves(r.slots), slots.NewCommands(r.slots)
	r.present = present.Waiter{Control: r.conns, Guard: r.guard, Log: r.log}
	r.baselines = &baseline.Taker{Slots: r.slots, Control: r.conns, Log: r.log}
	r.copyWatch = copywatch.Watcher{
		Copies: slots.NewTableCopies(r.slots), Cluster: r.cluster, Control: r.conns, Log: r.log,
	}
	r.upkeep = &upkeep.Keeper{
		Ack: settings.Upstream.Ack, Slots: r.slots, Claims: claims, Moves: moves, Feeds: r.feeds, Streams: r.streams,
		Control: r.conns, Mirror: r.pair, Log: r.log,
	}
	r.room = &upkeep.RoomMaker{Keeper: r.upkeep, Cluster: r.cluster, Dialer: r.dialer}
	r.dialer.SetRoomMaker(r.room)
	r.creator = &upkeep.Creator{Feeds: r.feeds, Streams: r.streams, Room: r.room, Log: r.log}
	r.sharer = &share.Keeper{
		Enabled: settings.Upstream.Share, Physical: settings.Upstream.Physical, Slots: slots.NewShares(r.slots),
		Feeds: r.feeds, Streams: r.streams, Creator: r.creator, Cluster: r.cluster, Control: r.conns, Guard: r.guard,
		Log: r.log,
	}
	r.overflow, err = overflow.New(overflow.Options{
		Catalog: r.store.Catalog(), Commits: r.commits(), WAL: r.store.WAL(), Slots: r.slots,
		Backlogs: slots.NewBacklogs(r.slots), Feeds: r.feeds, Streams: r.streams, Creator: r.creator, Guard: r.guard,
		Dialer: r.dialer, Cluster: r.cluster, Control: r.conns, ArchivedSizeOf: r.archiver.SizeOf, Log: r.log,
	})
	if err != nil {
		return err
	}
	r.ledger, err = ledger.New(ledger.Options{
		Enabled: settings.Upstream.Ledger, Lineage: r.pair.Role().Lineage, Catalog: r.store.Catalog(), Slots: r.slots,
		Promises: slots.NewPromises(r.slots), Dialer: r.dialer, Cluster: r.cluster, Guard: r.guard, Log: r.log,
	})
	if err != nil {
		return err
	}
	r.mover = move.New(move.Options{
		Slots: r.slots, Moves: moves, Names: r.dialer, Feeds: r.feeds, Streams: r.streams, Creator: r.creator,
		Cluster: r.cluster, Control: r.conns, ConfirmHorizon: r.receiver.ConfirmHorizon, Log: r.log,
		TakeOver: settings.Upstream.TakeOver, Physical: settings.Upstream.Physical,
		Claims: claims, WAL: r.store.WAL(), WALRoom: r.overflow.WALRoom, MirrorHasWAL: r.pair.AwaitWALFrom,
		AwaitLedger: r.ledger.Await,
	})
	r.recovery = &recovery.Finisher{
		Slots: r.slots, Mover: r.mover, Ledger: r.ledger, Dialer: r.dialer, Cluster: r.cluster, Control: r.conns, Log: r.log,
	}
	compareWAL := physical.NewChecker(r.dialer.Name(), r.store.WAL()).CompareWAL
	if !settings.Upstream.Physical {
		compareWAL = func(*upstream.Conn) error { return nil }
	}
	r.standIns = standin.New(standin.Options{
		Cluster: r.cluster, Dialer: r.dialer, Voters: slots.NewVoters(r.slots), CompareWAL: compareWAL,
		Follow: r.mover.Follow, Log: r.log,
	})
	r.placer = &place.Placer{
		Physical: settings.Upstream.Physical, Dialer: r.dialer, WAL: r.store.WAL(), Slots: r.slots, Commands: commands,
		Feeds: r.feeds,
	}
	r.salvager = &salvage.Salvager{
		DataDir: settings.DataDir, Dialer: r.dialer, Cluster: r.cluster, Control: r.conns, WAL: r.store.WAL(),
		Slots: r.slots, Claims: claims, Commands: commands, Feeds: r.feeds, Room: r.feedsRoom, Creator: r.creator,
		Placer: r.placer, Mover: r.mover, Log: r.log,
	}
	r.resyncer = &resync.Runner{
		Config: func() *config.Config { return r.live.Load().Config }, Catalog: r.store.Catalog(), Slots: r.slots,
		Dialer: r.dialer, Cluster: r.cluster, Control: r.conns, Present: r.present, Log: r.log,
	}
	r.retention, err = retention.New(settings.Config, retention.Options{
		Spool: r.store, Feeds: r.feeds, Claims: claims, WALRoom: r.walRoom, FeedsRoom: r.feedsRoom,
		Assess: r.overflow.Assess, Archive: r.archiver, Log: r.log,
	})
	if err != nil {
		return err
	}
	r.repairer = &repair.Repairer{
		Spool: r.store, Dialer: r.dialer, Cluster: r.cluster, Archive: r.archiver, Log: r.log,
		Feeds: &repair.FeedRepairer{
			Feeds: r.feeds, Claims: claims, Streams: r.streams, Control: r.conns, Retention: r.retention,
		},
	}
	r.failover, err = failover.New(failover.Options{
		Config: settings.Config, Dialer: r.dialer, Cluster: r.cluster, Catalog: r.store.Catalog(), WAL: r.store.WAL(),
		Slots: r.slots, Claims: claims, Feeds: r.feeds, Guard: r.guard, Leftovers: r.recovery.Leftovers, Log: r.log,
	}, settings.standbys)
	return err
}

func (r *relay) assembleServers(settings *loaded) {
	commands, copies := slots.NewCommands(r.slots), slots.NewTableCopies(r.slots)
	senders := sender.New(r.store.WAL(), r.cluster.Status, r.guard, r.live.memory)
	mirrors := &mirror.Source{
		Pair: r.pair, Spool: r.store, Slots: commands, Feeds: r.feeds, Dialer: r.dialer,
		Physical: settings.Upstream.Physical, Sender: senders, Release: r.live.Version,
	}
	changer := &rekey.Changer{
		Slots: r.slots, Copies: copies, Feeds: r.feeds, Streams: r.streams, Creator: r.creator, Control: r.conns,
		Present: r.present,
	}
	r.sessions = session.NewServer(session.Options{
		Auth: r.logins, Cluster: r.cluster, WAL: r.store.WAL(), Feeds: r.feeds, Guard: r.guard, Sender: senders,
		Overlay: overlay.Relay{
			Dialer: r.dialer, Cluster: r.cluster, Slots: r.slots, Commands: commands, Placer: r.placer, Mover: r.mover,
			Room: r.room, StandIns: r.standIns, Sender: senders,
		},
		Slots: r.slots, Commands: commands, Copies: copies, Mover: r.mover, Placer: r.placer, Present: r.present,
		Attacher: attach.Attacher{
			TakeOver: settings.Upstream.TakeOver, Names: r.dialer, Slots: r.slots, Feeds: r.feeds, Mover: r.mover,
			Changer: changer, Relay: r.dialer.Name(), Cluster: r.cluster, Log: r.log,
			GuardsAll: r.dialer.Follows() || len(settings.Standbys) > 0, Guard: r.guard,
		},
		MayServe: r.pair.MayServe, NewMirrorTalk: func() session.MirrorTalk { return mirrors.NewConversation() },
		Descriptors: r.files, Memory: r.live.memory, Probed: r.resyncer.Probed, Log: r.log,
		Baselines: r.baselines, InTouch: r.pair.InTouch, HasArchive: r.archiver.Enabled(),
	}, settings.Consumer)
	r.control = &control.Server{
		Host: r.live.host(r.dialer.Name(), r.cluster, r.repairer), Dialer: r.dialer, MirrorStatus: r.pair.Status,
		Slots: r.slots, Claims: slots.NewClaims(r.slots), Feeds: r.feeds, Mover: r.mover, Placer: r.placer,
		Upkeep: r.upkeep, Present: r.present, Retention: r.retention, Failover: r.failover, Salvager: r.salvager,
		Logins: r.logins, StandIns: r.standIns, Overflow: r.overflow, Sharer: r.sharer, Resyncer: r.resyncer,
		Baselines: r.baselines, BeforeChange: r.pair.BeforeChange, Ledger: r.ledger, Recovery: r.recovery,
		Archiver: r.archiver,
	}
}

// clearUpAfterCrash ends what the last run left half done, and what no job takes up again.
func (r *relay) clearUpAfterCrash(settings *loaded) error {
	if err := salvage.RemoveScratch(settings.DataDir); err != nil {
		r.log.Warn("could not remove the scratch directory of a salvage", zap.Error(err))
	}
	return errors.Join(upkeep.LingerAll(r.slots, r.feeds), r.salvager.EndInterrupted())
}

// follower passes the physical consumers' positions on to the two parts that wait for them.
type follower struct {
	pair  *pair.Pair
	guard *guard.Guard
}

func (f follower) Flushed(slot protocol.SlotName, byRelay bool, timeline protocol.TimelineID, pos protocol.LSN) {
	if byRelay { // A standby could have a slot of the mirror's name.
		f.pair.ReportWAL(slot, pos)
	}
	f.guard.Report(slot, timeline, pos)
}

func (f follower) CutBack(fork protocol.LSN) { f.pair.CutBack(fork) }
