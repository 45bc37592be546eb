package control

import (
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/spool"
)

func slotType(logical bool) string {
	if logical {
		return "logical"
	}
	return "physical"
}

func (s *Server) status() admin.Status {
	upstream, summary, needed := s.Receiver.Status(), s.Slots.Summary(), s.Slots.Needed()
	status := admin.Status{
		Name: string(s.Name), Version: s.Version, Listen: s.Listen.String(),
		Upstream: admin.Upstream{
			State: string(upstream.State), Since: upstream.Since, Address: upstream.Address, Ack: string(upstream.Ack),
			EndLSN: upstream.UpstreamEnd, Problem: upstream.Problem, Warning: upstream.Warning,
		},
		Spool: s.spool(),
		Oldest: admin.Oldest{
			LSN: needed.Value, LSNHolder: needed.Holder,
			Xmin: summary.Xmin.Value.XID(), XminHolder: summary.Xmin.Holder,
			CatalogXmin: summary.CatalogXmin.Value.XID(), CatalogXminHolder: summary.CatalogXmin.Holder,
		},
		Feeds: []admin.Feed{}, Slots: []admin.Slot{}, Consumers: []admin.Consumer{}, DroppedSlots: s.droppedSlots(),
	}
	for _, name := range s.Slots.Config.Upstream.AckSlots {
		if _, found := s.Slots.Find(name); !found && status.Upstream.Warning == "" {
			status.Upstream.Warning = fmt.Sprintf("upstream.ack_slots names the slot %q, which the relay does not have", name)
		}
	}
	for _, feed := range s.Slots.Feeds.List() {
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
	return status
}

func (s *Server) spool() admin.Spool {
	identity := s.Receiver.Identity()
	spool := admin.Spool{SystemID: identity.SystemID, Timeline: identity.Timeline, SizeBytes: s.Keeper.Size(), MaxSizeBytes: s.Keeper.MaxSize()}
	if view := s.WAL.View(); view.Started() {
		spool.StartLSN, spool.EndLSN = view.Start(), view.End()
	}
	return spool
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
	}
	if slot.Active {
		slot.InactiveSince = time.Time{}
	}
	if info.Invalidated {
		slot.State = admin.Invalidated
	} else if info.Phase == spool.SlotUpstream {
		slot.State = admin.Tunnelled
	}
	if info.Logical != nil {
		if slot.Database = info.Logical.Database; info.Flushed != 0 {
			slot.Feed = s.Slots.Dialer.FeedSlot(info.Logical.Feed)
		}
	}
	return slot
}

// end returns the end of what a slot is served from.
func (s *Server) end(info slots.Info) (end protocol.LSN) {
	if info.Logical == nil {
		return s.WAL.View().End()
	}
	if feed := s.Slots.Feeds.Get(info.Logical.Feed); feed != nil {
		_, end = feed.Range()
	}
	return end
}

func progress(flushed, replayed, end protocol.LSN, horizon protocol.Horizon) admin.Progress {
	p := admin.Progress{FlushLSN: flushed, ReplayLSN: replayed, Xmin: horizon.Xmin.XID(), CatalogXmin: horizon.CatalogXmin.XID()}
	if flushed != 0 {
		p.LagBytes = end.Since(flushed)
	}
	return p
}
