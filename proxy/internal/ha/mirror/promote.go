package mirror

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// answerTimeout is how long the first relay has to show that it is running.
const answerTimeout = 2 * time.Second

// ErrNotPromoted is the error that a mirror gives to consumers. Its SQLSTATE makes libpq try the next host.
var ErrNotPromoted = protocol.Fatalf(protocol.CannotConnectNow, upstream.MirrorRefusal).
	WithHint("Use the first relay. If that is lost, run walrelay mirror promote here.")

// promotionRefusals has the error for each refusal of a promotion.
var promotionRefusals = map[feedback.RoleRefusal]error{
	feedback.RefusedFirstAnswers: protocol.Errorf(protocol.ObjectInUse, "the first relay is still running").
		WithHint("Stop it first. With --force it is told to stop, " +
			"and what it has acknowledged without waiting for this mirror may be lost."),
	feedback.RefusedNoCopy: protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the mirror has no copy of the first relay yet"),
	feedback.RefusedReturning: protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"this relay was replaced, and has no copy of its successor yet"),
	feedback.RefusedPartialCopy: protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the mirror has not caught up with the first relay").
		WithHint("With --force, each stream that it lacks a part of stops with an error, " +
			"unless the upstream still has that."),
}

// Promote accepts or refuses a promotion. If it accepts, Run ends the copying, stores the promotion, and returns.
func (m *Mirror) Promote(ctx context.Context, actor audit.Actor, force bool) (admin.Mirror, error) {
	event := feedback.RoleEvent{Kind: feedback.OnPromote, Force: force, FirstAnswers: !force && m.firstAnswers(ctx)}
	m.mu.Lock()
	defer m.mu.Unlock()
	event.KnowsCluster = m.cluster.Identity().SystemID != 0
	if refusal := m.role.Step(event).Refusal; refusal != "" {
		return admin.Mirror{}, promotionRefusals[refusal]
	}
	how := ""
	if force {
		how = ", by force"
	}
	m.promoteLocked(actor, how)
	return m.statusLocked(), nil
}

// promoteLocked has Run carry out a promotion. how ends the sentence in the audit log.
func (m *Mirror) promoteLocked(actor audit.Actor, how string) {
	if m.outcome == Promoted {
		return
	}
	m.promotion = actor.Entry("", audit.Promote, "promoted the mirror %s in place of %s%s", m.name, m.role.Copy.Of, how)
	m.endLocked(Promoted)
}

// firstAnswers reports whether a first relay is alive at any host of mirror.of, whatever its version. A refused login
// counts, unless it is a mirror that refuses.
func (m *Mirror) firstAnswers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	var answered atomic.Bool
	var calls sync.WaitGroup
	for _, host := range m.dialer.first.Hosts() {
		calls.Go(func() {
			conn, err := host.Dial(ctx, upstream.ForMirror)
			if err == nil {
				conn.Close()
			}
			if protocol.CodeOf(err) != protocol.ConnectionFailure && ctx.Err() == nil && !upstream.RefusedByMirror(err) {
				answered.Store(true)
			}
		})
	}
	calls.Wait()
	return answered.Load()
}

// storePromotion makes the directory the first relay's, in one write. The copying must have ended.
func (m *Mirror) storePromotion() error {
	cat := m.spool.Catalog()
	record, err := cat.Upstream()
	if err != nil {
		return err
	}
	record.Slot = m.role.Copy.Of
	changes := catalog.SlotChanges{Audit: []catalog.AuditEntry{m.promotion}}
	if m.config.Upstream.Physical { // Only a mirror that takes WAL has had a slot in the first relay.
		changes.Delete = []protocol.SlotName{m.name}
	}
	// The step is taken again, since a last answer may have changed the role. The promotion stands all the same.
	step := m.role.Step(feedback.RoleEvent{
		Kind: feedback.OnPromote, Force: true, KnowsCluster: true, PromoteAfter: m.promoteAfter.Load() > 0,
	})
	return cat.PutPromotion(catalog.Role{Role: step.Next, FormerName: m.name}, record, changes)
}
