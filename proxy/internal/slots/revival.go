package slots

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Revivals is the view of the table for a resync that gives a subscription a new slot.
type Revivals struct{ table *Table }

// NewRevivals returns that view of a table.
func NewRevivals(t *Table) Revivals { return Revivals{table: t} }

// Begin durably invalidates a slot, and makes one that is missing. Its subscriber's tables are about to move to another
// position, so no stream may go on from the old one, not after a crash either. The upstream must have no namesake.
func (v Revivals) Begin(ctx context.Context, name protocol.SlotName, database string, entry catalog.AuditEntry) error {
	return v.table.Update(ctx, commit.Secured, func(tx *Tx) (err error) {
		d := tx.Slot(name)
		if user := d.entry.user(nil); user != nil {
			return active(name, user)
		}
		record := catalog.Slot{Name: name, Quota: d.Quota, Invalidated: true, Resyncing: true, Subscription: d.Subscription}
		record.Logical = &catalog.Subscription{Database: database, Gate: catalog.NewGateID()}
		if d.Logical != nil {
			record.Logical.Gate = d.Logical.Gate
		}
		if d.Phase == feedback.SlotTakingOver {
			err = d.Step(feedback.SlotNamesakeGone)
		}
		if err == nil && d.Phase == feedback.SlotOwned {
			err = d.Step(feedback.SlotDrop)
		}
		if err != nil {
			return err
		}
		tx.Audit(entry)
		d.forgetCopier()
		d.forgetClaims()
		_, err = tx.Add(record, feedback.SlotCreate)
		return err
	})
}

// Expect records that the upstream is about to get the new slot, so that a drop takes that along if Renew never comes.
func (v Revivals) Expect(ctx context.Context, name protocol.SlotName, begin protocol.LSN) error {
	return v.table.Update(ctx, commit.Mirrored, func(tx *Tx) error {
		d := tx.Slot(name)
		if !d.Resyncing { // It was dropped meanwhile.
			return Missing(name)
		}
		d.Namesake = feedback.Namesake{Position: begin}
		return nil
	})
}

// Renew puts the tombstone of the upstream's new slot in the place of one that Begin has invalidated. It keeps its
// delay and its quota, and is taken over at its first stream. twoPhaseAt is zero unless the new slot is two-phase.
func (v Revivals) Renew(ctx context.Context, name protocol.SlotName, begin, twoPhaseAt protocol.LSN) error {
	info := v.table.Describe(name)
	if !info.Resyncing {
		return Missing(name)
	}
	if err := info.Queue.Shapes.CutBack(0); err != nil { // Another primary's tables have other numbers.
		return err
	}
	err := info.Queue.EditLocally(audit.Relay, func(d *gates.Draft) error {
		d.ForgetSkips(protocol.MaxLSN)
		d.Gate, d.Delivery = feedback.Gate{OwnDelay: d.OwnDelay, Delay: d.Delay, Revived: begin}, feedback.Delivery{}
		return nil
	})
	if err != nil {
		return err
	}
	return v.table.Update(ctx, commit.Mirrored, func(tx *Tx) error {
		d := tx.Slot(name)
		if !d.Resyncing { // It was dropped meanwhile.
			return Missing(name)
		}
		record := d.Slot
		logical := *record.Logical
		logical.TwoPhaseAt = twoPhaseAt
		record.Invalidated, record.Logical, record.Namesake = false, &logical, feedback.Namesake{}
		if err := d.Step(feedback.SlotDrop); err != nil {
			return err
		}
		_, err := tx.Add(record, feedback.SlotCreateUpstream)
		return err
	})
}

// End notes that the subscription runs again.
func (v Revivals) End(ctx context.Context, name protocol.SlotName, entry catalog.AuditEntry) error {
	return v.table.Update(ctx, commit.Mirrored, func(tx *Tx) error {
		for _, d := range tx.Where(func(s catalog.Slot) bool { return s.Name == name && s.Resyncing }) {
			d.Resyncing = false
		}
		tx.Audit(entry)
		return nil
	})
}

// Note stores an entry of the audit log.
func (v Revivals) Note(entry catalog.AuditEntry) error {
	return v.table.update(func(tx *Tx) error {
		tx.Audit(entry)
		return nil
	})
}
