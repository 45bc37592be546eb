package problems

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// failoverPatience is how long the guard may keep changes without moving, and a copy of a slot may be waiting.
const failoverPatience = 5 * time.Minute

func guard(f Facts) []admin.Problem {
	g := f.Status.Guard
	if g == nil || g.Problem == "" && !f.stillFor(watchedGuard, failoverPatience) {
		return nil
	}
	holder := "a standby"
	if g.Holder != "" {
		holder = "the standby of slot " + string(g.Holder)
	}
	return []admin.Problem{{
		Kind: admin.KindGuardStuck, Level: admin.Warning, Subject: "failover guard",
		Cause:  "the failover guard cannot move: " + cmp.Or(g.Problem, holder+" has stopped flushing"),
		Remedy: "Remove that cause. If a standby is gone for good, take it out of failover.wait_for and reload.",
	}}
}

func standbys(f Facts) (list []admin.Problem) {
	const remedy = "Remove that cause, and run walrelay failover ready."
	for _, standby := range f.Status.Standbys {
		subject := "standby " + standby.Address
		if standby.Problem != "" {
			list = append(list, admin.Problem{
				Kind: admin.KindStandbyNotReady, Level: admin.Warning, Subject: subject,
				Cause: fmt.Sprintf("%s is not ready for a promotion: %s", subject, standby.Problem), Remedy: remedy,
			})
		}
		for _, slot := range standby.Slots {
			p := admin.Problem{Level: admin.Warning, Subject: fmt.Sprintf("slot %s on %s", slot.Name, standby.Address)}
			ofFeed := slices.ContainsFunc(f.Status.Feeds, func(feed admin.Feed) bool { return feed.Name == slot.Name })
			switch {
			case ofFeed && standby.Sync == "none" && slot.State != "ready":
				p.Kind = admin.KindFeedNotCopied
				p.Cause = fmt.Sprintf("nothing copies the slot of feed %s to %s, so a promotion there would end the feed",
					slot.Name, standby.Address)
				p.Remedy = "From PostgreSQL 16 on, leave failover.copy_slots on. " +
					"Otherwise have Patroni or pg_failover_slots copy the slot."
			case slot.State == "blocked", f.stillFor(watchedCopy(standby, slot), failoverPatience):
				p.Kind, p.Remedy = admin.KindStandbyNotReady, remedy
				p.Cause = fmt.Sprintf("the copy of slot %s on %s is %s: %s", slot.Name, standby.Address, slot.State, slot.Note)
			default:
				continue
			}
			list = append(list, p)
		}
	}
	return list
}

func mirror(f Facts) (list []admin.Problem) {
	m := f.Status.Mirror
	if m == nil {
		return nil
	}
	unsafe := admin.Problem{Kind: admin.KindMirrorUnsafe, Level: admin.Warning, Subject: "mirror"}
	switch {
	case m.Problem != "":
		unsafe.Cause, unsafe.Remedy = m.Problem, "See walrelay status on both relays, before you count on a promotion."
		list = append(list, unsafe)
	case f.Status.IsMirror() && !m.Complete, m.Unbacked && m.Connected:
		unsafe.Cause, unsafe.Remedy = "the mirror has not caught up", "Wait for that before you rely on it."
		list = append(list, unsafe)
	}
	down := admin.Problem{Kind: admin.KindMirrorDown, Level: admin.Failure, Subject: "mirror"}
	switch {
	case m.Connected:
	case f.Status.IsMirror():
		down.Cause = fmt.Sprintf("this mirror is not connected to %s", cmp.Or(m.Peer, "a first relay"))
		down.Remedy = "Start the first relay. If that is lost, run walrelay mirror promote."
		if m.Automatic {
			down.Remedy = "Start the first relay, or mend the network between the two. " +
				"This mirror takes over once the primary has not seen that relay for mirror.promote_after."
		}
		list = append(list, down)
	case m.Unbacked:
		down.Cause = fmt.Sprintf("the mirror %q has not come back since this relay took over, "+
			"so what is acknowledged may exist only here", m.Peer)
		down.Remedy = "Start the other relay. It becomes the mirror by itself."
		list = append(list, down)
	case m.Peer != "":
		down.Cause = fmt.Sprintf("acknowledgements wait for the mirror %q, which is not connected", m.Peer)
		down.Remedy = "Start it, or take mirror.wait_for out of this relay's settings and reload."
		list = append(list, down)
	}
	for _, name := range m.Away {
		list = append(list, admin.Problem{
			Kind: admin.KindMirrorDown, Level: admin.Warning, Subject: "mirror " + string(name),
			Cause:  fmt.Sprintf("the mirror %q is not connected, and its slot keeps WAL in the spool", name),
			Remedy: fmt.Sprintf("Start it. If it will be away for long, run walrelay slot drop %s.", name),
		})
	}
	return list
}
