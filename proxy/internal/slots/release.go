package slots

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest/physical"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// Release puts a slot back on the upstream. That is over once its consumer has
// passed the position of the upstream's slot; until then the result is in phase
// SlotReleasing, and the relay carries on by itself. It may be called again.
func (r *Registry) Release(ctx context.Context, name protocol.SlotName) (Info, error) {
	if err := r.moving.Acquire(ctx, 1); err != nil {
		return Info{}, context.Cause(ctx)
	}
	defer r.moving.Release(1)
	defer r.moveWake.Raise()
	if info, found := r.Find(name); found && info.Phase != spool.SlotReleasing {
		if err := r.beginRelease(ctx, info); err != nil {
			return Info{}, err
		}
		r.step(ctx, name)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if s := r.slots[name]; s != nil && s.Phase == spool.SlotUpstream {
		return Info{}, protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "replication slot %q is on the upstream already", name)
	} else if s != nil && s.Phase != spool.SlotDropping {
		return r.infoLocked(s), nil
	}
	return Info{}, Missing(name)
}

// beginRelease records the intent and creates the upstream's slot. An original that
// is still there serves as that.
func (r *Registry) beginRelease(ctx context.Context, info Info) error {
	name := info.Name
	switch {
	case info.Temporary:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot release the temporary replication slot %q", name)
	case info.Invalidated:
		return invalidated(name)
	case info.Logical != nil:
		return r.beginLogicalRelease(ctx, info)
	}
	conn, err := r.dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	// Only a stream shows that the server has the same WAL, and not just the same history.
	if r.Receiver.Status().State == physical.Connecting {
		return protocol.Errorf(protocol.CannotConnectNow, "cannot release a slot until the relay streams from the upstream again")
	}
	twin, err := conn.InspectSlot(ctx, name)
	if err != nil {
		return err
	}
	if twin.Exists && (info.Phase == spool.SlotOwned || twin.Logical) {
		return otherTwin(name)
	}
	if err := r.edit(name, func(s *slot) { s.Phase, s.Twin = spool.SlotReleasing, spool.Twin{} }); err != nil || twin.Exists {
		return err
	}
	err = conn.CreateSlot(name)
	if code := protocol.CodeOf(err); code == protocol.ConfigurationLimitExceeded || code == protocol.DuplicateObject {
		return errors.Join(fmt.Errorf("create the slot on the upstream: %w", err),
			r.edit(name, func(s *slot) { s.Phase, s.Twin = info.Phase, info.Twin }))
	}
	return nil // After any other failure the slot may exist, and the next step looks.
}

// finishRelease hands the slot over, or says what it waits for.
func (r *Registry) finishRelease(ctx context.Context, record spool.Slot) (note string, err error) {
	name := record.Name
	if record.Invalidated {
		return "", invalidated(name)
	}
	if record.Logical != nil {
		return r.finishLogicalRelease(ctx, record)
	}
	conn, err := r.dial(ctx)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	twin, err := placeTwin(ctx, conn, &record)
	if err != nil {
		return "", err
	}
	// If the twin has moved, the consumer is there already.
	if record.Twin.Position == 0 || twin.Position <= record.Twin.Position {
		if err := r.edit(name, func(s *slot) { s.Twin = twin; record = s.Slot }); err != nil {
			return "", err
		}
		if note := waitingFor(record); note != "" {
			return note, nil
		}
		if err := conn.VisitSlot(name, &record.Horizon); err != nil && protocol.CodeOf(err) != protocol.ObjectInUse {
			return "", err
		}
	}
	r.Log.Info("released a slot to the upstream", slotField(name), zap.Stringer("lsn", twin.Position))
	return "", r.edit(name, func(s *slot) {
		if l := s.lease; l != nil {
			l.claim = claimOf(&s.Slot)
			l.claim.Slot, l.claim.Holder, l.slot, s.lease = "", l.client.String(), nil, nil
		}
		s.Phase = spool.SlotReleased
		r.forgetClaimLocked(s)
		s.idle.Fire()
	})
}

// waitingFor is empty if the twin, as far as it is known, holds all that the consumer needs.
func waitingFor(record spool.Slot) string {
	if record.Flushed == 0 || record.Flushed >= record.Twin.Position {
		return ""
	}
	return fmt.Sprintf("waiting for the consumer to pass %s, where the upstream's slot begins", record.Twin.Position)
}

// placeTwin makes sure that the upstream has the slot, holding WAL. If the position
// is hidden, the result has an upper bound of it. A new slot clears the record's twin.
func placeTwin(ctx context.Context, conn *upstream.Conn, record *spool.Slot) (spool.Twin, error) {
	twin, err := conn.InspectSlot(ctx, record.Name)
	if err != nil {
		return spool.Twin{}, err
	}
	if twin.Logical {
		return spool.Twin{}, fmt.Errorf("the upstream has a logical slot %q", record.Name)
	}
	if twin.Position == 0 && !twin.Hidden {
		if err := errors.Join(conn.DropSlot(record.Name), conn.CreateSlot(record.Name)); err != nil {
			return spool.Twin{}, err
		}
		if twin, err = conn.InspectSlot(ctx, record.Name); err != nil {
			return spool.Twin{}, err
		}
		record.Twin = spool.Twin{}
	}
	switch {
	case !twin.Hidden:
		return spool.Twin{Position: twin.Position}, nil
	case record.Twin.Hidden:
		return record.Twin, nil
	}
	identity, err := conn.Identify()
	return spool.Twin{Position: identity.Flushed, Hidden: true}, err
}
