package queue

import (
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/spool"
)

// Head is an item's header, as one slot sees it.
type Head struct {
	feedback.Item
	// First is the LSN of its first record, or zero if that is not known.
	First protocol.LSN
	// End is where it ends.
	End protocol.LSN
	// Origin is set on a transaction that was itself replicated.
	Origin string
	// Unwanted says that the consumer no longer asks for such items. Empty marks a
	// transaction without changes, of which PostgreSQL 14 sends many.
	Unwanted, Empty bool
}

// Head describes the view's next item and leaves it unread. The reader must be between items.
func (s *Source) Head(reader *spool.FeedReader, view *spool.FeedView) (h Head, found bool, err error) {
	item, found, err := reader.Peek(view)
	if !found {
		return h, false, err
	}
	h = Head{End: item.End, First: item.FirstLSN, Empty: item.Empty}
	h.Item = feedback.Item{Position: item.Position, XID: item.XID, Committed: item.Committed, Received: clock.Past(item.Received), Numbering: s.numbering}
	if s.salvage != nil {
		_, h.Doubtful = slices.BinarySearch(s.salvage.Doubtful, h.Position)
	}
	switch {
	case item.Kind == spool.ItemMessage:
		h.Committed, h.Unwanted = item.Received, !s.Wants.Messages
	case item.Replicated:
		h.Origin, h.Unwanted = s.charset.name(item.Origin), s.Wants.NoOrigin
	}
	return h, true, nil
}
