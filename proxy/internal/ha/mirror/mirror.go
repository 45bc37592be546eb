// Package mirror keeps a copy of a relay in another, which can take its place.
//
// A mirror is a consumer of the first relay. It takes WAL as any relay does, on a slot of its
// own name. It takes each feed as a logical stream that no gate and no failover guard stops. And it
// polls for the changes to the catalog. It trims as far as the first relay has, and decides nothing
// itself. A promotion makes its directory that of a first relay, and starts the relay anew.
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
	config  *config.Config
	memory  feedback.MemoryBudget
	release string
	spool   *spool.Spool
	// dialer leads to the first relay.
	dialer *greeter
	log    *zap.Logger
	// cluster is what the mirror knows of the first relay as the source of its WAL.
	cluster  *cluster.Cluster
	receiver *physical.Receiver

	// greeted says that the connection which polls the catalog is open, and its handshake has succeeded.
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
	lastSeen   time.Time
	trimmedAt  time.Time
	// problem says why the last connection ended. It is empty again after the next answer.
	problem string
	// promotion is set once a promotion is accepted, and stop ends the copying then.
	promotion *catalog.AuditEntry
	stop      context.CancelFunc
}

// NewDialer returns a dialer for the first relay, which mirror.of names.
func NewDialer(settings *config.Config) (*upstream.Dialer, error) {
	dialer, err := upstream.NewDialer(settings.Mirror.Of, settings.Name)
	if err != nil {
		return nil, fmt.Errorf("mirror.of: %w", err)
	}
	if !settings.Upstream.Physical {
		dialer = dialer.To(upstream.Target{Mode: upstream.Logical})
	}
	return dialer, nil
}

// Open makes an unused directory a mirror's, or opens a mirror's directory. release is this program's version.
func Open(
	settings *config.Config, release string, store *spool.Spool, dialer *upstream.Dialer, log *zap.Logger,
) (_ *Mirror, err error) {
	m := &Mirror{
		memory: memory.Budget(settings.MaxMemory),
		config: settings, release: release, spool: store, dialer: &greeter{first: dialer}, log: log,
		copies: map[feedback.FeedID]*feedCopy{},
	}
	if err := m.openRole(); err != nil {
		return nil, err
	}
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
			return ctx.Err()
		}
		select {
		case <-admitted:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Run copies until ctx ends, or until it has carried out a promotion.
func (m *Mirror) Run(ctx context.Context) (promoted bool, err error) {
	copying, stop := context.WithCancel(ctx)
	m.mu.Lock()
	m.stop = stop
	if m.promotion != nil {
		stop()
	}
	m.mu.Unlock()
	var receiving sync.WaitGroup
	receiving.Go(func() {
		defer stop()
		err = m.receiver.Run(copying)
	})
	receiving.Go(func() { m.keepOlderWAL(copying) })
	m.keepFollowing(copying)
	receiving.Wait()
	promotion, err := m.finish(err)
	if promotion == nil || err != nil {
		return false, err
	}
	audit.Log(m.log, *promotion)
	return true, nil
}

// finish closes the feeds' logs after the copying has ended with cause. Then it carries out the promotion that was
// accepted, if any, and returns its audit entry.
func (m *Mirror) finish(cause error) (*catalog.AuditEntry, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := errors.Join(cause, m.reconcile(nil), m.closeCopies()); err != nil || m.promotion == nil {
		return nil, err
	}
	return m.promotion, m.storePromotion()
}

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
