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

// heirsEnd returns the oldest end of the feeds that a feed's slots went on to and that are trying to connect, or zero.
// The feed's upstream slot waits there, in case one of them has to inherit it.
func (s *source) heirsEnd(record *catalog.Feed) protocol.LSN {
	var oldest feedback.Oldest[protocol.LSN]
	for _, handover := range record.Handovers {
		heir := s.Feeds.Get(handover.To.Feed)
		if heir != nil && heir.Healthy() && heir.Status().State == feedback.StreamConnecting {
			_, end := heir.Range()
			oldest.Lower(end, "")
		}
	}
	return oldest.Value
}
