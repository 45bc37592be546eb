package slots

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// beginLogicalRelease is beginRelease for a logical slot.
func (r *Registry) beginLogicalRelease(ctx context.Context, info Info) error {
	if err := r.checkRelease(info); err != nil {
		return err
	}
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: info.Logical.Database})
	if err != nil {
		return err
	}
	defer conn.Close()
	twin, err := conn.InspectLogicalSlot(info.Name)
	if err != nil {
		return err
	}
	if twin.Exists && (info.Phase == spool.SlotOwned || !twin.Usable || twin.Confirmed > info.Twin.Position) {
		return otherTwin(info.Name)
	}
	if err := r.edit(info.Name, func(s *slot) { s.Phase, s.Twin = spool.SlotReleasing, spool.Twin{} }); err != nil || twin.Exists {
		return err
	}
	// After a failure of the connection the slot may exist, and the next step looks.
	if err := r.copyFeedSlot(conn, info.Slot); err != nil && protocol.CodeOf(err) != protocol.ConnectionFailure && ctx.Err() == nil {
		return errors.Join(err, r.edit(info.Name, func(s *slot) { s.Phase, s.Twin = info.Phase, info.Twin }))
	}
	return nil
}

func (r *Registry) copyFeedSlot(conn *upstream.Conn, record spool.Slot) error {
	feed := r.Feeds.Get(record.Logical.Feed)
	_, _, err := feed.Verify(conn)
	if err == nil {
		err = conn.CopyLogicalSlot(feed.Slot, record.Name)
	}
	if err != nil {
		return fmt.Errorf("create the slot on the upstream: %w", err)
	}
	return nil
}

// finishLogicalRelease is finishRelease for a logical slot. It ends the consumer's
// stream, whose next one is tunnelled.
func (r *Registry) finishLogicalRelease(ctx context.Context, record spool.Slot) (note string, err error) {
	name := record.Name
	conn, err := r.dialLogical(ctx, spool.FeedKey{Database: record.Logical.Database})
	if err != nil {
		return "", err
	}
	defer conn.Close()
	twin, err := conn.InspectLogicalSlot(name)
	if err == nil && !twin.Exists {
		if err = r.copyFeedSlot(conn, record); err == nil {
			record.Twin = spool.Twin{}
			twin, err = conn.InspectLogicalSlot(name)
		}
	}
	if err != nil {
		return "", err
	}
	position := twin.Confirmed
	if twin.Active || record.Twin.Position != 0 && position > max(record.Twin.Position, record.Flushed) {
		if record.Flushed < record.Twin.Position {
			r.Log.Error("a consumer went to the upstream before its release was over, and may have missed changes",
				slotField(name), zap.Stringer("from", record.Flushed), zap.Stringer("to", record.Twin.Position))
			return "the consumer went to the upstream too early, and may have missed changes that the relay still has; drop the slot when done", nil
		}
	} else {
		if err := r.edit(name, func(s *slot) { s.Twin.Position = position; record = s.Slot }); err != nil {
			return "", err
		}
		if note := waitingFor(record); note != "" {
			return note, nil
		}
		if info, _ := r.Find(name); info.Queue != nil {
			if err := r.checkRelease(info); err != nil {
				return "", err
			}
		}
		if position, err = r.handOver(ctx, conn, name); err != nil {
			return "", err
		}
	}
	r.Log.Info("released a slot to the upstream", slotField(name), zap.Stringer("lsn", position))
	return "", r.edit(name, func(s *slot) {
		if s.lease != nil {
			s.lease.client.Terminate(ErrReleased)
		}
		s.Phase, s.Twin = spool.SlotReleased, spool.Twin{Position: position}
		r.forgetClaimLocked(s)
		s.idle.Fire()
	})
}

// handOver ends the slot's stream, and brings the twin to where that ended. No other
// can begin, since the caller holds moving.
func (r *Registry) handOver(ctx context.Context, conn *upstream.Conn, name protocol.SlotName) (protocol.LSN, error) {
	r.mu.Lock()
	s := r.slots[name]
	if s.lease != nil {
		s.lease.client.Terminate(ErrReleased)
		idle := s.idle.Next()
		r.mu.Unlock()
		select {
		case <-idle:
		case <-ctx.Done():
			return 0, context.Cause(ctx)
		}
		r.mu.Lock()
	}
	record := s.Slot
	r.mu.Unlock()
	if err := conn.SetFailover(name, record.Logical.Failover); err != nil {
		return 0, err
	}
	return conn.AdvanceLogicalSlot(ctx, name, record.Flushed)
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
