package physical

import (
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// reporter is everything that goes up one stream. A failed write closes the
// connection, which the intake notices, so its methods return no error for that.
type reporter struct {
	ctx      context.Context
	receiver *Receiver
	conn     *upstream.Conn

	// horizonChanged and confirmations lead to reportHorizon, which alone uses horizon.
	horizonChanged notify.Signal
	confirmations  chan chan error
	horizon        feedback.UpstreamHorizon

	mu      sync.Mutex
	trusted bool
	summary feedback.Summary
	mode    feedback.AckMode
	// wanted is the horizon that reportHorizon last went by.
	wanted protocol.Horizon
	// reported is the last status, as it was before an answer left out its flush.
	reported protocol.StandbyStatus
	// waiting has an entry for each of our reply requests that is not answered yet.
	waiting []chan struct{}
	buf     []byte
}

func newReporter(ctx context.Context, r *Receiver, conn *upstream.Conn, horizon feedback.UpstreamHorizon) *reporter {
	return &reporter{
		ctx: ctx, receiver: r, conn: conn, horizon: horizon, summary: r.Claims.Summary(), mode: r.ackMode(),
		horizonChanged: notify.NewSignal(), confirmations: make(chan chan error),
	}
}

// trust allows positions to be reported. Until then they could release commits whose
// WAL only looks like the spool's.
func (p *reporter) trust() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trusted = true
}

func (p *reporter) statusLocked(answering bool) protocol.StandbyStatus {
	if !p.trusted {
		return protocol.StandbyStatus{}
	}
	return p.summary.Status(p.mode, p.receiver.wal.View().End(), answering)
}

func (p *reporter) sendLocked(status protocol.StandbyStatus) {
	p.buf = status.Append(p.buf[:0], time.Now())
	_ = p.conn.Write(p.buf)
}

// acknowledge reports the positions if they have changed.
func (p *reporter) acknowledge() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if status := p.statusLocked(false); status != p.reported {
		p.reported = status
		p.sendLocked(status)
	}
}

// answer replies to the upstream's request.
func (p *reporter) answer() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reported = p.statusLocked(false)
	p.sendLocked(p.statusLocked(true))
}

// ping reports the positions and asks for a reply, which closes the returned channel.
func (p *reporter) ping() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reported = p.statusLocked(false)
	status, done := p.reported, make(chan struct{})
	status.ReplyRequested, p.waiting = true, append(p.waiting, done)
	p.sendLocked(status)
	return done
}

// answered notes a reply. The upstream sends one for each request, in order.
func (p *reporter) answered() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiting) > 0 {
		close(p.waiting[0])
		p.waiting = p.waiting[1:]
	}
}

// reportPositions passes on the consumers' progress, and pings.
func (p *reporter) reportPositions() {
	r := p.receiver
	ticker := time.NewTicker(r.PingInterval())
	defer ticker.Stop()
	p.ping()
	for {
		select {
		case <-r.Claims.Changed():
			claims := p.refresh()
			p.acknowledge()
			notify.Rest(p.ctx, claims)
		case <-ticker.C:
			p.refresh()
			p.ping()
		case <-p.ctx.Done():
			return
		}
	}
}

func (p *reporter) refresh() (claims int) {
	summary, mode := p.receiver.Claims.Summary(), p.receiver.ackMode()
	p.mu.Lock()
	defer p.mu.Unlock()
	if summary.Horizon() != p.wanted {
		p.horizonChanged.Raise()
	}
	p.summary, p.mode = summary, mode
	return summary.Claims
}
