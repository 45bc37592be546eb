package physical

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/units"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// maxHistoryFiles is how many of the newest timelines' history files are kept.
const maxHistoryFiles = 1000

// beginLog makes first contact: it creates the upstream slot and starts the WAL log
// in the upstream's present segment.
func (r *Receiver) beginLog(ctx context.Context, conn *upstream.Conn) error {
	if err := checkVersion(conn); err != nil {
		return err
	}
	if err := r.claimSlot(ctx, conn); err != nil {
		return err
	}
	// Only now, so that the slot already holds the position.
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	if err := r.readSettings(conn); err != nil {
		return err
	}
	source, err := r.describe(conn, identity)
	if err != nil {
		return err
	}
	if r.Begin != nil {
		identity.Flushed = r.Begin()
	}
	return r.wal.Begin(source, identity.Flushed)
}

// claimSlot creates the upstream slot. It records the name first, so that after a
// crash the slot is known as ours, and looks before that, so that another's never is.
func (r *Receiver) claimSlot(ctx context.Context, conn *upstream.Conn) error {
	name, resumed := r.Dialer.Name(), r.record.Load().Slot != ""
	if !resumed {
		info, err := conn.InspectSlot(ctx, name)
		if err != nil {
			return err
		}
		if info.Exists {
			return NameTaken(name)
		}
		if err := r.store(func(u *spool.Upstream) { *u = spool.Upstream{Slot: name} }); err != nil {
			return err
		}
	}
	err := conn.CreateSlot(name)
	switch code := protocol.CodeOf(err); {
	case err == nil:
		r.Log.Info("created the upstream slot", zap.String("slot", string(name)))
		return nil
	case code == protocol.DuplicateObject && resumed:
		return nil
	case code == protocol.DuplicateObject:
		return errors.Join(NameTaken(name), r.store(func(u *spool.Upstream) { *u = spool.Upstream{} }))
	}
	return fmt.Errorf("create the upstream slot: %w", err)
}

// describe fetches what the spool must know of the upstream's WAL.
func (r *Receiver) describe(conn *upstream.Conn, identity upstream.Identity) (spool.Source, error) {
	text, _ := r.Setting("wal_segment_size")
	size, err := units.ParseSize(text)
	if err != nil || size > 1<<30 || !protocol.SegmentSize(size).Valid() {
		return spool.Source{}, fmt.Errorf("the upstream has an invalid wal_segment_size %q", text)
	}
	source := spool.Source{
		SystemID: identity.SystemID, SegmentSize: protocol.SegmentSize(size),
		HistoryFiles: map[protocol.TimelineID][]byte{},
	}
	// Not only ancestors: a standby asks for every file up to the newest.
	for timeline := identity.Timeline; timeline > 1 && identity.Timeline-timeline < maxHistoryFiles; timeline-- {
		content, found, err := conn.HistoryFile(timeline)
		if err != nil {
			return spool.Source{}, err
		}
		if found {
			source.HistoryFiles[timeline] = content
		}
	}
	source.History, err = protocol.ParseHistory(identity.Timeline, source.HistoryFiles[identity.Timeline])
	return source, err
}

// check makes sure, before every START, that the upstream can continue the spool.
// It follows a newer timeline, which cuts the spool back to the fork.
func (r *Receiver) check(ctx context.Context, conn *upstream.Conn) error {
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	view := r.wal.View()
	if identity.SystemID != view.SystemID() {
		return r.otherSystem(identity.SystemID, view.SystemID())
	}
	if err := r.Tenure.Claim(ctx, r.Dialer, conn); err != nil {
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
	if err := r.readSettings(conn); err != nil {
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
	if err := r.track(conn, r.wal.View().History()); err != nil {
		return err
	}
	r.upstreamEnd.Store(uint64(identity.Flushed))
	if end := r.wal.View().End(); identity.Flushed < end {
		return r.short(conn, identity.Flushed, end)
	}
	return nil
}

// behind returns the error for a server on an older timeline than the spool's. A standby
// or a relay that has yet to follow the promotion is no dead end.
func (r *Receiver) behind(conn *upstream.Conn, timeline protocol.TimelineID, ours protocol.History) error {
	if conn.Primary() {
		return r.olderTimeline(timeline, ours.Tip())
	}
	theirs, err := conn.History(timeline)
	if err != nil {
		return err
	}
	if !feedback.IsAncestor(theirs, ours) {
		return r.olderTimeline(timeline, ours.Tip())
	}
	return protocol.Errorf(protocol.CannotConnectNow, "the upstream is on timeline %d, and has yet to follow the spool's timeline %d", timeline, ours.Tip()).
		WithHint("A standby or relay will catch up by itself if it follows the new primary.")
}

// compareHistory tells apart two promotions that arrived at the same timeline number.
func (r *Receiver) compareHistory(conn *upstream.Conn, tip protocol.TimelineID) error {
	theirs, _, err := conn.HistoryFile(tip)
	if err != nil {
		return err
	}
	ours, _, err := r.wal.HistoryFile(tip)
	if err == nil && !bytes.Equal(ours, theirs) {
		return r.diverged("the upstream's timeline %d is not the spool's timeline %d: their history files differ", tip, tip)
	}
	return err
}

func (r *Receiver) follow(conn *upstream.Conn, identity upstream.Identity) error {
	source, err := r.describe(conn, identity)
	if err != nil {
		return err
	}
	view := r.wal.View()
	fork := view.History().Fork(source.History)
	if fork == 0 || source.SegmentSize != view.SegmentSize() {
		return r.diverged("the upstream's timeline %d shares no history with the spool's timeline %d",
			identity.Timeline, view.History().Tip())
	}
	// Before, so that a crash cannot leave positions past the fork; and after, since
	// consumers could report such positions until the log knew of it.
	if err := r.Claims.CutBack(fork); err != nil {
		return err
	}
	if err := errors.Join(r.wal.Follow(source), r.Claims.CutBack(fork)); err != nil {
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

// start begins a stream on the upstream slot. If the slot is gone, as after a
// promotion, or was invalidated, it makes a new one and says so.
func (r *Receiver) start(ctx context.Context, conn *upstream.Conn, pos protocol.LSN) (_ *upstream.Stream, recreated bool, err error) {
	view, name := r.wal.View(), r.Dialer.Name()
	timeline := upstream.TimelineFor(view.History(), view.SegmentSize(), pos)

	// Before 18 an invalidated slot still streams, but it no longer holds anything.
	usable := true
	if conn.CanReadSlots() {
		info, err := conn.InspectSlot(ctx, name)
		if err != nil {
			return nil, false, err
		}
		if info.Logical {
			return nil, false, NameTaken(name)
		}
		usable = info.Position != 0
	}
	if usable {
		stream, err := conn.Start(name, pos, timeline)
		code := protocol.CodeOf(err)
		invalidated := code == protocol.ObjectNotInPrerequisiteState && conn.CanReadSlots()
		if code != protocol.UndefinedObject && !invalidated {
			return stream, false, err
		}
	}
	if err := conn.DropSlot(name); err != nil {
		return nil, false, err
	}
	if err := conn.CreateSlot(name); err != nil {
		return nil, false, fmt.Errorf("recreate the upstream slot: %w", err)
	}
	stream, err := conn.Start(name, pos, timeline)
	return stream, true, err
}
