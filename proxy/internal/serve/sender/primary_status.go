package sender

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots/feeds"
)

// inquiryInterval is how often a request that waits looks whether its slot has gone over to another feed.
const inquiryInterval = time.Second

// Inquirer gets the primary's status for a logical consumer.
type Inquirer interface {
	// Inquiries returns those of the feed that brings the slot's newest changes.
	Inquiries() (*feeds.Inquiries, error)
}

// statusExchange has a consumer's requests for the primary's status, and their answers.
//
// An answer passes whatever is queued or held, as it does on a direct stream. That is safe, since the subscriber then
// waits until it has flushed the answer's position, and no keepalive passes an item that is still to come.
type statusExchange struct {
	// requests counts those that have not joined an inquiry yet.
	requests  atomic.Int64
	requested notify.Signal
	// answers goes to the writing side.
	answers chan statusAnswer
}

// statusAnswer is a status that answers a number of requests.
type statusAnswer struct {
	status   protocol.PrimaryStatus
	requests int64
}

func (l *link) handleStatusRequest(body []byte) error {
	if err := protocol.CheckPrimaryStatusRequest(body); err != nil {
		return err
	}
	l.exchange.requests.Add(1)
	l.exchange.requested.Raise()
	return nil
}

// fetchStatuses gets the answers to the consumer's requests, until that fails or ctx ends.
func (l *link) fetchStatuses(ctx context.Context) error {
	for {
		select {
		case <-l.exchange.requested:
		case <-ctx.Done():
			return nil
		}
		// The count comes first, so that the status is younger than each of those requests.
		requests := l.exchange.requests.Swap(0)
		status, err := l.inquire(ctx)
		if err != nil {
			return err
		}
		select {
		case l.exchange.answers <- statusAnswer{status: status, requests: requests}:
			l.wake.Raise()
		case <-ctx.Done():
			return nil
		}
	}
}

// inquire waits for a status that the primary reads from now on, however long the upstream is away. A subscriber
// never repeats its request.
func (l *link) inquire(ctx context.Context) (protocol.PrimaryStatus, error) {
	var asked *feeds.Inquiries
	var inquiry *feeds.Inquiry
	for ctx.Err() == nil {
		current, err := l.Inquirer.Inquiries()
		if err != nil {
			return protocol.PrimaryStatus{}, err
		}
		if current != asked {
			asked, inquiry = current, current.Join()
		}
		notify.Pause(ctx, inquiryInterval, inquiry.Done())
		if !notify.Fired(inquiry.Done()) {
			continue
		}
		status, err := inquiry.Result()
		switch {
		case errors.Is(err, feeds.ErrUnanswered):
		case errors.Is(err, feeds.ErrInRecovery) && l.IsRelay: // The error would fail all the consumers of its feed.
			notify.Pause(ctx, inquiryInterval, nil)
		default:
			return status, err
		}
		asked = nil
	}
	return protocol.PrimaryStatus{}, context.Cause(ctx)
}

// sendStatuses sends the answers that have come, one for each request.
func (l *link) sendStatuses() error {
	if len(l.exchange.answers) == 0 {
		return nil
	}
	answer := <-l.exchange.answers
	for range answer.requests {
		if err := l.Conn.Write(answer.status.Append(nil)); err != nil {
			return err
		}
	}
	return nil
}
