package queue

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/catalog"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// sieve is what a reader knows of its share of a feed. What is not in the share counts as not being there: it has no
// number, and no tally or listing has it.
type sieve struct {
	// record is the feed's, as of the reader's view. The next three fields come from it.
	record     *catalog.Feed
	seat       protocol.Seat
	end        protocol.LSN
	sendsEmpty bool
	// refusal is the outcome of the source's check of that view.
	refusal error

	// on says that the item which Head has found is not for every seat.
	on bool
	// tables has what the share gets of each table that the reader has come by.
	tables map[protocol.RelationID]grant
}

// grant is what a share gets of a table, under the definition with that Since.
type grant struct {
	since   protocol.LSN
	actions protocol.Actions
}

// takeView sets the view that the reader goes by. A share's end is stored before the log passes it, so the record that
// is read after the view tells of any end within it.
func (r *Reader) takeView(view *feedlog.View) {
	r.view = view
	s := &r.sieve
	if r.source.check != nil {
		s.refusal = r.source.check()
	}
	if r.source.record == nil {
		s.end = protocol.MaxLSN
	} else if record := r.source.record(); record != s.record {
		share := record.Share(r.source.share)
		s.record, s.seat, s.end = record, share.Seat, share.End()
		s.sendsEmpty = record.Sharing != nil && record.Sharing.SendsEmpty
	}
}

// sift completes the header of an item for the reader's share.
func (r *Reader) sift(h *Head, item *feedlog.Item) {
	s := &r.sieve
	s.on = item.Addressed && s.record != nil && s.record.Sharing != nil
	if !s.on || item.Audience.Has(s.seat) || item.HasMessage && r.source.Has.Messages {
		return
	}
	if s.sendsEmpty {
		h.Empty = !item.Replicated
	} else {
		h.Unwanted = true
	}
}

// Sifts reports whether the open item may have changes that are not in the reader's share. Then PostgreSQL would not
// have sent a definition, nor from version 15 on the item's beginning, until the first change that needs it.
func (r *Reader) Sifts() (definitions, beginning bool) {
	return r.sieve.on, r.sieve.on && !r.sieve.sendsEmpty
}

// Seat returns the seat of the reader's share.
func (r *Reader) Seat() protocol.Seat { return r.sieve.seat }

// Ended reports whether the reader's share has ended, as of its view.
func (r *Reader) Ended() bool { return r.sieve.end != protocol.MaxLSN }

// noteDefinition learns what the share gets of a table, and reports whether that is anything.
func (r *Reader) noteDefinition(d *feedlog.Definition) (granted bool, err error) {
	s := &r.sieve
	known := s.tables[d.Table]
	if d.Sent || known.since != d.Since {
		messages, err := r.entries.Definition(*d)
		if err != nil {
			return false, err
		}
		known = grant{since: d.Since}
		if protocol.IsGrants(messages[0]) {
			_, grants := protocol.ParseGrants(messages[0])
			known.actions = grants.At(s.seat)
		}
		if s.tables == nil {
			s.tables = map[protocol.RelationID]grant{}
		}
		s.tables[d.Table] = known
	}
	return known.actions != 0, nil
}

// foreign reports whether a change of that kind to a table, or a logical message, is not in the reader's share.
func (r *Reader) foreign(kind protocol.OutputKind, table protocol.RelationID) bool {
	switch {
	case !r.sieve.on:
		return false
	case kind == protocol.OutMessage:
		return !r.source.Has.Messages
	}
	return r.sieve.tables[table].actions&kind.Action() == 0
}
