package slots

import (
	"maps"
	"net"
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

// TableCopy is a subscriber's copy of one table through the relay. The subscriber ignores that table's changes from
// before the copy's snapshot, so a backlog that lacks them does it no harm. Copies are remembered in memory only:
// after a restart a slot that needed one stays held.
type TableCopy struct {
	registry       *Registry
	host, database string

	// The rest is under the registry's mu. Until the upstream has named the snapshot, that is a position before it.
	feedback.TableCopy
	// publications are the subscription's. They are nil until the table is copied.
	publications []string
	ended        bool
}

// host returns the client's address without its port.
func (c *Client) host() string {
	if host, _, err := net.SplitHostPort(c.Address); err == nil {
		return host
	}
	return c.Address
}

// BeginTableCopy is called before the slot of a table copy is created. End must follow.
func (r *Registry) BeginTableCopy(client *Client, name protocol.SlotName, database string) *TableCopy {
	c := &TableCopy{registry: r, host: client.host(), database: database}
	c.Subscription, c.Began = name.Subscription(), time.Now()
	for _, feed := range r.Feeds.Receiving() {
		_, end := feed.Range()
		c.Snapshot = max(c.Snapshot, end)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.copies = append(r.copies[max(0, len(r.copies)+1-maxTableCopies):], c)
	c.tellFeedsLocked()
	return c
}

// Taken notes the copy's snapshot.
func (c *TableCopy) Taken(snapshot protocol.LSN) {
	c.registry.mu.Lock()
	defer c.registry.mu.Unlock()
	c.Snapshot = snapshot
}

// Copied notes that the subscriber has the table, and asks for the changes to it under those publications.
func (c *TableCopy) Copied(table protocol.QualifiedName, publications []string) error {
	r := c.registry
	return r.change(func() error {
		c.Table, c.publications = table, publications
		c.tellFeedsLocked()
		for _, s := range r.slots {
			if c.mayBelongTo(s) && slices.Equal(r.Feeds.Get(s.Logical.Feed).Key().Publications, publications) {
				r.creditCopiesLocked(s)
				break
			}
		}
		return nil
	})
}

// End notes that the copy's session is over.
func (c *TableCopy) End() {
	c.registry.mu.Lock()
	defer c.registry.mu.Unlock()
	c.ended = true
	c.tellFeedsLocked()
}

// mayBelongTo reports whether the copy may be that of a slot's consumer.
func (c *TableCopy) mayBelongTo(s *slot) bool {
	return fed(s.Slot) && s.host == c.host && s.Logical.Database == c.database
}

func (c *TableCopy) tellFeedsLocked() {
	for _, s := range c.registry.slots {
		if c.mayBelongTo(s) {
			c.registry.tellFeedsLocked(s)
		}
	}
}

// pendingSnapshotsLocked returns the snapshots of the copies that may announce a change of a slot's publications:
// a subscription's old worker can start the copy of an added table before it reconnects.
func (r *Registry) pendingSnapshotsLocked(s *slot, within time.Duration) (snapshots []protocol.LSN) {
	for _, c := range slices.Backward(r.copies) {
		if time.Since(c.Began) > within {
			break
		}
		if !c.mayBelongTo(s) || c.publications == nil && c.ended {
			continue
		}
		if !slices.Equal(c.publications, r.Feeds.Get(s.Logical.Feed).Key().Publications) {
			snapshots = append(snapshots, c.Snapshot)
		}
	}
	return snapshots
}

// snapshotsFor is pendingSnapshotsLocked for a slot that changes its key now.
func (r *Registry) snapshotsFor(name protocol.SlotName) []protocol.LSN {
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.slots[name]; s != nil {
		return r.pendingSnapshotsLocked(s, copyPatience)
	}
	return nil
}

// creditCopiesLocked notes the finished copies in the slots that have the same host, database and publications as one slot.
func (r *Registry) creditCopiesLocked(like *slot) {
	key := r.Feeds.Get(like.Logical.Feed).Key()
	var copies []feedback.TableCopy
	for _, c := range r.copies {
		if c.mayBelongTo(like) && slices.Equal(c.publications, key.Publications) {
			copies = append(copies, c.TableCopy)
		}
	}
	var (
		peers   []*slot
		copiers []feedback.Copier
	)
	for _, s := range r.slots {
		if fed(s.Slot) && s.host != "" && s.host == like.host && samePublications(r.Feeds.Get(s.Logical.Feed).Key(), key) {
			s.copier.Lacks = slices.ContainsFunc(s.Logical.From(s.Flushed).Legs, func(leg feedback.Leg) bool {
				return len(s.Logical.Copied.Lacking(leg.Fit, leg.Until)) > 0
			})
			peers, copiers = append(peers, s), append(copiers, s.copier)
		}
	}
	for i, credit := range feedback.CreditCopies(copiers, copies) {
		s := peers[i]
		s.copier.Subscription = credit.Subscription
		for _, c := range r.copies {
			c.Credited = c.Credited || c.Subscription == credit.Subscription
		}
		// A later change of key judges the legs anew, and may miss a table that is not missed now.
		if len(s.Logical.Legs) == 0 || len(credit.Copied) == 0 {
			continue
		}
		r.rerouteLocked(s, func(next *spool.Subscription) {
			all := feedback.Copied{}
			maps.Copy(all, next.Copied)
			for table, snapshot := range credit.Copied {
				all[table] = max(all[table], snapshot)
			}
			next.Copied = all
		})
	}
}
