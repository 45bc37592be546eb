package problems

import (
	"fmt"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// standIns judges the consumers that the upstream waits for.
func standIns(f Facts) (list []admin.Problem) {
	judged := map[string]bool{}
	for _, c := range f.Status.Consumers {
		if c.StandIn == nil || c.StandIn.Problem == nil || judged[c.ApplicationName] {
			continue
		}
		judged[c.ApplicationName] = true
		p := admin.Problem{
			Kind: admin.KindStandInDown, Level: admin.Failure, Subject: "consumer " + c.ApplicationName,
			Cause: fmt.Sprintf("the upstream waits for the consumer %q, and cannot see it", c.ApplicationName),
			Remedy: "Its stand-in needs a free walsender, and a replication line in pg_hba.conf for the relay's role. " +
				"Or connect the consumer to the primary.",
		}
		if c.StandIn.PID != 0 {
			p.Cause = fmt.Sprintf("the upstream's logical streams wait for the slot %q, which the relay cannot move",
				c.StandIn.Slot)
			p.Remedy = "The upstream needs a free slot of that name, which nothing else streams from."
		}
		list = append(list, withError(p, c.StandIn.Problem))
	}
	return list
}

// awaitedSlots judges the slots whose consumers hold the upstream up, by being away or by being held back.
func awaitedSlots(f Facts) (list []admin.Problem) {
	voting := map[protocol.SlotName]bool{}
	for _, c := range f.Status.Consumers {
		voting[c.Slot] = voting[c.Slot] || c.StandIn != nil
	}
	for _, slot := range f.Status.Slots {
		away := !slot.Active && (slot.State == admin.Owned || slot.State == admin.TakingOver)
		var cause, remedy string
		switch consumer := f.Consumers[slot.Name]; {
		case away && f.WaitsFor.Standbys.Has(consumer):
			cause = fmt.Sprintf("has no consumer, and commits can wait for it as %q", consumer)
			remedy = "Start its consumer, or take it out of synchronous_standby_names."
		case away && slot.Type == "physical" && f.WaitsFor.Slots.Has(string(slot.Name)):
			cause = "has no consumer, and the upstream's failover slots wait for it"
			remedy = "Start its standby, or take it out of synchronized_standby_slots."
		case voting[slot.Name] && slot.Gate != nil && slot.Gate.State != "open":
			cause = "is " + slot.Gate.State + ", and its consumer is synchronous, so commits can wait for it"
			remedy = "Resume the slot and take off any delay, or take its consumer out of synchronous_standby_names."
		default:
			continue
		}
		p := aboutSlot(slot.Name, admin.KindSlotAwaited, admin.Warning, "%s", cause)
		p.Remedy = remedy
		list = append(list, p)
	}
	return list
}

func unwatchedSettings(f Facts) []admin.Problem {
	if f.Status.Upstream.Unwatched == nil {
		return nil
	}
	return []admin.Problem{withError(admin.Problem{
		Kind: admin.KindSettingsUnwatched, Level: admin.Warning, Subject: "upstream",
		Cause:  "the relay would not notice a change of synchronous_standby_names or synchronized_standby_slots",
		Remedy: "It needs a walsender for that. Raise max_wal_senders, or free one.",
	}, f.Status.Upstream.Unwatched)}
}

func unmovedFeeds(f Facts) (list []admin.Problem) {
	for _, feed := range f.Status.Feeds {
		if feed.Unmoved != nil {
			list = append(list, withError(admin.Problem{
				Kind: admin.KindFeedUnmoved, Level: admin.Warning, Subject: "feed " + string(feed.Name),
				Cause:  fmt.Sprintf("the upstream slot of feed %s cannot be moved, and holds WAL", feed.Name),
				Remedy: "Beside synchronous standbys that takes a free walsender, and the right to read pg_locks.",
			}, feed.Unmoved))
		}
	}
	return list
}
