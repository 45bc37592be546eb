package archiver

import (
	"cmp"
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/spool/catalog"
)

const (
	// tendInterval is the longest pause between two passes over the archive's upstream slots, and minTendInterval the
	// shortest.
	tendInterval, minTendInterval = time.Second, 20 * time.Millisecond
	// lookInterval is how often a slot that need not move is looked at, and retryInterval how often one that has failed.
	lookInterval, retryInterval = 30 * time.Second, 2 * time.Second
	// feedLookInterval is how often a feed's is moved. The upstream reads the WAL for that.
	feedLookInterval = 5 * time.Second
	// feedPatience is how long a feed's acknowledgements wait for the archive before a slot takes that over.
	feedPatience = 15 * time.Second
)

// slotState is what is known of the archive's upstream slot for one log. Only keepSlots changes it, under the lock.
type slotState struct {
	// covers is the timeline of the server on which the slot lets acknowledgements pass, or zero.
	covers   protocol.TimelineID
	position protocol.LSN
	lookedAt time.Time
	// failure is that of the last look.
	failure error
	// lostUntil is where the log ended when the upstream was found to have dropped or invalidated the slot.
	lostUntil protocol.LSN
}

func (a *Archiver) slotOf(id feedback.FeedID) slotState {
	a.mu.Lock()
	defer a.mu.Unlock()
	if s := a.slots[id]; s != nil {
		return *s
	}
	return slotState{}
}

func (a *Archiver) editSlot(id feedback.FeedID, edit func(*slotState)) {
	defer a.moved.Fire()
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.slots[id] == nil {
		a.slots[id] = &slotState{}
	}
	edit(a.slots[id])
}

// keepSlots tends the archive's upstream slots until ctx ends. Without an archive it only clears up after one.
func (a *Archiver) keepSlots(ctx context.Context) {
	var (
		surveyed   protocol.TimelineID
		surveyedAt time.Time
	)
	for notify.Pause(ctx, minTendInterval, nil) {
		// Only then is it known that the relay was not replaced.
		if state := a.Cluster.Status().State; state != feedback.StreamConnecting && state != feedback.StreamHalted {
			if timeline := a.Cluster.Identity().Timeline; timeline != surveyed && time.Since(surveyedAt) >= lookInterval {
				surveyedAt = time.Now()
				if err := a.survey(ctx); err == nil {
					surveyed, surveyedAt = timeline, time.Time{}
				} else {
					a.Log.Debug("could not look for the archive's upstream slots", zap.Error(err))
				}
			}
			if !a.Enabled() && surveyed != 0 {
				return
			}
			a.tendAll(ctx)
		}
		notify.Pause(ctx, tendInterval, a.tend)
	}
}

func (a *Archiver) tendAll(ctx context.Context) {
	if !a.Enabled() {
		return
	}
	if a.Spool.WAL().View().Started() {
		a.look(0, a.tendWAL(ctx))
	}
	for _, feed := range a.Feeds.Receiving() {
		a.look(feed.ID, a.tendFeed(ctx, feed))
	}
	a.mu.Lock()
	var ended []feedback.FeedID
	for id, s := range a.slots {
		if id != 0 && a.isOver(id) && s.due(retryInterval) {
			ended = append(ended, id)
		}
	}
	a.mu.Unlock()
	for _, id := range ended {
		a.look(id, func() error { return a.dropFeedSlot(ctx, id) })
	}
}

// isOver reports whether a feed has no upstream slot any more. The restore point then does not count on one either.
func (a *Archiver) isOver(id feedback.FeedID) bool {
	feed := a.Feeds.Get(id)
	return feed == nil || feed.Record().Phase == feedback.FeedRetired
}

func (s slotState) due(interval time.Duration) bool {
	if s.failure != nil {
		interval = retryInterval
	}
	return time.Since(s.lookedAt) >= interval
}

// look runs the look at a slot, unless that is nil, and notes the outcome.
func (a *Archiver) look(id feedback.FeedID, run func() error) {
	if run == nil {
		return
	}
	err := run()
	a.mu.Lock()
	defer a.mu.Unlock()
	if s := a.slots[id]; s != nil || err != nil {
		if s == nil {
			s = &slotState{}
		}
		s.lookedAt, s.failure, a.slots[id] = time.Now(), err, s
	}
}

