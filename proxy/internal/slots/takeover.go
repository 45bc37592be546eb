package slots

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// fetch sees to it that the relay has a record of the slot that a stream asks for.
func (r *Registry) fetch(ctx context.Context, client *Client, start protocol.StartPhysical) error {
	name := start.Slot
	if r.Dialer.Owns(name) {
		return ownSlot(name)
	}
	if _, here := r.Find(name); here {
		return nil
	}
	if name.Validate() != nil {
		return Missing(name)
	}
	if !r.Config.Upstream.TakeOver {
		return ErrNotHere
	}
	if err := r.moving.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	defer r.moving.Release(1)
	return r.beginTakeover(ctx, client, start)
}

// beginTakeover records the upstream's slot in the relay. The original stays as it
// is, and holds the WAL that the consumer needs from before the spool's start.
func (r *Registry) beginTakeover(ctx context.Context, client *Client, start protocol.StartPhysical) error {
	name := start.Slot
	record, known := r.record(name)
	if known && record.Phase != spool.SlotReleased && record.Phase != spool.SlotUpstream {
		return nil
	}
	known = known && record.Logical == nil
	conn, err := r.dial(ctx)
	switch {
	case err != nil && ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil && known:
		return nil
	case err != nil:
		return Unchecked(name, err)
	}
	defer conn.Close()
	original, err := conn.InspectSlot(ctx, name)
	if err != nil {
		return err
	}
	// A released slot that has not moved is still waiting for its consumer to leave.
	if known && original.Exists && (original.Hidden || original.Position <= record.Twin.Position) {
		return nil
	}
	if !original.Logical { // The visit below fails for a logical one, which keeps its mark and so its gate.
		if err := r.forgetMark(name); err != nil {
			return err
		}
	}
	if !original.Exists {
		return Missing(name)
	}
	if err := conn.VisitSlot(name, nil); err != nil {
		return err
	}
	r.warnIfSynchronous(conn, client)

	s := &slot{Slot: spool.Slot{
		Name: name, Phase: spool.SlotTakingOver, Flushed: cmp.Or(original.Position, start.Start),
		InactiveSince: time.Now(), Twin: spool.Twin{Position: original.Position, Hidden: original.Hidden},
	}}
	r.trimMu.RLock()
	defer r.trimMu.RUnlock()
	r.Log.Info("taking over a slot from the upstream", slotField(name), zap.Stringer("lsn", s.Flushed))
	return r.change(func() error { return r.addLocked(s) })
}

func (r *Registry) warnIfSynchronous(conn *upstream.Conn, client *Client) {
	names, _ := conn.Show("synchronous_standby_names") // Without them there is just no warning.
	if upstream.Lists(names, client.ApplicationName) {
		r.Log.Warn("synchronous_standby_names names a consumer that the upstream no longer sees, so commits may wait; name the relay there",
			zap.String("application_name", client.ApplicationName))
	}
}

// protectedLocked reports whether the relay can stand in for a slot's original.
func (r *Registry) protectedLocked(s *slot) bool {
	if s.Logical != nil {
		return s.Phase == spool.SlotTakingOver && r.feedProtectsLocked(s)
	}
	l := s.lease
	return s.Phase == spool.SlotTakingOver && l != nil && !s.Invalidated && feedback.Takeover{
		Status: l.status, HorizonReported: l.horizonReported,
		StreamingFor: time.Since(l.since), SpoolStart: r.Spool.WAL().View().Start(),
	}.Protected()
}

// finishTakeover drops the original of a protected slot, or says why not.
func (r *Registry) finishTakeover(ctx context.Context, record spool.Slot) (note string, err error) {
	if err := r.Store(); err != nil {
		return "", err
	}
	if err := r.Pair.Await(ctx); err != nil {
		return "", err
	}
	if err := r.confirmHorizon(ctx, record); err != nil {
		return "", err
	}
	reason, err := r.dropTwin(ctx, record)
	if err != nil {
		return "", err
	}
	if reason != "" {
		return "the original stays on the upstream, where it holds WAL: " + reason, nil
	}
	r.Log.Info("took over a slot, and dropped it on the upstream", slotField(record.Name))
	return "", r.edit(record.Name, func(s *slot) { s.Phase, s.Twin = spool.SlotOwned, spool.Twin{} })
}

// confirmHorizon returns once the relay's upstream slot holds a physical slot's xmins.
func (r *Registry) confirmHorizon(ctx context.Context, record spool.Slot) error {
	if record.Logical != nil {
		return nil
	}
	return r.Receiver.ConfirmHorizon(ctx)
}

// dropTwin drops the upstream's slot of the same name, unless there is a reason to keep it.
func (r *Registry) dropTwin(ctx context.Context, record spool.Slot) (reason string, err error) {
	if record.Logical != nil {
		return r.dropLogicalTwin(ctx, record)
	}
	conn, err := r.dial(ctx)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	twin, err := conn.InspectSlot(ctx, record.Name)
	if err != nil || !twin.Exists {
		return "", err
	}
	original := feedback.Original{
		Recorded: record.Twin.Position, Current: twin.Position,
		PositionHidden: record.Twin.Hidden || twin.Hidden, Logical: twin.Logical,
	}
	if conn.HasSynchronizedSlots() {
		list, err := conn.Show(upstream.SynchronizedSlotsSetting)
		if err != nil {
			return "", err
		}
		original.Synchronized = upstream.Lists(list, string(record.Name))
	}
	if reason := original.ReasonToKeep(); reason != "" {
		return reason, nil
	}
	return "", conn.DropSlot(record.Name)
}

// finishDrop drops the twin of a slot that was dropped in mid-move.
func (r *Registry) finishDrop(ctx context.Context, record spool.Slot) error {
	// A relay downstream drops a slot here once it has taken it over, and its xmin must not lapse.
	if err := r.Pair.Await(ctx); err != nil {
		return err
	}
	if err := r.confirmHorizon(ctx, record); err != nil {
		return err
	}
	reason, err := r.dropTwin(ctx, record)
	if err != nil {
		return err
	}
	if reason != "" {
		r.Log.Warn("a dropped slot stays on the upstream, where it holds WAL", slotField(record.Name), zap.String("cause", reason))
	}
	return r.remove(record.Name, func(*slot) error { return nil })
}
