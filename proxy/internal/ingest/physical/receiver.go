// Package physical streams WAL from the upstream into the spool, and reports the
// consumers' claims back.
//
// It is the only writer of the WAL log. Nothing is acknowledged before it is durable,
// nor before the upstream's WAL has been found to continue the spool's.
package physical

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/config"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

const (
	minBackoff = 100 * time.Millisecond
	maxBackoff = 5 * time.Second
)

// Claims are what the consumers ask the relay to keep.
type Claims interface {
	Summary() feedback.Summary
	// Changed has a value whenever Summary may have changed since it was last received from.
	Changed() <-chan struct{}
	// CutBack durably moves positions past a fork back to it.
	CutBack(fork protocol.LSN) error
	// Track takes in the upstream's history, and the slot that it had as a standby. It reports a change.
	Track(history protocol.History, promoted protocol.SlotName) (changed bool, err error)
	// Serves reports whether a standby streams on a slot, or has and may come back.
	Serves(slot protocol.SlotName) bool
}

// Room says whether the spool may grow.
type Room interface {
	// Full returns nil, ErrSpoolFull or ErrVolumeFull.
	Full() error
	// Wait returns once it is not full, or the context ends.
	Wait(ctx context.Context)
}

// Tenure says whether the relay is still the one that may use its names on the upstream.
type Tenure interface {
	// Claim is called on each connection before anything is changed there.
	Claim(ctx context.Context, dialer *upstream.Dialer, conn *upstream.Conn) error
	// Marked reports whether it has succeeded, and Unreached is called when it could not be tried.
	Marked() bool
	Unreached()
}

// Options are a Receiver's settings and collaborators.
type Options struct {
	Config config.Upstream
	Dialer *upstream.Dialer
	Spool  *spool.Spool
	Claims Claims
	Room   Room
	Tenure Tenure
	// Begin, if set, returns where an unused log is to begin. Otherwise that is the upstream's present.
	Begin func() protocol.LSN
	// BeforeDial is called before each connection with the error of the one before.
	// If it fails, so does the attempt.
	BeforeDial func(ctx context.Context, previous error) error
	Log        *zap.Logger
}

// State is what the receiver is doing.
type State string

// The states.
const (
	Connecting State = "connecting"
	Streaming  State = "streaming"
	// Reachable stands for Streaming in a relay that takes no WAL.
	Reachable State = "reachable"
	// Paused means that the spool is full.
	Paused State = "paused"
	// Halted means that the upstream's WAL does not continue the spool's. The receiver
	// keeps checking, but it usually takes an operator.
	Halted State = "halted"
)

// Status is a snapshot of the receiver.
type Status struct {
	State State
	Since time.Time
	// Address is the server last reached, or else the first one configured.
	Address string
	// Problem says why it is not streaming.
	Problem *protocol.Error
	// DeadEnd says why the spool's WAL will get no further: a gap, a fork or another cluster. Unlike
	// Problem, it outlasts an outage and a restart, until a server is seen to continue the spool.
	DeadEnd *protocol.Error
	// AtDeadEnd is closed when DeadEnd is next set.
	AtDeadEnd <-chan struct{}
	// Warning says why the upstream may not be keeping the rows that consumers need.
	Warning string
	// Ack is the mode in force.
	Ack feedback.AckMode
	// UpstreamEnd is how far the upstream's WAL was last known to reach.
	UpstreamEnd protocol.LSN
}

// Receiver keeps one stream going, whatever happens to the upstream.
type Receiver struct {
	Options
	wal *spool.WAL

	// storeMu orders the changes of record.
	storeMu     sync.Mutex
	record      atomic.Pointer[spool.Upstream]
	upstreamEnd atomic.Uint64
	// reporter is nil between streams.
	reporter atomic.Pointer[reporter]

	// chosen says that the last survey of the hosts found one primary. standbySlots has the
	// slot that each address used as a standby.
	chosen                            atomic.Bool
	standbySlots                      sync.Map
	interrupted, progressed, lookSoon notify.Broadcast
	// deadEnd fires under mu.
	deadEnd notify.Broadcast

	mu     sync.Mutex
	status Status
}

// New returns a receiver that has not connected yet.
func New(options Options) (*Receiver, error) {
	record, err := options.Spool.Catalog().Upstream()
	if err != nil {
		return nil, err
	}
	if name := options.Dialer.Name(); record.Slot != "" && record.Slot != name {
		return nil, protocol.Errorf(protocol.InvalidParameterValue,
			"the data directory belongs to the relay named %q, not %q", record.Slot, name).
			WithHint("Start it with --name %s, or give this relay a directory of its own.", record.Slot)
	}
	r := &Receiver{Options: options, wal: options.Spool.WAL()}
	r.record.Store(&record)
	r.status = Status{State: Connecting, Since: time.Now(), Address: options.Dialer.Address(), DeadEnd: record.DeadEnd}
	if view := r.wal.View(); options.Config.Physical && view.Started() && record.End > view.End() {
		r.upstreamEnd.Store(uint64(record.End))
	}
	return r, nil
}

