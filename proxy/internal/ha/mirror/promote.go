package mirror

import (
	"context"
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	// answerTimeout is how long the first relay has to show that it is running.
	answerTimeout = 2 * time.Second
	// noticeInterval is how often a promoted mirror tries to tell it.
	noticeInterval = time.Second
)

// ErrNotPromoted is what a mirror says to consumers. Its code has libpq try the next host.
var ErrNotPromoted = protocol.Fatalf(protocol.CannotConnectNow, "this relay is a mirror, and its slots cannot be used or changed").
	WithHint("Use the first relay. If that is lost, run walrelay mirror promote here.")

// Promote has Run make this relay the first, and return.
func (m *Mirror) Promote(ctx context.Context, actor audit.Actor, force bool) (admin.Mirror, error) {
	if !force && m.firstAnswers(ctx) {
		return admin.Mirror{}, protocol.Errorf(protocol.ObjectInUse, "the first relay is still running").
			WithHint("Stop it first. With --force it is told to stop, and what it has acknowledged without waiting for this mirror may be lost.")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.role.Lineage == 0 || m.receiver.Identity().SystemID == 0 {
		return admin.Mirror{}, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the mirror has no copy of the first relay yet")
	}
	if !m.role.Copy.Complete && !force {
		return admin.Mirror{}, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the mirror has not caught up with the first relay").
			WithHint("With --force, each stream that it lacks a part of stops with an error, unless the upstream still has that.")
	}
	how := ""
	if force {
		how = ", by force"
	}
	if m.promotion = new(actor.Entry("", audit.Promote, "promoted the mirror %s in place of %s%s", m.config.Name, m.role.Copy.Of, how)); m.stop != nil {
		m.stop()
	}
	return m.statusLocked(), nil
}

// firstAnswers counts a refusal, too.
func (m *Mirror) firstAnswers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	conn, err := m.dialer.Dial(ctx, upstream.ForMirror)
	if err == nil {
		conn.Close()
	}
	return protocol.CodeOf(err) != protocol.ConnectionFailure && ctx.Err() == nil
}

// promote makes the directory the first relay's. Until its last write it is still a mirror's.
func (m *Mirror) promote() error {
	catalog := m.spool.Catalog()
	record, err := catalog.Upstream()
	if err != nil {
		return err
	}
	changes := spool.SlotChanges{Audit: []spool.AuditEntry{*m.promotion}}
	if m.config.Upstream.Physical { // Only then has it had a slot.
		changes.Delete = []protocol.SlotName{m.config.Name}
	}
	if err := catalog.ChangeSlots(changes); err != nil {
		return err
	}
	audit.Log(m.log, *m.promotion)
	record.Slot = m.role.Copy.Of
	return catalog.PutRoleWithUpstream(spool.Role{Lineage: m.role.Lineage, Generation: m.role.Generation + 1, FormerName: m.config.Name}, record)
}

// GiveNotice tells the relay that a promoted mirror has replaced, whenever that comes back, until ctx ends.
func GiveNotice(ctx context.Context, dialer *upstream.Dialer, role spool.Role, log *zap.Logger) {
	command := request{Name: role.FormerName, Lineage: role.Lineage, Generation: role.Generation, Replace: true}.command()
	for ctx.Err() == nil {
		if conn, err := dialer.Dial(ctx, upstream.ForMirror); err == nil {
			_, err := conn.Query(command)
			if conn.Close(); err == nil {
				return
			}
			if refusal, is := errors.AsType[*protocol.Error](err); is && refusal.Code == protocol.CodeOf(pair.ErrReplaced) {
				log.Info("the replaced relay came back, and was told to stop")
			}
		}
		notify.Pause(ctx, noticeInterval, nil)
	}
}
