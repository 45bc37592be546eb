package ingest

import (
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

// Changes are the channels that tell of a change to a stream's claims. Those that are not needed are nil.
type Changes struct {
	// Slots tells of the consumers' progress, Guard of the failover guard's, Mirror of the mirror's, and Archive
	// of the archive's.
	Slots, Guard, Mirror, Archive <-chan struct{}
	// Synchrony tells of a change to whom the upstream waits for.
	Synchrony <-chan struct{}
}

// Claims say what may be reported up one stream.
type Claims interface {
	// Read sums up the claims as they are now. It takes its channels first, so that no change is missed.
	Read() (feedback.Summary, Changes)
	// Status returns the positions to report, given the last summary. It is called under the
	// reporter's lock. answering says that the other end has asked for a reply.
	Status(summary feedback.Summary, answering bool) protocol.StandbyStatus
}

// Writer is the sending side of a replication connection.
type Writer interface {
	Write(parts ...[]byte) error
}

// Reporter sends a stream's status messages. A failed write closes the connection,
// which the reading side notices, so its methods return no error. It is safe for concurrent use.
type Reporter struct {
	conn   Writer
	claims Claims
	// interval is how often it asks for a reply.
	interval time.Duration

	mu      sync.Mutex
	summary feedback.Summary
	// reported is the last status, as it was before an answer left out its flush position.
	reported protocol.StandbyStatus
	// waiting has an entry for each of our requests for a reply that is not answered yet.
	waiting []chan struct{}
	buf     []byte
}

// NewReporter returns a reporter that has sent nothing yet.
func NewReporter(conn Writer, claims Claims, pingInterval time.Duration) *Reporter {
	summary, _ := claims.Read()
	return &Reporter{conn: conn, claims: claims, interval: pingInterval, summary: summary}
}

// Run passes on the consumers' progress, and asks for a reply now and then, until ctx ends.
func (r *Reporter) Run(ctx context.Context) {
	ticker := time.NewTicker(r.interval)
	defer ticker.Stop()
	pingIsDue := true
	for {
		summary, changes := r.claims.Read()
		r.mu.Lock()
		r.summary = summary
		r.mu.Unlock()
		if pingIsDue {
			r.Ping()
		} else {
			r.Acknowledge()
		}
		notify.Rest(ctx, summary.Claims)
		pingIsDue = false
		select {
		case <-changes.Slots:
		case <-changes.Guard:
		case <-changes.Mirror:
		case <-changes.Archive:
		case <-changes.Synchrony:
		case <-ticker.C:
			pingIsDue = true
		case <-ctx.Done():
			return
		}
	}
}

// Acknowledge reports the positions if they have changed.
func (r *Reporter) Acknowledge() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if status := r.claims.Status(r.summary, false); status != r.reported {
		r.reported = status
		r.sendLocked(status)
	}
}

// Interject sends a report of the caller's, and in the same write the usual one, which replaces it.
func (r *Reporter) Interject(status protocol.StandbyStatus) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reported = r.claims.Status(r.summary, false)
	_ = r.conn.Write(r.reported.Append(status.Append(nil, time.Now()), time.Now()))
}

// Ping reports the positions and asks for a reply. The reply closes the returned
// channel, and shows that the other end has processed everything sent before.
func (r *Reporter) Ping() <-chan struct{} {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reported = r.claims.Status(r.summary, false)
	status, replied := r.reported, make(chan struct{})
	status.ReplyRequested = true
	r.waiting = append(r.waiting, replied)
	r.sendLocked(status)
	return replied
}

// answer replies to the other end's request.
func (r *Reporter) answer() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.reported = r.claims.Status(r.summary, false)
	r.sendLocked(r.claims.Status(r.summary, true))
}

// answered notes a reply. A physical walsender sends one for each request, in order.
func (r *Reporter) answered() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.waiting) > 0 {
		close(r.waiting[0])
		r.waiting = r.waiting[1:]
	}
}

func (r *Reporter) sendLocked(status protocol.StandbyStatus) {
	r.buf = status.Append(r.buf[:0], time.Now())
	_ = r.conn.Write(r.buf)
}
