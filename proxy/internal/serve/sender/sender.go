// Package sender streams WAL or a feed from the spool to one consumer, as
// PostgreSQL's walsender does.
//
// Each stream has two goroutines. One only writes and the other only reads, so a
// consumer that has stopped reading still times out. Where the consumer may ask for the primary's
// status, a third waits for that. Streams share nothing but the spool and a memory.Pool.
// While they write, they keep none of its files open and no turn in the pool.
//
// Only what is durable is sent. A logical stream's keepalive never passes an item that
// is still to come, since the consumer confirms that position.
package sender

import (
	"time"

	"go.uber.org/zap"
	"golang.org/x/sync/semaphore"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ha/guard"
	"github.com/walrelay/walrelay/proxy/internal/memory"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/proxy/internal/wire"
	"github.com/walrelay/walrelay/spool/wal"
)

// Sender is what all streams have in common.
type Sender struct {
	wal       *wal.Log
	upstream  func() cluster.Status
	backfills *semaphore.Weighted
	guard     *guard.Guard
	budget    feedback.MemoryBudget
	pool      *memory.Pool
}

// New returns a sender for a spool's WAL. upstream returns the status that tells whether the WAL can still grow.
func New(walLog *wal.Log, upstream func() cluster.Status, guard *guard.Guard, budget feedback.MemoryBudget) *Sender {
	return &Sender{
		guard: guard, wal: walLog, upstream: upstream, backfills: semaphore.NewWeighted(int64(budget.Backfills())),
		budget: budget, pool: memory.NewPool(budget),
	}
}

// Progress is told how far a stream has sent, and what its consumer reports.
type Progress interface {
	Sent(pos protocol.LSN)
	Report(status protocol.StandbyStatus) error
	ReportHorizon(horizon protocol.Horizon) error
}

// Consumer is the other end of a stream.
type Consumer struct {
	Conn *wire.Conn
	// Dialer logs in as the consumer, for WAL that the spool does not have.
	Dialer   *upstream.Dialer
	Progress Progress
	// OnPrompt, if set, is given the function that asks the consumer for a report.
	OnPrompt func(prompt func())
	// Awaited, if set, reports whether a commit or another consumer may be waiting for this one's reports.
	Awaited func() bool
	// MayDecide, if set, is asked before each of the gate's decisions. Its error ends the stream.
	MayDecide func() error
	// Inquirer is nil unless the consumer may ask for the primary's status.
	Inquirer Inquirer
	// IsRelay says that the consumer is a relay downstream.
	IsRelay bool
	// Major is the upstream's major version.
	Major int
	// Timeout is how long the consumer may stay silent. Zero means no limit.
	Timeout time.Duration
	// Omit is what the consumer of an opaque plugin has not asked for.
	Omit protocol.Omissions
	// CopyFree is set for a subscriber that can apply in parallel. It returns where transactions may be grouped.
	CopyFree func() feedback.CopyFree
	Log      *zap.Logger
}
