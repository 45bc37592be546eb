package mirror

import (
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Once Open has returned, the methods of this file need Mirror.mu.

// openRole loads the role and applies the start event to it, which makes an unused directory a mirror's.
func (m *Mirror) openRole() error {
	cat := m.spool.Catalog()
	role, err := cat.Role()
	if err != nil {
		return err
	}
	record, err := cat.Upstream()
	if err != nil {
		return err
	}
	step := role.Step(feedback.RoleEvent{Kind: feedback.OnStart, MirrorOf: true, HasUpstream: record.Slot != ""})
	if !step.Next.State.Mirror() {
		return fmt.Errorf("the data directory is not a mirror's: its role is %s", role.State)
	}
	if !step.Store {
		m.role = role
		return nil
	}
	m.role = catalog.Role{Role: step.Next, Copy: &catalog.Copy{Name: m.config.Name}}
	// The receiver takes a slot for its own if the slot's name is recorded.
	return cat.PutRoleWithUpstream(m.role, catalog.Upstream{Slot: m.config.Name})
}

// step applies an event that is never refused, and that changes nothing but the role's state.
func (m *Mirror) step(kind feedback.RoleEventKind) error {
	step, next := m.role.Step(feedback.RoleEvent{Kind: kind}), m.role
	if !step.Store {
		return nil
	}
	next.Role = step.Next
	return m.putRole(next)
}

// adopt applies an answer of the first relay to the role. If that relay is of a generation that the mirror has not
// copied yet, the mirror forgets its feeds' logs: the feeds of that generation can have the same numbers, and other
// contents.
func (m *Mirror) adopt(first state) error {
	step := m.role.Step(feedback.RoleEvent{
		Kind: feedback.OnAnswer, Lineage: first.Lineage, Generation: first.Generation,
	})
	if step.Refusal != "" {
		return pair.ErrOtherLineage
	}
	if !step.Store {
		return nil
	}
	m.goal = state{}
	if err := m.closeCopies(); err != nil {
		return err
	}
	return m.putRole(catalog.Role{Role: step.Next, Copy: &catalog.Copy{Name: m.config.Name, Of: first.Name}})
}

// fallBehind records that the first relay has trimmed something that the mirror never got.
func (m *Mirror) fallBehind() error {
	m.goal = state{}
	return m.step(feedback.OnFellBehind)
}

// editCopy stores a change to the description of the copy.
func (m *Mirror) editCopy(edit func(*catalog.Copy)) error {
	role, next := m.role, *m.role.Copy
	edit(&next)
	role.Copy = &next
	return m.putRole(role)
}

func (m *Mirror) putRole(role catalog.Role) error {
	if err := m.spool.Catalog().PutRole(role); err != nil {
		return err
	}
	m.role = role
	m.publishHello()
	return nil
}

// loadStamp reads the stamp of the copied catalog.
func (m *Mirror) loadStamp() error {
	stamp, err := m.spool.Catalog().Stamp()
	if err != nil {
		return err
	}
	m.stamp = stamp
	m.publishHello()
	return nil
}

// publishHello has the next connections introduce the mirror with its present role and stamp.
func (m *Mirror) publishHello() {
	m.dialer.hello.Store(&hello{introduction: introduce(m.config.Name, m.role, m.release), Stamp: m.stamp})
}

// request returns a request of this mirror that asks for nothing yet.
func (m *Mirror) request() request { return request{Generation: m.role.Generation} }
