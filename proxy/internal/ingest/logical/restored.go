package logical

import (
	"context"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Archive is the relay's view of its archive.
type Archive interface {
	// Enabled reports whether the relay has one.
	Enabled() bool
	// FeedCeiling returns how far a feed may be acknowledged, and Moved is closed once that may have changed.
	FeedCeiling(catalog.Feed) protocol.LSN
	Moved() <-chan struct{}
}

// Evacuator has a feed's log go on from the archive's end, if that is at least a position.
type Evacuator func(ctx context.Context, feed *feeds.Feed, least protocol.LSN) (done bool, err error)

// catchUpWithArchive is for a log that has lost its end. The upstream may have let that go, since the archive has it.
func (s *source) catchUpWithArchive(ctx context.Context) error {
	if !s.Archive.Enabled() {
		return nil
	}
	_, end := s.feed.Range()
	done, err := s.Evacuate(ctx, s.feed, end+1)
	if done && err == nil {
		s.log.Warn("the archive has more of a feed than the spool, and the feed goes on from there; check the disk")
	}
	return err
}

// takeArchiveSlot is for a feed that was restored from an archive that lacked its end. If its upstream slot has gone on
// past that, a copy of the archive's slot takes its place.
func (s *source) takeArchiveSlot(ctx context.Context, conn *upstream.Conn) error {
	if !s.Archive.Enabled() {
		return nil
	}
	_, end := s.feed.Range()
	if own, err := conn.InspectLogicalSlot(s.feed.Slot); err != nil || own.Exists && own.Confirmed <= end {
		return err
	}
	name := s.Dialer.ArchiveSlot(s.feed.ID)
	if kept, err := conn.InspectLogicalSlot(name); err != nil || !kept.Usable || kept.Confirmed > end {
		return err
	}
	s.log.Info("a feed goes on from the slot that has kept what the archive lacks", zap.String("from", string(name)))
	if err := conn.DropSlotWhenIdle(ctx, s.feed.Slot); err != nil {
		return err
	}
	return conn.CopyLogicalSlot(name, s.feed.Slot)
}
