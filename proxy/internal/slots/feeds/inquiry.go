package feeds

import (
	"context"
	"errors"
	"sync"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
)

var (
	// ErrUnanswered says that the feed's stream ended before the upstream answered an inquiry. Ask again.
	ErrUnanswered = errors.New("the feed's stream ended before the primary's status came")
	// ErrInRecovery is PostgreSQL's error for an inquiry that reaches a standby.
	ErrInRecovery error = protocol.Errorf(protocol.InternalError, "the primary status is unavailable during recovery")
)

// Inquiry is one request for the primary's status, on behalf of any number of consumers.
type Inquiry struct {
	done   chan struct{}
	status protocol.PrimaryStatus
	err    error
}

// Done is closed once the inquiry has its result.
func (i *Inquiry) Done() <-chan struct{} { return i.done }

// Result may be called once Done is closed.
func (i *Inquiry) Result() (protocol.PrimaryStatus, error) { return i.status, i.err }

// Finish gives the inquiry its result. It must be called once, by whoever took the inquiry.
func (i *Inquiry) Finish(status protocol.PrimaryStatus, err error) {
	i.status, i.err = status, err
	close(i.done)
}

// Inquiries passes consumers' requests for the primary's status to a feed's stream. The zero value is ready to use,
// and is safe for concurrent use.
//
// A status that is older than a request could have a subscriber remove rows too early. So no status is kept, and a
// consumer joins only an inquiry that has yet to be sent.
type Inquiries struct {
	mu sync.Mutex
	// unsent is nil while nobody waits for the next inquiry.
	unsent *Inquiry
	joined notify.Broadcast
}

// Join returns the inquiry that the stream will send next.
func (q *Inquiries) Join() *Inquiry {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.unsent == nil {
		q.unsent = &Inquiry{done: make(chan struct{})}
		q.joined.Fire()
	}
	return q.unsent
}

// Take waits for an inquiry, which nobody can join from then on. It returns nil if ctx ends.
func (q *Inquiries) Take(ctx context.Context) *Inquiry {
	for ctx.Err() == nil {
		q.mu.Lock()
		taken, joined := q.unsent, q.joined.Next()
		q.unsent = nil
		q.mu.Unlock()
		if taken != nil {
			return taken
		}
		select {
		case <-joined:
		case <-ctx.Done():
		}
	}
	return nil
}
