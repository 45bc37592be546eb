package slots

import (
	"maps"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

const (
	// maxTableCopies are remembered. The oldest makes room.
	maxTableCopies = 4096
	// copyPatience is how long after a copy's beginning a new feed is still made to start at its snapshot.
	copyPatience = 10 * time.Minute
)

// TableCopies is the view of the table that follows the subscribers' table copies.
type TableCopies struct{ table *Table }

// NewTableCopies returns that view of a table.
func NewTableCopies(t *Table) TableCopies { return TableCopies{table: t} }

// TableCopy is a subscriber's copy of one table through the relay. The subscriber ignores that table's changes from
// before the copy's snapshot, so a backlog that lacks them does it no harm. Copies are remembered in memory only:
// after a restart a slot that needed one stays held.
type TableCopy struct {
	slots          *Table
	host, database string

	// The rest is under the table's mu. Until the upstream has named the snapshot, that is a position before it.
	feedback.TableCopy
	// publications are the subscription's. They are nil until the table is copied.
	publications []string
	ended        bool
}

// Begin is called before the slot of a table copy is created. End must follow.
func (v TableCopies) Begin(client *Client, name protocol.SlotName, database string) *TableCopy {
	t := v.table
	c := &TableCopy{slots: t, host: client.Host, database: database}
	c.Subscription, c.Began = name.Subscription(), t.options.Now()
	for _, feed := range t.options.Feeds.Receiving() {
		_, end := feed.Range()
		c.Snapshot = max(c.Snapshot, end)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.copies = append(t.copies[max(0, len(t.copies)+1-maxTableCopies):], c)
	c.tellFeedsLocked()
	return c
}

// Taken notes the copy's snapshot.
func (c *TableCopy) Taken(snapshot protocol.LSN) {
	c.slots.mu.Lock()
	defer c.slots.mu.Unlock()
	c.Snapshot = snapshot
}

// Copied notes that the subscriber has the table, and asks for the changes to it under those publications.
func (c *TableCopy) Copied(table protocol.QualifiedName, publications []string) error {
	t := c.slots
	t.mu.Lock()
	c.Table, c.publications = table, publications
	c.tellFeedsLocked()
	t.mu.Unlock()
	return t.update(func(tx *Tx) error {
		for name, e := range t.slots {
			if c.mayBelongTo(e) && slices.Equal(keyOf(t, e.Slot).Publications, publications) {
				creditCopies(tx.Slot(name), e.copier)
				break
			}
		}
		return nil
	})
}

// End notes that the copy's session is over.
func (c *TableCopy) End() {
	c.slots.mu.Lock()
	defer c.slots.mu.Unlock()
	c.ended = true
	c.tellFeedsLocked()
}

// keyOf returns the key of the last feed of a slot's route.
func keyOf(t *Table, s spool.Slot) spool.FeedKey { return t.options.Feeds.Get(s.Logical.Feed).Key() }

// mayBelongTo reports whether the copy may be that of a slot's consumer.
func (c *TableCopy) mayBelongTo(e *entry) bool {
	return e.Fed() && e.host == c.host && e.Logical.Database == c.database
}

func (c *TableCopy) tellFeedsLocked() {
	for _, e := range c.slots.slots {
		if c.mayBelongTo(e) {
			c.slots.tellFeeds(e.Slot)
		}
	}
}

// Snapshots returns the snapshots of the recent copies that may announce a change of a slot's publications:
// a subscription's old worker can start the copy of an added table before it reconnects.
func (v TableCopies) Snapshots(name protocol.SlotName) []protocol.LSN {
	v.table.mu.Lock()
	defer v.table.mu.Unlock()
	if e := v.table.slots[name]; e != nil {
		return v.snapshotsLocked(e, copyPatience)
	}
	return nil
}

// snapshotsLocked is Snapshots for the copies that began within some time.
func (v TableCopies) snapshotsLocked(e *entry, within time.Duration) (snapshots []protocol.LSN) {
	t := v.table
	for _, c := range slices.Backward(t.copies) {
		if t.options.Now().Sub(c.Began) > within {
			break
		}
		failed := c.publications == nil && c.ended
		if c.mayBelongTo(e) && !failed && !slices.Equal(c.publications, keyOf(t, e.Slot).Publications) {
			snapshots = append(snapshots, c.Snapshot)
		}
	}
	return snapshots
}

// CreditCopies comes after a slot has been put on a route. It notes the table copies that its consumer has
// finished. newPublications says that the consumer asks for others than before, or that it is new to the relay.
func (d *Draft) CreditCopies(newPublications bool) {
	copier := d.entry.copier
	if newPublications {
		copier = feedback.Copier{Since: d.tx.now()}
		d.tx.then(func() { d.entry.copier = copier })
	}
	creditCopies(d, copier)
}

// creditCopies notes the finished copies in the slots that have the same host, database
// and publications as one slot, whose consumer is known as that copier.
func creditCopies(like *Draft, copier feedback.Copier) {
	tx, t, host := like.tx, like.tx.table, like.entry.host
	if host == "" {
		return
	}
	key := keyOf(t, like.Slot)
	var copies []feedback.TableCopy
	for _, c := range t.copies {
		if c.host == host && c.database == key.Database && slices.Equal(c.publications, key.Publications) {
			copies = append(copies, c.TableCopy)
		}
	}
	peers, copiers := []*Draft{like}, []feedback.Copier{copier}
	for name, e := range t.slots {
		if e != like.entry && e.Fed() && e.host == host && keyOf(t, e.Slot).SamePublications(key) {
			peers, copiers = append(peers, tx.Slot(name)), append(copiers, e.copier)
		}
	}
	for i, d := range peers {
		copiers[i].Lacks = slices.ContainsFunc(d.Logical.From(d.Flushed).Legs, func(leg feedback.Leg) bool {
			return len(d.Logical.Copied.Lacking(leg.Fit, leg.Until)) > 0
		})
	}
	for i, credit := range feedback.CreditCopies(copiers, copies) {
		peers[i].credit(credit)
	}
}

func (d *Draft) credit(credit feedback.Credit) {
	d.tx.then(func() {
		d.entry.copier.Subscription = credit.Subscription
		for _, c := range d.tx.table.copies {
			c.Credited = c.Credited || c.Subscription == credit.Subscription
		}
	})
	// A later change of key judges the legs anew, and may miss a table that is not missed now.
	if len(d.Logical.Legs) == 0 || len(credit.Copied) == 0 {
		return
	}
	d.Reroute(func(next *spool.Subscription) {
		all := feedback.Copied{}
		maps.Copy(all, next.Copied)
		for table, snapshot := range credit.Copied {
			all[table] = max(all[table], snapshot)
		}
		next.Copied = all
	})
}
