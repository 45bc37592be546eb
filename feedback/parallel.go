package feedback

import (
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// behindBy is how long a transaction must have been free to go for its subscriber to count as behind.
const behindBy = 100 * time.Millisecond

// ApplyState says how a slot's transactions are sent, and if one by one, why. Its values are those of the status.
type ApplyState string

// The states.
const (
	ApplyParallel ApplyState = "parallel"
	// ApplyCaughtUp is for a subscriber that has no backlog, or only just got one.
	ApplyCaughtUp ApplyState = "caught_up"
	// ApplyIdle is for a slot without a consumer.
	ApplyIdle ApplyState = "no_consumer"
	// ApplyNotRequested is for a consumer that is no subscriber with streaming = parallel.
	ApplyNotRequested ApplyState = "not_requested"
	// ApplyMeasuring and ApplyNotFaster are for the plain stretches of a Pacer.
	ApplyMeasuring ApplyState = "measuring"
	ApplyNotFaster ApplyState = "not_faster"
	// ApplySetback is for the time and the transactions of a Setback.
	ApplySetback ApplyState = "after_failure"
	// ApplyTableCopy is for small transactions outside CopyFree.
	ApplyTableCopy ApplyState = "table_copy"
	// ApplySingle is for a transaction that is too large, has a skip, or is prepared.
	ApplySingle ApplyState = "single"
)

// Sendable is a transaction that the gate has let through to a subscriber that can apply in parallel.
type Sendable struct {
	Item
	End   protocol.LSN
	Bytes int
	// Special says that the item is no ordinary transaction, or that some of its changes are skipped.
	Special bool
	// Released is when its delay ended.
	Released time.Time
}

// Planner decides which transactions go to a subscriber's parallel workers.
type Planner struct {
	Pacer
	CopyFree CopyFree
	Setback  Setback
}

// Begin returns how the batch is sent that begins with a transaction. afterWait says that the stream had nothing to
// send before it. That transaction is always plain, since it is the one that ALTER SUBSCRIPTION ... SKIP can name.
func (p *Planner) Begin(c Sendable, afterWait bool, now time.Time) ApplyState {
	switch {
	case p.Setback.Serial(c.Item, now):
		return ApplySetback
	case afterWait, now.Sub(c.Released) < behindBy:
		return ApplyCaughtUp
	case p.Resting(now):
		return ApplyNotFaster
	case !p.Groups(now):
		return ApplyMeasuring
	case c.Special, !p.Streams(c.Bytes):
		return ApplySingle
	case c.Bytes < p.Size(false) && !p.CopyFree.Covers(Span{From: c.Position, To: c.End}):
		return ApplyTableCopy
	}
	return ApplyParallel
}

// Joins reports whether a transaction may be added to a group.
func (p *Planner) Joins(group Batch, c Sendable, now time.Time) bool {
	return !c.Special && p.Streams(c.Bytes) && !p.Setback.Serial(c.Item, now) &&
		p.CopyFree.Covers(Span{From: group.From, To: c.End})
}

// Ends reports whether a batch is large enough. share is a worker's part of the backlog at the beginning of the round,
// in bytes of WAL. Ending there has the workers finish the last round together.
func (p *Planner) Ends(b Batch, share uint64) bool {
	return b.Bytes >= p.Size(b.Group) || b.Group && b.To.Since(b.From) >= share && b.Bytes >= p.Size(false)
}
