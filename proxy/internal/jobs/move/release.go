package move

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// Release puts a slot back on the upstream. That is over once its consumer has passed the namesake's position.
// Until then the slot is in the phase SlotReleasing, and the relay carries on by itself. It may be called again.
func (m *Mover) Release(ctx context.Context, name protocol.SlotName) error {
	unlock, err := m.Slots.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	switch info := m.Slots.Describe(name); info.Phase {
	case feedback.SlotAbsent, feedback.SlotDropping:
		return slots.Missing(name)
	case feedback.SlotUpstream:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is on the upstream already", name)
	case feedback.SlotReleasing:
		return nil
	case feedback.SlotReleased, feedback.SlotForwarded: // Whoever asks again is told whether the mirror has that.
		return m.Slots.Update(ctx, commit.Mirrored, slots.NoChange)
	default:
		return m.beginRelease(ctx, info)
	}
}

// beginRelease records the intent, and carries the release as far as it goes now.
// An original that is still there serves as the namesake.
func (m *Mover) beginRelease(ctx context.Context, info slots.Info) error {
	if err := checkRelease(info); err != nil {
		return err
	}
	kind := m.namesakesOf(info.Slot)
	conn, err := kind.dial(ctx, info.Slot)
	if err != nil {
		return err
	}
	seen, err := kind.look(ctx, conn.Conn, info.Name)
	if conn.Relay() && info.Logical != nil && info.Logical.TwoPhaseAt != 0 {
		err = protocol.Errorf(protocol.FeatureNotSupported, "cannot release a two-phase slot to another relay").
			WithDetail("That relay could not tell which prepared transactions the consumer has.")
	}
	if err == nil {
		err = m.recordRelease(ctx, info, seen)
	}
	if err != nil {
		conn.Close()
		return err
	}
	err = m.advance(ctx, info.Name, conn)
	if !refused(err) {
		return nil // The slot's note has any other failure, and the relay tries again.
	}
	return errors.Join(err, m.step(ctx, info.Name, feedback.SlotAbandon, feedback.Namesake{}))
}

func checkRelease(info slots.Info) error {
	switch {
	case info.Temporary:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot release the temporary replication slot %q", info.Name)
	case info.Invalidated:
		return slots.Invalidated(info.Name)
	case info.Unproven() || info.AwaitsFeed():
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot release the recovered replication slot %q until its consumer has gone on", info.Name)
	case info.Logical != nil:
		return checkLogicalRelease(info)
	}
	return nil
}

func (m *Mover) recordRelease(ctx context.Context, info slots.Info, seen feedback.Sighting) error {
	switch {
	// Only a stream shows that the server has the same WAL, and not just the same history.
	case info.Logical == nil && m.Cluster.Status().State == feedback.StreamConnecting:
		return protocol.Errorf(protocol.CannotConnectNow,
			"cannot release a slot until the relay streams from the upstream again")
	case info.Move().BlocksRelease(seen):
		return protocol.Errorf(protocol.DuplicateObject, "the upstream already has another replication slot %q", info.Name).
			WithHint("Drop it there if nothing uses it.")
	}
	return m.step(ctx, info.Name, feedback.SlotRelease, feedback.Namesake{})
}

// step durably takes a slot to its next phase, with that namesake.
func (m *Mover) step(
	ctx context.Context, name protocol.SlotName, event feedback.SlotEvent, namesake feedback.Namesake,
) error {
	wait := commit.Local
	if event == feedback.SlotRelease { // A promoted mirror must know that a namesake may have been created.
		wait = commit.Mirrored
	}
	return m.Slots.Update(ctx, wait, func(tx *slots.Tx) error {
		d := tx.Slot(name)
		d.Namesake = namesake
		return d.Step(event)
	})
}
