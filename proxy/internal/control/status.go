package control

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

const physical = "physical"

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
		Slots: []admin.Slot{}, Consumers: []admin.Consumer{},
	}
	for _, name := range s.Slots.Config.Upstream.AckSlots {
		if _, found := s.Slots.Find(name); !found && status.Upstream.Warning == "" {
			status.Upstream.Warning = fmt.Sprintf("upstream.ack_slots names the slot %q, which the relay does not have", name)
		}
	}
	for _, info := range s.Slots.List() {
		status.Slots = append(status.Slots, s.slot(info))
	}
	for _, stream := range s.Slots.Streams() {
		status.Consumers = append(status.Consumers, admin.Consumer{
			PID: stream.Client.ID, ApplicationName: stream.Client.ApplicationName, Address: stream.Client.Address,
			Slot: stream.Slot, Since: stream.Since, SentLSN: stream.Sent,
			Progress: s.progress(stream.Status.Flush, stream.Status.Apply, stream.Horizon),
		})
		if stream.Tunnelled {
			status.Slots = append(status.Slots, admin.Slot{Name: stream.Slot, Type: physical, State: admin.Tunnelled, Active: true})
		}
	}
	return status
}

func (s *Server) spool() admin.Spool {
	spool := admin.Spool{SizeBytes: s.WAL.Size(), MaxSizeBytes: s.Keeper.MaxSize()}
	if view := s.WAL.View(); view.Started() {
		spool.SystemID, spool.Timeline, spool.StartLSN, spool.EndLSN = view.SystemID(), view.Timeline(), view.Start(), view.End()
	}
	return spool
}

func (s *Server) slot(info slots.Info) admin.Slot {
	slot := admin.Slot{
		Name: info.Name, Type: physical, State: admin.SlotState(info.Phase), Temporary: info.Temporary,
		Active: info.User != nil, InactiveSince: info.InactiveSince,
		Progress: s.progress(info.Flushed, info.Replayed, info.Horizon), Note: info.Note,
	}
	if slot.Active {
		slot.InactiveSince = time.Time{}
	}
	if info.Invalidated {
		slot.State = admin.Invalidated
	}
	return slot
}

func (s *Server) progress(flushed, replayed protocol.LSN, horizon protocol.Horizon) admin.Progress {
	p := admin.Progress{FlushLSN: flushed, ReplayLSN: replayed, Xmin: horizon.Xmin.XID(), CatalogXmin: horizon.CatalogXmin.XID()}
	if flushed != 0 {
		p.LagBytes = s.WAL.View().End().Since(flushed)
	}
	return p
}
