package slots

import (
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

func claimOf(s *spool.Slot) feedback.Claim {
	return feedback.Claim{Slot: s.Name, Holder: string(s.Name), Flushed: s.Flushed, Replayed: s.Replayed, Horizon: s.Horizon}
}

// Summary returns the oldest claims of all physical slots, and of streams without one.
func (r *Registry) Summary() (summary feedback.Summary) {
	ackSlots := r.Config.Upstream.AckSlots
	r.mu.Lock()
	for _, s := range r.slots {
		if s.Logical == nil {
			summary.Add(claimOf(&s.Slot), ackSlots)
		}
	}
	for l := range r.leases {
		if l.slot == nil {
			summary.Add(l.claim, ackSlots)
		}
	}
	r.mu.Unlock()
	return summary.HoldAt(r.Pair.HoldWAL())
}

// Changed has a value whenever Summary may have changed since it was last received from.
func (r *Registry) Changed() <-chan struct{} { return r.changed }

// Needed returns the oldest WAL that a consumer needs now.
func (r *Registry) Needed() feedback.Oldest[protocol.LSN] {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.neededLocked(false)
}

// neededLocked can also count what consumers would need again after a crash.
func (r *Registry) neededLocked(afterCrash bool) (oldest feedback.Oldest[protocol.LSN]) {
	for _, s := range r.slots {
		if s.Logical != nil {
			continue
		}
		oldest.Lower(s.Flushed, string(s.Name))
		if afterCrash {
			oldest.Lower(s.stored.Flushed, string(s.Name))
		}
	}
	for l := range r.leases {
		oldest.Lower(l.needsLocked(), l.claim.Holder)
	}
	return oldest
}

// WhileTrimming calls trim with the oldest WAL that must stay, and the oldest that would
// restore a dropped slot. Either may be zero. No stream starts until it returns.
func (r *Registry) WhileTrimming(trim func(needed, restorable protocol.LSN) error) error {
	r.trimMu.Lock()
	defer r.trimMu.Unlock()
	r.mu.Lock()
	needed, restorable := r.neededLocked(true).Value, r.droppedNeedLocked(0)
	r.mu.Unlock()
	return trim(needed, restorable)
}

// Evict invalidates the slots, and ends the streams, that need WAL before pos.
func (r *Registry) Evict(pos protocol.LSN) error {
	return r.change(func() error {
		behind := func(s *slot) bool { return s != nil && s.Logical == nil && s.Flushed != 0 && s.Flushed < pos }
		for l := range r.leases {
			if needs := l.needsLocked(); needs != 0 && needs < pos || behind(l.slot) {
				l.evictLocked()
			}
		}
		for _, s := range r.slots {
			switch {
			case !behind(s):
			case s.Phase == spool.SlotTakingOver:
				s.Flushed = 0 // Its original still holds the WAL.
			default:
				r.invalidateLocked(s)
			}
		}
		return nil
	})
}

func (r *Registry) invalidateLocked(s *slot) {
	r.Log.Warn("invalidating the slot that is furthest behind, to keep the spool within its size limit",
		slotField(s.Name), zap.Stringer("flushed", s.Flushed))
	s.Invalidated = true
	r.forgetClaimLocked(s)
}

func (r *Registry) forgetClaimLocked(s *slot) {
	s.Flushed, s.Replayed, s.Horizon = 0, 0, protocol.Horizon{}
	r.tellFeedsLocked(s)
}
