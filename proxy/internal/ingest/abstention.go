package ingest

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// moveInterval is the least time between two moves of a physical slot whose stream abstains.
const moveInterval = 10 * time.Millisecond

// Abstention keeps a stream from counting as a synchronous standby. It wraps the stream's claims, and leaves the
// flush position out of their reports while the stream abstains. It is safe for concurrent use.
type Abstention struct {
	claims   Claims
	cluster  *cluster.Cluster
	abstains func() bool

	// wanted is the claims' last flush position, and moved the last one that went upstream.
	wanted, moved atomic.Uint64
	// withheld is raised when a new flush position is left out.
	withheld notify.Signal
}

// NewAbstention wraps a stream's claims. abstains is asked at each report, and after each change of the settings.
func NewAbstention(claims Claims, c *cluster.Cluster, abstains func() bool) *Abstention {
	return &Abstention{claims: claims, cluster: c, abstains: abstains, withheld: notify.NewSignal()}
}

// Read is that of the wrapped claims, and also tells of a change of the upstream's settings.
func (a *Abstention) Read() (feedback.Summary, Changes) {
	changed := a.cluster.SynchronyChanged()
	summary, changes := a.claims.Read()
	changes.Synchrony = changed
	return summary, changes
}

// Status is that of the wrapped claims, with only the write position while the stream abstains.
func (a *Abstention) Status(summary feedback.Summary, answering bool) protocol.StandbyStatus {
	status := a.claims.Status(summary, answering)
	if status.Flush == 0 { // PostgreSQL does not count such a report.
		return status
	}
	before := a.wanted.Swap(uint64(status.Flush))
	if !a.abstains() {
		a.NoteMoved(status.Flush)
		return status
	}
	if before != uint64(status.Flush) {
		a.withheld.Raise()
	}
	return protocol.StandbyStatus{Write: status.Write}
}

// Withheld says how far the stream's slot lags behind what the stream would have acknowledged.
func (a *Abstention) Withheld() feedback.Withheld {
	return feedback.Withheld{Wanted: protocol.LSN(a.wanted.Load()), Moved: protocol.LSN(a.moved.Load())}
}

// NoteMoved notes that the stream's slot has been moved to a position.
func (a *Abstention) NoteMoved(to protocol.LSN) { a.moved.Store(uint64(to)) }

// KeepMoving calls move whenever a physical stream abstains and its slot is due to be moved, until ctx ends.
func (a *Abstention) KeepMoving(ctx context.Context, slot protocol.SlotName, move func(to protocol.LSN)) {
	for notify.Pause(ctx, moveInterval, nil) {
		changed, withheld := a.cluster.SynchronyChanged(), a.Withheld()
		if a.abstains() && withheld.Due(a.cluster.Synchrony().Slots.Has(string(slot))) {
			move(withheld.Wanted)
			a.NoteMoved(withheld.Wanted)
		}
		select {
		case <-a.withheld:
		case <-changed:
		case <-ctx.Done():
		}
	}
}
