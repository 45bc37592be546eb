package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// maxSamples is how many samples of one kind a feed keeps.
const maxSamples = 64

// Restart is a sample of a real logical slot: its restart_lsn at a confirmed_flush_lsn.
type Restart struct {
	Confirmed protocol.LSN `json:"confirmed"`
	Restart   protocol.LSN `json:"restart"`
}

// Restarts are samples of a feed's upstream slot, in the order of their positions. They are immutable.
//
// A logical slot in the relay needs no WAL, but it must show a restart_lsn, since clients compare that with the last
// row that they stored. It shows the one that the upstream slot had at or before the same position, as a slot on the
// upstream could.
type Restarts []Restart

// With returns the samples with one more, and without those that only positions before start would use.
func (r Restarts) With(sample Restart, start protocol.LSN) Restarts {
	// A slot goes back after a crash of its server, and at a fork.
	r = slices.DeleteFunc(slices.Clone(r), func(old Restart) bool { return old.Confirmed > sample.Confirmed })
	if len(r) == 0 || r[len(r)-1].Restart != sample.Restart {
		r = append(r, sample)
	}
	for len(r) > 1 && r[1].Confirmed <= start {
		r = r[1:]
	}
	return thin(r, func(sample Restart) protocol.LSN { return sample.Confirmed })
}

// thin keeps ordered samples within maxSamples, by removing the one whose neighbours lie closest together. The first
// and the last sample stay.
func thin[T Restart | CensusHorizon](samples []T, position func(T) protocol.LSN) []T {
	if len(samples) <= maxSamples {
		return samples
	}
	span := func(i int) uint64 { return position(samples[i+1]).Since(position(samples[i-1])) }
	least := 1
	for i := 2; i < len(samples)-1; i++ {
		if span(i) < span(least) {
			least = i
		}
	}
	return slices.Delete(samples, least, least+1)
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