// tendWAL returns the look at the WAL's slot, if one is due.
func (a *Archiver) tendWAL(ctx context.Context) func() error {
	view, state := a.Spool.WAL().View(), a.slotOf(0)
	timeline, archived := view.History().Tip(), a.restorable(0, 0, view.History())
	if m := a.reader.Manifest(); m != nil {
		if hole, found := a.walHole(m); found {
			archived = min(archived, hole.From)
		}
	}
	archived = view.SegmentSize().Floor(archived)
	interval := lookInterval
	if state.covers != timeline || archived > state.position {
		interval = 0
	}
	if !state.due(interval) {
		return nil
	}
	return func() error {
		conn, err := a.Control.Physical(ctx)
		if err != nil {
			return err
		}
		defer conn.Close()
		present := view.SegmentSize().Floor(view.End())
		slot := walSlot{
			conn: conn.Conn, name: a.Dialer.ArchiveSlot(0), known: state.position, start: cmp.Or(archived, present),
			present: present,
		}
		return a.settle(ctx, 0, timeline, view.End(), &slot, feedback.ArchiveSlot{Wanted: true, Archived: archived})
	}
}

// tendFeed returns the look at a feed's slot, if one is due.
func (a *Archiver) tendFeed(ctx context.Context, feed *feeds.Feed) func() error {
	record, status := feed.Record(), feed.Status()
	_, end := feed.Range()
	archived := a.restorable(feed.ID, record.Begin, record.History)
	a.mu.Lock()
	state, known := a.slots[feed.ID]
	behind := time.Duration(0)
	if !a.behindSince.IsZero() {
		behind = time.Since(a.behindSince)
	}
	// A copy of a two-phase slot would send the transactions again that are prepared.
	wanted := record.Key.TwoPhaseAt == 0 && (a.Cluster.Votes(feed.Slot) || end > archived && behind > feedPatience ||
		behind > 2*roundInterval && end.Since(max(archived, record.Begin)) > feedback.MaxMarginWAL)
	due := wanted && !known || known && state.due(feedLookInterval) ||
		known && state.failure == nil && wanted && state.covers != record.History.Tip()
	a.mu.Unlock()
	// While the feed connects, it may be about to take the slot as its own.
	if !due || status.State == feedback.StreamConnecting {
		return nil
	}
	return func() error {
		conn, err := a.Control.Logical(ctx, record.Key)
		if err != nil {
			return err
		}
		defer conn.Close()
		own, err := conn.InspectLogicalSlot(feed.Slot)
		if err != nil || !own.Usable {
			return err
		}
		slot := feedSlot{conn: conn.Conn, name: a.Dialer.ArchiveSlot(feed.ID), of: feed.Slot}
		return a.settle(ctx, feed.ID, record.History.Tip(), end, slot, feedback.ArchiveSlot{
			Wanted: wanted, Archived: archived, Acknowledged: max(own.Confirmed, feed.Status().Acknowledged),
		})
	}
}

// upstreamSlot is one of the archive's slots, on an open connection.
type upstreamSlot interface {
	// inspect fills in Exists, Usable and Position.
	inspect(ctx context.Context, look *feedback.ArchiveSlot) error
	create(ctx context.Context) error
	move(ctx context.Context, to protocol.LSN) error
	drop() error
}

// settle takes the steps that a slot needs on the server of a timeline. Its log ends at end.
func (a *Archiver) settle(
	ctx context.Context, id feedback.FeedID, timeline protocol.TimelineID, end protocol.LSN, slot upstreamSlot,
	look feedback.ArchiveSlot,
) (err error) {
	for range maxSlotSteps {
		if err := slot.inspect(ctx, &look); err != nil {
			return err
		}
		look.Covering = a.covered(id, timeline)
		a.editSlot(id, func(s *slotState) {
			s.position = look.Position
			if !look.Usable && (look.Exists || look.Covering) {
				s.covers, s.lostUntil, a.walFloor = 0, end, a.Spool.WAL().View().End()
			}
		})
		switch look.Next() {
		case feedback.ArchiveSlotCreate:
			err = slot.create(ctx)
		case feedback.ArchiveSlotCover:
			a.editSlot(id, func(s *slotState) { s.covers = timeline })
		case feedback.ArchiveSlotUncover: // A report that is under way may still pass, so the slot goes at a later look.
			a.editSlot(id, func(s *slotState) { s.covers = 0 })
			return nil
		case feedback.ArchiveSlotMove:
			err = slot.move(ctx, look.Archived)
		case feedback.ArchiveSlotDrop:
			err = slot.drop()
		case feedback.ArchiveSlotRest:
			if !look.Exists {
				a.forgetSlot(id)
			}
			return nil
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// maxSlotSteps is enough to replace a slot, move it, and see that nothing is left to do.
const maxSlotSteps = 5

func (a *Archiver) forgetSlot(id feedback.FeedID) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.slots, id)
}

func (a *Archiver) dropFeedSlot(ctx context.Context, id feedback.FeedID) error {
	conn, err := a.Control.Logical(ctx, catalog.FeedKey{})
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := conn.DropSlot(a.Dialer.ArchiveSlot(id)); err != nil {
		return err
	}
	a.forgetSlot(id)
	return nil
}
