package move

import (
	"cmp"
	"context"
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/spool/catalog"
)

// adoptionStep is the most WAL that an adoption fetches between two looks at the spool's room.
const adoptionStep = 64 << 20

func (m *Mover) adoptPhysical(
	ctx context.Context, by audit.Actor, original feedback.ServerSlot, horizon protocol.Horizon,
) error {
	name := original.Name
	switch state := m.Cluster.Status().State; {
	case !m.Physical:
		return slots.ErrNotPhysical
	// Only a stream shows that the server has the same WAL, and not just the same history.
	case state != feedback.StreamRunning:
		return cannotAdopt(name, "the relay is "+string(state)).WithHint("See walrelay status.")
	}
	if from := cmp.Or(m.Slots.Record(name).Flushed, original.Position); from != 0 {
		defer m.Claims.ReserveWAL(from)()
		if err := m.reachBack(ctx, name, from); err != nil {
			return err
		}
	}
	return m.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) (err error) {
		d := tx.Slot(name)
		if d.Phase != feedback.SlotTakingOver {
			taken := catalog.Slot{Name: name, Flushed: original.Position}
			taken.Namesake.Position = original.Position
			if d, err = tx.Add(taken, feedback.SlotTakeOver); err != nil {
				return err
			}
		}
		if d.Flushed != 0 && d.Flushed < tx.Start(0) {
			return cannotAdopt(name, "the spool was trimmed meanwhile").WithHint("Try again.")
		}
		// What the consumer has told the relay is newer than what it left on the original.
		d.Horizon = protocol.Horizon{
			Xmin: cmp.Or(d.Horizon.Xmin, horizon.Xmin), CatalogXmin: cmp.Or(d.Horizon.CatalogXmin, horizon.CatalogXmin),
		}
		d.Namesake.Adopted = true
		tx.Audit(by.Entry(name, audit.Adopt, "adopted the slot at %s", d.Flushed))
		return nil
	})
}

// reachBack fetches the WAL that a slot needs from before the spool's start. The newest comes first, so the log is
// whole after every step. What a failure leaves is trimmed as usual.
func (m *Mover) reachBack(ctx context.Context, name protocol.SlotName, from protocol.LSN) error {
	for view := m.WAL.View(); from < view.Start(); view = m.WAL.View() {
		room := m.roomFor(name)
		span := feedback.StepBack(view.Start(), from, view.SegmentSize(), min(room/8, adoptionStep))
		if err := m.prepend(ctx, span); err != nil {
			return fmt.Errorf("fetch the WAL of replication slot %q: %w", name, err)
		}
		if size := m.WAL.SizeOf(feedback.Span{From: span.From, To: protocol.MaxLSN}); size > room {
			return cannotAdopt(name, "its WAL does not fit into the spool").
				WithDetail("There is room for %s. The WAL from %s on takes %s, and the slot is at %s.",
					units.FormatSize(room), span.From, units.FormatSize(size), from).
				WithHint("Raise spool.max_size or the slot's own max_size, or drop the slot on the upstream.")
		}
	}
	return nil
}

// roomFor returns how much WAL the spool can keep for a slot without parking or evicting it.
func (m *Mover) roomFor(name protocol.SlotName) uint64 {
	record := m.Slots.Record(name)
	record.Name = name
	return min(m.WALRoom(), cmp.Or(m.Slots.QuotaOf(record).MaxSize, m.WALRoom()))
}

func (m *Mover) prepend(ctx context.Context, span feedback.Span) error {
	conn, err := m.Control.Physical(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	return m.WAL.Prepend(span, conn.Fetcher(m.WAL.View(), span.To))
}
