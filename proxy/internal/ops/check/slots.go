package check

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

func (f *facts) judgeSlots(s server) (findings []admin.Finding) {
	for _, name := range slices.Sorted(maps.Keys(s.slots)) {
		slot := upstreamSlot{ServerSlot: s.slots[name]}
		if slot.Position != 0 {
			slot.behind = s.identity.Flushed.Since(slot.Position)
		}
		judge := f.judgeOtherSlot
		if f.Dialer.Owns(name) {
			judge = f.judgeOwnSlot
		}
		if finding, is := judge(slot); is {
			findings = append(findings, finding)
		}
	}
	if len(findings) == 0 {
		findings = append(findings, passed(admin.TopicSlots, "no slot is left over"))
	}
	return findings
}

type upstreamSlot struct {
	feedback.ServerSlot
	// behind is the WAL from its position to the server's end.
	behind uint64
}

func (s upstreamSlot) found(level admin.Level, state, hint string) admin.Finding {
	finding := found(level, admin.TopicSlots, fmt.Sprintf("slot %q %s", s.Name, state), hint)
	finding.Subject = "slot " + string(s.Name)
	if s.behind >= 1<<20 && !s.Invalidated {
		finding.Detail = fmt.Sprintf("It is %s behind.", megabytes(s.behind))
	}
	return finding
}

// drop returns the end of a hint that says how to drop the slot.
func (s upstreamSlot) drop() string {
	return fmt.Sprintf("run on the upstream: SELECT pg_drop_replication_slot('%s');", s.Name)
}

// judgeOwnSlot judges an upstream slot that has one of the relay's names. is reports whether there is a finding.
func (f *facts) judgeOwnSlot(slot upstreamSlot) (_ admin.Finding, is bool) {
	suffix := strings.TrimPrefix(string(slot.Name), string(f.Dialer.Name()))
	switch {
	case f.Status == nil && f.directory.fresh && f.Config.Mirror.Shared(): // It will be the mirror of the slots' relay.
		return admin.Finding{}, false
	case f.Status == nil && f.directory.fresh:
		return slot.found(admin.Failure, "has one of the relay's names, and this data directory did not create it",
			"Give this relay a --name of its own. If the relay of this name was lost, run "+f.Config.Archive.Remedy()+
				". If it has no consumers, "+slot.drop()), true
	case f.Dialer.IsMarker(slot.Name), f.tendedElsewhere(suffix): // A fence or a permit keeps no WAL.
		return admin.Finding{}, false
	case f.Status != nil && !f.knows(slot):
		return slot.found(admin.Warning, "has one of the relay's names, and the relay does not know it",
			"Unless another relay uses it, "+slot.drop()), true
	case slot.Invalidated && f.Dialer.IsParkingSlot(slot.Name): // The relay drops it, and reports its parked slot as lost.
		return admin.Finding{}, false
	case slot.Invalidated && suffix == "":
		return slot.found(admin.Failure, "is invalidated",
			"The relay makes a new one if the upstream still has the WAL. "+
				"Otherwise let consumers drain it, and start it on an empty data directory."), true
	case slot.Invalidated:
		return slot.found(admin.Failure, "is invalidated, and with it the feed",
			"Let its consumers drain the spool, then run walrelay resync for each subscriber."), true
	case f.Status == nil && slot.Active:
		return slot.found(admin.Warning, "is in use, though no relay answers in this data directory",
			"If another relay has the same name, do not start this one."), true
	case f.Status == nil:
		return slot.found(admin.Warning, "holds WAL while the relay is stopped",
			"Start the relay. If it is gone for good, "+slot.drop()), true
	}
	return admin.Finding{}, false
}

// tendedElsewhere reports whether a running relay lists the problems of the slot with a suffix. It does for the
// archive's slots. And a mirror that shares the first relay's name leaves all slots to that relay.
func (f *facts) tendedElsewhere(suffix string) bool {
	if f.Status == nil {
		return false
	}
	return f.Status.IsMirror() && f.Status.Name != string(f.Dialer.Name()) ||
		strings.HasPrefix(suffix, "_"+string(upstream.OwnArchive)) && f.Config.Archive.Set()
}

// knows reports whether the running relay has a use for a slot with one of its names.
func (f *facts) knows(slot upstreamSlot) bool {
	if slot.Name == f.Dialer.Name() {
		return f.Config.Upstream.Physical && !f.mirror()
	}
	if f.Dialer.IsParkingSlot(slot.Name) {
		parkedOnIt := func(s admin.Slot) bool { return s.Parked != nil && s.Parked.UpstreamSlot == slot.Name }
		return f.mirror() || slices.ContainsFunc(f.Status.Slots, parkedOnIt)
	}
	return slices.Contains(f.Status.Upstream.Leftovers, slot.Name) ||
		slices.ContainsFunc(f.feeds(), func(feed admin.Feed) bool { return feed.Name == slot.Name })
}

// relaySuffix matches the end of the name of another relay's slot for a feed, for a parked slot, or for its archive.
var relaySuffix = regexp.MustCompile(`_[afp][0-9]+$`)

// inherits reports whether the running relay is a mirror that needs a slot of the first relay's for its promotion.
func (f *facts) inherits(slot upstreamSlot) bool {
	if f.Status == nil || !f.Status.IsMirror() {
		return false
	}
	return slot.Name == f.Status.Mirror.Peer ||
		slices.ContainsFunc(f.feeds(), func(feed admin.Feed) bool { return feed.Name == slot.Name })
}

// judgeOtherSlot judges an upstream slot that does not have one of the relay's names. It may be the namesake of a slot
// in the relay. is reports whether there is a finding.
func (f *facts) judgeOtherSlot(slot upstreamSlot) (_ admin.Finding, is bool) {
	var inRelay admin.Slot
	if f.Status != nil {
		if i := slices.IndexFunc(f.Status.Slots, func(s admin.Slot) bool { return s.Name == slot.Name }); i >= 0 {
			inRelay = f.Status.Slots[i]
		}
	}
	switch {
	case inRelay.OnUpstream != nil: // Package problems judges the slots that the status lists as being on the upstream.
		return admin.Finding{}, false
	case inRelay.State == admin.Owned:
		return slot.found(admin.Warning,
			"exists on the upstream as well as in the relay, where consumers of that name are served",
			"Unless something streams from it directly, "+slot.drop()), true
	case slot.Active, slot.Temporary, slot.Synced, inRelay.State == admin.Releasing:
		return admin.Finding{}, false
	case slot.Invalidated:
		return slot.found(admin.Warning, "is invalidated, and only takes up a slot", "To free that, "+slot.drop()), true
	case slot.Position == 0 && slot.CatalogXmin == 0, inRelay.State == admin.Mirrored, f.inherits(slot):
		return admin.Finding{}, false
	}
	hint := "Start its consumer"
	if feedback.WhyNotAdopt(slot.ServerSlot) == "" {
		hint += ", or run walrelay slot adopt " + string(slot.Name)
	}
	if relaySuffix.MatchString(string(slot.Name)) {
		return slot.found(admin.Warning, "is inactive, and holds WAL",
			"It may be that of a slot which is parked in another relay. See that relay's status before you drop it."), true
	}
	return slot.found(admin.Warning, "is inactive, and holds WAL",
		hint+". If the consumer is gone for good, "+slot.drop()), true
}
