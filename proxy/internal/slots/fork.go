package slots

import (
	"context"
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool"
)

// ErrForked ends a stream in good order after a promotion. Its consumer comes back, and says what it has.
var ErrForked error = protocol.Fatalf(protocol.AdminShutdown, "terminating connection because the upstream is on a new timeline")

// deadEnd returns why the consumer of a physical slot can never catch up, or nil. A slot that is being
// taken over is not lost, since its original still holds the WAL.
func (r *Registry) deadEnd(s spool.Slot) *protocol.Error {
	if s.Logical != nil || s.Flushed == 0 || s.Phase != spool.SlotOwned {
		return nil
	}
	cause := r.Receiver.Status().DeadEnd
	if cause == nil {
		return nil
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "it is lost once its consumer has drained the spool: %s", cause.Message)
}

// CutBack durably moves physical positions past a fork back to it.
func (r *Registry) CutBack(fork protocol.LSN) error {
	return r.change(func() error {
		r.Pair.CutBack(fork)
		for _, s := range r.slots {
			if s.Logical != nil {
				continue
			}
			if s.Flushed > fork && !s.Mirror {
				r.Log.Warn("a consumer has WAL past the fork, and may not be able to follow the new timeline",
					slotField(s.Name), zap.Stringer("flushed", s.Flushed), zap.Stringer("fork", fork))
				s.PastFork = fork
			}
			s.Flushed, s.Replayed = min(s.Flushed, fork), min(s.Replayed, fork)
		}
		for _, s := range r.droppedLocked() {
			if s.Logical == nil && s.Flushed > fork {
				s.Flushed, s.Replayed = fork, min(s.Replayed, fork)
				r.setDroppedLocked(s.ID(), &s)
			}
		}
		for l := range r.leases {
			if !l.logical {
				l.claim.Flushed, l.claim.Replayed = min(l.claim.Flushed, fork), min(l.claim.Replayed, fork)
			}
		}
		return nil
	})
}

// Track takes in the upstream's history, and reports whether that is another than before.
// Then a server was promoted, and the slot that it had, if one is named, claims nothing until it is used again.
func (r *Registry) Track(history protocol.History, promoted protocol.SlotName) (changed bool, err error) {
	before := r.Guard.State().History
	if slices.Equal(before, history) {
		return false, nil
	}
	if before == nil {
		return false, r.Guard.Follow(history, "")
	}
	err = r.change(func() error {
		s := r.slots[promoted]
		if s == nil || s.Logical != nil || s.Phase.Mark() {
			return nil
		}
		r.Log.Info("a slot's standby was promoted, so the slot holds nothing until it is used again", slotField(promoted))
		if s.lease != nil {
			s.lease.endLocked(ErrForked)
		}
		s.Promoted, s.PastFork = true, 0
		r.forgetClaimLocked(s)
		return nil
	})
	if err != nil {
		return false, err
	}
	return true, r.Guard.Follow(history, promoted)
}

// Serves reports whether a standby streams on a slot, or has and may come back.
func (r *Registry) Serves(name protocol.SlotName) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.slots[name]
	return s != nil && s.Logical == nil && (s.lease != nil || s.Replayed != 0)
}

// CutFeed durably moves a feed's slots back to a cut, and marks them. Their streams end first. If the cut is zero, only
// two kinds of stream do: a relay's, so that it learns of the new timeline, and one whose spare route may yet be cut.
func (r *Registry) CutFeed(ctx context.Context, id feedback.FeedID, cut feedback.Cut) error {
	for {
		var (
			idle   <-chan struct{}
			marked []*gates.Gate
		)
		err := r.change(func() error {
			for _, s := range r.slots {
				l := s.lease
				if l != nil && fed(s.Slot) && s.Logical.EndsIn(id) && (cut.At != 0 || l.client.Peer.IsRelay() || len(s.Logical.Spares) > 0) {
					l.client.Terminate(ErrForked)
					idle = s.idle.Next()
				}
			}
			if idle == nil && cut.At != 0 {
				marked = r.markLocked(id, cut)
			}
			return nil
		})
		for _, gate := range marked {
			if err == nil {
				err = gate.CutBack(cut.At)
			}
		}
		if idle == nil || err != nil {
			return err
		}
		select {
		case <-idle:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (r *Registry) markLocked(id feedback.FeedID, cut feedback.Cut) (marked []*gates.Gate) {
	mark := func(s *spool.Slot) {
		gate, next := r.gateOf(*s), *s.Logical
		delivery, _ := gate.Progress()
		next.Fork = next.Fork.With(cut, delivery.Applied(max(s.Flushed, s.Replayed)), delivery.Offered)
		if next.Fork.Diverged() && !s.Logical.Fork.Diverged() {
			r.Log.Error("a consumer has transactions that the new primary lacks, and is refused", slotField(s.Name), zap.Stringer("fork", cut.At))
			r.recordLocked(audit.Relay.Entry(s.Name, audit.Diverge, "its consumer has transactions past the fork at %s", cut.At))
		}
		next.Restored = min(next.Restored, cut.At)
		s.Logical, s.Flushed, s.Replayed, marked = &next, min(s.Flushed, cut.At), min(s.Replayed, cut.At), append(marked, gate)
	}
	for _, s := range r.slots {
		if fed(s.Slot) && s.Logical.EndsIn(id) {
			mark(&s.Slot)
		}
	}
	for _, s := range r.droppedLocked() {
		if s.Logical != nil && s.Logical.Feed == id {
			mark(&s.Slot)
			r.setDroppedLocked(s.ID(), &s)
		}
	}
	return marked
}

// betweenTimelines reports whether a cut may still mark a slot. A spare route counts, since the consumer may have transactions from its feed.
func (r *Registry) betweenTimelines(s spool.Slot) bool {
	present := r.Feeds.Get(s.Logical.Feed).Record()
	return slices.ContainsFunc(s.Logical.Routes(), func(route feedback.Route) bool {
		feed := r.Feeds.Get(route.Feed)
		return feed.Record().Cut.At != 0 || feed.Healthy() && feed.Record().History.Tip() < present.History.Tip()
	})
}

// resumeLocked applies a slot's mark to the position that its stream asks for.
func (l *Lease) resumeLocked(start protocol.LSN) (protocol.LSN, error) {
	r, s := l.registry, l.slot
	if !fed(s.Slot) {
		return 0, invalidated(s.Name)
	}
	if r.betweenTimelines(s.Slot) {
		return 0, protocol.Errorf(protocol.CannotConnectNow, "the slot's feed is moving to a new timeline")
	}
	start, fork := s.Logical.Fork.Resume(start, l.client.Peer.IsRelay())
	if fork.Cleared && s.Flushed >= fork.End {
		fork = feedback.Fork{}
	}
	if fork != s.Logical.Fork {
		r.rerouteLocked(s, func(next *spool.Subscription) { next.Fork = fork })
	}
	if fork.Refused {
		return 0, Diverged(s.Name, fork)
	}
	return start, nil
}

// Diverged is the error of a slot whose consumer has what was set aside.
func Diverged(name protocol.SlotName, fork feedback.Fork) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the consumer of replication slot %q has transactions that the new primary lacks, past the fork at %s", name, fork.At).
		WithHint("Copy its tables again under a new slot. Or undo those transactions, which walrelay feed list shows as set aside, "+
			"run walrelay slot rewind %s --to %s, and then the pg_replication_origin_advance that it prints.", name, fork.At)
}
