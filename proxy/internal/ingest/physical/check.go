package physical

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// check makes sure, before every START, that the upstream can continue the spool.
// It follows a newer timeline, which cuts the spool back to the fork.
func (r *Receiver) check(ctx context.Context, conn *upstream.Conn) error {
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	view := r.WAL.View()
	if identity.SystemID != view.SystemID() {
		return cluster.OtherSystem(r.Dialer.Name(), identity.SystemID, view.SystemID())
	}
	if err := r.Cluster.Claim(ctx, conn); err != nil {
		return err
	}
	tip := view.History().Tip()
	if identity.Timeline < tip {
		return r.behind(conn, identity.Timeline, view.History())
	}
	if identity.Timeline == tip {
		if err := r.compareHistory(conn, tip); err != nil {
			return err
		}
	}
	if err := r.Cluster.ReadSettings(conn); err != nil {
		return err
	}
	if err := r.refuseOwnConsumer(conn); err != nil {
		return err
	}
	if identity.Timeline > tip {
		if err := r.follow(conn, identity); err != nil {
			return err
		}
	}
	if err := r.track(conn, r.WAL.View().History()); err != nil {
		return err
	}
	r.Cluster.NoteEnd(identity.Flushed)
	if end := r.WAL.View().End(); identity.Flushed < end {
		return r.checker.short(conn, identity.Flushed, end)
	}
	return nil
}

// behind returns the error for a server on an older timeline than the spool's. A standby
// or a relay that has yet to follow the promotion is no dead end.
func (r *Receiver) behind(conn *upstream.Conn, timeline protocol.TimelineID, ours protocol.History) error {
	if conn.Primary() {
		return r.checker.olderTimeline(timeline, ours.Tip())
	}
	theirs, err := conn.History(timeline)
	if err != nil {
		return err
	}
	if !feedback.IsAncestor(theirs, ours) {
		return r.checker.olderTimeline(timeline, ours.Tip())
	}
	return protocol.Errorf(protocol.CannotConnectNow,
		"the upstream is on timeline %d, and has yet to follow the spool's timeline %d", timeline, ours.Tip()).
		WithHint("A standby or relay will catch up by itself if it follows the new primary.")
}

// compareHistory tells apart two promotions that arrived at the same timeline number.
func (r *Receiver) compareHistory(conn *upstream.Conn, tip protocol.TimelineID) error {
	theirs, _, err := conn.HistoryFile(tip)
	if err != nil {
		return err
	}
	ours, _, err := r.WAL.HistoryFile(tip)
	if err == nil && !bytes.Equal(ours, theirs) {
		return r.checker.diverged(fmt.Sprintf(
			"the upstream's timeline %d is not the spool's timeline %d: their history files differ", tip, tip))
	}
	return err
}

func (r *Receiver) follow(conn *upstream.Conn, identity upstream.Identity) error {
	source, err := r.describe(conn, identity)
	if err != nil {
		return err
	}
	view := r.WAL.View()
	fork := view.History().Fork(source.History)
	if fork == 0 || source.SegmentSize != view.SegmentSize() {
		return r.checker.diverged(fmt.Sprintf("the upstream's timeline %d shares no history with the spool's timeline %d",
			identity.Timeline, view.History().Tip()))
	}
	// Before, so that a crash cannot leave positions past the fork; and after, since
	// consumers could report such positions until the log knew of it.
	if err := r.Forks.CutBack(fork); err != nil {
		return err
	}
	if err := errors.Join(r.WAL.Follow(source), r.Forks.CutBack(fork)); err != nil {
		return err
	}
	log := r.Log.With(zap.Uint32("timeline", uint32(identity.Timeline)), zap.Stringer("fork", fork))
	if view.End() > fork {
		log.Warn("following a new timeline; WAL past the fork is set aside", zap.Uint64("bytes", view.End().Since(fork)))
	} else {
		log.Info("following a new timeline")
	}
	return nil
}

// track tells the slots and the feeds of the history that the upstream has just shown.
func (r *Receiver) track(conn *upstream.Conn, history protocol.History) error {
	changed, err := r.Forks.Track(history, r.Cluster.PromotedSlot(conn))
	r.Cluster.NoteHistory(changed)
	return err
}

// refuseOwnConsumer keeps the relay from streaming in a circle, in which no WAL arrives and an xmin holds itself.
func (r *Receiver) refuseOwnConsumer(conn *upstream.Conn) error {
	slot, _ := r.Cluster.Setting(upstream.OwnSlotSetting)
	if !conn.Standby() || !r.Claims.Serves(protocol.SlotName(slot)) {
		return nil
	}
	return protocol.Errorf(protocol.CannotConnectNow,
		"the upstream is a standby that streams from this relay, on the slot %q", slot).
		WithHint("Point the relay at the primary, or promote that standby. " +
			"If it no longer streams from here, drop that slot.")
}
