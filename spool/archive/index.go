package archive

import (
	"cmp"
	"slices"
	"sort"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// pageSize is how many entries a page has. Half as many more stay outside it, so that the last ones can be merged.
const pageSize = 64

// Key is a place in a log. Part counts the blocks of a feed's large item, and is zero otherwise.
type Key struct {
	LSN  protocol.LSN `json:"lsn"`
	Part uint32       `json:"part,omitzero"`
}

// Before reports whether k comes before other.
func (k Key) Before(other Key) bool {
	return cmp.Or(cmp.Compare(k.LSN, other.LSN), cmp.Compare(k.Part, other.Part)) < 0
}

// Entry stands for the keys [From, To) of a log.
type Entry struct {
	From Key `json:"from"`
	To   Key `json:"to"`
	// Object is a piece if Level is zero, and otherwise a page of entries with the next lower level.
	Object Object `json:"object,omitzero"`
	Level  int    `json:"level,omitzero"`
	// Stored is the bytes of the entry's pieces in the store, and Raw is their bytes before compression.
	Stored uint64 `json:"stored,omitzero"`
	Raw    uint64 `json:"raw,omitzero"`
	// First and Last are when its first and its last position were received.
	First time.Time `json:"first"`
	Last  time.Time `json:"last"`
}

// Idle reports whether the entry is a stretch in which a feed had no item.
func (e Entry) Idle() bool { return e.Object == Object{} }

// Span returns the positions that the entry has, or has a part of.
func (e Entry) Span() feedback.Span {
	return feedback.Span{From: e.From.LSN, To: max(e.To.LSN, e.From.LSN+1)}
}

// Index is entries in order, none of which overlaps another. It is immutable.
type Index []Entry

// Spans returns the positions that the index has.
func (x Index) Spans() feedback.Spans {
	spans := make([]feedback.Span, len(x))
	for i, e := range x {
		spans[i] = feedback.Span{From: e.From.LSN, To: e.To.LSN}
	}
	return feedback.Union(spans...)
}

// End returns where the last entry ends, or zero.
func (x Index) End() protocol.LSN {
	if len(x) == 0 {
		return 0
	}
	return x[len(x)-1].To.LSN
}

// SizeOf returns about how many bytes a span takes in the store.
func (x Index) SizeOf(span feedback.Span) (size uint64) {
	for _, e := range x {
		own := e.Span()
		if from, to := max(own.From, span.From), min(own.To, span.To); from < to {
			size += uint64(float64(e.Stored) * float64(to-from) / float64(own.To-own.From))
		}
	}
	return size
}

// after returns the number of the first entry that ends after a key.
func (x Index) after(key Key) int {
	return sort.Search(len(x), func(i int) bool { return key.Before(x[i].To) })
}

// at returns the entry that has a key.
func (x Index) at(key Key) (e Entry, found bool) {
	if i := x.after(key); i < len(x) && !key.Before(x[i].From) {
		return x[i], true
	}
	return Entry{}, false
}

// upTo returns the index without the keys from end on. A page can have more than the entry that leads to it.
func (x Index) upTo(end Key) Index {
	i := x.after(end)
	if i == len(x) || !x[i].From.Before(end) {
		return x[:i]
	}
	last := x[i]
	last.To = end
	return slices.Concat(x[:i], Index{last})
}

// with returns the index with one more entry, which must overlap no other. Idle stretches that touch become one.
func (x Index) with(e Entry) Index {
	i := x.after(e.From)
	if i > 0 && e.Idle() && x[i-1].Idle() && x[i-1].To == e.From {
		e.From, e.First = x[i-1].From, x[i-1].First
		return slices.Concat(x[:i-1], Index{e}, x[i:])
	}
	return slices.Concat(x[:i], Index{e}, x[i:])
}

// foldable returns the number of an entry from which pageSize entries are to go into a page.
func (x Index) foldable() (first int, found bool) {
	for i := range x {
		if i > 0 && (x[i].Level != x[i-1].Level || x[i].From != x[i-1].To) {
			first = i
		}
		if i+1-first >= pageSize+pageSize/2 {
			return first, true
		}
	}
	return 0, false
}

// summary returns the entry of a page that has these entries, without its object.
func (x Index) summary() Entry {
	first, last := x[0], x[len(x)-1]
	page := Entry{From: first.From, To: last.To, Level: first.Level + 1, First: first.First, Last: last.Last}
	for _, e := range x {
		page.Stored, page.Raw = page.Stored+e.Stored, page.Raw+e.Raw
	}
	return page
}

// MergeFrom returns where the next upload of a log is to begin, so that it replaces the small pieces before end. The
// spool has the log from cached on. full is the size of a piece that needs no merge.
func (x Index) MergeFrom(end, cached protocol.LSN, full uint64, now time.Time) protocol.LSN {
	last := x.after(Key{LSN: end})
	first := last
	for next := (Key{LSN: end}); first > 0; first-- {
		e := x[first-1]
		if e.To != next || e.Level > 0 || e.From.Part > 0 || e.From.LSN < cached {
			break
		}
		next = e.From
	}
	var pieces []feedback.Piece
	for _, e := range x[first:last] {
		pieces = append(pieces, feedback.Piece{Size: e.Raw, Age: now.Sub(e.First)})
	}
	if count := feedback.PiecesToMerge(pieces, full); count > 0 {
		return x[last-count].From.LSN
	}
	return end
}
