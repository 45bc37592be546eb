package move

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Follow lets a stand-in move a physical slot's namesake, for which the upstream's logical streams wait.
// It creates the namesake if need be. The slot is then in the phase SlotTakingOver, which ends as usual
// once synchronized_standby_slots no longer names it. conn is the stand-in's own connection.
func (m *Mover) Follow(ctx context.Context, conn *upstream.Conn, name protocol.SlotName) error {
	unlock, err := m.Slots.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	seen, err := physicalNamesakes{}.look(ctx, conn, name)
	if err != nil {
		return err
	}
	move := m.Moves.Of(name)
	if !move.MayFollow(seen) {
		return protocol.Errorf(protocol.DuplicateObject, "something else uses the upstream's slot %q", name).
			WithHint("Drop that slot on the upstream, and the relay makes a new one.")
	}
	if move.Phase == feedback.SlotOwned || !move.Namesake.Followed {
		err := m.Slots.Update(ctx, commit.Mirrored, func(tx *slots.Tx) error { return follow(tx.Slot(name)) })
		if err != nil {
			return err
		}
	}
	if seen.Usable {
		return nil
	}
	// The upstream may have invalidated the namesake while the consumer was away, and the spool still has its WAL.
	if err := conn.DropSlot(name); err != nil {
		return err
	}
	// A slot that reserved WAL would begin at the last checkpoint, which the consumer may not have.
	return conn.CreateEmptySlot(name)
}

func follow(d *slots.Draft) error {
	if d.Phase != feedback.SlotTakingOver {
		if err := d.Step(feedback.SlotFollow); err != nil {
			return err
		}
	}
	d.Namesake.Followed = true
	return nil
}
