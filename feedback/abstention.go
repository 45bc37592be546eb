package feedback

import (
	"slices"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Abstains reports whether a stream of the relay's own, with that application_name, must report no flush position.
// PostgreSQL would take it for one of the standbys that * asks for.
//
// It also abstains before there is a *. Patroni writes one when the named standby has died, and the commits that are
// waiting then would be released before the relay had seen the change. That caution is needless if the relay's disk
// is enough for a commit anyway, or if the stream reports only what its standbys have.
func (s Synchrony) Abstains(stream, relay protocol.SlotName) bool {
	switch {
	case s.Standbys.Count == 0, s.Standbys.Has(string(stream)):
		return false
	case s.Standbys.Wildcard:
		return true
	}
	diskIsEnough := s.Standbys.Count == 1 && s.Standbys.Has(string(relay))
	return !diskIsEnough && !s.Slots.Has(string(stream))
}

const (
	// maxWithheldWAL is how far the relay's WAL slot may lag behind what its stream would have acknowledged.
	maxWithheldWAL = 16 << 20
	// A feed's stream is paused for its slot's sake if that has stood still for stuckAfter, and lags by stuckWAL.
	stuckAfter = 10 * time.Second
	stuckWAL   = 64 << 20
	// pauseRatio is how many times as long as a pause the stream then runs at least. After a pause the upstream
	// decodes again from the oldest open transaction, so under a large one frequent pauses would take quadratic time.
	pauseRatio = 50
)

// Withheld describes the slot of a stream that abstains. The stream's reports do not move it, so the relay does
// that now and then, in a way that releases no commit.
type Withheld struct {
	// Wanted is what the stream would have acknowledged, and Moved where the slot was last moved to.
	Wanted, Moved protocol.LSN
}

// Due reports whether a physical slot is to be moved now. awaited says that logical streams wait for it.
func (w Withheld) Due(awaited bool) bool {
	return w.Wanted > w.Moved && (awaited || w.Wanted-w.Moved >= maxWithheldWAL)
}

// Stuck reports whether a feed's stream is to be paused, so that its slot can be moved past commits that still wait.
// The slot has stood still for so long, and the last such pause took lastPause.
func (w Withheld) Stuck(stillFor, lastPause time.Duration) bool {
	return w.Wanted > w.Moved && w.Wanted-w.Moved >= stuckWAL && stillFor >= max(stuckAfter, pauseRatio*lastPause)
}

// Activity is a look at a server: where its WAL ended, and the transactions that had an ID just after that.
type Activity struct {
	End     protocol.LSN
	Running []protocol.XID
}

// Settled follows a position before which no commit waits for a standby, so that any stream may report it as flushed.
// A commit keeps its transaction ID locked while it waits.
type Settled struct {
	Position protocol.LSN
	// pending is the look whose transactions have yet to end.
	pending Activity
}

// See takes in a later look at the same server.
func (s Settled) See(now Activity) Settled {
	if len(now.Running) == 0 {
		return Settled{Position: now.End}
	}
	running := slices.Sorted(slices.Values(now.Running))
	for _, xid := range s.pending.Running {
		if _, found := slices.BinarySearch(running, xid); found {
			return s
		}
	}
	return Settled{Position: max(s.Position, s.pending.End), pending: now}
}
