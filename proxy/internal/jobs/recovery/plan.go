package recovery

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/spool/catalog"
)

// plan returns the new relay's first state, and the report on it.
func (r *Recovery) plan() (catalog.Recovered, admin.Recovery) {
	state := r.firstState()
	state.Rules.Kept = r.ledger.Rules
	report := admin.Recovery{
		Ledger: r.remains.Written != 0, WALFrom: r.begin, Slots: []admin.RecoveredSlot{},
		Leftovers: append([]protocol.SlotName{}, slices.Sorted(maps.Keys(r.left))...),
	}
	for _, entry := range r.ledger.Entries {
		record := catalog.Slot{Name: entry.Name, Phase: feedback.SlotOwned, Quota: entry.Quota, InactiveSince: time.Now()}
		told := admin.RecoveredSlot{Name: entry.Name, Type: "physical", Database: entry.Database}
		var pauseCause string
		if entry.Database != "" {
			pauseCause = entry.PauseCause(r.settings.RuleFor(entry.Name).With(r.ledger.Rules[entry.Name].Policy))
			gate := catalog.Gate{ID: catalog.NewGateID(), Gate: entry.Gate}
			gate.Paused = pauseCause != ""
			state.Gates = append(state.Gates, gate)
			record.Logical = &catalog.Subscription{Database: entry.Database, Gate: gate.ID}
			told.Type, told.Paused = "logical", gate.Paused
		}
		namesake, exists := r.all[entry.Name]
		switch {
		case exists && (entry.Moving || entry.Named) && !entry.Broken && namesake.Database == entry.Database:
			record.Phase = feedback.SlotUpstream
			told.Outcome, told.Note = admin.GoesOn, "it is still on the upstream, and is taken over at its next stream"
		case entry.Moving && entry.From == 0: // It never was in the relay, and has been dropped since.
			continue
		case entry.Database != "":
			r.planLogical(entry, &record, &told)
		case r.settings.Upstream.Physical:
			r.planPhysical(entry, &record, &told)
		default:
			continue
		}
		if told.Paused {
			told.Note += "; it is paused, since " + pauseCause
		}
		report.Slots = append(report.Slots, told)
		if record.Phase == feedback.SlotOwned || record.Logical != nil {
			state.Slots = append(state.Slots, record)
		}
	}
	slices.SortFunc(report.Slots, func(a, b admin.RecoveredSlot) int { return cmp.Compare(a.Name, b.Name) })
	return state, report
}

func (r *Recovery) planLogical(entry feedback.LedgerEntry, record *catalog.Slot, told *admin.RecoveredSlot) {
	plan, fork := r.remains.Plan(entry)
	logical := record.Logical
	logical.Plugin, logical.Failover, logical.TwoPhaseAt = entry.Plugin, entry.Failover, entry.TwoPhaseAt
	record.Recovery = &catalog.Recovery{Recovery: plan}
	if plan.Held != "" {
		record.Invalidated, told.Outcome, told.Note = true, admin.IsHeld, plan.Held
		return
	}
	logical.Fork, record.Recovery.Key, told.LSN = fork, r.ledger.KeyOf(entry), plan.Floor
	switch {
	case fork.Diverged():
		told.Outcome, told.Note = admin.IsHeld, "it has diverged from the primary"
	case !plan.Proven():
		told.Outcome = admin.Depends
		told.Note = fmt.Sprintf("it goes on if its consumer starts at %s or later, and is held otherwise", plan.Floor)
	case fork.Sent && !fork.Cleared:
		told.Outcome = admin.Depends
		told.Note = fmt.Sprintf("it goes on if its consumer has nothing past the promotion at %s", fork.At)
	default:
		told.Outcome, told.Note = admin.GoesOn, "the primary has all that its consumer lacks"
	}
}

// planPhysical needs no proof, since such a consumer names its position, and gets an error for WAL that is gone.
func (r *Recovery) planPhysical(entry feedback.LedgerEntry, record *catalog.Slot, told *admin.RecoveredSlot) {
	if entry.Name == r.promoted {
		record.Promoted, told.Outcome, told.Note = true, admin.GoesOn, "its standby is the primary now"
		return
	}
	if entry.Xmins {
		record.Horizon = r.horizon
	}
	if entry.From == 0 && !entry.Named && !entry.Broken {
		told.Outcome, told.Note = admin.GoesOn, "it kept no WAL"
		return
	}
	from := r.remains.Confirmed(entry)
	record.Flushed, told.LSN = max(from, r.begin), max(from, r.begin)
	if from >= r.begin {
		told.Outcome, told.Note = admin.GoesOn, "the primary has all the WAL that its consumer lacks"
		return
	}
	record.Recovery = &catalog.Recovery{Recovery: feedback.Recovery{Known: from, Floor: r.begin}}
	told.Outcome = admin.Depends
	told.Note = fmt.Sprintf("it goes on if its consumer starts at %s or later, and needs a new base backup otherwise",
		r.begin)
}
