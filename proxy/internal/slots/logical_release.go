package slots

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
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
	err = r.edit(info.Name, func(s *slot) {
		s.Phase, s.Twin = spool.SlotReleasing, spool.Twin{}
		r.tellFeedsLocked(s)
	})
	if err != nil || twin.Exists {
		return err
	}
	// After a failure of the connection the slot may exist, and the next step looks.
	if _, err := r.copyFeedSlot(ctx, conn, info.Slot); err != nil && protocol.CodeOf(err) != protocol.ConnectionFailure && ctx.Err() == nil {
		return errors.Join(err, r.edit(info.Name, func(s *slot) { s.Phase, s.Twin = info.Phase, info.Twin }))
	}
	return nil
}

// checkRelease refuses to release a slot whose gate, or mark of a fork, would be lost on the upstream.
func (r *Registry) checkRelease(info Info) error {
	if fork := info.Logical.Fork; fork.Diverged() {
		return Diverged(info.Name, fork)
	} else if fork.Unchecked() {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "the consumer of replication slot %q has not streamed since a promotion", info.Name).
			WithHint("Let it connect first, so that the relay sees whether it has transactions that the new primary lacks.")
	}
	if !info.steered() {
		return nil
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"replication slot %q is delayed, paused or stopped, or has skips ahead of it, none of which the upstream can do", info.Name).
		WithHint("Run walrelay slot set --delay 0 and walrelay slot resume, and let the consumer pass the skips.")
}

// stagePatience is how long a consumer that keeps up gets to pass a position that its feed has just reached.
const stagePatience = 2 * time.Second

// copyFeedSlot creates a slot's twin, unless the feed's upstream slot is ahead of the consumer. Then it returns where that stands:
// a consumer that went to the upstream early would miss what lies between. The feed's slot waits there meanwhile.
func (r *Registry) copyFeedSlot(ctx context.Context, conn *upstream.Conn, record spool.Slot) (ahead protocol.LSN, err error) {
	defer func() {
		if err != nil {
			ahead, err = 0, fmt.Errorf("create the slot on the upstream: %w", err)
		}
	}()
	feed := r.Feeds.Get(record.Logical.Feed)
	_, slot, err := feed.Verify(conn)
	if err != nil {
		return 0, err
	}
	source, position := feed.Slot, max(slot.Confirmed, feed.Status().Acknowledged)
	passed := func() bool {
		now, _ := r.record(record.Name)
		return now.Flushed >= position
	}
	// A slot that commits wait for cannot wait itself, so a temporary copy stands still in its place.
	if info, _ := r.Find(record.Name); feed.Votes() && info.User != nil && !passed() {
		source = r.Dialer.Name() + "_release"
		if position, err = conn.CopyLogicalSlotForNow(feed.Slot, source); err != nil {
			return 0, err
		}
		for began := time.Now(); !passed() && time.Since(began) < stagePatience && ctx.Err() == nil; {
			info.Queue.Wake() // The stream then asks for a report.
			notify.Pause(ctx, stagePatience/40, nil)
		}
	}
	if !passed() {
		return position, nil
	}
	return 0, conn.CopyLogicalSlot(source, record.Name)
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
		if !fed(record) { // It was evicted while it waited.
			return "", r.edit(name, func(s *slot) { s.Phase, s.Twin = spool.SlotOwned, spool.Twin{} })
		}
		record.Twin = spool.Twin{}
		if record.Twin.Position, err = r.copyFeedSlot(ctx, conn, record); record.Twin.Position != 0 {
			return waitingFor(record), nil
		}
		if err == nil {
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
