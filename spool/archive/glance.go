package archive

import (
	"errors"
	"sort"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/damage"
)

// The methods here answer from the index, and from pieces that happen to be in memory. So a status costs no requests,
// and does not wait for a store that is down.

// glancePatience is how long they wait for a page of the index.
const glancePatience = 500 * time.Millisecond

// hurried returns a Waiter that waits briefly, and not at all for a store that is slow or failing.
func (r *Reader) hurried() Waiter {
	if r.Manifest() == nil || r.Failure(slowFetch) != nil {
		return impatient
	}
	return r.within(glancePatience)
}

// Glance is what is known of a key without fetching its piece.
type Glance struct {
	// Entry is the smallest one at hand that has the key.
	Entry Entry
	// Frame is nil unless the piece is in memory.
	Frame *Frame
}

// Glance looks a key up. With patient it waits briefly for pages of the index.
func (r *Reader) Glance(log feedback.FeedID, key Key, patient bool) (Glance, error) {
	wait := Waiter(impatient)
	if patient {
		wait = r.hurried()
	}
	path, err := r.path(log, key, wait)
	if len(path) == 0 || errors.Is(err, damage.ErrMissing) {
		return Glance{}, err
	}
	g := Glance{Entry: path[len(path)-1]}
	if piece := r.cache.peek(g.Entry); piece != nil && g.Entry.Level == 0 {
		g.Frame = new(frameAt(g.Entry, piece.frames, key))
	}
	return g, nil
}

// Received returns a time by which a position of the entry had been received.
func (g Glance) Received(pos protocol.LSN) time.Time {
	if g.Entry.From == (Key{LSN: pos}) {
		return g.Entry.First
	}
	return g.Entry.Last
}

// ReceivedBefore returns a position up to which the archive's part of a log was received before limit, or zero. It is
// the beginning or the end of an entry. With patient it waits briefly for pages of the index.
func (r *Reader) ReceivedBefore(log feedback.FeedID, limit time.Time, patient bool) (pos protocol.LSN) {
	m, wait := r.Manifest(), Waiter(impatient)
	if m == nil {
		return 0
	}
	if patient {
		wait = r.hurried()
	}
	for index := m.Logs[log].Index; len(index) > 0; {
		i := sort.Search(len(index), func(i int) bool { return !index[i].Last.Before(limit) })
		if i == len(index) {
			return index[i-1].To.LSN
		}
		pos = index[i].From.LSN
		if index[i].Level == 0 || !index[i].First.Before(limit) {
			break
		}
		page, err := r.object(index[i], wait)
		if err != nil {
			break
		}
		index = page.page.upTo(index[i].To)
	}
	return pos
}
