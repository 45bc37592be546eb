package mirror

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ha/pair"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Snapshot describes a mirror's copy at one moment.
type Snapshot struct {
	admin.Mirror
	// Size is the bytes that the WAL and the feeds take on disk.
	Size  uint64
	Feeds []FeedSnapshot
	Slots []catalog.Slot
	// Rules are the first relay's.
	Rules feedback.Rulebook
}

// FeedSnapshot is a feed, and the mirror's log of it.
type FeedSnapshot struct {
	catalog.Feed
	View *feedlog.View
	Size uint64
}

// Snapshot describes the copy.
func (m *Mirror) Snapshot() (s Snapshot, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s = Snapshot{Mirror: m.statusLocked(), Size: m.spool.WAL().Size()}
	records, err := m.spool.Catalog().Feeds()
	if err != nil {
		return s, err
	}
	for _, record := range records {
		if c := m.copies[record.ID]; c != nil {
			s.Feeds = append(s.Feeds, FeedSnapshot{Feed: record, View: c.log.View(), Size: c.log.Size()})
			s.Size += s.Feeds[len(s.Feeds)-1].Size
		}
	}
	if s.Rules, err = m.spool.Catalog().Rules(); err != nil {
		return s, err
	}
	s.Slots, err = m.spool.Catalog().Slots()
	return s, err
}

func (m *Mirror) statusLocked() admin.Mirror {
	status := admin.Mirror{
		Role: "mirror", Generation: m.role.Generation, Peer: m.role.Copy.Of,
		Complete: m.role.State == feedback.RoleCompleteMirror, Problem: m.problem,
		PromoteAfter: admin.Duration(m.role.Permit.After),
		LastSeen:     m.lastSeen, Connected: m.problem == "" && time.Since(m.lastSeen) < pair.GoneAfter,
	}
	obstacle := ""
	if m.promoteAfter.Load() > 0 && m.outlook.role == m.role.Role {
		status.Automatic, obstacle = m.outlook.ready && m.outlook.permit == m.role.Permit, m.outlook.problem
	}
	if !status.Connected {
		status.Problem = strings.Trim(obstacle+"; "+m.problem, "; ")
		return status
	}
	for _, id := range slices.Sorted(maps.Keys(m.copies)) {
		status.Problem = cmp.Or(status.Problem, m.copies[id].problem(m.last.Feeds[id].End))
	}
	if status.Problem == "" && !m.last.Waits {
		status.Problem = "the first relay does not name this one in mirror.wait_for, " +
			"so it can acknowledge what only it has"
	}
	status.Problem = cmp.Or(status.Problem, obstacle)
	return status
}
