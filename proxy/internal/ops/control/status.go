package control

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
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
	now := time.Now()
	summary, needed := s.Claims.Summary(), s.Claims.OldestWAL()
	status := s.status(s.Retention.Size(), s.Retention.MaxSize())
	status.Oldest = admin.Oldest{
		LSN: needed.Value, LSNHolder: needed.Holder,
		Xmin: summary.Xmin.Value.XID(), XminHolder: summary.Xmin.Holder,
		CatalogXmin: summary.CatalogXmin.Value.XID(), CatalogXminHolder: summary.CatalogXmin.Holder,
	}
	status.DroppedSlots, status.Archive = s.droppedSlots(), s.Archiver.Status()
	status.Guard, status.Standbys, status.Mirror = s.Failover.Guard(), s.Failover.Standbys(), s.MirrorStatus()
	for _, feed := range s.Feeds.List() {
		status.Feeds = append(status.Feeds, s.feed(feed))
	}
	seen, consumers := s.Mover.UpstreamSlots(), map[protocol.SlotName]string{}
	for _, info := range s.Slots.List() {
		consumers[info.Name] = info.Consumer
		if m := status.Mirror; m != nil && info.Mirror && info.User == nil && info.Name != m.Peer {
			m.Away = append(m.Away, info.Name)
		}
		slot := s.slot(info)
		slot.OnUpstream = onUpstream(info, seen)
		status.Slots = append(status.Slots, slot)
	}
	status.Upstream.Unwatched = s.StandIns.Unwatched()
	status.Upstream.LedgerProblem, status.Upstream.Leftovers = s.Ledger.Problem(), s.Recovery.Leftovers()
	standIns := s.StandIns.Statuses()
	for _, stream := range s.Slots.Streams() {
		info, _ := s.Slots.Find(stream.Slot)
		status.Consumers = append(status.Consumers, admin.Consumer{
			PID: stream.Client.ID, ApplicationName: stream.Client.ApplicationName, Address: stream.Client.Address,
			Slot: stream.Slot, Since: stream.Since, SentLSN: stream.Sent, Starting: stream.Starting,
			Compressed: stream.Client.Compressed,
			Progress:   s.progressOf(info, stream.Status.Flush, stream.Status.Apply, stream.Horizon),
		})
		if stream.Tunnelled {
			status.Slots = listTunnel(status.Slots, stream, seen)
		}
		if standIn, awaited := standIns[stream.Client.ID]; awaited {
			status.Consumers[len(status.Consumers)-1].StandIn = new(admin.StandIn(standIn))
		}
	}
	noteOnUpstream(&status)
	facts := s.facts(now, &status)
	facts.WaitsFor, facts.Consumers = s.Cluster.WaitsFor(), consumers
	if len(facts.AbsentAckSlots) > 0 && status.Upstream.Warning == "" {
		status.Upstream.Warning = problems.AbsentAckSlot(facts.AbsentAckSlots[0])
	}
	s.judge(facts)
	return status, nil
}

func (s *Server) slot(info slots.Info) admin.Slot {
	slot := admin.Slot{
		Name: info.Name, Type: slotType(info.Logical != nil), State: admin.SlotState(info.Phase), Temporary: info.Temporary,
		Active: info.User != nil, InactiveSince: info.InactiveSince,
		Progress: s.progressOf(info, info.Flushed, info.Replayed, info.Horizon), Note: info.Note,
		Failover: info.Logical != nil && info.Logical.Failover, Resyncing: info.Resyncing,
		ResyncProblem: s.Resyncer.Failure(info.Name),
	}
	if info.Phase != feedback.SlotAbsent {
		slot.Room = s.room(info.Slot)
	}
	if info.Queue != nil {
		slot.Gate, slot.Resent, slot.Parallel = gateStatus(info), resentStatus(info), parallelStatus(info)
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
	refineState(&slot, info)
	if info.Logical != nil {
		slot.Database = info.Logical.Database
		if info.Fed() {
			slot.Plugin, slot.TwoPhase = info.Logical.Plugin.String(), info.Logical.TwoPhaseAt != 0
		}
		if info.Flushed != 0 {
			slot.Feed = s.Dialer.FeedSlot(info.Logical.Feed)
		}
	}
	return slot
}

// refineState replaces the state of a slot of which more can be said than its phase.
func refineState(slot *admin.Slot, info slots.Info) {
	switch {
	case info.HeldFor() != "":
		slot.State, slot.Note = admin.Held, info.HeldFor()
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
	case info.AwaitsFeed(), info.Unproven():
		slot.State = admin.Recovering
	case info.PastFork != 0:
		slot.Note = fmt.Sprintf("its consumer had WAL past the fork at %s; if it cannot follow, it needs pg_rewind",
			info.PastFork)
	}
}
