package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// maxRestarts is how many samples a feed keeps.
const maxRestarts = 64

// Restart is a sample of a real logical slot: its restart_lsn at a confirmed_flush_lsn.
type Restart struct {
	Confirmed protocol.LSN `json:"confirmed"`
	Restart   protocol.LSN `json:"restart"`
}

// Restarts are samples of a feed's upstream slot, by position. They are immutable.
//
// A slot in the relay needs no WAL, but clients compare restart_lsn with the last row that they
// stored. What the upstream slot showed at or before their position, a direct slot could show too.
type Restarts []Restart

// With adds a sample, and leaves out those that no position from start on goes by.
func (r Restarts) With(sample Restart, start protocol.LSN) Restarts {
	// A slot goes back after a crash of its server, and at a fork.
	r = slices.DeleteFunc(slices.Clone(r), func(old Restart) bool { return old.Confirmed > sample.Confirmed })
	if len(r) == 0 || r[len(r)-1].Restart != sample.Restart {
		r = append(r, sample)
	}
	for len(r) > 1 && r[1].Confirmed <= start {
		r = r[1:]
	}
	if len(r) <= maxRestarts {
		return r
	}
	// The sample that is missed least is the one whose neighbours lie closest.
	spare := 1
	for i := 2; i < len(r)-1; i++ {
		if r[i+1].Confirmed-r[i-1].Confirmed < r[spare+1].Confirmed-r[spare-1].Confirmed {
			spare = i
		}
	}
	return slices.Delete(r, spare, spare+1)
}

// At returns the restart_lsn of a slot that has confirmed pos. Before the first
// sample it goes by where the feed began, since no slot on it has been sent anything earlier.
func (r Restarts) At(pos, begin protocol.LSN) protocol.LSN {
	for _, sample := range slices.Backward(r) {
		if sample.Confirmed <= pos {
			return sample.Restart
		}
	}
	if len(r) > 0 {
		begin = min(begin, r[0].Restart)
	}
	return min(begin, pos)
}
