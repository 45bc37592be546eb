package mirror

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Once Open has returned, the methods of this file need Mirror.mu.

// mirrorSuffix makes a name for a mirror that has none but the first relay's.
const mirrorSuffix = "_mirror"

// StartEvent returns the event of a start with some settings, on a directory with that record of its upstream.
func StartEvent(settings *config.Config, record catalog.Upstream) feedback.RoleEvent {
	return feedback.RoleEvent{
		Kind: feedback.OnStart, MirrorOf: settings.Mirror.Of != "", HasUpstream: record.Slot != "",
		OwnName: record.Slot == settings.Name,
	}
}

// openRole loads the role and applies the start event to it, which makes an unused directory or a replaced relay's a
// mirror's. It also settles the mirror's name.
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
	event := StartEvent(m.config, record)
	event.MirrorOf = true
	step := role.Step(event)
	if !step.Next.State.Mirror() {
		return fmt.Errorf("the data directory is not a mirror's: its role is %s", role.State)
	}
	var copied catalog.Copy
	switch {
	case role.Copy != nil:
		copied = *role.Copy
	case step.Next.State == feedback.RoleReturning:
		copied = catalog.Copy{Of: record.Slot, Name: cmp.Or(role.FormerName, record.Slot+mirrorSuffix)}
		m.log.Info("this relay was replaced, and becomes its successor's mirror")
	}
	m.role, m.name = role, nameOfCopy(m.config, &copied)
	if role.Copy == nil {
		record = catalog.Upstream{}
	} else if m.name == copied.Name {
		return nil
	}
	// The receiver takes a slot for its own if the slot's name is recorded.
	copied.Name, record.Slot = m.name, m.name
	m.role = catalog.Role{Role: step.Next, Copy: &copied}
	return cat.PutRoleWithUpstream(m.role, record)
}

// nameOfCopy returns what a mirror with those settings is called. That is its name, unless the first relay has that:
// then the names go with the roles, and the mirror is called what the first relay waits for.
func nameOfCopy(settings *config.Config, copied *catalog.Copy) protocol.SlotName {
	shares := settings.Name == copied.Of || settings.Mirror.Shared() && copied.Of == ""
	if shares {
		return cmp.Or(settings.Mirror.WaitFor, copied.Name)
	}
	return settings.Name
}

// step applies an event that is never refused, and that changes nothing but the role's state. A mirror that is not
// complete has no permit.
func (m *Mirror) step(kind feedback.RoleEventKind) error {
	step, next := m.role.Step(feedback.RoleEvent{Kind: kind}), m.role
	if !step.Store {
		return nil
	}
	next.Role = step.Next
	if next.State != feedback.RoleCompleteMirror {
		next.Permit = feedback.Permit{}
	}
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
	if m.name != m.config.Name && first.Name != m.config.Name {
		return protocol.Errorf(protocol.InvalidParameterValue,
			"the first relay is named %q, and this relay %q", first.Name, m.config.Name).WithHint(sameNameHint)
	}
	m.goal = state{}
	records, err := m.spool.Catalog().Feeds()
	if err := errors.Join(err, m.closeCopies()); err != nil {
		return err
	}
	err = m.putRole(catalog.Role{Role: step.Next, Copy: &catalog.Copy{Name: m.name, Of: first.Name}})
	for i := 0; i < len(records) && err == nil; i++ {
		err = m.discard(records[i].ID)
	}
	return err
}

// sameNameHint is the remedy for two relays that name each other.
const sameNameHint = "With mirror.of, mirror.wait_for and mirror.promote_after, both relays need the same name."

// holdPermit stores which permit the mirror has. The first relay's latest state says that it may have that of st, and
// reached says that the mirror has all that its goal describes.
func (m *Mirror) holdPermit(st state, reached bool) error {
	next := m.role
	if st.Permit.Number == next.Permit.Number || reached && st.Permit.Number == m.goal.Permit.Number {
		next.Permit = st.Permit
	} else {
		next.Permit = feedback.Permit{}
	}
	if next.Permit == m.role.Permit {
		return nil
	}
	return m.putRole(next)
}

// fallBehind records that the first relay has trimmed something that the mirror never got.
func (m *Mirror) fallBehind() error {
	m.goal, m.level = state{}, false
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
	m.dialer.hello.Store(&hello{introduction: introduce(m.name, m.role, m.release), Stamp: m.stamp})
}

// request returns a request of this mirror that asks for nothing yet.
func (m *Mirror) request() request { return request{Generation: m.role.Generation} }
