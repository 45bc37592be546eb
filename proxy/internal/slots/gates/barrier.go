package gates

import (
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Barrier keeps a stream before a position for a moment, so that a job finds the consumer exactly there. It is not
// stored, so a crash lifts it, and it leaves the operator's stop point alone.
type Barrier struct {
	Position protocol.LSN
	// Stamp is the time in the keepalives of a stream that stands at the barrier. A subscriber shows the last one in
	// pg_stat_subscription. That proves that it is this slot's consumer, and has applied all that was sent.
	Stamp time.Time
}

// Barrier returns the barrier, or nil if there is none. A barrier is immutable.
func (g *Gate) Barrier() *Barrier { return g.barrier.Load() }

// Bar puts the barrier at a position, or else right after the last item that the running stream has sent.
func (g *Gate) Bar(pos protocol.LSN) *Barrier {
	g.turn.Lock()
	defer g.turn.Unlock()
	defer g.Wake()
	g.stamp = max(time.Now().UnixMicro(), g.stamp+1)
	b := &Barrier{Position: max(pos, g.delivery.Passed, g.delivery.Started), Stamp: time.UnixMicro(g.stamp)}
	g.barrier.Store(b)
	return b
}

// Lift removes the barrier.
func (g *Gate) Lift() {
	g.barrier.Store(nil)
	g.Wake()
}

// Bars reports whether an item is at or past the barrier, which may be nil.
func (b *Barrier) Bars(item feedback.Item) bool { return b != nil && item.Position >= b.Position }
