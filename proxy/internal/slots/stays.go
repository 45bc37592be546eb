package slots

import (
	"strings"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
)

// maxStayDetail is how many bytes of an error's text are kept with a slot's reason to stay.
const maxStayDetail = 500

// StaysError is an ErrNotHere that says why the slot stays on the upstream.
type StaysError struct{ feedback.Stay }

func (e StaysError) Error() string { return "the slot stays on the upstream: " + string(e.Reason) }
func (e StaysError) Unwrap() error { return ErrNotHere }

// Stays returns the error for a slot that stays on the upstream. cause may be nil.
func Stays(reason feedback.StayReason, cause error) StaysError {
	stay := feedback.Stay{Reason: reason}
	if cause != nil {
		text := cause.Error()
		stay.Detail = strings.ToValidUTF8(text[:min(len(text), maxStayDetail)], "\uFFFD")
	}
	return StaysError{stay}
}

// Tunnel returns the client whose stream is being forwarded to the upstream's slot of that name, or nil.
func (m Moves) Tunnel(name protocol.SlotName) *Client {
	m.table.mu.Lock()
	defer m.table.mu.Unlock()
	for l := range m.table.leases {
		if l.tunnelled == name {
			return l.client
		}
	}
	return nil
}

// OnUpstream returns the records of the slots that hold WAL on the upstream: those that stay there, and those whose
// originals are still there. A tunnelled stream whose slot has no such record gets one that has only the name.
func (m Moves) OnUpstream() map[protocol.SlotName]catalog.Slot {
	m.table.mu.Lock()
	defer m.table.mu.Unlock()
	records := map[protocol.SlotName]catalog.Slot{}
	for l := range m.table.leases {
		if l.tunnelled != "" {
			records[l.tunnelled] = catalog.Slot{Name: l.tunnelled}
		}
	}
	for name, e := range m.table.slots {
		if e.Phase == feedback.SlotUpstream || e.Phase == feedback.SlotTakingOver {
			records[name] = e.Slot
		}
	}
	return records
}

// NoteTunnelled records that a stream from the upstream's slot has begun, so that the slot stays listed afterwards.
// database is empty for a physical slot. The tombstone of a release stays as it is.
func (m Moves) NoteTunnelled(name protocol.SlotName, database string, stay catalog.Stay) error {
	return m.table.update(func(tx *Tx) error {
		d := tx.Slot(name)
		sameSlot := d.Phase == feedback.SlotUpstream && databaseOf(d.Slot) == database
		if !sameSlot && (d.Phase == feedback.SlotAbsent || d.Phase == feedback.SlotUpstream) {
			record := catalog.Slot{Name: name}
			if database != "" {
				record.Logical = &catalog.Subscription{Database: database, Gate: catalog.NewGateID()}
			}
			_, _ = tx.Add(record, feedback.SlotCreateUpstream) // At the limit it is listed only while it streams.
		}
		if d.Phase == feedback.SlotUpstream {
			d.Namesake = feedback.Namesake{}
			setStay(d, stay)
		}
		return nil
	})
}

func databaseOf(record catalog.Slot) string {
	if record.Logical == nil {
		return ""
	}
	return record.Logical.Database
}

// setStay gives a tombstone its reason, and logs a new one.
func setStay(d *Draft, stay catalog.Stay) {
	if d.Stay == nil || d.Stay.Reason != stay.Reason {
		d.tx.Log(zap.InfoLevel, "a slot stays on the upstream", Field(d.Name),
			zap.String("reason", string(stay.Reason)), zap.String("cause", stay.Cause()))
	}
	if d.Stay == nil || !d.Stay.Equal(stay) {
		d.Stay = &stay
	}
}

// editTombstone changes the tombstone of a slot that stays on the upstream, unless it is no longer the record seen.
func (m Moves) editTombstone(seen catalog.Slot, edit func(*Draft) error) error {
	return m.table.update(func(tx *Tx) error {
		if d := tx.Slot(seen.Name); d.Phase == feedback.SlotUpstream && d.Slot == seen {
			return edit(d)
		}
		return nil
	})
}

// ChangeStay gives the tombstone seen another reason.
func (m Moves) ChangeStay(seen catalog.Slot, stay catalog.Stay) error {
	return m.editTombstone(seen, func(d *Draft) error {
		setStay(d, stay)
		return nil
	})
}

// NoteLeft records in the tombstone seen where the upstream's slot stood when its tunnelled stream had ended.
func (m Moves) NoteLeft(seen catalog.Slot, position protocol.LSN) error {
	return m.editTombstone(seen, func(d *Draft) error {
		d.Namesake.Position = position
		return nil
	})
}

// NoteTwoPhase records in the tombstone seen since when the upstream's slot is two-phase.
func (m Moves) NoteTwoPhase(seen catalog.Slot, since protocol.LSN) error {
	return m.editTombstone(seen, func(d *Draft) error {
		d.Reroute(func(next *catalog.Subscription) { next.TwoPhaseAt = since })
		return nil
	})
}

// NoteGone removes the tombstone seen, whose slot the upstream no longer has.
func (m Moves) NoteGone(seen catalog.Slot) error {
	return m.editTombstone(seen, func(d *Draft) error { return d.Step(feedback.SlotNamesakeGone) })
}
