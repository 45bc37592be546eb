package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// copyLead is how far apart a table copy's beginning and the change of publications that called for it may lie.
const copyLead = time.Minute

// TableCopy is a subscriber's copy of a table, which the relay has forwarded to its end.
type TableCopy struct {
	Subscription protocol.SubscriptionID
	Table        protocol.QualifiedName
	// Snapshot is the position that the copy shows. The subscriber ignores the table's changes before it.
	Snapshot protocol.LSN
	Began    time.Time
	// Matched says that the subscription was found to be that of some slot.
	// That slot may be gone by now, or have other publications.
	Matched bool
}

// Copier is a slot whose consumer may have made table copies.
type Copier struct {
	// Subscription is the one that was last found to use the slot. It is empty until one is.
	Subscription protocol.SubscriptionID
	// Lacks says that the slot's backlog is missing tables.
	Lacks bool
	// Since is when the slot took its present publications, or zero if that is not known.
	Since time.Time
}

// Copied has the snapshot of each table that a consumer is known to have copied. It is immutable.
type Copied map[protocol.QualifiedName]protocol.LSN

// Credit is what is known of one Copier.
type Credit struct {
	Subscription protocol.SubscriptionID
	Copied       Copied
}

// CreditCopies says who made which copies, for each of some slots. The slots must be all those with one host,
// database and set of publications, and the copies must have the same.
//
// A copy names its subscription, and a slot's stream does not. So the two are matched by counting: a table is
// credited to the slots that may have made a copy only if as many subscriptions have copied it. Any slot whose
// subscription is unknown may have, since REFRESH PUBLICATION does not show in its stream. A subscription that was
// changed with copy_data = false thus keeps the others waiting, instead of passing for one of them.
func CreditCopies(slots []Copier, copies []TableCopy) []Credit {
	bySubscription := map[protocol.SubscriptionID]Copied{}
	for _, c := range copies {
		if bySubscription[c.Subscription] == nil {
			bySubscription[c.Subscription] = Copied{}
		}
		bySubscription[c.Subscription][c.Table] = max(c.Snapshot, bySubscription[c.Subscription][c.Table])
	}
	credits := make([]Credit, len(slots))
	var candidates []int
	users := map[protocol.SubscriptionID]int{}
	for i, s := range slots {
		credits[i].Subscription = s.Subscription
		users[s.Subscription]++
		// A slot that waits in vain for its known subscription may have been given to another.
		if s.Subscription == "" || s.Lacks && bySubscription[s.Subscription] == nil {
			candidates = append(candidates, i)
		}
	}
	strangers := strangersAmong(copies, slots, candidates)
	// Subscribers that were cloned from one server can have the same ID, and so can any whose ID is unknown.
	for i, s := range slots {
		if users[s.Subscription] == 1 && len(strangers) >= users[""] {
			credits[i].Copied = bySubscription[s.Subscription]
		}
	}
	if len(strangers) < len(candidates) {
		return credits
	}
	for _, i := range candidates {
		if len(strangers) == 1 {
			credits[i].Subscription = strangers[0]
		}
		credits[i].Copied = copiedByAll(strangers, bySubscription)
	}
	return credits
}

// strangersAmong returns the subscriptions that are not known to be any slot's, and that have made a copy
// which one of the candidates may have called for. The candidates are indexes of slots.
func strangersAmong(copies []TableCopy, slots []Copier, candidates []int) (strangers []protocol.SubscriptionID) {
	for _, c := range copies {
		known := slices.ContainsFunc(slots, func(s Copier) bool { return s.Subscription == c.Subscription })
		recent := slices.ContainsFunc(candidates, func(i int) bool { return c.Began.After(slots[i].Since.Add(-copyLead)) })
		if !known && !c.Matched && recent && !slices.Contains(strangers, c.Subscription) {
			strangers = append(strangers, c.Subscription)
		}
	}
	return strangers
}

// copiedByAll returns the tables that each of some subscriptions has copied, with the earliest of their snapshots.
func copiedByAll(subscriptions []protocol.SubscriptionID, copied map[protocol.SubscriptionID]Copied) Copied {
	common := Copied{}
	for table := range copied[subscriptions[0]] {
		earliest := protocol.MaxLSN
		for _, subscription := range subscriptions {
			earliest = min(earliest, copied[subscription][table])
		}
		if earliest != 0 {
			common[table] = earliest
		}
	}
	return common
}

// Lacking returns the tables that a leg which ends at until is missing, and that no copy makes up for.
func (c Copied) Lacking(fit *Fit, until protocol.LSN) []protocol.QualifiedName {
	if fit == nil {
		return nil
	}
	madeUpFor := func(table protocol.QualifiedName) bool { return c[table] >= until }
	return slices.DeleteFunc(slices.Clone(fit.Missing), madeUpFor)
}
