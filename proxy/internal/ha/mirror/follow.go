package mirror

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// trimInterval spaces out trims. Each one flushes a memtable.
const trimInterval = 5 * time.Second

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
		r.Sync = &syncRequest{Has: m.last.Version, NeedsSlot: m.needsSlot()}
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
			m.placed.Fire()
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
		m.goal = state{}
		if err := m.closeCopies(); err != nil {
			return err
		}
		if err := m.putRole(next); err != nil {
			return err
		}
	}
	if err := m.applyChanges(changes); err != nil {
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

func (m *Mirror) applyChanges(changes [][]byte) (err error) {
	if err := m.spool.Catalog().Apply(changes); err != nil {
		return err
	}
	m.stamp, err = m.spool.Catalog().Stamp()
	return err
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
