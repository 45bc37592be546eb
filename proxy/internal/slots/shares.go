package slots

import (
	"context"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Shares is the view of the table that moves slots between the shares of feeds.
type Shares struct{ table *Table }

// NewShares returns that view of a table.
func NewShares(t *Table) Shares { return Shares{table: t} }

// Edited is the table's.
func (v Shares) Edited() <-chan struct{} { return v.table.Edited() }

// AwaitMirror fails if a handover would, for want of the mirror.
func (v Shares) AwaitMirror(ctx context.Context) error {
	return v.table.Update(ctx, commit.Confirmed, NoChange)
}

// ShareUse says who needs more of a share than it has so far.
type ShareUse struct {
	// Slots are by name. Dropped says that a dropped slot would, if it were restored.
	Slots   []protocol.SlotName
	Dropped bool
	// Moving and Limited are those of a feedback.Candidate.
	Moving, Limited bool
}

// goesOnFrom reports whether a slot needs a share past a position.
func goesOnFrom(s catalog.Slot, share feedback.ShareRef, end protocol.LSN) bool {
	return s.Fed() && s.Logical.LastLegOn(share) > end
}

// Use says who needs more of a share than it has so far.
func (v Shares) Use(share *feeds.Share) (use ShareUse) {
	t, ref := v.table, share.Ref()
	_, end := share.Range()
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, e := range t.slots {
		if goesOnFrom(e.Slot, ref, end) {
			quota := t.QuotaOf(e.Slot)
			use.Slots, use.Limited = append(use.Slots, name), use.Limited || quota.Evicts() || quota.MaxSize != 0
			use.Moving = use.Moving || e.Phase != feedback.SlotOwned || len(e.Logical.Spares) > 0 || e.Logical.Fork.Unchecked()
		}
	}
	for _, s := range t.dropped {
		use.Dropped = use.Dropped || goesOnFrom(s.Slot, ref, end)
	}
	slices.Sort(use.Slots)
	return use
}

// Refers reports whether any route has a share.
func (v Shares) Refers(share *feeds.Share) bool {
	t, ref := v.table, share.Ref()
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, e := range t.slots {
		if goesOnFrom(e.Slot, ref, 0) || goesOnFrom(e.stored, ref, 0) {
			return true
		}
	}
	return slices.ContainsFunc(t.droppedLocked(), func(s catalog.DroppedSlot) bool { return goesOnFrom(s.Slot, ref, 0) })
}

// HandOver has all slots and dropped slots go on from another share with the same key, at a position that both have.
// The caller has the old share's feed locked, and the other's pinned.
func (v Shares) HandOver(ctx context.Context, old, next *feeds.Share, at protocol.LSN) error {
	t := v.table
	// Even an empty log is kept. It shows that the key had nothing there, to a rewind and after a fork.
	handover := catalog.Handover{
		Share: old.Ref().Share, To: next.Ref(), KeepUntil: t.options.Now().Add(t.config.Load().Reach()),
	}
	if err := old.NoteHandover(handover); err != nil {
		return err
	}
	if keep := old.Record().KeepUntil; keep.After(next.Record().KeepUntil) {
		if err := next.KeepUntil(keep); err != nil {
			return err
		}
	}
	err := t.Update(ctx, commit.Confirmed, func(tx *Tx) error {
		at := max(at, tx.StartOf(next.Ref())) // A trim may have begun since.
		if _, end := old.Range(); at > end {
			return protocol.Errorf(protocol.CannotConnectNow, "the feed %q starts past the end of %q", next.Slot, old.Slot)
		}
		for _, d := range tx.Where(func(s catalog.Slot) bool { return goesOnFrom(s, old.Ref(), at) }) {
			d.Reroute(func(s *catalog.Subscription) { s.HandOn(d.entry.oldestLocked(), old.Ref(), next.Ref(), at) })
		}
		for _, s := range tx.Dropped() {
			if goesOnFrom(s.Slot, old.Ref(), at) {
				s.Logical = new(*s.Logical)
				s.Logical.HandOn(s.Flushed, old.Ref(), next.Ref(), at)
				tx.PutDropped(s)
			}
		}
		return nil
	})
	if err != nil || len(old.OpenShares()) > 1 || !old.Entry().Open() {
		return err
	}
	return old.KeepUntil(time.Time{})
}

// Abandon makes sure that no slot goes on from a share that has ended, not after a mirror's promotion either. It gives
// up the dropped slots that would.
func (v Shares) Abandon(ctx context.Context, share *feeds.Share) error {
	entry := share.Entry()
	return v.table.Update(ctx, commit.Confirmed, func(tx *Tx) error {
		if left := tx.Where(func(s catalog.Slot) bool { return goesOnFrom(s, share.Ref(), entry.Until) }); len(left) > 0 {
			return protocol.Errorf(protocol.CannotConnectNow, "replication slot %q has just come", left[0].Name)
		}
		for _, s := range tx.Dropped() {
			if goesOnFrom(s.Slot, share.Ref(), entry.Until) {
				tx.ForgetDropped(s)
				tx.Audit(audit.Relay.Entry(s.Name, audit.GiveUp,
					"gave up the slot that was dropped at %s, because its share of the feed %s has ended",
					max(s.Flushed, s.Replayed), share.Slot))
			}
		}
		return nil
	})
}
