// Package mirror keeps a copy of a relay in another, which can take its place.
//
// A mirror is a consumer of the first relay. It takes WAL as any relay does, on a slot of its
// own name. It takes each feed as a logical stream that no gate and no guard holds back. And it
// asks, again and again, for the changes to the catalog. It trims as far as the first has, and
// decides nothing itself. A promotion makes its directory the first's, and starts the relay anew.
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
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/jobs/retention"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// retryPause comes after a connection to the first relay has ended.
const retryPause = 200 * time.Millisecond

// Mirror copies the first relay until it is promoted.
type Mirror struct {
	config *config.Config
	spool  *spool.Spool
	// dialer leads to the first relay.
	dialer   *upstream.Dialer
	log      *zap.Logger
	receiver *physical.Receiver
	// begin is where the WAL is to begin, once the first has placed the slot.
	begin  atomic.Uint64
	placed notify.Broadcast

	// mu is held while the copy changes, and guards the rest.
	mu   sync.Mutex
	role spool.Role
	// stamp is that of the copied catalog.
	stamp  feedback.Stamp
	copies map[feedback.FeedID]*feedCopy
	// last is the first relay's latest state, and goal the same unless the mirror has fallen behind since.
	last, goal state
	lastSeen   time.Time
	trimmedAt  time.Time
	problem    string
	// promotion is set once a promotion is accepted, and stop ends Run then.
	promotion *spool.AuditEntry
	stop      context.CancelFunc
}

// NewDialer returns one for the first relay.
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

// Open makes an unused directory a mirror's, or opens one that is.
func Open(settings *config.Config, store *spool.Spool, dialer *upstream.Dialer, log *zap.Logger) (_ *Mirror, err error) {
	m := &Mirror{config: settings, spool: store, dialer: dialer, log: log, copies: map[feedback.FeedID]*feedCopy{}}
	if m.role, err = store.Catalog().Role(); err != nil {
		return nil, err
	}
	if m.stamp, err = store.Catalog().Stamp(); err != nil {
		return nil, err
	}
	if m.role.Copy == nil {
		// The receiver takes a slot of a recorded name for its own. A start that never reached an upstream may have left a lineage.
		m.role = spool.Role{Copy: &spool.Copy{Name: settings.Name}}
		if err := store.Catalog().PutRoleWithUpstream(m.role, spool.Upstream{Slot: settings.Name}); err != nil {
			return nil, err
		}
	}
	upstreamSettings := settings.Upstream
	upstreamSettings.Ack, upstreamSettings.AckSlots = feedback.AckSpool, nil
	m.receiver, err = physical.New(physical.Options{
		Config: upstreamSettings, Dialer: dialer, Spool: store, Claims: unclaimed{}, Room: &retention.Room{Spool: store},
		Tenure: unclaimed{}, Log: log,
		Begin: func() protocol.LSN { return protocol.LSN(m.begin.Load()) }, BeforeDial: m.awaitSlot,
	})
	if err != nil {
		return nil, err
	}
	if err := m.reconcile(nil); err != nil {
		return nil, errors.Join(err, m.closeCopies())
	}
	return m, nil
}

// needsSlot reports whether the first relay has yet to say where the WAL is to begin.
func (m *Mirror) needsSlot() bool { return !m.spool.WAL().View().Started() && m.begin.Load() == 0 }

// awaitSlot keeps the receiver from connecting before that.
func (m *Mirror) awaitSlot(ctx context.Context, _ error) error {
	for placed := m.placed.Next(); m.needsSlot() && ctx.Err() == nil; placed = m.placed.Next() {
		select {
		case <-placed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

// Run copies until ctx ends, or until it has carried out a promotion.
func (m *Mirror) Run(ctx context.Context) (promoted bool, err error) {
	copying, stop := context.WithCancel(ctx)
	m.mu.Lock()
	if m.stop = stop; m.promotion != nil {
		stop()
	}
	m.mu.Unlock()
	var receiving sync.WaitGroup
	receiving.Go(func() {
		defer stop()
		err = m.receiver.Run(copying)
	})
	for copying.Err() == nil {
		m.noteProblem(copying, m.follow(copying))
		notify.Pause(copying, retryPause, nil)
	}
	receiving.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	if err = errors.Join(err, m.reconcile(nil), m.closeCopies()); err != nil || m.promotion == nil {
		return false, err
	}
	return true, m.promote()
}

// Close releases the feeds' logs, if Run has not.
func (m *Mirror) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.closeCopies()
}

func (m *Mirror) noteProblem(ctx context.Context, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	problem := protocol.Describe(err)
	if text := problem.Message + ". " + problem.Hint; ctx.Err() == nil && text != m.problem {
		m.log.Warn("not copying the first relay", zap.Error(err), zap.String("hint", problem.Hint))
		m.problem = text
	}
}

func (m *Mirror) request() request {
	return request{Name: m.config.Name, Lineage: m.role.Lineage, Generation: m.role.Generation, Stamp: m.stamp}
}

func (m *Mirror) putRole(role spool.Role) error {
	if err := m.spool.Catalog().PutRole(role); err != nil {
		return err
	}
	m.role = role
	return nil
}

func (m *Mirror) editCopy(edit func(*spool.Copy)) error {
	role, next := m.role, *m.role.Copy
	edit(&next)
	role.Copy = &next
	return m.putRole(role)
}

// unclaimed stands in for slots and a mirror, of which a mirror has none of its own.
type unclaimed struct{}

func (unclaimed) Summary() feedback.Summary                                     { return feedback.Summary{} }
func (unclaimed) Changed() <-chan struct{}                                      { return nil }
func (unclaimed) CutBack(protocol.LSN) error                                    { return nil }
func (unclaimed) Track(protocol.History, protocol.SlotName) (bool, error)       { return false, nil }
func (unclaimed) Serves(protocol.SlotName) bool                                 { return false }
func (unclaimed) Claim(context.Context, *upstream.Dialer, *upstream.Conn) error { return nil }
func (unclaimed) Marked() bool                                                  { return true }
func (unclaimed) Unreached()                                                    {}
