package feedback

import (
	"math"
	"math/bits"
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// SnapshotCut finds the place in a slot's queue that a snapshot of the primary stands for. Commits do not become
// visible in the order of their LSNs, so there may be none.
type SnapshotCut struct {
	Snapshot protocol.Snapshot
	// Replayed is set for a standby's snapshot, to where that had come before. Such a snapshot does not list the
	// transactions that are running, but commits become visible in their order there.
	Replayed protocol.LSN
	// Unseen is the position of the first commit that the snapshot does not see, or zero.
	Unseen protocol.LSN
	// Torn says that it sees a later one, or that it is not known which it sees.
	Torn bool
}

// With takes in the next item of the queue.
func (c SnapshotCut) With(item Item) SnapshotCut {
	switch {
	case !item.Commits(), item.Position < c.Replayed, c.Replayed != 0 && c.Unseen != 0:
	case c.Replayed != 0 && c.Snapshot.Ended(item.XID) && c.Snapshot.Xmax.Widen(item.XID) >= c.Snapshot.Xmin:
		c.Unseen, c.Torn = item.Position, true
	case c.Snapshot.Ended(item.XID):
		c.Torn = c.Torn || c.Unseen != 0
	case c.Unseen == 0:
		c.Unseen = item.Position
	}
	return c
}

// Commits reports whether the item makes changes visible.
func (i Item) Commits() bool { return i.XID != 0 && i.Phase != Prepare && i.Phase != RollbackPrepared }

// Difference is a way in which a subscriber's row is wrong.
type Difference string

// A missing row is only on the primary, and an extra one only on the subscriber.
const (
	Missing   Difference = "missing"
	Extra     Difference = "extra"
	Differing Difference = "differing"
)

// Replicated says what reaches a subscriber's table.
type Replicated struct {
	Insert, Update, Delete, Truncate bool
	// Shared says that another subscription writes to the table too.
	Shared bool
}

// Expected returns why a kind of difference is no fault, or "" if it is one.
func (r Replicated) Expected(kind Difference) string {
	switch {
	case kind == Missing && !r.Insert:
		return "inserts are not published"
	case kind == Differing && !r.Update:
		return "updates are not published"
	case kind == Extra && !r.Delete:
		return "deletes are not published"
	case kind == Extra && !r.Truncate:
		return "TRUNCATE is not published"
	case kind == Extra && r.Shared:
		return "another subscription writes to the table"
	}
	return ""
}

// MaxHashRanges is the most ranges that a table's rows are hashed in.
const MaxHashRanges = 1 << 16

// HashRanges returns into how many ranges a table of about that many rows is divided, as a power of two. Each range
// costs a digest, and each one that differs its rows. Some times the square root keeps the sum low for a few
// differences.
func HashRanges(rows float64) int {
	return 1 << bits.Len(uint(min(2*math.Sqrt(max(rows, 0)), MaxHashRanges-1)))
}

// ResyncWay is how a subscriber is mended, or why it is not.
type ResyncWay string

// The ways.
const (
	// MendLive mends rows between two transactions of the running stream.
	MendLive ResyncWay = "live"
	// Revive gives the subscription a new slot, and brings all tables to its beginning.
	Revive ResyncWay = "revive"

	// RefuseSkips and the other refusals say what would be undone, passed or left behind.
	RefuseSkips    ResyncWay = "skips"
	RefuseDelay    ResyncWay = "delay"
	RefuseOneTable ResyncWay = "one table"
)

// ResyncFacts decide on the way of a resync.
type ResyncFacts struct {
	// Broken says that the stream cannot get to the present: the slot is missing, lost or diverged, its consumer keeps
	// failing, or the subscription is disabled.
	Broken bool
	Gate   Gate
	Policy Policy
	// Skips says that the gate has a skip, ahead of the consumer or behind it.
	Skips bool
	// The operator has named tables, or has allowed what is otherwise refused.
	SomeTables, PassDelay, UndoSkips bool
}

// Way decides. A hold at a gap is nobody's wish, and counts as a break.
func (f ResyncFacts) Way() ResyncWay {
	gate := f.Gate
	if gate.Hold.Gap.Set() {
		gate.Hold, f.Broken = Hold{}, true
	}
	behind := gate.HoldsBack(f.Policy)
	switch {
	case (f.Skips || gate.Skipped) && !f.UndoSkips:
		return RefuseSkips
	case behind && !f.PassDelay:
		return RefuseDelay
	case !behind && !f.Broken:
		return MendLive
	case f.SomeTables:
		return RefuseOneTable
	}
	return Revive
}

// The least time between two resyncs that the relay starts for a slot, and between two attempts that come to no start.
const (
	ResyncInterval = 10 * time.Minute
	AttemptPause   = time.Minute
)

// ResyncPace bounds the rate of the resyncs that the relay starts by itself.
type ResyncPace struct {
	// Started is when the slot's last one began to write, and Tried when this run of the relay last tried one.
	Started, Tried time.Time
}

// Due reports whether one may be tried. One that a restart has cut short goes on at once.
func (p ResyncPace) Due(unfinished bool, now time.Time) bool {
	if unfinished && p.Tried.IsZero() {
		return true
	}
	return now.Sub(p.Started) >= ResyncInterval && now.Sub(p.Tried) >= AttemptPause
}

// maxOwnResyncs is the most resyncs that the relay runs by itself at once.
const maxOwnResyncs = 4

// RoomForResync reports whether the relay may start a resync beside those that it runs, which began at those times.
// They take turns, but one that is slow or stuck holds the next up only for a while.
func RoomForResync(running []time.Time, now time.Time) bool {
	recent := func(began time.Time) bool { return now.Sub(began) < AttemptPause }
	return len(running) < maxOwnResyncs && !slices.ContainsFunc(running, recent)
}
