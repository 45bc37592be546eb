package control

import (
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

func slotType(logical bool) string {
	if logical {
		return "logical"
	}
	return "physical"
}

// Status returns a snapshot of the relay.
func (s *Server) Status() (admin.Status, error) {
	summary, needed := s.Claims.Summary(), s.Claims.OldestWAL()
	status := s.status(s.Retention.Size(), s.Retention.MaxSize())
	status.Oldest = admin.Oldest{
		LSN: needed.Value, LSNHolder: needed.Holder,
		Xmin: summary.Xmin.Value.XID(), XminHolder: summary.Xmin.Holder,
		CatalogXmin: summary.CatalogXmin.Value.XID(), CatalogXminHolder: summary.CatalogXmin.Holder,
	}
	status.DroppedSlots = s.droppedSlots()
	status.Guard, status.Standbys, status.Mirror = s.Failover.Guard(), s.Failover.Standbys(), s.MirrorStatus()
	settings, _ := s.Settings()
	for _, name := range settings.Upstream.AckSlots {
		if _, found := s.Slots.Find(name); !found && status.Upstream.Warning == "" {
			status.Upstream.Warning = fmt.Sprintf("upstream.ack_slots names the slot %q, which the relay does not have", name)
		}
	}
	for _, feed := range s.Feeds.List() {
		status.Feeds = append(status.Feeds, s.feed(feed))
	}
	for _, info := range s.Slots.List() {
		status.Slots = append(status.Slots, s.slot(info))
	}
	for _, stream := range s.Slots.Streams() {
		info, _ := s.Slots.Find(stream.Slot)
		status.Consumers = append(status.Consumers, admin.Consumer{
			PID: stream.Client.ID, ApplicationName: stream.Client.ApplicationName, Address: stream.Client.Address,
			Slot: stream.Slot, Since: stream.Since, SentLSN: stream.Sent,
			Progress: netOfDelay(progress(stream.Status.Flush, stream.Status.Apply, s.end(info), stream.Horizon), info.Queue),
		})
		if !stream.Tunnelled {
			continue
		}
		slot := admin.Slot{Name: stream.Slot, Type: slotType(stream.Logical), State: admin.Tunnelled, Active: true}
		if i := slices.IndexFunc(status.Slots, func(listed admin.Slot) bool { return listed.Name == slot.Name }); i >= 0 {
			status.Slots[i].Active, status.Slots[i].InactiveSince = true, time.Time{}
		} else {
			status.Slots = append(status.Slots, slot)
		}
	}
	return status, nil
}

func (s *Server) slot(info slots.Info) admin.Slot {
	slot := admin.Slot{
		Name: info.Name, Type: slotType(info.Logical != nil), State: admin.SlotState(info.Phase), Temporary: info.Temporary,
		Active: info.User != nil, InactiveSince: info.InactiveSince,
		Progress: netOfDelay(progress(info.Flushed, info.Replayed, s.end(info), info.Horizon), info.Queue), Note: info.Note,
	}
	if info.Queue != nil {
		slot.Gate, slot.Resent = gateStatus(info), resentStatus(info)
	}
	if info.Failure != nil && slot.Note == "" {
		slot.Note = "its feed has failed"
		if info.Logical == nil {
			slot.Note = info.Failure.Message
		}
	}
	if slot.Active {
		slot.InactiveSince = time.Time{}
	}
	switch {
	case info.Invalidated:
		slot.State = admin.Invalidated
	case info.Phase == feedback.SlotUpstream:
		slot.State = admin.Tunnelled
	case info.Phase == feedback.SlotForwarded:
		slot.State = admin.SlotState(feedback.SlotReleased)
	case info.Promoted:
		slot.State = admin.Promoted
	case info.Logical != nil && info.Logical.Fork.Diverged():
		refusal := slots.Diverged(info.Name, info.Logical.Fork)
		slot.State, slot.Note = admin.Forked, refusal.Message+". "+refusal.Hint
	case info.PastFork != 0:
		slot.Note = fmt.Sprintf("its consumer had WAL past the fork at %s; if it cannot follow, it needs pg_rewind",
			info.PastFork)
	}
	if info.Logical != nil {
		slot.Database = info.Logical.Database
		if info.Flushed != 0 {
			slot.Feed = s.Dialer.FeedSlot(info.Logical.Feed)
		}
	}
	return slot
}

// end returns the end of the WAL or the feed that a slot is served from.
func (s *Server) end(info slots.Info) (end protocol.LSN) {
	if info.Logical == nil {
		return s.Spool.WAL().View().End()
	}
	if feed := s.Feeds.Get(info.Logical.Feed); feed != nil {
		_, end = feed.Range()
	}
	return end
}

func progress(flushed, replayed, end protocol.LSN, horizon protocol.Horizon) admin.Progress {
	p := admin.Progress{
		FlushLSN: flushed, ReplayLSN: replayed, Xmin: horizon.Xmin.XID(), CatalogXmin: horizon.CatalogXmin.XID(),
	}
	if flushed != 0 {
		p.LagBytes = end.Since(flushed)
	}
	return p
}
