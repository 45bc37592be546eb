package mirror

import (
	"context"
	"errors"
	"slices"

	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

var errFirstIsBack = errors.New("the first relay came back at the last moment")

// takeOver trades the role's permit for the next generation's fence, and has Run promote the mirror if the primary
// agrees. The attempt is stored first: a fence stops the first relay, so the mirror must follow it even after a
// crash.
func (m *Mirror) takeOver(session *primary, role catalog.Role) error {
	if err := m.beginTakeover(role); err != nil {
		return err
	}
	done, err := session.TakeOver(role.Permit.Number, role.Generation+1)
	if err != nil {
		return err
	}
	return m.endTakeover(role, done)
}

func (m *Mirror) beginTakeover(judged catalog.Role) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.role.Role != judged.Role || m.role.Permit != judged.Permit {
		return errFirstIsBack
	}
	return m.editCopy(func(c *catalog.Copy) { c.TakingOver = true })
}

// settleTakeover finds out what has come of an attempt that a crash or a failed connection has interrupted.
func (m *Mirror) settleTakeover(ctx context.Context, role catalog.Role) error {
	session, err := m.dialPrimary(ctx, role.Copy.Of, upstream.ForPair)
	if err != nil {
		return err
	}
	defer session.close()
	if err := session.EndTakeovers(); err != nil {
		return err
	}
	seen, err := session.arbiter()
	if err != nil {
		return err
	}
	next := role.Generation + 1
	return m.endTakeover(role, slices.Contains(seen.Fences, next) && !seen.Supersedes(next))
}

// endTakeover acts on the outcome of an attempt by a mirror in that role.
func (m *Mirror) endTakeover(attempted catalog.Role, fenced bool) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if fenced && m.role.Generation == attempted.Generation {
		m.promoteLocked(audit.Relay, ", which the primary no longer saw")
		return nil
	}
	return m.editCopy(func(c *catalog.Copy) { c.TakingOver = false })
}
