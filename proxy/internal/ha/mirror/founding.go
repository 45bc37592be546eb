package mirror

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// found has Run make an empty relay the first of its pair, if no first relay answers, and the primary has no trace of
// one. Of two relays that try at once, the primary lets one succeed.
func (m *Mirror) found(ctx context.Context) error {
	if m.firstAnswers(ctx) {
		return nil
	}
	bid, err := m.bid()
	if err != nil {
		return err
	}
	session, err := m.dialPrimary(ctx, m.config.Name, upstream.ForPair)
	if err != nil {
		return err
	}
	defer session.close()
	if other, err := session.InspectSlot(ctx, m.name); err != nil {
		return err
	} else if other.Exists {
		return fmt.Errorf("the primary has a slot %q, which is the name in mirror.wait_for. %s", m.name, sameNameHint)
	}
	if err := session.LockFounding(); protocol.CodeOf(err) == protocol.DuplicateObject {
		return nil // The other relay is at it.
	} else if err != nil {
		return err
	}
	seen, err := session.arbiter()
	if err != nil {
		return err
	}
	switch seen.Founding(bid) {
	case feedback.FoundingLost:
		return fmt.Errorf("the primary has slots of the relay %q, which does not answer. Start that relay, "+
			"or run %s if the directories of both are lost", m.config.Name, m.config.Archive.Remedy())
	case feedback.FoundingBid:
		if err := session.CreateEmptySlot(session.dialer.PermitSlot(bid)); err != nil {
			return err
		}
	case feedback.FoundingWon:
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.endLocked(Founded)
	return nil
}

// bid returns the relay's bid, which it draws and stores the first time.
func (m *Mirror) bid() (uint32, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.role.Copy.Bid != 0 {
		return m.role.Copy.Bid, nil
	}
	bid := 1 + rand.Uint32N(math.MaxUint32)
	return bid, m.editCopy(func(c *catalog.Copy) { c.Bid = bid })
}

// storeFounding makes the directory a first relay's, in one write. The copying must have ended. If a first relay has
// answered after all, the directory stays its mirror's.
func (m *Mirror) storeFounding() (Outcome, error) {
	step := m.role.Step(feedback.RoleEvent{Kind: feedback.OnFounded, Lineage: rand.Uint64() | 1})
	if step.Next.State.Mirror() {
		return Reopen, nil
	}
	record := catalog.Upstream{Slot: m.config.Name}
	return Founded, m.spool.Catalog().PutRoleWithUpstream(catalog.Role{Role: step.Next}, record)
}
