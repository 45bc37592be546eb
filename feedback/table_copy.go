package feedback

import (
	"cmp"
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
	// Credited says that the subscription was found to be that of some slot, which may be gone or have other publications by now.
	Credited bool
}

// Copier is a slot whose consumer may have made table copies.
type Copier struct {
	// Subscription is empty until it is known.
	Subscription protocol.SubscriptionID
	// Lacks says that its backlog is missing tables, and Since is when it took its present publications, if that is known.
	Lacks bool
	Since time.Time
}

// Copied has the snapshot of each table that a consumer is known to have copied. It is immutable.
type Copied map[protocol.QualifiedName]protocol.LSN

// Credit is what is known of one Copier.
type Credit struct {
	Subscription protocol.SubscriptionID
	Copied       Copied
}

// CreditCopies says who made which copies, for each of some slots. All of them, and the copies, must have
// the same host, database and publications.
//
// A copy names its subscription, and a slot's stream does not. So the two are matched by counting: a table is
// credited to the slots that may have called for a copy only if as many subscriptions have copied it.
// One that was changed with copy_data = false thus keeps the others waiting, instead of passing for one of them.
func CreditCopies(slots []Copier, copies []TableCopy) []Credit {
	bySubscription, earliest := map[protocol.SubscriptionID]Copied{}, time.Time{}
	var strangers []protocol.SubscriptionID
	for _, c := range copies {
		if !slices.ContainsFunc(slots, func(s Copier) bool { return s.Subscription == c.Subscription }) {
			if c.Credited || !slices.ContainsFunc(slots, func(s Copier) bool { return s.mayHaveMade(c.Began) }) {
				continue
			}
			if bySubscription[c.Subscription] == nil {
				strangers = append(strangers, c.Subscription)
			}
			if earliest.IsZero() || c.Began.Before(earliest) {
				earliest = c.Began
			}
		}
		if bySubscription[c.Subscription] == nil {
			bySubscription[c.Subscription] = Copied{}
		}
		bySubscription[c.Subscription][c.Table] = max(c.Snapshot, bySubscription[c.Subscription][c.Table])
	}

	credits := make([]Credit, len(slots))
	var candidates []int
	for i, s := range slots {
		credits[i] = Credit{Subscription: s.Subscription, Copied: bySubscription[s.Subscription]}
		if s.Subscription == "" && (s.Lacks || s.Since.After(earliest.Add(-copyLead))) {
			candidates = append(candidates, i)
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

// mayHaveMade reports whether a copy that began at that time is not too old for a slot whose subscription is unknown.
func (c Copier) mayHaveMade(began time.Time) bool {
	return c.Subscription == "" && began.After(c.Since.Add(-copyLead))
}

// copiedByAll returns the tables that each of some subscriptions has copied, with the earliest of their snapshots.
func copiedByAll(subscriptions []protocol.SubscriptionID, copied map[protocol.SubscriptionID]Copied) Copied {
	common := Copied{}
	for table := range copied[subscriptions[0]] {
		earliest := slices.MinFunc(subscriptions, func(a, b protocol.SubscriptionID) int { return cmp.Compare(copied[a][table], copied[b][table]) })
		if snapshot := copied[earliest][table]; snapshot != 0 {
			common[table] = snapshot
		}
	}
	return common
}

// Lacking returns the tables that a leg which ends at until is missing, and that no copy makes up for.
func (c Copied) Lacking(fit *Fit, until protocol.LSN) []protocol.QualifiedName {
	if fit == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(fit.Missing), func(table protocol.QualifiedName) bool { return c[table] >= until })
}
