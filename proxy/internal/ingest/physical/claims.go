package physical

import (
	"sync/atomic"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
)

// streamClaims says what goes up one WAL stream. Each summary that it reads also goes to the horizon's mover.
type streamClaims struct {
	receiver *Receiver
	horizon  *horizonMover
	// trusted allows positions to be reported. Before the upstream has been seen to continue
	// the spool, they could release commits whose WAL only looks like the spool's.
	trusted atomic.Bool
	// mode is the one that was in force at the last Read.
	mode atomic.Pointer[feedback.AckMode]
}

func (c *streamClaims) Read() (feedback.Summary, ingest.Changes) {
	r := c.receiver
	changes := ingest.Changes{Slots: r.Claims.Changed(), Mirror: r.Mirror.Moved()}
	summary := r.Claims.Summary()
	if r.Archive != nil {
		changes.Archive = r.Archive.Moved()
		summary = summary.WithCeiling(r.Archive.WALCeiling())
	}
	c.mode.Store(new(r.Cluster.AckMode()))
	c.horizon.notice(summary.Horizon())
	return summary.WithCeiling(r.Mirror.WALCeiling()), changes
}

func (c *streamClaims) Status(summary feedback.Summary, answering bool) protocol.StandbyStatus {
	if !c.trusted.Load() {
		return protocol.StandbyStatus{}
	}
	return summary.Status(*c.mode.Load(), c.receiver.WAL.View().End(), answering)
}
