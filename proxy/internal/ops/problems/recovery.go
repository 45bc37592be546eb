package problems

import (
	"cmp"
	"fmt"

	"github.com/walrelay/walrelay/proxy/admin"
)

func recoveringSlots(f Facts) (list []admin.Problem) {
	for _, slot := range f.Status.Slots {
		if slot.State != admin.Recovering {
			continue
		}
		p := aboutSlot(slot.Name, admin.KindSlotRecovering, admin.Warning,
			"was recovered, and its consumer has yet to show where it stands")
		p.Remedy = fmt.Sprintf("Start its consumer. If that is gone for good, run walrelay slot drop %s.", slot.Name)
		if slot.Type == "logical" && slot.Feed == "" {
			p.Cause = p.Subject + " was recovered and has no feed yet, so a slot of the lost relay's holds WAL for it"
			p.Detail = cmp.Or(slot.Note, "It gets one at its next stream at the latest.")
		}
		list = append(list, p)
	}
	return list
}

func staleLedger(f Facts) []admin.Problem {
	failure := f.Status.Upstream.LedgerProblem
	if failure == nil {
		return nil
	}
	return []admin.Problem{{
		Kind: admin.KindLedgerStale, Level: admin.Warning, Subject: "upstream",
		Cause: "the ledger of the relay's slots cannot be written on the upstream: " + failure.Message,
		Detail: "A recovery would go by the last one, if any. " +
			"The upstream waits for the consumers that this has as keeping up.",
		Remedy: "Remove that cause, or restart the relay with upstream.ledger = false.",
	}}
}
