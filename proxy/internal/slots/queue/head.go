package queue

import (
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// Head is an item's header, as one slot sees it.
type Head struct {
	feedback.Item
	// First is the LSN of the item's first WAL record, or zero if that is not known.
	First protocol.LSN
	// End is the LSN just past the item's last WAL record.
	End protocol.LSN
	// Plugin is the one that wrote the item.
	Plugin protocol.Plugin
	// Origin is set on a transaction that was itself replicated, unless the plugin is opaque.
	Origin string
	// Unwanted says that the consumer no longer asks for such items. Empty marks a
	// transaction without changes, of which PostgreSQL 14 sends many.
	Unwanted, Empty bool
	// GID is set together with Phase.
	GID string
	// LacksPrepare marks a commit that the consumer wants whole, and whose changes the spool no longer has.
	LacksPrepare bool
}

// Same reports whether two headers stand for the same item, with the same numbers for its changes.
func (h Head) Same(other Head) bool {
	return h.Position == other.Position && h.End == other.End && h.XID == other.XID &&
		h.Committed.Equal(other.Committed) && h.Numbering == other.Numbering
}

// Head describes the next item, if the reader's view has one, and leaves it unread. The reader must be between items.
func (r *Reader) Head() (h Head, found bool, err error) {
	s := r.source
	if r.sieve.refusal != nil {
		return h, false, r.sieve.refusal
	}
	item, found, err := r.entries.Peek(r.view)
	if !found || item.Position >= r.sieve.end {
		return h, false, err
	}
	h = Head{End: item.End, First: item.FirstLSN, Empty: item.Empty}
	h.Item = feedback.Item{
		Position: item.Position, XID: item.XID, Committed: item.Committed, Received: clock.Past(item.Received),
		Numbering: s.numbering,
	}
	if s.salvage != nil {
		_, h.Doubtful = slices.BinarySearch(s.salvage.Doubtful, h.Position)
	}
	opaque := s.Has.Plugin.Opaque()
	if opaque {
		h.From, h.First, h.Plugin = item.FirstLSN, 0, s.Has.Plugin
	}
	switch {
	case item.Kind == feedlog.ItemMessage:
		h.Committed, h.Unwanted = item.Received, !opaque && (!s.Wants.Messages || !s.Has.Messages)
	case item.Replicated:
		h.Origin, h.Unwanted = s.charset.name(item.Origin), s.Wants.NoOrigin || s.Has.NoOrigin
	}
	r.sift(&h, &item)
	if item.Kind >= feedlog.ItemPrepare {
		h, err = r.headOfPrepared(h, item)
	}
	return h, err == nil, err
}
