package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Claim is what one slot, or one consumer without a slot, asks the relay to keep.
type Claim struct {
	// Slot is empty for a consumer without a slot.
	Slot protocol.SlotName
	// Holder names the claimant to an operator.
	Holder   string
	Flushed  protocol.LSN
	Replayed protocol.LSN
	Horizon  protocol.Horizon
}

// Exceeds reports whether c asks for something that old did not. Such a claim must
// be durable before the relay acts on it; any other may be stored later, since a
// crash then only brings back a claim to more.
func (c Claim) Exceeds(old Claim) bool {
	return older(c.Flushed, old.Flushed) || older(c.Replayed, old.Replayed) ||
		older(c.Horizon.Xmin, old.Horizon.Xmin) || older(c.Horizon.CatalogXmin, old.Horizon.CatalogXmin)
}

// Oldest is the lowest position or transaction ID among some claims, with the name of its claimant.
type Oldest[T protocol.LSN | protocol.FullXID] struct {
	Value  T
	Holder string
}

// Lower takes in one more claim. Among equal claims the name that sorts first wins, so that the result does not depend
// on the order of claims.
func (o *Oldest[T]) Lower(value T, holder string) {
	if older(value, o.Value) || value != 0 && value == o.Value && holder < o.Holder {
		o.Value, o.Holder = value, holder
	}
}

// older reports whether a claims more than b: a is not zero, and b is later or zero.
func older[T protocol.LSN | protocol.FullXID](a, b T) bool { return a != 0 && (b == 0 || a < b) }

// Summary is the oldest of each kind of claim, each taken separately.
type Summary struct {
	// Claims is the number of claims that were added.
	Claims            int
	Flushed, Replayed Oldest[protocol.LSN]
	Xmin, CatalogXmin Oldest[protocol.FullXID]
	// Decodable is the oldest position of a feed that the upstream should stay able to decode, within upstream.margin.
	Decodable Oldest[protocol.LSN]
	// Pinned is the oldest position of a feed that the upstream must stay able to decode, however long that takes.
	Pinned Oldest[protocol.LSN]
	// Margin is the limit that Decodable and Pinned set on the reported flush position. Zero is no limit.
	Margin protocol.LSN
	// Ceiling is the limit that the failover guard or a mirror sets on acknowledgements. Nil is no ceiling, and a ceiling
	// of zero lets nothing be acknowledged.
	Ceiling *protocol.LSN
}

// Add takes in one more claim. If ackSlots is not empty, only those slots count for
// positions. Every claim counts for the horizon.
func (s *Summary) Add(c Claim, ackSlots []protocol.SlotName) {
	s.Claims++
	s.Xmin.Lower(c.Horizon.Xmin, c.Holder)
	s.CatalogXmin.Lower(c.Horizon.CatalogXmin, c.Holder)
	if len(ackSlots) == 0 || slices.Contains(ackSlots, c.Slot) {
		s.Flushed.Lower(c.Flushed, c.Holder)
		s.Replayed.Lower(c.Replayed, c.Holder)
	}
}

// WithCeiling returns the summary with its ceiling lowered to pos, unless it is lower already. MaxLSN sets no ceiling.
func (s Summary) WithCeiling(pos protocol.LSN) Summary {
	if pos != protocol.MaxLSN && (s.Ceiling == nil || pos < *s.Ceiling) {
		s.Ceiling = &pos
	}
	return s
}

// Horizon returns what the upstream must keep from VACUUM.
func (s Summary) Horizon() protocol.Horizon {
	return protocol.Horizon{Xmin: s.Xmin.Value, CatalogXmin: s.CatalogXmin.Value}
}

// ExpireXmin returns the horizon that a slot keeps after it has been disconnected
// for so long. The xmin is let go at the timeout, unless that is zero. The
// catalog_xmin stays: logical slots on the standby are lost without it.
func ExpireXmin(h protocol.Horizon, disconnectedFor, timeout time.Duration) protocol.Horizon {
	if timeout > 0 && disconnectedFor >= timeout {
		h.Xmin = 0
	}
	return h
}
