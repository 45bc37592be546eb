package slots

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool"
)

// Tunnel lists a stream that is forwarded to a slot on the upstream. It claims nothing.
func (r *Registry) Tunnel(client *Client, name protocol.SlotName, logical bool) *Lease {
	l := r.newLease(client)
	l.tunnelled, l.logical = name, logical
	r.mu.Lock()
	defer r.mu.Unlock()
	r.leases[l] = struct{}{}
	return l
}

// TunnelLogical is Tunnel for a logical slot. While a released slot is tunnelled it
// moves, which must not pass for its consumer having left.
func (r *Registry) TunnelLogical(ctx context.Context, client *Client, name protocol.SlotName, database string, forward func() error) error {
	if r.Dialer.Owns(name) {
		return ownSlot(name)
	}
	defer r.Tunnel(client, name, true).Close()
	if err := r.checkTunnel(ctx, name, database); err != nil {
		return err
	}
	mark, _ := r.record(name)
	if mark.Phase != spool.SlotReleased || mark.Logical == nil {
		return forward()
	}
	setTwin := func(twin spool.Twin) {
		_ = r.edit(name, func(s *slot) { // The mark may be gone.
			if s.Phase == spool.SlotReleased {
				s.Twin = twin
			}
		})
	}
	setTwin(spool.Twin{Hidden: true})
	err := forward()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), lookTimeout)
	defer cancel()
	if position := r.settledPosition(ctx, mark); position != 0 {
		setTwin(spool.Twin{Position: position})
	}
	return err
}

// checkTunnel refuses to forward the stream of a slot that is meant to be held back.
func (r *Registry) checkTunnel(ctx context.Context, name protocol.SlotName, database string) error {
	policy := r.reloaded.Load().PolicyFor(name)
	gated := policy.Delay > 0 || len(policy.Hold) > 0
	r.mu.Lock()
	if s := r.slots[name]; s != nil && s.Logical != nil {
		gated = r.gateOf(s.Slot).HoldsBack() || len(policy.Hold) > 0 && s.Phase != spool.SlotReleased
	}
	r.mu.Unlock()
	if !gated || name.TableSync() {
		return nil
	}
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: database})
	if err != nil {
		return Unchecked(name, err)
	}
	defer conn.Close()
	if slot, err := conn.InspectLogicalSlot(name); err != nil {
		return Unchecked(name, err)
	} else if !slot.Exists {
		return Missing(name)
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"replication slot %q has a delay, a pause, a stop point or a hold rule, but the relay cannot serve it from a feed", name).
		WithDetail("That takes a permanent pgoutput slot without two-phase, valid options, publications that exist, " +
			"a free slot on the upstream, and upstream.take_over.").
		WithHint("Remove the cause. Or lift all of those, and the stream is forwarded as it comes.")
}

// settledPosition returns where a twin stands once its walsender is gone, or zero.
func (r *Registry) settledPosition(ctx context.Context, mark spool.Slot) protocol.LSN {
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: mark.Logical.Database})
	if err != nil {
		return 0
	}
	defer conn.Close()
	// If it stays active, the consumer has gone there directly.
	for deadline := time.Now().Add(lookTimeout / 4); ; time.Sleep(10 * time.Millisecond) {
		if twin, err := conn.InspectLogicalSlot(mark.Name); err != nil || !twin.Active || time.Now().After(deadline) {
			return twin.Confirmed
		}
	}
}
