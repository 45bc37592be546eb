package physical

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// horizonRetry is the pause after a failure to lower the upstream slot's xmin.
const horizonRetry = 2 * time.Second

var errNotStreaming = errors.New("the relay is not streaming from the upstream")

// horizonMover keeps the upstream slot's xmins at the consumers' oldest, for one stream.
// It has a goroutine of its own because lowering an xmin takes a second connection.
type horizonMover struct {
	receiver *Receiver
	conn     *upstream.Conn
	changed  notify.Signal
	// confirmations are requests to move now. Each is answered with the result, once the upstream has processed it.
	confirmations chan chan error
	// ended is closed when run returns.
	ended chan struct{}
	// onSlot is what the upstream slot is known to have. Only run uses it.
	onSlot feedback.UpstreamHorizon

	mu sync.Mutex
	// aim is the horizon that the last move went by.
	aim protocol.Horizon
}

func newHorizonMover(r *Receiver, conn *upstream.Conn, onSlot feedback.UpstreamHorizon) *horizonMover {
	return &horizonMover{
		receiver: r, conn: conn, onSlot: onSlot,
		changed: notify.NewSignal(), confirmations: make(chan chan error), ended: make(chan struct{}),
	}
}

// notice wakes the mover if the consumers' horizon is not the one that it last went by.
func (h *horizonMover) notice(horizon protocol.Horizon) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if horizon != h.aim {
		h.changed.Raise()
	}
}

func (h *horizonMover) run(ctx context.Context, reporter *ingest.Reporter) {
	defer close(h.ended)
	var confirmed chan error
	for {
		err := h.move(ctx, reporter)
		if ctx.Err() != nil {
			return
		}
		h.warn(err)
		if confirmed != nil {
			if err == nil {
				err = roundTrip(ctx, reporter)
			}
			confirmed <- err
			confirmed = nil
		}
		// After a failure, wait out the pause even if the horizon moves.
		changed, retry := h.changed, (<-chan time.Time)(nil)
		if err != nil {
			changed, retry = nil, time.After(horizonRetry)
		}
		select {
		case <-changed:
		case <-retry:
		case confirmed = <-h.confirmations:
		case <-ctx.Done():
			return
		}
	}
}

func (h *horizonMover) move(ctx context.Context, reporter *ingest.Reporter) error {
	// A confirmation must go by the claims as they are now, and not by the reporter's last summary.
	h.mu.Lock()
	aim := h.receiver.Claims.Summary().Horizon()
	h.aim = aim
	h.mu.Unlock()
	plan := h.onSlot.Plan(aim)
	if plan.InterimXmin == 0 {
		h.send(plan.Messages...)
		return nil
	}
	if err := h.lower(ctx, reporter, plan); err != nil {
		h.send(aim) // Whatever of it is no lower still takes effect.
		return fmt.Errorf("could not lower the upstream slot's xmin, which takes a second replication connection: %w", err)
	}
	return nil
}

// lower clears and sets the slot's xmins while a second connection holds them.
func (h *horizonMover) lower(ctx context.Context, reporter *ingest.Reporter, plan feedback.HorizonPlan) error {
	holder, err := h.receiver.Dialer.Dial(ctx, upstream.ForXminHolder)
	if err != nil {
		return err
	}
	defer holder.Close()
	stream, err := holder.StartAtEnd("")
	if err != nil {
		return err
	}
	if err := holder.Write(protocol.Horizon{Xmin: plan.InterimXmin}.Append(nil, time.Now())); err != nil {
		return err
	}
	if err := stream.RoundTrip(); err != nil {
		return err
	}
	h.send(plan.Messages...)
	return roundTrip(ctx, reporter)
}

// send writes hot standby feedback messages in one write, so that a crash cannot come between them.
func (h *horizonMover) send(messages ...protocol.Horizon) {
	var buf []byte
	for _, m := range messages {
		buf, h.onSlot = m.Append(buf, time.Now()), h.onSlot.Sent(m)
	}
	if buf != nil {
		_ = h.conn.Write(buf) // A failure closes the connection, which the intake notices.
	}
}

// roundTrip returns once the upstream has processed everything sent so far.
func roundTrip(ctx context.Context, reporter *ingest.Reporter) error {
	select {
	case <-reporter.Ping():
		return nil
	case <-ctx.Done():
		return errNotStreaming
	}
}

// warn shows the result of a move in the relay's status.
func (h *horizonMover) warn(failure error) {
	if failure == nil {
		h.receiver.Cluster.NoteWarning("")
		return
	}
	first := h.receiver.Cluster.NoteWarning(failure.Error())
	if first {
		h.receiver.Log.Warn("queries on standbys may be canceled", zap.Error(failure))
	}
}

// confirm returns once the upstream slot holds the consumers' present horizon.
func (h *horizonMover) confirm(ctx context.Context) error {
	result := make(chan error, 1)
	for request := h.confirmations; ; request = nil {
		select {
		case request <- result:
		case err := <-result:
			return err
		case <-h.ended:
			return errNotStreaming
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}
