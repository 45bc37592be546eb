package logical

import (
	"context"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// inquirer asks for the primary's status on a feed's stream, one request at a time. That stream is in the consumers'
// database, and its server has shown the history that they have got, so its positions mean the same to them.
type inquirer struct {
	inquiries *feeds.Inquiries
	stream    *upstream.Stream
	// inRecovery says that the stream comes from a standby, which would end it with an error if it were asked.
	inRecovery bool
	answers    chan protocol.PrimaryStatus
}

// newInquirer must be called before the stream is read on another goroutine.
func newInquirer(in *intake) *inquirer {
	return &inquirer{
		inquiries: &in.feed.Inquiries, stream: in.stream, inRecovery: in.conn.Standby(),
		answers: make(chan protocol.PrimaryStatus, 1),
	}
}

// answered is given each status that the stream brings. There is at most one for each request, so it never blocks.
func (q *inquirer) answered(status protocol.PrimaryStatus) { q.answers <- status }

// run runs beside the stream.
func (q *inquirer) run(ctx context.Context) {
	for inquiry := q.inquiries.Take(ctx); inquiry != nil; inquiry = q.inquiries.Take(ctx) {
		inquiry.Finish(q.ask(ctx))
	}
}

func (q *inquirer) ask(ctx context.Context) (protocol.PrimaryStatus, error) {
	if q.inRecovery {
		return protocol.PrimaryStatus{}, feeds.ErrInRecovery
	}
	q.stream.RequestPrimaryStatus()
	select {
	case status := <-q.answers:
		return status, nil
	case <-ctx.Done():
		return protocol.PrimaryStatus{}, feeds.ErrUnanswered
	}
}
