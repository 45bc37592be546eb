// Package mirror keeps a copy of a relay in another, which can take its place.
//
// A mirror is a consumer of the first relay. It takes WAL as any relay does, on a slot of its
// own name. It takes each feed as a logical stream that no gate and no failover guard stops. And it
// polls for the changes to the catalog. It trims as far as the first relay has, and decides nothing
// itself. A promotion makes its directory that of a first relay, and starts the relay anew.
//
// With mirror.promote_after a mirror also watches the primary, and promotes itself if feedback.Succession allows that.
//
// The connections for the catalog and the feeds begin with a handshake, and the stream of WAL starts only after one
// has succeeded. Relays with different versions of the mirror protocol refuse each other there. Mirror is the
// mirror's end of the copying, and Source is the first relay's.
package mirror

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// retryPause is the pause after a connection to the first relay has ended.
	retryPause = 200 * time.Millisecond
	// versionPause replaces retryPause if the first relay has another version, since that relay logs every attempt.
	// It is shorter than the time for which a first relay that has just started waits for a hello.
	versionPause = time.Second
)

// Mirror copies the first relay until it is promoted.
type Mirror struct {
	// config has the settings at the start, and promoteAfter is mirror.promote_after as it is now.
	config       *config.Config
	promoteAfter atomic.Int64
	// name is what the mirror is called in the first relay.
	name    protocol.SlotName
	memory  feedback.MemoryBudget
	release string
	spool   *spool.Spool
	// dialer leads to the first relay.
	dialer *greeter
	// primary leads to the upstream's hosts.
	primary *upstream.Dialer
	log     *zap.Logger
	// cluster is what the mirror knows of the first relay as the source of its WAL.
	cluster  *cluster.Cluster
	receiver *physical.Receiver

	// greeted says that the connection which polls the catalog is open, and has brought an answer.
	greeted atomic.Bool
	// begin is the LSN at which the WAL is to begin, once the first relay has placed the mirror's slot.
	begin atomic.Uint64
	// admitted fires when greeted or begin is set.
	admitted notify.Broadcast

	// mu is locked while the copy changes, and protects the fields below.
	mu   sync.Mutex
	role catalog.Role
	// stamp is the stamp of the copied catalog.
	stamp  feedback.Stamp
	copies map[feedback.FeedID]*feedCopy
	// last is the first relay's latest state. goal is the state that the logs must reach for the copy to be
	// complete. It equals last, or is zero if the mirror has fallen behind since.
	last, goal state
	// level says that the last answer found the goal reached, and that both came on one connection and named this mirror.
	// A role can be complete from long before.
	level     bool
	lastSeen  time.Time
	trimmedAt time.Time
	// problem says why the last connection ended. It is empty again after the next answer.
	problem string
	// outlook is what the last look at the primary has shown.
	outlook outlook
	// outcome is set once the mirror has decided to end, and stop ends the copying then.
	outcome Outcome
	// promotion is the audit entry for the outcome Promoted.
	promotion catalog.AuditEntry
	stop      context.CancelFunc
}

// Outcome says why a mirror has ended.
type Outcome int

const (
	// Stopped says that it was told to stop, or has failed.
	Stopped Outcome = iota
	// Promoted says that its directory is now that of the first relay's successor.
	Promoted
	// Founded says that its directory is now that of a new pair's first relay.
	Founded
	// Reopen says that it is to be opened again.
	Reopen
)

// Options are a Mirror's settings and collaborators.
type Options struct {
	Config *config.Config
	// Release is the program's version.
	Release string
	Spool   *spool.Spool
	// First is from NewDialer, and Upstream is the dialer for upstream.conninfo.
	First, Upstream *upstream.Dialer
	Log             *zap.Logger
}

// NewDialer returns a dialer for the first relay, which mirror.of names.
func NewDialer(settings *config.Config) (*upstream.Dialer, error) {
	dialer, err := upstream.NewPairDialer(settings.Mirror.Of, settings.Name)
	if err != nil {
		return nil, fmt.Errorf("mirror.of: %w", err)
	}
	if !settings.Upstream.Physical {
		dialer = dialer.To(upstream.Target{Mode: upstream.Logical})
	}
	return dialer.Compressing(settings.Upstream.Compress), nil
}

// Open makes an unused directory or a replaced relay's a mirror's, or opens a mirror's directory.
func Open(o Options) (_ *Mirror, err error) {
	settings, store, log := o.Config, o.Spool, o.Log
	m := &Mirror{
		memory: memory.Budget(settings.MaxMemory), config: settings, release: o.Release, spool: store, primary: o.Upstream,
		log: log, copies: map[feedback.FeedID]*feedCopy{},
	}
	m.promoteAfter.Store(int64(settings.Mirror.PromoteAfter))
	if err := m.openRole(); err != nil {
		return nil, err
	}
	dialer := o.First.Named(m.name)
	m.dialer = &greeter{first: dialer}
	m.dialer.noteHeard()
	if err := m.loadStamp(); err != nil {
		return nil, err
	}
	upstreamSettings := settings.Upstream
	upstreamSettings.Ack, upstreamSettings.AckSlots = feedback.AckSpool, nil
	m.cluster, err = cluster.Open(cluster.Options{
		Config: upstreamSettings, Dialer: dialer, Catalog: store.Catalog(), WAL: store.WAL(), Role: unclaimed{}, Log: log,
	})
	if err != nil {
		return nil, err
	}
	m.receiver = physical.New(physical.Options{
		Cluster: m.cluster, Dialer: dialer, WAL: store.WAL(), Room: ingest.NewRoom(store),
		Claims: unclaimed{}, Forks: unclaimed{}, Mirror: unclaimed{}, Log: log,
		Begin: func() protocol.LSN { return protocol.LSN(m.begin.Load()) }, BeforeDial: m.awaitAdmission,
	})
	if err := m.reconcile(nil); err != nil {
		return nil, errors.Join(err, m.closeCopies())
	}
	return m, nil
}

