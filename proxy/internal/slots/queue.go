package slots

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Queue is a logical slot's gate, and the way to its items. It does not follow the name to a later slot.
type Queue struct {
	*gates.Gate
	table *Table
	id    catalog.GateID
	// aside is set in place of a slot, for a feed that was set aside.
	aside *feeds.Feed
}

func queueOf(t *Table, s catalog.Slot) *Queue {
	return &Queue{Gate: t.gateOf(s), table: t, id: s.Logical.Gate}
}

// Queue returns a slot's queue for an operator. A slot that has not streamed yet has a gate, but no items.
func (t *Table) Queue(name protocol.SlotName) (*Queue, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, feed := range t.options.Feeds.List() {
		if feed.Slot == name && feed.Record().Phase == feedback.FeedSetAside {
			return &Queue{Gate: gates.Blank(name), table: t, aside: feed}, nil
		}
	}
	tunnelled := false
	for l := range t.leases {
		tunnelled = tunnelled || l.tunnelled == name && l.logical
	}
	switch s := t.slots[name]; {
	case tunnelled:
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is tunnelled, so it has no queue in the relay", name)
	case s == nil || s.Phase == feedback.SlotDropping:
		return nil, NotInRelay(name).
			WithHint("A slot of the upstream's comes here when its consumer first streams through the relay. " +
				"To delay it from then on, write a [[slot]] rule.")
	case s.Logical == nil:
		return nil, protocol.Errorf(protocol.FeatureNotSupported,
			"replication slot %q is physical, and only a logical slot has a queue", name).
			WithHint("On a standby, use recovery_min_apply_delay or pg_wal_replay_pause.")
	case s.Phase == feedback.SlotReleased, s.Phase == feedback.SlotForwarded:
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is released to the upstream", name)
	case s.Invalidated:
		return nil, lost(s.Slot)
	default:
		return queueOf(t, s.Slot), nil
	}
}

// SetAside reports whether the queue is that of a feed which was set aside. Such a queue can only be read.
func (q *Queue) SetAside() bool { return q.aside != nil }

func (q *Queue) slotLocked() (*entry, error) {
	switch s := q.table.slots[q.Slot]; {
	case s == nil || s.Logical == nil || s.Logical.Gate != q.id:
		return nil, NotInRelay(q.Slot)
	case s.Invalidated:
		return nil, Invalidated(q.Slot)
	case !s.Fed():
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is on the upstream, so it has no queue yet", q.Slot).
			WithHint("It gets one when its consumer streams through the relay. " +
				"Run walrelay slot pause first, so that nothing is sent.")
	default:
		return s, nil
	}
}

// Span is where a queue stands. The spool has its items in [Start, End).
type Span struct {
	Start, End protocol.LSN
	// Reported is the furthest position that its consumer has flushed or applied.
	Reported protocol.LSN
	// Parked says that the queue goes on on the upstream, where it cannot be read.
	Parked bool
}

// Span returns where the queue stands. It fails if the slot has no items.
func (q *Queue) Span() (Span, error) {
	if q.SetAside() {
		start, end := q.aside.Range()
		return Span{Start: start, End: end}, nil
	}
	t := q.table
	t.mu.Lock()
	defer t.mu.Unlock()
	s, err := q.slotLocked()
	if err != nil {
		return Span{}, err
	}
	span := Span{Reported: max(s.Flushed, s.Replayed), Parked: t.options.Feeds.Get(s.Logical.Feed).Record().Parked}
	span.Start, span.End = rangeOf(t.options.Feeds, t.options.Feeds.Past(s.Logical.Route))
	return span, nil
}

// rangeOf returns the positions that a route has items for.
func rangeOf(set *feeds.Set, route feedback.Route) (start, end protocol.LSN) {
	_, end = set.Share(route.Last()).Range()
	for pos := protocol.LSN(0); pos != protocol.MaxLSN; {
		leg := route.At(pos)
		if share := set.Share(leg.Ref()); share == nil { // No slot keeps a feed that it can only be rewound into.
			start = leg.Until
		} else if first, _ := share.Range(); first > pos {
			start = min(first, leg.Until)
		}
		pos = leg.Until
	}
	return start, end
}

// Locate returns what the slot's consumer would read at pos. It is a queue.Locator.
func (q *Queue) Locate(pos protocol.LSN) (*queue.Source, error) {
	if q.SetAside() {
		return wholeFeed(q.aside)(pos)
	}
	t := q.table
	t.mu.Lock()
	defer t.mu.Unlock()
	s, err := q.slotLocked()
	if err != nil {
		return nil, err
	}
	set := t.options.Feeds
	return sourceOn(set, s.Slot, set.Past(s.Logical.Route).At(pos), keyOf(t, s.Slot))
}

// Edit is the gate's Edit. It also has the slot's feeds look again whether the slot is behind on purpose.
func (q *Queue) Edit(ctx context.Context, actor audit.Actor, edit func(*gates.Draft) error) error {
	defer func() { q.table.tellFeeds(q.table.Record(q.Slot)) }()
	return q.Gate.Edit(ctx, actor, edit)
}

// Share returns the one that the slot's route ends in, or nil if it has none.
func (q *Queue) Share() *feeds.Share {
	if record := q.table.Record(q.Slot); record.Fed() {
		return q.table.options.Feeds.Share(record.Logical.Last())
	}
	return nil
}

// wholeFeed locates a feed's items, for no slot.
func wholeFeed(feed *feeds.Feed) queue.Locator {
	return func(protocol.LSN) (*queue.Source, error) {
		if log := feed.Log(); log != nil {
			return queue.NewRawSource(feed.Record(), log), nil
		}
		return nil, errFeedEnded
	}
}

var errFeedEnded = errors.New("the feed ended while it was being read")

// Along locates the items of a route whose shares have one key, for no slot. It also returns their range.
func Along(set *feeds.Set, route feedback.Route) (_ queue.Locator, start, end protocol.LSN) {
	start, end = rangeOf(set, route)
	return func(pos protocol.LSN) (*queue.Source, error) {
		leg := route.At(pos)
		if share := set.Share(leg.Ref()); share != nil && share.Log() != nil {
			return share.Source(leg, share.Key(), nil), nil
		}
		return nil, errFeedEnded
	}, start, end
}
