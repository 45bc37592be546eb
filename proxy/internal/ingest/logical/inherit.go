package logical

import (
	"slices"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// A standby takes a while to copy a new feed's slot. Slots change feeds by themselves for the sake of sharing, and a
// promotion just then must not cost them anything. The slot of the feed that they came from can decode all the same.

// inheritSlot gives a feed that has no slot on a promoted server a copy of that of a feed whose slots went on to it,
// provided that this leaves no gap. The overlap then shows whether the server has the feed's history, as for any slot.
func (s *source) inheritSlot(conn *upstream.Conn) error {
	record := s.feed.Record()
	_, end := s.feed.Range()
	handedOver := func(h catalog.Handover) bool { return h.To.Feed == s.feed.ID }
	earlier := slices.DeleteFunc(s.Feeds.Receiving(), func(f *feeds.Feed) bool {
		return !slices.ContainsFunc(f.Record().Handovers, handedOver)
	})
	if len(earlier) == 0 || !conn.Primary() || record.History.At(end-1) == record.History.Tip() {
		return nil
	}
	if own, err := conn.InspectLogicalSlot(s.feed.Slot); err != nil || own.Exists {
		return err
	}
	for _, f := range earlier {
		slot, err := conn.InspectLogicalSlot(f.Slot)
		if err != nil {
			return err
		}
		if slot.Usable && slot.Confirmed <= end {
			s.log.Info("the promoted server lacks a feed's slot, which is copied from that of its slots' earlier feed",
				zap.String("from", string(f.Slot)))
			return conn.CopyLogicalSlot(f.Slot, s.feed.Slot)
		}
	}
	return nil
}

// heirsEnd returns where a feed's upstream slot waits for the feeds that its slots went on to, or zero. One that is
// trying to connect may have to inherit the slot. One that has yet to follow a promotion may go back to the fork, or
// give its slots back. Those can have come through further feeds, so that holds for any of the database. A feed that
// commits wait for only waits at a fork, since the other wait can last.
func (s *source) heirsEnd(record *catalog.Feed, votes bool) protocol.LSN {
	if len(record.Handovers) == 0 {
		return 0
	}
	var oldest feedback.Oldest[protocol.LSN]
	for _, feed := range s.Feeds.Receiving() {
		theirs := feed.Record()
		if !feed.Healthy() || theirs.Key.Database != record.Key.Database {
			continue
		}
		heir := slices.ContainsFunc(record.Handovers, func(h catalog.Handover) bool { return h.To.Feed == feed.ID })
		if _, end := feed.Range(); heir && !votes && feed.Status().State == feedback.StreamConnecting {
			oldest.Lower(end, "")
		}
		if theirs.History.Tip() < record.History.Tip() {
			oldest.Lower(record.History.Fork(theirs.History), "")
		}
	}
	return oldest.Value
}
