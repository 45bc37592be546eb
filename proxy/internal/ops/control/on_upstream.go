package control

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/ops/problems"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// onUpstream describes what the upstream has of a slot in the table. It returns nil for a slot that is only the
// relay's.
func onUpstream(info slots.Info, seen move.UpstreamSlots) *admin.OnUpstream {
	switch {
	case info.Phase == feedback.SlotUpstream && info.Stay != nil:
		return describeStay(info.Stay.Stay, seen.Slots[info.Name], seen)
	case info.Phase == feedback.SlotUpstream:
		return describeStay(feedback.Stay{Reason: feedback.StayNotStreamed}, seen.Slots[info.Name], seen)
	case info.Phase != feedback.SlotTakingOver:
		return nil
	}
	original := describeHeld(seen.Slots[info.Name], seen)
	original.Reason, original.Cause = admin.OriginalNeeded, "the original holds WAL until the relay can stand in for it"
	if info.Namesake.Followed {
		original.Reason, original.Cause = admin.OriginalFollowed, "it stays while synchronized_standby_slots names it"
	}
	if info.Note != "" {
		original.Reason, original.Cause = admin.OriginalKept, info.Note
	}
	return original
}

func describeStay(stay feedback.Stay, row feedback.ServerSlot, seen move.UpstreamSlots) *admin.OnUpstream {
	stay = stay.Given(row)
	slot := describeHeld(row, seen)
	slot.Reason, slot.Cause = string(stay.Reason), stay.Cause()
	return slot
}

// describeHeld says what a slot holds on the upstream. row is zero if the relay has not read it.
func describeHeld(row feedback.ServerSlot, seen move.UpstreamSlots) *admin.OnUpstream {
	slot := &admin.OnUpstream{RestartLSN: row.Restart, Invalidated: row.Invalidated, Direct: seen.Direct[row.Name]}
	if row.Restart != 0 {
		slot.HeldBytes = seen.End.Since(row.Restart)
	}
	return slot
}

// listTunnel marks the slot of a tunnelled stream as active, and adds that slot to the list if it is not there.
func listTunnel(list []admin.Slot, stream slots.Stream, seen move.UpstreamSlots) []admin.Slot {
	if i := slices.IndexFunc(list, func(listed admin.Slot) bool { return listed.Name == stream.Slot }); i >= 0 {
		list[i].Active, list[i].InactiveSince = true, time.Time{}
		return list
	}
	return append(list, admin.Slot{
		Name: stream.Slot, Type: slotType(stream.Logical), State: admin.Tunnelled, Active: true,
		OnUpstream: describeStay(stream.Stay, seen.Slots[stream.Slot], seen),
	})
}

// noteOnUpstream gives each tunnelled slot a note with its reason, and names the slot that holds the most WAL on the
// upstream.
func noteOnUpstream(status *admin.Status) {
	var oldest feedback.Oldest[protocol.LSN]
	for i, slot := range status.Slots {
		if slot.OnUpstream == nil {
			continue
		}
		oldest.Lower(slot.OnUpstream.RestartLSN, string(slot.Name))
		if slot.State == admin.Tunnelled {
			status.Slots[i].Note = cmp.Or(slot.Note, fmt.Sprintf("it stays on the upstream, because %s; %s",
				slot.OnUpstream.Cause, problems.HeldWAL(*slot.OnUpstream)))
		}
	}
	status.Oldest.UpstreamLSN, status.Oldest.UpstreamLSNHolder = oldest.Value, oldest.Holder
}
