package problems

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// stayWords has, for each reason why a slot stays on the upstream, a clause that gives it and the remedy. A reason
// without a remedy is as designed, and is no problem while the slot's consumer streams.
var stayWords = map[feedback.StayReason]struct{ cause, remedy string }{
	feedback.StayNotStreamed: {"its consumer has not streamed through the relay yet", ""},
	feedback.StayNoLogin: {
		"the relay's role cannot log in to its database",
		"Give the relay's role a pg_hba.conf line and CONNECT for that database, and a free walsender.",
	},
	feedback.StayNoRoom: {
		"there is no room for its feed",
		"Free a slot on the upstream or raise max_replication_slots. At the limit of feeds, run walrelay feed drop.",
	},
	feedback.StayNoPublication: {
		"its consumer asks for a missing publication", "Create the publication, or correct the consumer's list.",
	},
	feedback.StaySession: {
		"no feed can write values as its consumer's session does", "Remove that cause, and have the consumer reconnect.",
	},
	feedback.StayInexact:     {"the upstream relay has its backlog only under other publications or options", ""},
	feedback.StayOptions:     {"its consumer's options are not those of pgoutput", ""},
	feedback.StayOtherPlugin: {"its output plugin is not pgoutput", ""},
	feedback.StayTwoPhase:    {"it is two-phase", ""},
	feedback.StayTemporary:   {"it is temporary", ""},
	feedback.StayTableCopy:   {"it serves a table's initial copy", ""},
	feedback.StayUnusable:    {"it is synchronized, invalidated, or has a gate in an upstream relay", ""},
	feedback.StayTakeOverOff: {"upstream.take_over is false", ""},
	feedback.StayReleased:    {"it was released", ""},
	feedback.StayDirect:      {"its consumer has gone to the upstream directly", ""},
}

// StayCause words the reason why a slot stays on the upstream.
func StayCause(stay feedback.Stay) string {
	cause := cmp.Or(stayWords[stay.Reason].cause, string(stay.Reason))
	if stay.Detail != "" {
		cause += ": " + stay.Detail
	}
	return cause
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
	p.Remedy = stayWords[reason].remedy
	switch {
	case p.Remedy != "" && reason.Curable():
		p.Remedy += " The relay then takes the slot over by itself."
	case p.Remedy != "":
	case slot.Active, slot.OnUpstream.Direct, reason == feedback.StayTemporary:
		return admin.Problem{}, false
	default:
		p = aboutSlot(slot.Name, admin.KindSlotOnUpstream, admin.Warning,
			"has no consumer, and stays on the upstream because %s", slot.OnUpstream.Cause)
		p.Remedy = "Start its consumer. If that is gone for good, " + dropOnUpstream(slot)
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
	default:
		return admin.Problem{}, false
	}
	return p, true
}

func dropOnUpstream(slot admin.Slot) string {
	return fmt.Sprintf("run on the upstream: SELECT pg_drop_replication_slot('%s');", slot.Name)
}
