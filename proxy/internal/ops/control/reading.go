package control

import (
	"context"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
	"github.com/walrelay/walrelay/proxy/internal/audit"
	"github.com/walrelay/walrelay/proxy/internal/jobs/present"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// maxReaders is how many commands may read queues at once.
const maxReaders = 32

// slotItems gives access to the items of a slot's queue. queueItems implements it, and documents the methods.
type slotItems interface {
	Span() (slots.Span, error)
	Locate(pos protocol.LSN) (*queue.Source, error)
	AwaitPresent(ctx context.Context, xid protocol.XID) (running bool)
}

// queueItems are the items of a slot's queue.
type queueItems struct {
	*slots.Queue
	present present.Waiter
}

// AwaitPresent waits a moment for the queue to have all that has committed on the upstream. It reports whether the
// transaction xid was still running then.
func (q queueItems) AwaitPresent(ctx context.Context, xid protocol.XID) (running bool) {
	return q.present.AwaitShare(ctx, q.Share(), xid)
}

// reading is one command's use of a slot's queue.
type reading struct {
	gate  *gates.Gate
	items slotItems
	// steer edits the gate. The slot's stream waits while edit runs, so edit must not read much of the spool.
	steer func(ctx context.Context, actor audit.Actor, edit func(steering) error) (admin.Outcome, error)

	// Span, applied and delivery are as of the last refresh. The consumer has applied the items before applied.
	slots.Span
	applied  protocol.LSN
	delivery feedback.Delivery
}

// read calls use with a slot's queue.
func (s *Server) read(name protocol.SlotName, use func(*reading) error) error {
	readers := s.readers.Add(1)
	defer s.readers.Add(-1)
	if readers > maxReaders {
		return protocol.Errorf(protocol.TooManyConnections, "%d commands are reading queues already", maxReaders).
			WithHint("One that is piped into a pager counts until that ends.")
	}
	q, err := s.Slots.Queue(name)
	if err != nil {
		return err
	}
	r := &reading{gate: q.Gate, items: queueItems{Queue: q, present: s.Present}}
	r.steer = func(ctx context.Context, actor audit.Actor, edit func(steering) error) (admin.Outcome, error) {
		return s.steer(ctx, q, actor, edit)
	}
	if err := r.refresh(); err != nil {
		return err
	}
	err = use(r)
	if missing, is := errors.AsType[notFoundError](err); is && r.Parked && !missing.running {
		return missing.cause.WithDetail("%s", r.unseen()).
			WithHint("A stop point by --time or --lsn also holds there. To see the rest, raise the limit that parks the slot.")
	}
	return err
}

// unseen says which part of a parked slot's queue cannot be read.
func (r *reading) unseen() string {
	return fmt.Sprintf("The slot is parked, so its transactions from %s on are still on the upstream.", r.End)
}

// refresh looks again at where the queue begins and ends, and at what the consumer has. It does no I/O.
func (r *reading) refresh() (err error) {
	r.Span, err = r.items.Span()
	r.delivery, _ = r.gate.Progress()
	r.applied = max(r.Start, r.delivery.Applied(r.Reported))
	return err
}

// scan returns a scanner of the slot's items in [from, until).
func (r *reading) scan(from, until protocol.LSN) *queue.Scanner {
	return queue.NewScanner(r.items.Locate, from, until)
}

// needRows refuses what needs the rows of the slot's items, if it is asked for and the relay cannot read those.
func (r *reading) needRows(asked bool, what string) error {
	if !asked {
		return nil
	}
	source, err := r.items.Locate(r.End)
	if err != nil {
		return err
	}
	return source.NeedRows(what)
}
