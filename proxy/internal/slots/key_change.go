package slots

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/feeds"
	"github.com/walrelay/walrelay/spool"
)

// catchUpPatience is how long a change of key waits for the old feed to reach the present.
const catchUpPatience = 10 * time.Second

// changeKey moves a slot, whose stream has not begun, to a feed with another key.
//
// If no such feed covers its position, the old feed is served up to where the new one
// starts. That is never later than now, so a table copy that the consumer starts
// afterwards misses nothing. A new feed starts as late as it can, since a publication
// cannot be decoded from before it was created.
func (r *Registry) changeKey(ctx context.Context, record spool.Slot, key spool.FeedKey) error {
	if feed := r.Feeds.Get(record.Logical.Feed); feed.Record().Salvage != nil {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q has only the salvaged changes of the publications %s",
			record.Name, feed.Key.PublicationNames())
	}
	if switched, err := r.switchToExisting(record, key, record.Flushed, protocol.Published{}); switched || err != nil {
		return err
	}
	conn, err := r.dialLogical(ctx, key)
	if err != nil {
		return err
	}
	defer conn.Close()
	old := r.Feeds.Get(record.Logical.Feed)
	identity, _, err := old.Verify(conn)
	if err != nil {
		return err
	}
	// A mistyped name has no tables, so the consumer would confirm its backlog unseen.
	if err := conn.CheckPublications(key.Publications); err != nil {
		return err
	}
	tables, err := conn.PublishedTables(key.Publications)
	if err != nil {
		return err
	}
	waiting, cancel := context.WithTimeout(ctx, catchUpPatience)
	old.Await(waiting, identity.Flushed)
	cancel()
	_, end := old.Range()
	// A feed that begins past the guard could begin past a fork.
	waiting, cancel = context.WithTimeoutCause(ctx, catchUpPatience,
		protocol.Errorf(protocol.CannotConnectNow, "the slot cannot change its publications or options until the failover guard moves on"))
	defer cancel()
	if err := r.awaitGuard(waiting, identity.Timeline, end); err != nil {
		return err
	}
	if switched, err := r.switchToExisting(record, key, end, tables); switched || err != nil {
		return err
	}

	feed, err := r.Feeds.Create(ctx, conn, key, old.Slot, end)
	if err != nil {
		return err
	}
	// The old feed has gone on meanwhile, and its upstream slot never passes it. Unless that is another slot.
	if _, end := old.Range(); feed.Record().Begin > end {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"gap in the feed: it ends at %s, and its upstream slot %q is at %s", end, old.Slot, feed.Record().Begin)
	}
	return r.switchFeed(record.Name, feed, tables)
}

// switchToExisting uses a feed that starts no later than limit, if there is one.
func (r *Registry) switchToExisting(record spool.Slot, key spool.FeedKey, limit protocol.LSN, tables protocol.Published) (bool, error) {
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	feed := r.earliestFeed(key)
	if feed == nil || feed.Cover().Start > limit || !feed.Continues(r.Feeds.Get(record.Logical.Feed)) {
		return false, nil
	}
	return true, r.switchFeed(record.Name, feed, tables)
}

func (r *Registry) switchFeed(name protocol.SlotName, feed *feeds.Feed, tables protocol.Published) error {
	start := feed.Cover().Start
	r.Log.Info("a slot's consumer asks for other changes, and moves to another feed", slotField(name), feedField(feed), zap.Stringer("lsn", start))
	return r.edit(name, func(s *slot) {
		r.rerouteLocked(s, func(next *spool.Subscription) {
			next.Route, next.Published = next.Switch(s.Flushed, feed.ID, start), tables
		})
	})
}
