package queue

import (
	"errors"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/spool"
)

// Head is what an item's beginning tells.
type Head struct {
	feedback.Item
	// Origin is set on a transaction that was itself replicated.
	Origin string
	// Unwanted says that the consumer no longer asks for such items. Empty marks a
	// transaction without changes, of which PostgreSQL 14 sends many.
	Unwanted, Empty bool
	// bound is at or past its end.
	bound protocol.LSN
}

// Head describes the view's next item and leaves it unread. The reader must be between items.
func (s *Source) Head(reader *spool.FeedReader, view *spool.FeedView) (h Head, found bool, err error) {
	b, found, err := reader.Peek(view)
	if !found {
		return h, false, err
	}
	first, err := protocol.ParseOutput(b.First.Data)
	if err != nil || first.Position == 0 {
		return h, false, errors.Join(errors.New("an item in a feed's log has no beginning"), err)
	}
	h.Item = feedback.Item{Position: first.Position, Committed: b.Received, Received: clock.Past(b.Received), Numbering: s.numbering}
	if s.salvage != nil {
		_, h.Doubtful = slices.BinarySearch(s.salvage.Doubtful, h.Position)
	}
	if h.bound = b.Bound; first.Kind != protocol.OutBegin {
		h.Unwanted = !s.Wants.Messages
		return h, true, nil
	}
	if h.XID, h.Committed = protocol.ParseBegin(b.First.Data); len(b.Second.Data) == 0 {
		return h, true, nil
	}
	second := protocol.OutputKind(b.Second.Data[0])
	if h.Empty = second == protocol.OutCommit; second == protocol.OutOrigin {
		h.Origin, h.Unwanted = s.charset.name(protocol.ParseOrigin(b.Second.Data)), s.Wants.NoOrigin
	}
	return h, true, nil
}

// EndsBy reports whether the item that Head has found ends at or before pos.
func (h Head) EndsBy(pos protocol.LSN, reader *spool.FeedReader, view *spool.FeedView) (bool, error) {
	if h.bound <= pos || h.Position >= pos {
		return h.bound <= pos, nil
	}
	end, err := (&walk{reader: reader.Fork(), view: view, tick: func() error { return nil }}).run()
	return end <= pos, err
}
