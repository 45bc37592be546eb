package slots

import (
	"context"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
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
	// slot is the copy's own slot, on the primary.
	slot protocol.SlotName

	// The rest is under the table's mu. Until the upstream has named the snapshot, that is a position before it.
	feedback.TableCopy
	// publications are the subscription's. They are nil until the table is copied.
	publications []string
	taken, ended bool
	// void says that the copy may be that of a consumer which is no longer counted.
	void bool
}

// Begin is called before the slot of a table copy is created. End must follow.
func (v TableCopies) Begin(client *Client, name protocol.SlotName, database string) *TableCopy {
	t := v.table
	c := &TableCopy{slots: t, host: client.Host, database: database, slot: name}
	c.Subscription, c.Began = name.Subscription(), t.options.Now()
	for _, feed := range t.options.Feeds.Receiving() {
		_, end := feed.Range()
		c.Snapshot = max(c.Snapshot, end)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.copies = append(t.copies[max(0, len(t.copies)+1-maxTableCopies):], c)
	t.copiesBegun++
	c.tellFeedsLocked()
	return c
}

// Taken notes the copy's snapshot.
func (c *TableCopy) Taken(snapshot protocol.LSN) {
	c.slots.mu.Lock()
	defer c.slots.mu.Unlock()
	c.Snapshot, c.taken = snapshot, true
	c.slots.copyChanged.Fire()
}

// Copied notes that the subscriber has the table, and asks for the changes to it under those publications.
func (c *TableCopy) Copied(table protocol.QualifiedName, publications []string) error {
	t := c.slots
	t.mu.Lock()
	c.Table, c.publications = table, publications
	for _, e := range t.slots {
		c.Matched = c.Matched || e.Subscription == c.Subscription
	}
	c.tellFeedsLocked()
	t.mu.Unlock()
	return t.update(func(tx *Tx) error {
		c.interrupt(tx) // After a promotion, the snapshot can lie before the position that was announced.
		for name, e := range t.slots {
			if c.mayBelongTo(e) && slices.Equal(keyOf(t, e.Slot).Publications, publications) {
				creditCopies(tx.Slot(name), e.republished)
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
	c.slots.copyChanged.Fire()
	c.tellFeedsLocked()
}

// keyOf returns the key of the last feed of a slot's route.
func keyOf(t *Table, s catalog.Slot) catalog.FeedKey {
	return t.options.Feeds.Share(s.Logical.Last()).Key()
}

// mayBelongTo reports whether the copy may be that of a slot's consumer.
func (c *TableCopy) mayBelongTo(e *entry) bool {
	return e.Fed() && e.host == c.host && e.Logical.Database == c.database && !e.Logical.Plugin.Opaque()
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

// AwaitSnapshots returns once no copy that may be that of a slot's consumer is waiting for its snapshot, or ctx ends.
func (v TableCopies) AwaitSnapshots(ctx context.Context, name protocol.SlotName) {
	t := v.table
	for {
		changed := t.copyChanged.Next()
		t.mu.Lock()
		e := t.slots[name]
		waiting := e != nil && slices.ContainsFunc(t.copies, func(c *TableCopy) bool {
			return c.mayBelongTo(e) && !c.taken && !c.ended
		})
		t.mu.Unlock()
		if !waiting {
			return
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
}

// SlotsAt returns the upstream slots of a database's running copies whose snapshots are among some positions.
// Such a slot stays at its snapshot until the subscriber has the table, so the upstream can decode from there.
func (v TableCopies) SlotsAt(database string, positions []protocol.LSN) (names []protocol.SlotName) {
	v.table.mu.Lock()
	defer v.table.mu.Unlock()
	for _, c := range v.table.copies {
		if c.database == database && c.taken && !c.ended && slices.Contains(positions, c.Snapshot) {
			names = append(names, c.slot)
		}
	}
	return names
}
