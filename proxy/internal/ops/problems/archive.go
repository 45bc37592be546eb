package problems

import (
	"fmt"
	"time"

	"github.com/walrelay/walrelay/proxy/admin"
)

// archivePatience is how far the archive may be behind a store that works before that is a problem.
const archivePatience = time.Minute

func archive(f Facts) (list []admin.Problem) {
	a := f.Status.Archive
	if a == nil {
		return nil
	}
	const meanwhile = "Meanwhile the upstream keeps the WAL of all that the archive lacks."
	switch {
	case a.Problem != nil:
		list = append(list, withError(admin.Problem{
			Kind: admin.KindArchiveDown, Level: admin.Failure, Subject: "archive",
			Cause:  "the archive cannot be used",
			Remedy: "Check the store, and the relay's credentials. The relay keeps trying. " + meanwhile,
		}, a.Problem))
	case !a.BehindSince.IsZero() && f.Now.Sub(a.BehindSince) > archivePatience:
		list = append(list, admin.Problem{
			Kind: admin.KindArchiveBehind, Level: admin.Warning, Subject: "archive",
			Cause:  "the archive is more than a minute behind",
			Detail: fmt.Sprintf("It has lacked something since %s.", date(a.BehindSince)),
			Remedy: "If that lasts, the link to the store is too slow. " + meanwhile,
		})
	}
	if a.WholeFromLSN != 0 {
		list = append(list, admin.Problem{
			Kind: admin.KindRetainGivenUp, Level: admin.Warning, Subject: "archive",
			Cause:  "the archive has a hole in its WAL, which no recovery can pass",
			Detail: fmt.Sprintf("It is whole from %s on.", a.WholeFromLSN),
			Remedy: "Take a new base backup. The problem ends once the older WAL has passed archive.retain.",
		})
	}
	for _, d := range a.Damage {
		list = append(list, admin.Problem{
			Kind: admin.KindArchiveDamaged, Level: admin.Failure, Subject: fmt.Sprintf("%s at %s", d.Part(), d.StartLSN),
			Cause: fmt.Sprintf("%s is damaged from %s to %s", d.Part(), d.StartLSN, d.EndLSN), Detail: d.Cause,
			Remedy: "Put the object back from a copy of the archive, and run walrelay verify. " +
				"Otherwise a subscriber that needs it takes walrelay resync, and a standby a new base backup.",
		})
	}
	return append(list, archiveSlots(a.Slots)...)
}

func archiveSlots(slots []admin.ArchiveSlot) (list []admin.Problem) {
	for _, slot := range slots {
		p := admin.Problem{Kind: admin.KindArchiveSlot, Level: admin.Warning, Subject: "slot " + string(slot.Name)}
		switch {
		case slot.Problem != nil:
			p.Cause = fmt.Sprintf("acknowledgements wait for the archive, for want of the upstream slot %s", slot.Name)
			p.Remedy = "That takes a free slot and a free walsender on the upstream. The relay keeps trying."
			list = append(list, withError(p, slot.Problem))
		case slot.Lost:
			p.Level = admin.Failure
			p.Cause = fmt.Sprintf("the upstream has lost the slot %s, so only this relay has what the archive lacks", slot.Name)
			p.Remedy = "Get the archive working. Raise max_slot_wal_keep_size on the upstream, or under Patroni ignore the slot."
			list = append(list, p)
		}
	}
	return list
}
