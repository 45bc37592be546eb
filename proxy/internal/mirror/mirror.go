package mirror

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/receiver"
	"github.com/walrelay/walrelay/proxy/internal/retention"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	retryPause = 200 * time.Millisecond
	// trimInterval spaces out trims. Each one flushes a memtable.
	trimInterval = 5 * time.Second
)

// Mirror copies the first relay until it is promoted.
type Mirror struct {
	config *config.Config
	spool  *spool.Spool
	// dialer leads to the first relay.
	dialer   *upstream.Dialer
	log      *zap.Logger
	receiver *receiver.Receiver
	// begin is where the WAL is to begin, once the first has placed the slot.
	begin atomic.Uint64

	// mu is held while the copy changes, and guards the rest.
	mu     sync.Mutex
	role   spool.Role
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
	if m.role.Copy == nil {
		// The receiver takes a slot of a recorded name for its own.
		m.role.Copy = &spool.Copy{Name: settings.Name}
		if err := store.Catalog().PutRoleWithUpstream(m.role, spool.Upstream{Slot: settings.Name}); err != nil {
			return nil, err
		}
	}
	upstreamSettings := settings.Upstream
	upstreamSettings.Ack, upstreamSettings.AckSlots = feedback.AckSpool, nil
	m.receiver, err = receiver.New(receiver.Options{
		Config: upstreamSettings, Dialer: dialer, Spool: store, Claims: unclaimed{}, Room: &retention.Room{Spool: store},
		Tenure: unclaimed{}, Log: log,
		Begin: func() protocol.LSN { return protocol.LSN(m.begin.Load()) },
		BeforeDial: func(ctx context.Context, _ error) error {
			// The first relay has to place the slot.
			for !store.WAL().View().Started() && m.begin.Load() == 0 && ctx.Err() == nil {
				time.Sleep(retryPause / 10)
			}
			return ctx.Err()
		},
	})
	if err != nil {
		return nil, err
	}
	if err := m.reconcile(nil); err != nil {
		return nil, errors.Join(err, m.closeCopies())
	}
	return m, nil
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
		select {
		case <-time.After(retryPause):
		case <-copying.Done():
		}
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
	return request{Name: m.config.Name, Lineage: m.role.Lineage, Generation: m.role.Generation}
}

// follow asks for changes on one connection, for as long as that lasts. Each request confirms those before.
func (m *Mirror) follow(ctx context.Context) error {
	conn, err := m.dialer.Dial(ctx, upstream.ForMirror)
	if err != nil {
		return err
	}
	defer conn.Close()
	for {
		m.mu.Lock()
		r := m.request()
		r.Sync = &syncRequest{Has: m.last.Version, NeedsSlot: !m.spool.WAL().View().Started() && m.begin.Load() == 0}
		m.mu.Unlock()
		rows, err := conn.Query(r.command())
		if protocol.CodeOf(err) == protocol.SyntaxError || protocol.CodeOf(err) == protocol.FeatureNotSupported {
			return protocol.Describe(err).WithHint("mirror.of must lead to a relay, with the same upstream.physical.")
		}
		if err != nil || len(rows) == 0 {
			return cmp.Or(err, errors.New("the first relay gave no answer"))
		}
		var st state
		if err := json.Unmarshal([]byte(rows[0][0]), &st); err != nil {
			return err
		}
		changes := make([][]byte, len(rows)-1)
		for i, row := range rows[1:] {
			changes[i] = []byte(row[0])
		}
		if err := m.apply(ctx, st, changes); err != nil {
			return err
		}
		if r.Sync.NeedsSlot {
			m.begin.Store(uint64(st.WAL.Start))
		}
	}
}

func (m *Mirror) apply(ctx context.Context, st state, changes [][]byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if (st.WAL.End != 0) != m.config.Upstream.Physical {
		return errors.New("the mirror and the first relay differ in upstream.physical")
	}
	// The feeds of another generation can have the same numbers, and other contents.
	if m.role.Lineage == 0 || m.role.Generation != st.Generation {
		next := spool.Role{Lineage: st.Lineage, Generation: st.Generation, Copy: &spool.Copy{Name: m.config.Name, Of: st.Name}}
		if err := cmp.Or(m.closeCopies(), m.putRole(next)); err != nil {
			return err
		}
	}
	if err := m.spool.Catalog().Apply(changes); err != nil {
		return err
	}
	if err := m.reconcile(&st); err != nil {
		return err
	}
	if view := m.spool.WAL().View(); view.Started() && view.End() < st.WAL.Start {
		if err := m.fallBehind(); err != nil {
			return err
		}
	}
	if !m.role.Copy.Complete && m.goal.Lineage != 0 && m.reached(m.goal) {
		if err := m.editCopy(func(c *spool.Copy) { c.Complete = true }); err != nil {
			return err
		}
		m.log.Info("the mirror has caught up, and can be promoted")
	}
	m.goal = st
	if m.problem != "" || m.last.Lineage == 0 {
		m.log.Info("copying the first relay", zap.String("name", string(st.Name)), zap.Bool("acknowledgements_wait", st.Waits))
	}
	m.last, m.lastSeen, m.problem = st, time.Now(), ""
	m.startCopies(ctx)
	return m.trim(st)
}

// fallBehind notes that the first has trimmed what the mirror never got.
func (m *Mirror) fallBehind() error {
	if m.goal = (state{}); !m.role.Copy.Complete {
		return nil
	}
	return m.editCopy(func(c *spool.Copy) { c.Complete = false })
}

// reached reports whether the logs have all that the first had in a state.
func (m *Mirror) reached(st state) bool {
	for id, c := range m.copies {
		if theirs, known := st.Feeds[id]; !known || c.log.View().End < theirs.End {
			return false
		}
	}
	view := m.spool.WAL().View()
	return m.receiver.Identity().SystemID != 0 && (st.WAL.End == 0 || view.End() >= st.WAL.End)
}

func (m *Mirror) trim(st state) (err error) {
	if time.Since(m.trimmedAt) < trimInterval {
		return nil
	}
	m.trimmedAt = time.Now()
	for id, c := range m.copies {
		err = errors.Join(err, c.log.Trim(st.Feeds[id].Start))
	}
	if m.spool.WAL().View().Started() {
		err = errors.Join(err, m.spool.WAL().Trim(st.WAL.Start))
	}
	return err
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
