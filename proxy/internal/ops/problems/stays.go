package problems

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// stayRemedies has the remedy for each reason to stay on the upstream that an operator should remove. Any other reason
// is as designed, and is no problem while the slot's consumer streams.
var stayRemedies = map[feedback.StayReason]string{
	feedback.StayNoLogin: "Give the relay's role a pg_hba.conf line and CONNECT for that database, and a free walsender.",
	feedback.StayNoRoom: "Free a slot on the upstream or raise max_replication_slots. " +
		"At the limit of feeds, run walrelay feed drop.",
	feedback.StayNoPublication: "Create the publication, or correct the consumer's list.",
	feedback.StaySession:       "Remove that cause, and have the consumer reconnect.",
}

// HeldWAL says how much WAL a slot holds on the upstream.
func HeldWAL(slot admin.OnUpstream) string {
	switch {
	case slot.Invalidated:
		return "it is invalidated there"
	case slot.RestartLSN == 0:
		return "how much WAL it holds there is not known"
	}
	return fmt.Sprintf("it holds %s of WAL there", units.FormatSize(slot.HeldBytes))
}

func slotsOnUpstream(f Facts) (list []admin.Problem) {
	for _, slot := range f.Status.Slots {
		if slot.OnUpstream == nil || slot.OnUpstream.Invalidated {
			continue
		}
		judge := tunnelledSlot
		if slot.State == admin.TakingOver {
			judge = originalSlot
		}
		if p, found := judge(slot); found {
			held := HeldWAL(*slot.OnUpstream)
			p.Detail = strings.ToUpper(held[:1]) + held[1:] + "."
			list = append(list, p)
		}
	}
	return list
}

// tunnelledSlot judges a slot that only the upstream has.
func tunnelledSlot(slot admin.Slot) (p admin.Problem, found bool) {
	reason := feedback.StayReason(slot.OnUpstream.Reason)
	p = aboutSlot(slot.Name, admin.KindSlotOnUpstream, admin.Warning, "stays on the upstream, because %s",
		slot.OnUpstream.Cause)
	p.Remedy = stayRemedies[reason]
	switch {
	case p.Remedy != "" && reason.Curable():
		p.Remedy += " The relay then takes the slot over by itself."
	case p.Remedy != "":
	case slot.Active, slot.OnUpstream.Direct, reason == feedback.StayTemporary:
		return admin.Problem{}, false
	default:
		p = aboutSlot(slot.Name, admin.KindSlotOnUpstream, admin.Warning,
			"has no consumer, and stays on the upstream because %s", slot.OnUpstream.Cause)
		p.Remedy = "Start its consumer"
		if reason.Adoptable() {
			p.Remedy += ", or run walrelay slot adopt " + string(slot.Name)
		}
		p.Remedy += ". If the consumer is gone for good, " + dropOnUpstream(slot)
	}
	return p, true
}

// originalSlot judges a slot whose takeover has not ended. One that is merely under way is no problem.
func originalSlot(slot admin.Slot) (p admin.Problem, found bool) {
	p = aboutSlot(slot.Name, admin.KindSlotOnUpstream, admin.Warning, "is being taken over: %s", slot.OnUpstream.Cause)
	switch {
	case slot.OnUpstream.Reason == admin.OriginalFollowed:
		return admin.Problem{}, false
	case slot.OnUpstream.Reason == admin.OriginalKept:
		p.Remedy = "Remove the cause, and the takeover ends by itself. " +
			"Or, once only the relay serves its consumer and has the WAL for that, " + dropOnUpstream(slot)
	// The relay reads what an original holds only once its takeover has lasted a while.
	case slot.OnUpstream.RestartLSN != 0:
		p.Remedy = "Let the consumer stream through the relay. Do not drop the slot."
		if !slot.Active && slot.Type == "physical" {
			p.Remedy += fmt.Sprintf(" If the consumer stays away, run walrelay slot adopt %s.", slot.Name)
		}
	default:
		return admin.Problem{}, false
	}
	return p, true
}

func dropOnUpstream(slot admin.Slot) string {
	return fmt.Sprintf("run on the upstream: SELECT pg_drop_replication_slot('%s');", slot.Name)
}
