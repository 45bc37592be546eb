package mirror

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// watchInterval is how often the mirror looks at the primary while the first relay is overdue.
	watchInterval = 200 * time.Millisecond
	// overdue is the silence after which the first relay is.
	overdue = pair.PollTimeout * 3 / 2
	// calmInterval is how often it looks otherwise, so that its status shows beforehand what would stop a takeover.
	calmInterval = 10 * time.Second
	// failureInterval is the least time between two looks if the first has failed, or found a lasting obstacle.
	failureInterval = time.Second
)

// obstacleCauses words each obstacle that is not the normal state of a pair.
var obstacleCauses = map[feedback.Obstacle]string{
	feedback.ObstaclePartial:    "it has not caught up",
	feedback.ObstacleSuperseded: "the primary has the fence of a later first relay",
	feedback.ObstacleNoPermit:   "it has not caught up under a permit from the first relay",
	feedback.ObstacleTimeline:   "the primary is on another timeline than its permit",
	feedback.ObstacleWithdrawn:  "the first relay has withdrawn its permit, and gone on alone",
	feedback.ObstacleDamaged:    "its spool is damaged",
	feedback.ObstacleNoArchive:  "a slot needs what only the first relay's archive has, and archive.url is not set here",
	feedback.ObstacleLacks:      "it lacks something that the first relay has acknowledged",
}

// outlook is what a look at the primary has shown to a mirror with that role and permit.
type outlook struct {
	role   feedback.Role
	permit feedback.Permit
	// ready says that only the first relay's being alive keeps the mirror from taking over.
	ready   bool
	problem string
}

// watch is the state of the goroutine that looks at the primary.
type watch struct {
	*Mirror
	// session stays open from one look to the next while the first relay is overdue.
	session *primary
	// absentSince is when that session began to see the primary without the first relay, or zero.
	absentSince time.Time
}

// keepWatch founds the pair, or takes over from the first relay, when the time for that has come. It returns when ctx
// ends.
func (m *Mirror) keepWatch(ctx context.Context) {
	w := &watch{Mirror: m}
	defer w.hangUp()
	var last outlook
	for lookedAt := (time.Time{}); notify.Pause(ctx, watchInterval, nil); {
		m.mu.Lock()
		role := m.role
		m.mu.Unlock()
		if m.promoteAfter.Load() == 0 && !role.Copy.TakingOver {
			w.hangUp()
			continue
		}
		if last.role == role.Role && last.permit == role.Permit && time.Since(lookedAt) < m.restAfter(last) {
			continue
		}
		last, lookedAt = w.look(ctx, role), time.Now()
		if !last.ready || !m.firstOverdue() {
			w.hangUp()
		}
		m.mu.Lock()
		m.outlook = last
		m.mu.Unlock()
	}
}

func (m *Mirror) firstOverdue() bool { return !m.greeted.Load() || m.dialer.silence() > overdue }

// restAfter returns the time from a look to the next.
func (m *Mirror) restAfter(last outlook) time.Duration {
	switch {
	case !last.ready:
		return failureInterval
	case m.firstOverdue():
		return 0
	}
	return calmInterval
}

func (w *watch) hangUp() {
	if w.session != nil {
		w.session.close()
	}
	w.session, w.absentSince = nil, time.Time{}
}

// look does what is due for a mirror in a role.
func (w *watch) look(ctx context.Context, role catalog.Role) outlook {
	seen := outlook{role: role.Role, permit: role.Permit}
	var err error
	switch {
	case role.State == feedback.RoleEmptyMirror && w.config.Mirror.Shared():
		if err := w.found(ctx); err != nil {
			seen.problem = "this relay cannot become the first of its pair: " + protocol.Describe(err).Message
		}
		return seen
	case role.Copy.TakingOver:
		err = w.settleTakeover(ctx, role)
	case role.State != feedback.RoleCompleteMirror: // The status says so anyway.
	case role.Permit.Number == 0:
		err = errors.New(obstacleCauses[feedback.ObstacleNoPermit])
	default:
		err = w.consider(ctx, role)
		seen.ready = err == nil
	}
	if err != nil {
		seen.problem = "this mirror cannot take over by itself: " + protocol.Describe(err).Message
	}
	return seen
}

// consider takes over if nothing stands in the way. It fails if anything does, other than a first relay that is alive.
func (w *watch) consider(ctx context.Context, role catalog.Role) (err error) {
	if w.session == nil {
		if w.session, err = w.dialPrimary(ctx, role.Copy.Of, upstream.ForPair); err != nil {
			return err
		}
	}
	present, err := w.session.SeesFirst()
	switch {
	case err != nil:
		return err
	case present:
		w.absentSince = time.Time{}
	case w.absentSince.IsZero():
		w.absentSince = time.Now()
	}
	if due, err := w.judge(w.session); !due {
		return err
	}
	// The hosts are asked again, since another may have been promoted while the session lasted.
	session, err := w.dialPrimary(ctx, role.Copy.Of, upstream.ForTakeover)
	if err != nil {
		return err
	}
	defer session.close()
	if due, err := w.judge(session); !due {
		return err
	}
	return w.takeOver(session, role)
}

// judge reports whether a takeover is due. It fails if that would not be so even with the first relay gone.
func (w *watch) judge(session *primary) (due bool, err error) {
	facts := feedback.Succession{After: time.Duration(w.promoteAfter.Load()), Damaged: len(w.spool.Damage()) > 0}
	if facts.Arbiter, err = session.arbiter(); err != nil {
		return false, err
	}
	// The slots are read before the logs, or they could have moved past what the logs had.
	slots, err := session.Slots()
	if err != nil {
		return false, err
	}
	if err := w.describeCopy(&facts, session.dialer, slots); err != nil {
		return false, err
	}
	facts.Silent = w.dialer.silence()
	if !w.absentSince.IsZero() {
		facts.Absent = time.Since(w.absentSince)
	}
	obstacle := facts.Obstacle()
	if cause, lasting := obstacleCauses[obstacle]; lasting {
		return false, errors.New(cause)
	}
	return obstacle == "" && facts.After > 0, nil
}

// describeCopy adds what the mirror has to the facts. first has the first relay's name, and slots are the primary's.
func (m *Mirror) describeCopy(
	facts *feedback.Succession, first *upstream.Dialer, slots upstream.ServerSlots,
) (err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	identity := m.cluster.Identity()
	facts.Role, facts.Permit, facts.Timeline = m.role.Role, m.role.Permit, identity.Timeline
	if m.config.Upstream.Physical {
		facts.Logs = append(facts.Logs, feedback.CopiedLog{End: identity.Flushed, Acknowledged: slots[first.Name()].Position})
	}
	if facts.LacksArchive, err = m.lacksArchive(); err != nil {
		return fmt.Errorf("read what the slots need: %w", err)
	}
	records, err := m.spool.Catalog().Feeds()
	if err != nil {
		return fmt.Errorf("read the feeds: %w", err)
	}
	for _, record := range records {
		if c := m.copies[record.ID]; c != nil && record.Phase == feedback.FeedReceiving {
			facts.Logs = append(facts.Logs,
				feedback.CopiedLog{End: c.log.View().End, Acknowledged: slots[first.FeedSlot(record.ID)].Position})
		}
	}
	return nil
}

// lacksArchive reports whether the relay would refuse to start after a promotion, for want of the archive.
func (m *Mirror) lacksArchive() (bool, error) {
	record, err := m.spool.Catalog().Archive()
	if err != nil || m.config.Archive.Set() {
		return false, err
	}
	slot, err := m.spool.Catalog().NeedsCold(record)
	return slot != "", err
}