// Run streams and reconnects until ctx ends. It fails only if the relay must not run.
func (r *Receiver) Run(ctx context.Context) error {
	if !r.Config.Physical {
		return r.watch(ctx)
	}
	var previous error
	for backoff := minBackoff; ; backoff = r.longer(backoff) {
		began := time.Now()
		previous = r.onPrimary(ctx, func(ctx context.Context) error {
			r.awaitRoom(ctx)
			if err := r.BeforeDial(ctx, previous); err != nil {
				return err
			}
			return r.connectAndStream(ctx)
		})
		if ctx.Err() != nil {
			return nil //nolint:nilerr // The relay was told to stop.
		}
		if taken, ok := errors.AsType[nameTakenError](previous); ok {
			return taken.error
		}
		if s := r.Status(); s.State == Streaming && time.Since(began) > time.Second {
			backoff = minBackoff
		}
		r.noteFailure(previous)
		if !notify.Pause(ctx, backoff, nil) {
			return nil
		}
	}
}

// longer returns the next back-off. It stays short while a failover waits for the relay.
func (r *Receiver) longer(backoff time.Duration) time.Duration {
	if r.Dialer.Follows() && !r.chosen.Load() {
		return min(2*backoff, surveyInterval)
	}
	return min(2*backoff, maxBackoff)
}

// connectAndStream uses one connection for as long as it lasts.
func (r *Receiver) connectAndStream(ctx context.Context) error {
	conn, err := r.Dialer.Dial(ctx, upstream.ForWAL)
	if err != nil {
		return err
	}
	r.update(func(s *Status) { s.Address = conn.RemoteAddr().String() })
	release := conn.Anchor()
	for first := true; err == nil; first = false {
		err = r.streamTimeline(ctx, conn, first)
	}
	release()
	conn.Close()
	r.CancelIfStalled(ctx, conn, err)
	return err
}

// CancelIfStalled comes after a stream has ended with that cause. A stalled walsender keeps its slot
// until its own timeout, so one that has none is canceled. Any other is left be: blocked on
// sending the error, it would never time out.
func (r *Receiver) CancelIfStalled(ctx context.Context, conn *upstream.Conn, cause error) {
	if errors.Is(cause, upstream.ErrStalled) && r.SenderTimeout() == 0 {
		if err := conn.Cancel(ctx); err != nil {
			r.Log.Debug("could not cancel the stalled walsender", zap.Error(err))
		}
	}
}

// Status returns the present state.
func (r *Receiver) Status() Status {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.status
	s.Ack, s.UpstreamEnd = r.ackMode(), protocol.LSN(r.upstreamEnd.Load())
	s.AtDeadEnd = r.deadEnd.Next()
	return s
}

func (r *Receiver) atDeadEnd() bool { return r.Status().DeadEnd != nil }

func (r *Receiver) update(change func(*Status)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	before := r.status.State
	change(&r.status)
	if r.status.State != before {
		r.status.Since = time.Now()
	}
}

// noteFailure records why streaming ended, and logs it unless it is a repeat.
func (r *Receiver) noteFailure(err error) {
	r.Tenure.Unreached()
	state, level, problem := Connecting, zap.WarnLevel, protocol.Describe(err)
	if _, halted := errors.AsType[haltError](err); halted {
		state, level = Halted, zap.ErrorLevel
	} else if NoRoom(err) {
		state = Paused
	}
	wasDiverged := r.Diverged() != nil
	r.update(func(s *Status) {
		if state == Halted && !problem.Code.Transient() {
			s.DeadEnd = problem
			r.deadEnd.Fire()
		}
		if s.Problem == nil || s.Problem.Message != problem.Message {
			fields := []zap.Field{zap.String("state", string(state)), zap.Error(err)}
			for key, text := range map[string]string{"detail": problem.Detail, "hint": problem.Hint} {
				if text != "" {
					fields = append(fields, zap.String(key, text))
				}
			}
			r.Log.Log(level, "not streaming from the upstream", fields...)
		}
		s.State, s.Problem = state, problem
	})
	if !wasDiverged && r.Diverged() != nil {
		r.interrupted.Fire()
	}
	r.storeShortfall()
}

// ConfirmHorizon returns once the upstream slot is known to hold the consumers'
// present horizon. It fails if the relay is not streaming.
func (r *Receiver) ConfirmHorizon(ctx context.Context) error {
	reporter := r.reporter.Load()
	if reporter == nil {
		return errNotStreaming
	}
	return reporter.confirmHorizon(ctx)
}
