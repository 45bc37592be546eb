// Package physical streams WAL from the upstream into the spool, and reports the consumers' claims back.
//
// It is the only writer of the WAL log. Nothing is acknowledged before it is durable, nor before the
// upstream's WAL has been found to continue the spool's. What it learns of the upstream it notes in the Cluster.
package physical

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/wal"
)

// Claims are what the physical consumers ask the relay to keep.
type Claims interface {
	Summary() feedback.Summary
	// Changed has a value whenever Summary may have changed since it was last received from.
	Changed() <-chan struct{}
	// Serves reports whether a standby streams on a slot, or has and may come back.
	Serves(slot protocol.SlotName) bool
}

// Forks is told of the upstream's promotions.
type Forks interface {
	// CutBack durably moves positions past a fork back to it.
	CutBack(fork protocol.LSN) error
	// Track takes in the upstream's history, and the slot that it had as a standby. It reports a change.
	Track(history protocol.History, promoted protocol.SlotName) (changed bool, err error)
}

// Copy is the relay's view of its mirror, or of its archive.
type Copy interface {
	// WALCeiling returns how far WAL may be acknowledged, and Moved is closed once that may be further.
	WALCeiling() protocol.LSN
	Moved() <-chan struct{}
}

// Options are a Receiver's collaborators.
type Options struct {
	Cluster *cluster.Cluster
	Dialer  *upstream.Dialer
	WAL     *wal.Log
	Room    *ingest.Room
	Claims  Claims
	Forks   Forks
	// Archive is nil in a mirror.
	Mirror, Archive Copy
	// Begin, if set, returns where an unused log is to begin. Otherwise that is the upstream's present.
	Begin func() protocol.LSN
	// BeforeDial is called before each connection with the error of the one before.
	// If it fails, so does the attempt.
	BeforeDial func(ctx context.Context, previous error) error
	Log        *zap.Logger
}

// Receiver keeps the WAL stream going, whatever happens to the upstream.
type Receiver struct {
	Options
	checker Checker
	// horizon is that of the running stream, once the upstream has been seen to continue the spool.
	horizon atomic.Pointer[horizonMover]
}

// New returns a receiver that has not connected yet.
func New(options Options) *Receiver {
	return &Receiver{Options: options, checker: NewChecker(options.Dialer.Name(), options.WAL)}
}

// Run streams and reconnects until ctx ends. It fails only if the relay must not run.
func (r *Receiver) Run(ctx context.Context) error {
	loop := ingest.Loop{Failed: r.failed, MaxPause: r.maxPause}
	if !r.Cluster.Physical() {
		r.warnOfOldSlot()
		loop.Attempt = r.watch
		return loop.Run(ctx)
	}
	var previous error
	loop.Attempt = func(ctx context.Context) (gotAnywhere bool, err error) {
		began := time.Now()
		previous = r.Cluster.OnPrimary(ctx, func(ctx context.Context) error {
			r.awaitRoom(ctx)
			if err := r.BeforeDial(ctx, previous); err != nil {
				return err
			}
			return r.connectAndStream(ctx)
		})
		return r.Cluster.Status().State == feedback.StreamRunning && time.Since(began) > time.Second, previous
	}
	return loop.Run(ctx)
}

// failed notes why the relay is not streaming. It returns an error if the relay must not run.
func (r *Receiver) failed(cause error) error {
	if taken, is := errors.AsType[cluster.NameTakenError](cause); is {
		return taken.Unwrap()
	}
	state := feedback.StreamConnecting
	if cluster.Halts(cause) {
		state = feedback.StreamHalted
	} else if ingest.NoRoom(cause) {
		state = feedback.StreamPaused
	}
	r.Cluster.NoteFailure(state, cause)
	return nil
}

// maxPause keeps the back-off short while a failover waits for the relay.
func (r *Receiver) maxPause() time.Duration {
	if r.Cluster.SeeksPrimary() {
		return cluster.SurveyInterval
	}
	return ingest.MaxBackoff
}

// connectAndStream uses one connection for as long as it lasts.
func (r *Receiver) connectAndStream(ctx context.Context) error {
	conn, err := r.Dialer.Dial(ctx, upstream.ForWAL)
	if err != nil {
		return err
	}
	r.Cluster.NoteAddress(conn.RemoteAddr().String())
	release := conn.Anchor()
	for first := true; err == nil; first = false {
		err = r.streamTimeline(ctx, conn, first)
	}
	release()
	conn.Close()
	ingest.CancelIfStalled(ctx, conn, err, r.Cluster.SenderTimeout(), r.Log)
	return err
}

// ConfirmHorizon returns once the upstream slot is known to hold the consumers'
// present horizon. It fails if the relay is not streaming.
func (r *Receiver) ConfirmHorizon(ctx context.Context) error {
	mover := r.horizon.Load()
	if mover == nil {
		return errNotStreaming
	}
	return mover.confirm(ctx)
}
