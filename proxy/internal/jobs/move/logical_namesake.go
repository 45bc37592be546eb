package move

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// stagePatience is how long a consumer that keeps up gets to pass a position that its feed has just reached.
const stagePatience = 2 * time.Second

// logicalNamesakes are the namesakes of logical slots.
type logicalNamesakes struct{ Options }

func (l logicalNamesakes) dial(ctx context.Context, record catalog.Slot) (*cluster.Conn, error) {
	return l.Control.Logical(ctx, catalog.FeedKey{Database: record.Logical.Database})
}

func (logicalNamesakes) look(
	_ context.Context, conn *upstream.Conn, name protocol.SlotName,
) (feedback.Sighting, error) {
	slot, err := conn.InspectLogicalSlot(name)
	return sightingOf(slot), err
}

func sightingOf(slot upstream.LogicalSlot) feedback.Sighting {
	return feedback.Sighting{Exists: slot.Exists, Position: slot.Confirmed, Usable: slot.Usable, Active: slot.Active}
}

// secure has nothing to do, since a slot that is served from feeds keeps no rows on the upstream.
func (logicalNamesakes) secure(context.Context) error { return nil }

// create copies the upstream slot of the slot's feed. It declines while that is ahead of the consumer, since
// a consumer that went to the upstream early would miss what lies between. The feed's slot waits meanwhile.
func (l logicalNamesakes) create(ctx context.Context, conn *upstream.Conn, record catalog.Slot) (protocol.LSN, error) {
	var pins feeds.Pins
	defer pins.Release()
	record, err := l.Slots.PinFeeds(ctx, &pins, record.Name)
	if err != nil {
		return 0, err
	}
	if !record.Fed() {
		return 0, slots.Invalidated(record.Name)
	}
	feed := l.Feeds.Get(record.Logical.Feed)
	_, slot, err := l.Streams.Verify(ctx, feed, conn)
	if err != nil {
		return 0, err
	}
	source, position := feed.Slot, max(slot.Confirmed, feed.Status().Acknowledged)
	passed := func() bool { return l.Slots.Record(record.Name).Flushed >= position }
	// A slot that commits wait for cannot wait itself, so a temporary copy stands still in its place.
	if info, _ := l.Slots.Find(record.Name); l.Cluster.Votes(feed.Slot) && info.User != nil && !passed() {
		source = protocol.SlotName(fmt.Sprint("walrelay_release_", conn.PID()))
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

// handOver ends the slot's stream, and advances the namesake to where that ended.
// No other stream can begin, since the slot is locked.
func (l logicalNamesakes) handOver(
	ctx context.Context, conn *upstream.Conn, record catalog.Slot,
) (feedback.Namesake, error) {
	if err := checkLogicalRelease(l.Slots.Describe(record.Name)); err != nil {
		return feedback.Namesake{}, err
	}
	if err := l.alignTwoPhase(ctx, conn, l.Slots.Record(record.Name)); err != nil {
		return feedback.Namesake{}, err
	}
	if err := l.Slots.EndStream(ctx, record.Name, slots.ErrReleased); err != nil {
		return feedback.Namesake{}, err
	}
	record = l.Slots.Record(record.Name)
	if err := conn.SetFailover(record.Name, record.Logical.Failover); err != nil {
		return feedback.Namesake{}, err
	}
	position, err := conn.AdvanceLogicalSlot(ctx, record.Name, record.Flushed)
	return feedback.Namesake{Position: position}, err
}

// checkLogicalRelease refuses to release a slot whose gate, or note of a fork, would be lost on the upstream.
func checkLogicalRelease(info slots.Info) error {
	switch fork := info.Logical.Fork; {
	case fork.Diverged():
		return slots.Diverged(info.Name, fork)
	case fork.Unchecked():
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"the consumer of replication slot %q has not streamed since a promotion", info.Name).
			WithHint("Let it connect first, so that the relay sees whether it has transactions that the new primary lacks.")
	case info.Steered():
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"replication slot %q is delayed, paused or stopped, or has skips ahead of it, none of which the upstream can do",
			info.Name).
			WithHint("Run walrelay slot set --delay 0 and walrelay slot resume, and let the consumer pass the skips.")
	}
	return nil
}
