package problems

import (
	"fmt"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/units"
)

func damage(f Facts) (list []admin.Problem) {
	for _, d := range f.Status.Spool.Damage {
		list = append(list, admin.Problem{
			Kind: admin.KindSpoolDamaged, Level: admin.Failure, Subject: fmt.Sprintf("%s at %s", d.Part(), d.StartLSN),
			Cause:  fmt.Sprintf("%s is damaged from %s to %s: %s", d.Part(), d.StartLSN, d.EndLSN, d.Cause),
			Detail: d.Note, Remedy: "Check the disk. The relay fetches the part again if the upstream still has it.",
		})
	}
	return list
}

// filling goes by what consumers hold, since what is there only for spool.retain gives way at the limit.
// It warns well before the first slot is parked.
func filling(f Facts) []admin.Problem {
	needed, capacity := f.Status.Needed(), f.Status.Spool.SizeBytes+f.Status.Spool.Room()
	if needed <= capacity/2 {
		return nil
	}
	return []admin.Problem{{
		Kind: admin.KindSpoolFilling, Level: admin.Warning, Subject: "spool",
		Cause:  "consumers hold more than half of what the spool can take",
		Detail: fmt.Sprintf("They hold about %s of %s.", units.FormatSize(needed), units.FormatSize(capacity)),
		Remedy: makeRoom,
	}}
}

// retainGivenUp reports that the spool reaches back less far than spool.retain says. That lasts until the data which
// the size limit has trimmed would have expired anyway.
func retainGivenUp(f Facts) []admin.Problem {
	if f.TrimmedUntil.IsZero() || f.Now.Sub(f.TrimmedUntil) >= f.Retain {
		return nil
	}
	p := admin.Problem{
		Kind: admin.KindRetainGivenUp, Level: admin.Warning, Subject: "spool",
		Cause: fmt.Sprintf("the spool has given up spool.retain = %s to stay within its size limit",
			units.FormatDuration(f.Retain)),
		Detail: fmt.Sprintf("Data that arrived as late as %s is gone. No slot needed it.", date(f.TrimmedUntil)),
		Remedy: "Raise spool.max_size or grow the volume. Or lower spool.retain to what fits.",
	}
	if f.Status.Archive != nil {
		p.Cause = "the spool has given up changes that the archive lacked, to stay within its size limit"
		p.Remedy = "Raise spool.max_size or grow the volume, so that the spool outlasts a store that is slow or down."
	}
	return []admin.Problem{p}
}

func feedStates(f Facts) (list []admin.Problem) {
	for _, feed := range f.Status.Feeds {
		subject := "feed " + string(feed.Name)
		p := admin.Problem{Level: admin.Warning, Subject: subject}
		switch {
		case feed.State == "failed":
			p.Kind, p.Level, p.Cause = admin.KindFeedFailed, admin.Failure, subject+" has failed"
			p.Remedy = "Let its consumers drain the spool, then run walrelay resync for each subscriber."
		case feed.State == "paused":
			p.Kind, p.Level, p.Cause, p.Remedy = admin.KindSpoolFull, admin.Failure, subject+" is paused", makeRoom
		case feed.State == "parked": // Its slots have the problem.
		case feed.State == "set_aside":
			p.Kind, p.Cause = admin.KindFeedSetAside, subject+" has transactions that a promotion lost"
			p.Remedy = fmt.Sprintf("Read them with walrelay queue list %s, and then run walrelay feed drop %[1]s.", feed.Name)
		case feed.Problem != nil:
			p.Kind, p.Cause = admin.KindFeedDown, subject+" is not streaming"
			p.Remedy = "Check the upstream, its free walsenders, and the relay's login to the database. The relay keeps trying."
		}
		if p.Kind != "" {
			list = append(list, withError(p, feed.Problem))
		}
		list = append(list, stuckShares(feed)...)
		if feed.Warning != "" {
			list = append(list, admin.Problem{
				Kind: admin.KindFeedWarning, Level: admin.Warning, Subject: subject,
				Cause:  fmt.Sprintf("the upstream has sent a warning on %s: %s", subject, feed.Warning),
				Remedy: "Remove the warning's cause on the upstream, and see whether the feed's consumers lack changes.",
			})
		}
	}
	return list
}

// stuckShares has one problem for a feed, however many of its shares wait.
func stuckShares(feed admin.Feed) []admin.Problem {
	var (
		waiting []string
		cause   *protocol.Error
	)
	for _, share := range feed.Shares {
		for i := 0; share.Problem != nil && i < len(share.Slots); i++ {
			waiting, cause = append(waiting, string(share.Slots[i])), share.Problem
		}
	}
	if cause == nil {
		return nil
	}
	return []admin.Problem{withError(admin.Problem{
		Kind: admin.KindShareStuck, Level: admin.Failure, Subject: "feed " + string(feed.Name),
		Cause: fmt.Sprintf("feed %s can no longer serve the slots %s, and the upstream keeps their changes until "+
			"they have a feed of their own", feed.Name, strings.Join(waiting, ", ")),
		Remedy: "That takes a free slot and a free walsender on the upstream. The relay keeps trying.",
	}, cause)}
}
