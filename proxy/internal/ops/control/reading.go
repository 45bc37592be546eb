package control

import (
	"context"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// maxReaders is how many commands may read queues at once.
const maxReaders = 32

// reading is one command's use of a slot's queue.
type reading struct {
	*slots.Queue
	slots.Span
	// applied is where the queue begins, and delivery what the consumer has, when the span was taken.
	applied  protocol.LSN
	delivery feedback.Delivery
	ctx      context.Context
}

// read calls use with a slot's queue.
func (s *Server) read(ctx context.Context, name protocol.SlotName, use func(*reading) error) error {
	if s.readers.Add(1) > maxReaders {
		s.readers.Add(-1)
		return protocol.Errorf(protocol.TooManyConnections, "%d commands are reading queues already", maxReaders).
			WithHint("One that is piped into a pager counts until that ends.")
	}
	defer s.readers.Add(-1)
	q, err := s.Slots.Queue(name)
	if err != nil {
		return err
	}
	r := &reading{Queue: q, ctx: ctx}
	if err := r.refresh(); err != nil {
		return err
	}
	return use(r)
}

func (r *reading) refresh() (err error) {
	r.Span, err = r.Queue.Span()
	r.delivery, _ = r.Progress()
	r.applied = max(r.Start, r.delivery.Applied(r.Reported))
	return err
}

func (r *reading) scan(from, until protocol.LSN) *queue.Scanner {
	return queue.NewScanner(r.Locate, from, until, r.ctx.Err)
}
