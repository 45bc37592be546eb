package problems

import (
	"fmt"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

func aboutSlot(
	name protocol.SlotName, kind admin.ProblemKind, level admin.Level, format string, args ...any,
) admin.Problem {
	subject := "slot " + string(name)
	return admin.Problem{Kind: kind, Level: level, Subject: subject, Cause: subject + " " + fmt.Sprintf(format, args...)}
}

func slotStates(f Facts) (list []admin.Problem) {
	for _, slot := range f.Status.Slots {
		if p, lost := lostSlot(slot); lost {
			list = append(list, p)
		}
		if failure := slot.ResyncProblem; failure != nil {
			p := aboutSlot(slot.Name, admin.KindResyncFailed, admin.Failure, "has not been resynced: %s", failure.Message)
			p.Detail = strings.TrimSpace(failure.Detail + " " + failure.Hint)
			p.Remedy = fmt.Sprintf("The relay tries again. Mend the cause, or run walrelay resync %s yourself.", slot.Name)
			list = append(list, p)
		}
		if slot.Gate != nil && slot.Gate.Hold != nil {
			hold := slot.Gate.Hold
			p := aboutSlot(slot.Name, admin.KindSlotHeld, admin.Warning, "is held before %s: %s", hold.Ref, hold.Cause)
			p.Remedy = fmt.Sprintf("Look with walrelay queue show %s, skip it or not, and run walrelay slot resume %[1]s.",
				slot.Name)
			list = append(list, p)
		}
		if resent := slot.Resent; resent != nil {
			p := aboutSlot(slot.Name, admin.KindConsumerFailing, admin.Warning,
				"has a consumer that seems to fail on %s, or on one soon after", resent.Ref)
			p.Detail = fmt.Sprintf(`It has been resent %d times. The consumer's log has the LSN, as "finished at".`,
				resent.Times)
			p.Remedy = fmt.Sprintf("See walrelay queue show %s --lsn %s. Mend the conflict on the consumer, "+
				"or run walrelay queue skip or walrelay resync.", slot.Name, resent.CommitLSN)
			list = append(list, p)
		}
	}
	return list
}

func lostSlot(slot admin.Slot) (p admin.Problem, lost bool) {
	p = aboutSlot(slot.Name, admin.KindSlotLost, admin.Failure, "cannot be streamed from: ")
	p.Remedy = "Drop the slot and create it again. If what its consumer needs is gone everywhere, copy its data anew."
	if slot.Type == "logical" {
		p.Remedy = fmt.Sprintf("For a subscriber, run walrelay resync %s. "+
			"Any other consumer needs a new slot and its data anew.",
			slot.Name)
	}
	switch {
	case slot.Resyncing:
		p.Cause += "a resync of its subscriber has not ended"
		p.Remedy = fmt.Sprintf("Unless that is still running, run walrelay resync %s again.", slot.Name)
	case slot.State == admin.Held:
		p.Cause, p.Detail = p.Cause+"it is held, since its consumer may lack what only the lost relay had", slot.Note
		p.Remedy = fmt.Sprintf("For a subscriber, walrelay compare %[1]s shows what it lacks, and walrelay resync %[1]s "+
			"mends and revives it. Any other consumer needs a new slot and its data anew.", slot.Name)
	case slot.State == admin.Invalidated:
		p.Cause += "it was invalidated when it no longer fitted into the spool"
	case slot.Parked != nil && slot.Parked.UpstreamSlot == "":
		p.Cause += "it was parked, and the upstream has invalidated or dropped the slot that kept its WAL"
		p.Detail = fmt.Sprintf("Its consumer can still drain the spool up to %s.", slot.Parked.FromLSN)
	case slot.State == admin.Forked:
		p.Cause += "it has diverged from the new primary"
		p.Detail = slot.Note
		p.Remedy = fmt.Sprintf("Run walrelay resync %s, or undo those transactions and rewind it.", slot.Name)
	case slot.OnUpstream != nil && slot.OnUpstream.Invalidated && slot.State == admin.Tunnelled:
		p.Cause += "the upstream has invalidated it"
	default:
		return admin.Problem{}, false
	}
	return p, true
}

// MissingSlot is the last request for a stream from a slot that does not exist.
type MissingSlot struct {
	Name protocol.SlotName
	// Consumer is the client's application_name and address.
	Consumer string
	At       time.Time
}

func missingSlots(f Facts) (list []admin.Problem) {
	for _, request := range f.MissingSlots {
		p := aboutSlot(request.Name, admin.KindSlotMissing, admin.Warning, "does not exist, and a consumer asks for it")
		p.Detail = fmt.Sprintf("The last request came from %s at %s.", request.Consumer, date(request.At))
		p.Remedy = "Correct the consumer's slot name, or create the slot. A new slot lacks what came before it."
		for _, dropped := range f.Status.DroppedSlots {
			if dropped.Name == request.Name {
				p.Remedy = fmt.Sprintf("The slot was dropped. Undo that with walrelay slot restore %s, or stop the consumer.",
					request.Name)
			}
		}
		list = append(list, p)
	}
	return list
}

// startPatience is how long a stream may wait for its feed before that is a problem.
const startPatience = 5 * time.Second

func startingStreams(f Facts) (list []admin.Problem) {
	for _, c := range f.Status.Consumers {
		if c.Starting && f.Now.Sub(c.Since) >= startPatience {
			p := aboutSlot(c.Slot, admin.KindConsumerWaiting, admin.Warning,
				"has a consumer that waits for the upstream, since it asks for other publications or options")
			p.Remedy = fmt.Sprintf("See in pg_stat_activity what %s_control waits for. If that is a lock of a commit "+
				"which waits for this consumer, end the commit's wait with pg_cancel_backend.", f.Status.Name)
			list = append(list, p)
		}
	}
	return list
}
