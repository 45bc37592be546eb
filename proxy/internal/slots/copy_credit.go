package slots

import (
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// bystander is a consumer whose slot is on the upstream. Its table copies pass through the relay like any others.
type bystander struct {
	host string
	// key has only the database and the publications.
	key catalog.FeedKey
}

// NoteTunnelled keeps the copies of a tunnelled stream's consumer from passing for a slot's, until end is called.
func (v TableCopies) NoteTunnelled(client *Client, key catalog.FeedKey) (end func()) {
	t, b := v.table, &bystander{host: client.Host, key: key}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.bystanders[b] = struct{}{}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.bystanders, b)
		t.voidCopiesLocked(b.host, b.key)
	}
}

// copiesLocked returns the finished copies that a host has made under a key's publications.
func (t *Table) copiesLocked(host string, key catalog.FeedKey) (copies []*TableCopy) {
	for _, c := range t.copies {
		if !c.void && c.host == host && c.database == key.Database && slices.Equal(c.publications, key.Publications) {
			copies = append(copies, c)
		}
	}
	return copies
}

// voidCopiesLocked comes when a consumer is no longer counted, so that its copies do not pass for another's.
// Those may be any of its host's finished copies under its publications, and any that is still running.
func (t *Table) voidCopiesLocked(host string, key catalog.FeedKey) {
	for _, c := range t.copies {
		mayBeIts := c.publications == nil || slices.Equal(c.publications, key.Publications)
		c.void = c.void || c.host == host && c.database == key.Database && mayBeIts
	}
}

// matchCopiesLocked notes that a subscription's copies are not those of a slot whose subscription is unknown.
func (t *Table) matchCopiesLocked(subscription protocol.SubscriptionID) {
	for _, c := range t.copies {
		c.Matched = c.Matched || c.Subscription == subscription
	}
}

// forgetCopier comes when a slot's consumer leaves the relay, and the slot is still on its route.
func (d *Draft) forgetCopier() {
	t := d.tx.table
	if subscription := d.Subscription; subscription != "" {
		d.tx.then(func() { t.matchCopiesLocked(subscription) })
	} else if d.Fed() && !d.Logical.Plugin.Opaque() {
		key := keyOf(t, d.Slot)
		d.tx.then(func() { t.voidCopiesLocked(d.entry.host, key) })
	}
	d.Subscription = ""
}

// CreditCopies comes after a slot has been put on a route. It notes the table copies that its consumer has
// finished. newPublications says that the consumer asks for others than before, or that it is new to the relay.
func (d *Draft) CreditCopies(newPublications bool) {
	republished := d.entry.republished
	if newPublications {
		republished = d.tx.now()
		d.tx.then(func() { d.entry.republished = republished })
	}
	creditCopies(d, republished)
}

// creditCopies notes the finished copies in the slots that have the same host, database and
// publications as one slot. That slot took its publications at the given time.
func creditCopies(like *Draft, republished time.Time) {
	tx, t, host := like.tx, like.tx.table, like.entry.host
	if host == "" || like.Logical.Plugin.Opaque() { // Only a subscription copies tables.
		return
	}
	key := keyOf(t, like.Slot)
	peers, copiers := []*Draft{like}, []feedback.Copier{like.copier(republished)}
	for name, e := range t.slots {
		if e != like.entry && e.Fed() && e.host == host && keyOf(t, e.Slot).SamePublications(key) {
			peer := tx.Slot(name)
			peers, copiers = append(peers, peer), append(copiers, peer.copier(e.republished))
		}
	}
	for b := range t.bystanders {
		if b.host == host && b.key.SamePublications(key) {
			copiers = append(copiers, feedback.Copier{})
		}
	}
	var copies []feedback.TableCopy
	for _, c := range t.copiesLocked(host, key) {
		copies = append(copies, c.TableCopy)
	}
	credits := feedback.CreditCopies(copiers, copies)
	for i, peer := range peers {
		peer.credit(credits[i])
	}
}

func (d *Draft) copier(republished time.Time) feedback.Copier {
	lacks := slices.ContainsFunc(d.Logical.From(d.Flushed).Legs, func(leg feedback.Leg) bool {
		return len(d.Logical.Copied.Lacking(leg.Fit, leg.Until)) > 0
	})
	return feedback.Copier{Subscription: d.Subscription, Lacks: lacks, Since: republished}
}

func (d *Draft) credit(credit feedback.Credit) {
	d.Subscription = credit.Subscription
	d.tx.then(func() { d.tx.table.matchCopiesLocked(credit.Subscription) })
	// A later change of key judges the legs anew, and may miss a table that is not missed now.
	if len(d.Logical.Legs) == 0 || len(credit.Copied) == 0 {
		return
	}
	d.Reroute(func(next *catalog.Subscription) {
		all := feedback.Copied{}
		maps.Copy(all, next.Copied)
		for table, snapshot := range credit.Copied {
			all[table] = max(all[table], snapshot)
		}
		next.Copied = all
	})
}
