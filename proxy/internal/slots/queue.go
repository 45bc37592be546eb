package slots

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/spool"
)

// Queue is a logical slot's gate, and the way to its items. It does not follow the name to a later slot.
type Queue struct {
	*gates.Gate
	registry *Registry
	id       spool.GateID
	// aside is set in place of a slot, for a feed that was set aside.
	aside *feeds.Feed
}

func (r *Registry) queueOf(s spool.Slot) *Queue {
	return &Queue{Gate: r.gateOf(s), registry: r, id: s.Logical.Gate}
}

// Queue returns a slot's for an operator. One that has not streamed yet has a gate, but no items.
func (r *Registry) Queue(name protocol.SlotName) (*Queue, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, feed := range r.Feeds.List() {
		if feed.Slot == name && feed.Record().Phase == spool.FeedSetAside {
			return &Queue{Gate: gates.Blank(name), registry: r, aside: feed}, nil
		}
	}
	tunnelled := false
	for l := range r.leases {
		tunnelled = tunnelled || l.tunnelled == name && l.logical
	}
	switch s := r.slots[name]; {
	case tunnelled:
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is tunnelled, so it has no queue in the relay", name)
	case s == nil || s.Phase == spool.SlotDropping:
		return nil, NotInRelay(name).WithHint("A slot of the upstream's comes here when its consumer first streams through the relay. " +
			"To delay it from then on, write a [[slot]] rule.")
	case s.Logical == nil:
		return nil, protocol.Errorf(protocol.FeatureNotSupported, "replication slot %q is physical, and only a logical slot has a queue", name).
			WithHint("On a standby, use recovery_min_apply_delay or pg_wal_replay_pause.")
	case s.Phase == spool.SlotReleased:
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is released to the upstream", name)
	case s.Invalidated:
		return nil, invalidated(name)
	default:
		return r.queueOf(s.Slot), nil
	}
}

// SetAside reports whether the queue is a feed's that was set aside. That can only be read.
func (q *Queue) SetAside() bool { return q.aside != nil }

func (q *Queue) slotLocked() (*slot, error) {
	switch s := q.registry.slots[q.Slot]; {
	case s == nil || s.Logical == nil || s.Logical.Gate != q.id:
		return nil, NotInRelay(q.Slot)
	case s.Invalidated:
		return nil, invalidated(q.Slot)
	case !fed(s.Slot):
		return nil, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is on the upstream, so it has no queue yet", q.Slot).
			WithHint("It gets one when its consumer streams through the relay. Run walrelay slot pause first, so that nothing is sent.")
	default:
		return s, nil
	}
}

// Span is where a queue stands. The spool has its items in [Start, End).
type Span struct {
	Start, End protocol.LSN
	// Reported is the furthest position that its consumer has flushed or applied.
	Reported protocol.LSN
}

// Span fails if the slot has no items.
func (q *Queue) Span() (Span, error) {
	if q.SetAside() {
		start, end := q.aside.Range()
		return Span{Start: start, End: end}, nil
	}
	r := q.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := q.slotLocked()
	if err != nil {
		return Span{}, err
	}
	span := Span{Reported: max(s.Flushed, s.Replayed)}
	span.Start, span.End = r.rangeOf(s.Slot)
	return span, nil
}

// rangeOf returns the positions that a fed slot's route has items for.
func (r *Registry) rangeOf(s spool.Slot) (start, end protocol.LSN) {
	_, end = r.Feeds.Get(s.Logical.Feed).Range()
	for pos := protocol.LSN(0); pos != protocol.MaxLSN; {
		leg := s.Logical.At(pos)
		if first, _ := r.Feeds.Get(leg.Feed).Range(); first > pos {
			start = min(first, leg.Until)
		}
		pos = leg.Until
	}
	return start, end
}

// Locate is a queue.Locator.
func (q *Queue) Locate(pos protocol.LSN) (*queue.Source, error) {
	if q.SetAside() {
		return wholeFeed(q.aside)(pos)
	}
	r := q.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	s, err := q.slotLocked()
	if err != nil {
		return nil, err
	}
	return r.sourceLocked(s, pos, r.Feeds.Get(s.Logical.Feed).Key()), nil
}

// TellFeeds has the slot's feeds look again whether it is behind on purpose.
func (q *Queue) TellFeeds() {
	r := q.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	if s, err := q.slotLocked(); err == nil {
		r.tellFeedsLocked(s)
	}
}

// AwaitPresent waits a moment for the slot's feed to have all that has committed, and
// reports whether a transaction had not ended by then. Without the upstream it does neither.
func (q *Queue) AwaitPresent(ctx context.Context, xid protocol.XID) (running bool) {
	r := q.registry
	record, _ := r.record(q.Slot)
	if !fed(record) {
		return false
	}
	feed := r.Feeds.Get(record.Logical.Feed)
	if feed == nil {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, lookTimeout)
	defer cancel()
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: feed.Key().Database})
	if err != nil {
		return false
	}
	defer conn.Close()
	running, _ = conn.Running(xid)
	if identity, err := conn.Identify(); err == nil && !running {
		feed.Await(ctx, identity.Flushed)
	}
	return running
}

// wholeFeed locates a feed's items, for no slot.
func wholeFeed(feed *feeds.Feed) queue.Locator {
	return func(protocol.LSN) (*queue.Source, error) {
		if log := feed.Log(); log != nil {
			return queue.NewSource(feed.Record(), log, feedback.Leg{Until: protocol.MaxLSN}, feed.Key(), nil), nil
		}
		return nil, errors.New("the feed ended while it was being read")
	}
}
