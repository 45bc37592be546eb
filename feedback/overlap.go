package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// maxTailItems is the most items that a Tail has. Only logical messages outside transactions make it longer than one.
const maxTailItems = 16

// Fingerprint identifies an item well enough to tell it from any item that another history of the server has at the
// same position.
type Fingerprint struct {
	Position protocol.LSN `json:"position"`
	// XID and Committed, in Unix microseconds, are those of a transaction.
	XID       protocol.XID `json:"xid,omitzero"`
	Committed int64        `json:"committed,omitzero"`
	// Checksum covers the beginning of a logical message outside a transaction, which has no XID and no commit time.
	Checksum uint32 `json:"checksum,omitzero"`
}

func (f Fingerprint) isMessage() bool { return f.XID == 0 }

// Tail describes how a part of a feed ends: from the position From on, the feed has these items and no others. A server
// that has the same transaction, committed in the same microsecond, has the same history before it. So nothing before
// the last transaction is kept. The zero Tail says nothing. A Tail is immutable.
type Tail struct {
	// From never lies within the WAL record of one of the items.
	From  protocol.LSN  `json:"from"`
	Items []Fingerprint `json:"items,omitempty"`
}

// With returns the tail after a further item.
func (t Tail) With(item Fingerprint) Tail { return t.WithFrom(item, item.Position) }

// WithFrom is With for an item that a stream has only from an earlier position than its own. See Item.From.
func (t Tail) WithFrom(item Fingerprint, from protocol.LSN) Tail {
	if !item.isMessage() {
		return Tail{From: from, Items: []Fingerprint{item}}
	}
	if len(t.Items) == maxTailItems {
		t = Tail{From: t.Items[0].Position + 1, Items: t.Items[1:]}
	}
	return Tail{From: t.From, Items: append(slices.Clip(t.Items), item)}
}

// Equal reports whether two tails say the same.
func (t Tail) Equal(other Tail) bool {
	return t.From == other.From && slices.Equal(t.Items, other.Items)
}

// Before reports whether the tail describes positions before pos, and has no item at or after it.
func (t Tail) Before(pos protocol.LSN) bool {
	return t.From != 0 && t.From <= pos && (len(t.Items) == 0 || t.Items[len(t.Items)-1].Position < pos)
}

// Overlap is the part [From, End) of a feed that the upstream is to send again before the feed goes on.
//
// A restored server has its slot at or before the point where its history left the feed's. So it
// either lacks the feed's last item, or has one of its own after that, or it has not changed anything
// that the feed carries. A slot that went back in a crash sends just what the feed has.
type Overlap struct {
	From, End protocol.LSN
	// due are the items that are yet to arrive.
	due []Fingerprint
	// mayLackFirst says that From can lie within the WAL record of the first due item, which is a logical message.
	// PostgreSQL then leaves that message out.
	mayLackFirst bool
	// shared is a position before which the server is known to have the feed's history.
	shared protocol.LSN
}

// NewOverlap returns the part of a feed's tail that an upstream slot at the position confirmed can send again. end is
// where the feed ends.
func NewOverlap(tail Tail, confirmed, end protocol.LSN) Overlap {
	o := Overlap{From: min(max(tail.From, confirmed), end), End: end, shared: confirmed}
	o.due = slices.DeleteFunc(slices.Clone(tail.Items), func(item Fingerprint) bool { return item.Position < o.From })
	o.mayLackFirst = confirmed > tail.From && len(o.due) > 0 && o.due[0].isMessage()
	return o
}

// Empty reports whether there is nothing to compare.
func (o Overlap) Empty() bool { return o.From == o.End }

// Split returns the parts of the overlap before and after a position within it.
func (o Overlap) Split(pos protocol.LSN) (before, after Overlap) {
	count := len(o.due)
	if i := slices.IndexFunc(o.due, func(item Fingerprint) bool { return item.Position >= pos }); i >= 0 {
		count = i
	}
	before, after = o, o
	before.End, before.due, before.mayLackFirst = pos, o.due[:count], o.mayLackFirst && count > 0
	after.From, after.due, after.mayLackFirst = pos, o.due[count:], o.mayLackFirst && count == 0
	return before, after
}

// Lacks returns the position of the first item that must still arrive, or zero if there is none.
func (o Overlap) Lacks() protocol.LSN {
	due := o.due
	if o.mayLackFirst {
		due = due[1:]
	}
	if len(due) == 0 {
		return 0
	}
	return due[0].Position
}

// Take compares the next item that the upstream has before End. It returns what remains of the
// overlap, and the position at which the two histories differ, which is zero if they do not.
func (o Overlap) Take(item Fingerprint) (rest Overlap, differs protocol.LSN) {
	if o.mayLackFirst && item.Position > o.due[0].Position {
		o.due = o.due[1:]
	}
	o.mayLackFirst = false
	switch {
	case len(o.due) == 0:
		return o, item.Position
	case item != o.due[0]:
		return o, min(item.Position, o.due[0].Position)
	}
	o.due = o.due[1:]
	if !item.isMessage() {
		o.shared = item.Position
	}
	return o, 0
}

// Overdue returns the transaction that should have arrived before a position, if there is one.
func (o Overlap) Overdue(pos protocol.LSN) (_ Fingerprint, overdue bool) {
	if len(o.due) == 0 || o.due[0].isMessage() || o.due[0].Position >= pos {
		return Fingerprint{}, false
	}
	return o.due[0], true
}

// MayHaveOmitted reports whether a transaction that the feed lacks is of the feed's history all the same, unless it was
// prepared. It is if it had a change, at the LSN first, before the histories can have parted: a restore would have
// aborted it.
func (o Overlap) MayHaveOmitted(item Fingerprint, first protocol.LSN) bool {
	lacked := len(o.due) == 0 || item.Position < o.due[0].Position
	return lacked && !item.isMessage() && first != 0 && first < o.shared
}

// Divergence records that a feed's upstream was found to have another history on the same timeline.
type Divergence struct {
	Problem *protocol.Error `json:"problem"`
	// Overrun is the position of the upstream slot, if that was past the end of the server's own WAL.
	// Such a slot skips what the server writes up to there, so no later overlap could show anything.
	Overrun protocol.LSN `json:"overrun,omitzero"`
}

// Rules reports whether the divergence rules out a server whose slot is at confirmed, because that is the server that
// diverged. Its slot is still at Overrun, since the feed acknowledges nothing to it.
func (d Divergence) Rules(confirmed protocol.LSN) bool {
	return d.Overrun != 0 && confirmed == d.Overrun
}