// needsSlot reports whether the first relay has yet to say where the WAL is to begin.
func (m *Mirror) needsSlot() bool { return !m.spool.WAL().View().Started() && m.begin.Load() == 0 }

// awaitAdmission keeps the receiver from connecting until the first relay has accepted this mirror, and has said
// where the WAL is to begin. So a relay that refuses the mirror gets no report of flushed WAL from it.
func (m *Mirror) awaitAdmission(ctx context.Context, _ error) error {
	for {
		admitted := m.admitted.Next()
		if m.greeted.Load() && !m.needsSlot() {
			return errors.Join(ctx.Err(), m.skipTrimmedWAL())
		}
		select {
		case <-admitted:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// skipTrimmedWAL has the WAL log go on where the first relay's starts, if that has trimmed past its end. The receiver
// must not be streaming.
func (m *Mirror) skipTrimmedWAL() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if view := m.spool.WAL().View(); !view.Started() || view.End() >= m.last.WAL.Start {
		return nil
	}
	if err := m.fallBehind(); err != nil {
		return err
	}
	return m.spool.WAL().SkipTo(m.last.WAL.Start)
}

// Run copies until ctx ends, or until it has carried out another outcome.
func (m *Mirror) Run(ctx context.Context) (_ Outcome, err error) {
	copying, stop := context.WithCancel(ctx)
	m.mu.Lock()
	m.stop = stop
	if m.outcome != Stopped {
		stop()
	}
	m.mu.Unlock()
	var receiving sync.WaitGroup
	receiving.Go(func() {
		defer stop()
		err = m.receiver.Run(copying)
	})
	receiving.Go(func() { m.keepOlderWAL(copying) })
	receiving.Go(func() { m.keepWatch(copying) })
	m.keepFollowing(copying)
	receiving.Wait()
	outcome, err := m.finish(err)
	if err != nil {
		return Stopped, err
	}
	if outcome == Promoted {
		audit.Log(m.log, m.promotion)
	}
	return outcome, nil
}

// endLocked has Run end the copying, and carry out an outcome. A promotion overrides any other.
func (m *Mirror) endLocked(outcome Outcome) {
	if m.outcome != Promoted {
		m.outcome = outcome
	}
	if m.stop != nil {
		m.stop()
	}
}

// finish closes the feeds' logs after the copying has ended with cause. Then it carries out the outcome.
func (m *Mirror) finish(cause error) (Outcome, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch err := errors.Join(cause, m.reconcile(nil), m.closeCopies()); {
	case err != nil:
		return Stopped, err
	case m.outcome == Promoted:
		return Promoted, m.storePromotion()
	case m.outcome == Founded:
		return m.storeFounding()
	}
	return m.outcome, nil
}

// Apply takes in reloaded settings. If they give the mirror another name or part, Run ends with Reopen.
func (m *Mirror) Apply(next *config.Config) {
	m.promoteAfter.Store(int64(next.Mirror.PromoteAfter))
	m.mu.Lock()
	defer m.mu.Unlock()
	empty := m.role.State == feedback.RoleEmptyMirror
	if nameOfCopy(next, m.role.Copy) != m.name || empty && next.Mirror.Shared() != m.config.Mirror.Shared() {
		m.endLocked(Reopen)
	}
}

// Name returns what the mirror is called in the first relay.
func (m *Mirror) Name() protocol.SlotName { return m.name }

// Upstream returns what the mirror knows of the first relay as the source of its WAL.
func (m *Mirror) Upstream() *cluster.Cluster { return m.cluster }

// Close releases the feeds' logs, if Run has not.
func (m *Mirror) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.closeCopies()
}

// unclaimed stands in for the receiver's slots and pair. A mirror has no consumers, and no mirror of its own.
type unclaimed struct{}

func (unclaimed) Summary() feedback.Summary                                     { return feedback.Summary{} }
func (unclaimed) Changed() <-chan struct{}                                      { return nil }
func (unclaimed) CutBack(protocol.LSN) error                                    { return nil }
func (unclaimed) Track(protocol.History, protocol.SlotName) (bool, error)       { return false, nil }
func (unclaimed) Serves(protocol.SlotName) bool                                 { return false }
func (unclaimed) Claim(context.Context, *upstream.Dialer, *upstream.Conn) error { return nil }
func (unclaimed) Claimed() bool                                                 { return true }
func (unclaimed) Unreached()                                                    {}
func (unclaimed) WALCeiling() protocol.LSN                                      { return protocol.MaxLSN }
func (unclaimed) Moved() <-chan struct{}                                        { return nil }
