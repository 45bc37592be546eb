package failover

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// The pause between two nudges grows by half each time, from minNudge to maxNudge. It starts over after twice
// maxNudge without a nudge.
const minNudge, maxNudge = 200 * time.Millisecond, 15 * time.Second

// primary is the one connection on which the upstream's slots are read. It is safe for concurrent use.
type primary struct {
	dialer  *upstream.Dialer
	cluster *cluster.Cluster
	log     *zap.Logger

	// seen has the last slots that were read. It needs no lock, so it is available while a read hangs.
	seen atomic.Pointer[upstream.ServerSlots]

	mu sync.Mutex
	// cancel ends the reads of conn.
	cancel      context.CancelFunc
	conn        *upstream.Conn
	interrupted <-chan struct{}
	last        sources
	nudgedAt    time.Time
	nudgePause  time.Duration
}

// sources are the upstream's slots at one moment. They are immutable.
type sources struct {
	slots    upstream.ServerSlots
	timeline protocol.TimelineID
	// standby says that the upstream is itself a standby.
	standby bool
	readAt  time.Time
}

// read returns the upstream's slots, and reads them again unless the last read is younger than age. The connection is
// bound to ctx and outlives the call, so ctx must last as long as the relay runs.
func (p *primary) read(ctx context.Context, age time.Duration) (sources, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.connect(ctx); err != nil || time.Since(p.last.readAt) < age {
		return p.last, err
	}
	slots, err := p.conn.Slots()
	if err != nil {
		p.closeLocked()
		return p.last, err
	}
	p.last.slots, p.last.readAt = slots, time.Now()
	p.seen.Store(&slots)
	return p.last, nil
}

// remembered returns the last slots that were read, if any.
func (p *primary) remembered() upstream.ServerSlots {
	if slots := p.seen.Load(); slots != nil {
		return *slots
	}
	return nil
}

func (p *primary) connect(ctx context.Context) error {
	select {
	case <-p.interrupted:
		p.closeLocked()
	default:
	}
	if p.conn != nil {
		return nil
	}
	p.closeLocked()
	p.interrupted = p.cluster.Interrupted()
	ctx, p.cancel = notify.Until(ctx, p.interrupted, nil)
	conn, err := p.dialer.To(upstream.Target{Mode: upstream.Logical}).Dial(ctx, upstream.ForSlotSync)
	if err != nil {
		return err
	}
	identity, err := conn.Identify()
	if err == nil {
		err = p.cluster.Admit(identity.Timeline)
	}
	if err == nil {
		err = p.cluster.Verify(conn)
	}
	if err != nil {
		conn.Close()
		return err
	}
	p.conn, p.last.timeline, p.last.standby, p.last.readAt = conn, identity.Timeline, conn.Standby(), time.Time{}
	return nil
}

// nudge has the primary log its running transactions, unless it did so too recently. It returns the pause before the
// next nudge. fresh says that a slot has just begun to wait for such a record.
func (p *primary) nudge(fresh bool) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	if fresh || time.Since(p.nudgedAt) > 2*maxNudge {
		p.nudgePause = minNudge
	}
	if p.conn == nil || p.last.standby || time.Since(p.nudgedAt) < p.nudgePause {
		return p.nudgePause
	}
	if err := p.conn.LogRunningTransactions(p.dialer.Name() + "_snapshot"); err != nil {
		p.log.Debug("could not have the primary log its running transactions", zap.Error(err))
		p.closeLocked()
	}
	p.nudgedAt, p.nudgePause = time.Now(), min(p.nudgePause*3/2, maxNudge)
	return p.nudgePause
}

func (p *primary) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closeLocked()
}

func (p *primary) closeLocked() {
	if p.cancel != nil {
		p.cancel()
	}
	if p.conn != nil {
		p.conn.Close()
		p.conn = nil
	}
}
