package monitor

import (
	"slices"
	"sync"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

const (
	historySpan = 15 * time.Minute
	// The spool's growth is measured over the last growthSpan, once that has minGrowthSamples samples.
	growthSpan       = 5 * time.Minute
	minGrowthSamples = 4
)

// subject identifies something that has a lag: a slot, a feed, or a consumer without a slot. The zero value is the
// relay itself.
type subject struct {
	slot, feed protocol.SlotName
	pid        uint32
}

// history has the samples of the last historySpan. It forgets a subject that the newest sample lacks. It is safe for
// concurrent use.
type history struct {
	mu    sync.Mutex
	times []time.Time
	// sizes has the spool's size at each of times. lags has each subject's lag in bytes; a subject with n samples has them
	// for the last n of times.
	sizes []uint64
	lags  map[subject][]float32
}

// point is a value at some time before now.
type point struct {
	age   time.Duration
	value float64
}

func (h *history) add(now *snapshot) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.times, h.sizes = append(h.times, now.at), append(h.sizes, now.Spool.SizeBytes)
	expired := slices.IndexFunc(h.times, func(at time.Time) bool { return now.at.Sub(at) <= historySpan })
	h.times, h.sizes = slices.Delete(h.times, 0, expired), slices.Delete(h.sizes, 0, expired)

	lags := make(map[subject][]float32, len(h.lags))
	note := func(who subject, lag uint64) {
		if _, noted := lags[who]; !noted {
			past := h.lags[who]
			lags[who] = append(slices.Delete(past, 0, max(0, len(past)+1-len(h.times))), float32(lag))
		}
	}
	if lag, known := now.UpstreamLag(); known {
		note(subject{}, lag)
	}
	for _, feed := range now.Feeds {
		if lag, known := now.FeedLag(feed); known {
			note(subject{feed: feed.Name}, lag)
		}
	}
	for _, slot := range now.Slots {
		if slot.FlushLSN != 0 {
			note(subject{slot: slot.Name}, slot.LagBytes)
		}
	}
	for _, c := range now.Consumers {
		if c.Slot == "" && c.FlushLSN != 0 {
			note(subject{pid: c.PID}, c.LagBytes)
		}
	}
	h.lags = lags
}

// lag returns a subject's samples from before now, oldest first.
func (h *history) lag(who subject, now time.Time) (points []point) {
	h.mu.Lock()
	defer h.mu.Unlock()
	values := h.lags[who]
	for i, at := range h.times[len(h.times)-len(values):] {
		if age := now.Sub(at); age > 0 && age <= historySpan {
			points = append(points, point{age, float64(values[i])})
		}
	}
	return points
}

// growth returns how fast the spool grows, in bytes per second. It fits a line by least squares, since trimming makes
// the size a sawtooth.
func (h *history) growth() (rate float64, known bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	var n, sumX, sumY, sumXX, sumXY float64
	last := len(h.times) - 1
	for i := last; i >= 0 && h.times[last].Sub(h.times[i]) <= growthSpan; i-- {
		x, y := h.times[i].Sub(h.times[last]).Seconds(), float64(h.sizes[i])-float64(h.sizes[last])
		n, sumX, sumY, sumXX, sumXY = n+1, sumX+x, sumY+y, sumXX+x*x, sumXY+x*y
	}
	if n < minGrowthSamples {
		return 0, false
	}
	return (n*sumXY - sumX*sumY) / (n*sumXX - sumX*sumX), true
}
