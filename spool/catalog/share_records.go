package catalog

import (
	"cmp"
	"slices"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// MaxShares is how many shares a feed remembers, with those that have ended.
const MaxShares = 1024

// Sharing has the keys that a feed serves or has served. At each position the feed has asked the upstream for the union
// of the shares that cover it. It is immutable.
type Sharing struct {
	// Shares are in the order of their numbers. At least one is open.
	Shares []Share          `json:"shares"`
	LastID feedback.ShareID `json:"last_id"`
	// Regroupings grows whenever a share begins or ends.
	Regroupings uint64 `json:"regroupings,omitzero"`
	// SendsEmpty says that the upstream is PostgreSQL 14, which sends a transaction whether or not it has changes.
	SendsEmpty bool `json:"sends_empty,omitzero"`
}

// Share is the part of a feed that has exactly what a stream with one key would.
type Share struct {
	ID   feedback.ShareID `json:"id"`
	Key  FeedKey          `json:"key"`
	Seat protocol.Seat    `json:"seat,omitzero"`
	// The share has the items in [From, Until). Until is zero while it is open.
	From  protocol.LSN `json:"from,omitzero"`
	Until protocol.LSN `json:"until,omitzero"`
	// Basis is set while it is open beside others.
	Basis *feedback.Basis `json:"basis,omitempty"`
	// Noted says that the feed asks for logical messages while the share covers a position beside others. They have the
	// event trigger's notes.
	Noted bool `json:"noted,omitzero"`
	// Ended says why it has ended, unless that was for want of slots.
	Ended feedback.Apart `json:"ended,omitzero"`
	// Held says that it has ended, and that slots may need a feed to go on from there. The upstream slot waits for that.
	Held bool `json:"held,omitzero"`
	// Lost is the share's own feedback.Cut.Lost, while the feed is being cut.
	Lost protocol.LSN `json:"lost,omitzero"`
}

// Open reports whether the share goes on.
func (s Share) Open() bool { return s.Until == 0 }

// End returns Until, or MaxLSN for a share that is open.
func (s Share) End() protocol.LSN { return cmp.Or(s.Until, protocol.MaxLSN) }

// Handover says that the slots of a share have gone on to another with the same key.
type Handover struct {
	Share feedback.ShareID  `json:"share,omitzero"`
	To    feedback.ShareRef `json:"to"`
	// KeepUntil is how long the feed's log is kept for that, so that the slots can be rewound.
	KeepUntil time.Time `json:"keep_until,omitzero"`
	// Cut is the feed's last one since, with the share's end then, and the first lost item of its key.
	Cut feedback.Cut `json:"cut,omitzero"`
}

// Shares returns the feed's shares. The result must not be changed.
func (f *Feed) Shares() []Share {
	if f.Sharing == nil {
		return []Share{{Key: f.Key}}
	}
	return f.Sharing.Shares
}

// OpenShares returns the shares that go on.
func (f *Feed) OpenShares() []Share {
	return slices.DeleteFunc(slices.Clone(f.Shares()), func(s Share) bool { return !s.Open() })
}

// Share returns a share. One that the feed has forgotten covers no position.
func (f *Feed) Share(id feedback.ShareID) Share {
	if f.Sharing == nil && id == 0 {
		return Share{Key: f.Key}
	}
	shares := f.Shares()
	byID := func(s Share, id feedback.ShareID) int { return cmp.Compare(s.ID, id) }
	i, found := slices.BinarySearchFunc(shares, id, byID)
	if !found {
		return Share{ID: id, Key: f.Key, From: 1, Until: 1}
	}
	return shares[i]
}

// Publications returns those of all the feed's shares, sorted.
func (f *Feed) Publications() (names []string) {
	for _, share := range f.Shares() {
		names = append(names, share.Key.Publications...)
	}
	return slices.Compact(slices.Sorted(slices.Values(names)))
}

// RememberedUntil returns how long the feed's log is kept for slots that have gone on.
func (f *Feed) RememberedUntil() (until time.Time) {
	for _, handover := range f.Handovers {
		if handover.KeepUntil.After(until) {
			until = handover.KeepUntil
		}
	}
	return until
}

// Lingers reports whether the feed is kept even if no slot needs it: for a dropped slot, or for rewinds.
func (f *Feed) Lingers() bool { return !f.KeepUntil.IsZero() || len(f.Handovers) > 0 }

// Regrouped returns where the feed last began to ask the upstream for other keys, or zero.
func (f *Feed) Regrouped() (pos protocol.LSN) {
	for _, share := range f.Shares() {
		pos = max(pos, share.From, share.Until)
	}
	return pos
}

// Regroupings returns a number that changes whenever a share begins or ends.
func (f *Feed) Regroupings() uint64 {
	if f.Sharing == nil {
		return 0
	}
	return f.Sharing.Regroupings
}

// HeldAt returns the oldest end of a share that is held, or zero.
func (f *Feed) HeldAt() protocol.LSN {
	var oldest feedback.Oldest[protocol.LSN]
	for i := 0; f.Sharing != nil && i < len(f.Sharing.Shares); i++ {
		if share := &f.Sharing.Shares[i]; share.Held {
			oldest.Lower(share.Until, "")
		}
	}
	return oldest.Value
}

// SelectionAt returns what the feed asked of the upstream at a position, and where it next asked for something else.
// That is MaxLSN if it has not.
func (f *Feed) SelectionAt(pos protocol.LSN) (_ protocol.Selection, until protocol.LSN) {
	var (
		covering []protocol.Selection
		noted    bool
	)
	until = protocol.MaxLSN
	for _, s := range f.Shares() {
		if s.From > pos {
			until = min(until, s.From)
		} else if s.End() > pos {
			covering, until = append(covering, s.Key.Selection), min(until, s.End())
			noted = noted || s.Noted
		}
	}
	if covering == nil {
		return f.Key.Selection, until
	}
	union := feedback.Unite(covering...)
	union.Messages = union.Messages || noted && len(covering) > 1
	return union, until
}

// EditShares replaces Sharing with a changed copy, and sets the key to what the open shares need.
func (f *Feed) EditShares(edit func(*Sharing)) {
	var next Sharing
	if f.Sharing != nil {
		next = *f.Sharing
	}
	next.Shares = slices.Clone(f.Shares())
	edit(&next)
	f.Sharing = &next
	if open := f.OpenShares(); len(open) > 1 {
		f.Key.Selection, _ = f.SelectionAt(protocol.MaxLSN - 1)
	} else {
		f.Key = open[0].Key
		next.Shares[slices.IndexFunc(next.Shares, Share.Open)].Basis = nil
	}
}

// Add opens a share for a key at the log's end. A seat must be free.
func (s *Sharing) Add(key FeedKey, end protocol.LSN, noted bool) {
	share := Share{ID: s.LastID + 1, Key: key, From: end, Noted: noted}
	for slices.ContainsFunc(s.Shares, func(other Share) bool { return other.Open() && other.Seat == share.Seat }) {
		share.Seat++
	}
	s.Shares, s.LastID = append(s.Shares, share), share.ID
	s.Regroupings++
}

// End ends open shares at the log's end, and holds them. A key that has a stream to itself is in no doubt, so if all
// are named the oldest goes on.
func (s *Sharing) End(doubts feedback.Doubts, end protocol.LSN) {
	open := 0
	for _, share := range s.Shares {
		if share.Open() {
			open++
		}
	}
	for i := len(s.Shares) - 1; i >= 0 && open > 1; i-- {
		share := &s.Shares[i]
		if why, named := doubts[share.ID]; named && share.Open() {
			share.Until, share.Ended, share.Held, share.Basis = end, why, true, nil
			s.Regroupings++
			open--
		}
	}
}

// From returns some open shares as those of another feed, which begins at a position that they all cover.
func (s *Sharing) From(begin protocol.LSN, ids []feedback.ShareID) Sharing {
	next := Sharing{LastID: s.LastID, SendsEmpty: s.SendsEmpty}
	for _, share := range s.Shares {
		if slices.Contains(ids, share.ID) {
			share.From = begin
			next.Shares = append(next.Shares, share)
		}
	}
	return next
}

// Past reports whether a share began or ended past a position.
func (s *Sharing) Past(end protocol.LSN) bool {
	return s != nil && slices.ContainsFunc(s.Shares, func(share Share) bool { return max(share.From, share.Until) > end })
}

// CutBack fits the shares to a log that has lost its last part. Nothing is known of the publications there, so just one
// share goes on. It is one that covers the log's end.
func (s *Sharing) CutBack(end protocol.LSN) {
	rank := func(share Share) int {
		switch {
		case share.From > end || share.End() <= end:
			return 2
		case share.Open():
			return 0
		}
		return 1
	}
	s.Regroupings++
	kept := slices.MinFunc(s.Shares, func(a, b Share) int {
		return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(b.End(), a.End()))
	})
	for i := range s.Shares {
		switch share := &s.Shares[i]; {
		case share.ID == kept.ID:
			*share = Share{ID: share.ID, Key: share.Key, Seat: share.Seat, From: min(share.From, end), Noted: share.Noted}
		case share.End() > end:
			share.From, share.Until, share.Held, share.Basis = min(share.From, end), end, true, nil
			share.Ended = feedback.ApartChanged.Because("the feed has gone back to %s", end)
		}
	}
}
