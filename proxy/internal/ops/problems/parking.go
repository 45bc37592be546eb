package problems

import (
	"fmt"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

// parkedSlots reports the slots whose backlogs go on on the upstream, and those that the relay cannot part from others.
func parkedSlots(f Facts) (list []admin.Problem) {
	for _, slot := range f.Status.Slots {
		switch parked := slot.Parked; {
		case slot.Obstacle != nil:
			list = append(list, cannotPark(slot))
		case parked != nil && parked.UpstreamSlot != "":
			p := aboutSlot(slot.Name, admin.KindSlotParked, admin.Warning,
				"is too far behind for the spool, so the upstream keeps its WAL on the slot %s", parked.UpstreamSlot)
			end := max(f.Status.Upstream.EndLSN, f.Status.Spool.EndLSN)
			p.Detail = fmt.Sprintf("That is at least %s, from %s on. The other slots go on.",
				units.FormatSize(end.Since(parked.FromLSN)), parked.FromLSN)
			p.Remedy = fmt.Sprintf("Let its consumer catch up, or raise the slot's max_size or spool.max_size. "+
				"If the consumer is gone for good, run walrelay slot drop %s.", slot.Name)
			list = append(list, p)
		}
	}
	return list
}

// cannotPark says what a slot's obstacle costs.
func cannotPark(slot admin.Slot) admin.Problem {
	cost := "cannot be parked, so every physical consumer has to wait once it has filled the spool"
	if slot.Type == "logical" {
		cost = "has to wait for a slot that is far behind on the feed " + string(slot.Feed) + ", and cannot leave that"
	}
	p := withError(aboutSlot(slot.Name, admin.KindCannotPark, admin.Failure, "%s", cost), slot.Obstacle)
	p.Remedy += " Or let the slot that is furthest behind catch up, or drop it."
	if slot.Obstacle.Hint == "" {
		p.Remedy = "Remove the cause; the relay keeps trying." + p.Remedy
	}
	return p
}
