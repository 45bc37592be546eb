package problems

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

const (
	// A stream that is more than maxLagBytes or maxLag behind is a problem. So is a slot without a consumer for maxIdle.
	maxLagBytes = 1 << 30
	maxLag      = 15 * time.Minute
	maxIdle     = 30 * time.Minute
	// An xmin is stuck if it has not moved in xminPatience, while xminWAL bytes were written. On an idle primary it stands
	// still without harm.
	xminPatience = time.Hour
	xminWAL      = 256 << 20
)

func behindUpstream(f Facts) (list []admin.Problem) {
	add := func(subject, what string, lag uint64) {
		if lag > maxLagBytes {
			list = append(list, admin.Problem{
				Kind: admin.KindBehindUpstream, Level: admin.Warning, Subject: subject,
				Cause:  what + " is far behind the upstream",
				Detail: fmt.Sprintf("It lacks %s of WAL, which the upstream has to keep.", units.FormatSize(lag)),
				Remedy: "Check the network, the relay's disk, and decoding on the upstream.",
			})
		}
	}
	if lag, known := f.Status.UpstreamLag(); known {
		add("spool", "the spool's WAL", lag)
	}
	for _, feed := range f.Status.Feeds {
		if lag, known := f.Status.FeedLag(feed); known {
			add("feed "+string(feed.Name), "feed "+string(feed.Name), lag)
		}
	}
	return list
}

func slowSlots(f Facts) (list []admin.Problem) {
	for _, slot := range f.Status.Slots {
		var p admin.Problem
		served := slot.State == admin.Owned || slot.State == admin.TakingOver || slot.State == admin.Releasing
		switch {
		case slot.Active && (slot.LagBytes > maxLagBytes || time.Duration(slot.Lag) > maxLag):
			p = aboutSlot(slot.Name, admin.KindSlotLagging, admin.Warning, "has a consumer that is far behind")
			p.Remedy = "Check the consumer, and whether the slot was left paused or stopped."
		case served && !slot.Active && !slot.InactiveSince.IsZero() && f.Now.Sub(slot.InactiveSince) >= maxIdle:
			p = aboutSlot(slot.Name, admin.KindSlotInactive, admin.Warning,
				"has had no consumer since %s", date(slot.InactiveSince))
			p.Remedy = fmt.Sprintf("Start its consumer. If that is gone for good, run walrelay slot drop %s.", slot.Name)
		default:
			continue
		}
		p.Detail = fmt.Sprintf("It is %s behind.", units.FormatSize(slot.LagBytes))
		list = append(list, p)
	}
	return list
}

func stuckXmins(f Facts) (list []admin.Problem) {
	add := func(claim Watched, holder, remedy string) {
		still := f.Standstills[claim]
		if f.stillFor(claim, xminPatience) && f.Status.Spool.EndLSN.Since(still.End) > xminWAL {
			list = append(list, admin.Problem{
				Kind: admin.KindXminStuck, Level: admin.Warning, Subject: string(claim),
				Cause:  fmt.Sprintf("%s has held the same %s since %s, which holds back VACUUM", holder, claim, date(still.Since)),
				Remedy: remedy,
			})
		}
	}
	add(watchedXmin, f.Status.Oldest.XminHolder, "End the long query on that standby, or on the primary.")
	add(watchedCatalogXmin, f.Status.Oldest.CatalogXminHolder, "Look at the logical slots on that standby.")
	return list
}
