package resync

import (
	"context"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// This file brings the primary's snapshot and the subscriber to one position.

const (
	// poll is the first pause between two looks at what is about to happen, and slowPoll the longest.
	poll, slowPoll = 2 * time.Millisecond, 250 * time.Millisecond
	// consumerPatience is how long the slot may be without a consumer. stampPatience is how long the subscriber may take
	// to show the barrier's stamp once the slot's consumer has confirmed all before that.
	consumerPatience, stampPatience = 30 * time.Second, 5 * time.Second

	beginSnapshot = "BEGIN ISOLATION LEVEL REPEATABLE READ"
)

// until looks again and again, ever less often, until a function is done or fails, or ctx ends.
func until(ctx context.Context, look func() (done bool, err error)) error {
	for pause := poll; ; pause = min(pause+pause/2, slowPoll) {
		if done, err := look(); done || err != nil {
			return err
		}
		if !notify.Pause(ctx, pause, nil) {
			return context.Cause(ctx)
		}
	}
}

// awaitSubscriber returns once the subscriber shows that it stands at a barrier.
func (j *job) awaitSubscriber(ctx context.Context, q *slots.Queue, barrier *gates.Barrier) error {
	began, connected, pending := time.Now(), time.Now(), time.Now()
	return until(ctx, func() (bool, error) {
		arrived, err := j.Subscriber.Value(ctx, `SELECT true FROM pg_stat_subscription
			WHERE subid = %d AND relid IS NULL AND latest_end_time = '%s'`,
			j.sub.OID, barrier.Stamp.UTC().Format(time.RFC3339Nano))
		if err == nil && q.Barrier() != barrier {
			err = errForked
		}
		if err != nil || arrived != "" {
			return true, err
		}
		info, now := j.Slots.Describe(j.slot), time.Now()
		applied := max(info.Flushed, info.Replayed)
		if info.User != nil {
			connected = now
		}
		if info.User == nil || applied < barrier.Position {
			pending = now
		}
		switch delivery, _ := q.Progress(); {
		case delivery.Started > barrier.Position: // Such a stream shows no stamp.
			return false, protocol.Errorf(protocol.CannotConnectNow,
				"the consumer of replication slot %q has connected again, past the primary's snapshot", j.slot).
				WithHint("Run the command again.")
		case now.Sub(connected) > consumerPatience:
			return false, protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
				"replication slot %q has had no consumer for %s", j.slot, consumerPatience).
				WithHint("See the subscriber's log, and whether the subscription's connection leads to this relay.")
		case now.Sub(pending) > stampPatience:
			return false, j.notItsSubscriber("The slot's consumer is another, such as a clone of that server.")
		case now.Sub(began) > time.Second:
			j.report("waiting for the subscriber to get from %s to %s", applied, barrier.Position)
		}
		return false, j.obstacle(barrier.Position)
	})
}

var errForked error = protocol.Errorf(protocol.CannotConnectNow, "the primary has changed its timeline")

// brokenError says that a slot's stream cannot get to the present.
type brokenError struct{ error }

func (e brokenError) Unwrap() error { return e.error }

// obstacle says why the slot's stream cannot get to a position, or returns nil.
func (j *job) obstacle(pos protocol.LSN) error {
	info := j.Slots.Describe(j.slot)
	if cause := breakOf(info); cause != "" {
		return j.broken(cause)
	}
	var cause string
	switch gate := info.Queue.State(); {
	case gate.Paused:
		cause = "is paused"
	case gate.Hold.Set() && gate.Hold.Position < pos:
		cause = "is held: " + gates.HoldCause(gate.Hold)
	case gate.Stop.Position != 0 && gate.Stop.Position < pos:
		cause = "has a stop point"
	default:
		return nil
	}
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the subscriber cannot get to the primary's present, since replication slot %q %s", j.slot, cause).
		WithHint("Lift that with walrelay slot resume %s.", j.slot)
}

func (j *job) broken(cause string) error {
	return brokenError{protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
		"the subscriber cannot get to the primary's present, since %s", cause).
		WithHint("walrelay resync %s --dry-run shows how it differs as it stands.", j.slot)}
}

// breakOf says why a slot's stream cannot go on, or returns "".
func breakOf(info slots.Info) string {
	switch {
	case info.Phase == feedback.SlotAbsent || info.Logical == nil:
		return "the relay has no such slot"
	case info.Resyncing:
		return "an earlier resync has not ended"
	case info.HeldFor() != "":
		return "it is held after a recovery"
	case info.Invalidated:
		return "its slot was evicted"
	case info.Logical.Fork.Diverged():
		return "it has diverged from the new primary"
	case info.Failure != nil:
		return "its slot's feed has failed"
	case info.Failing():
		return "it keeps failing on a transaction"
	}
	return ""
}

// running returns the queue of a slot that streams to an enabled subscription, and connects to its database.
func (j *job) running(ctx context.Context) (q *slots.Queue, err error) {
	if !j.sub.Enabled {
		return nil, j.broken("its subscription is disabled")
	}
	var record catalog.Slot
	began := time.Now()
	err = until(ctx, func() (bool, error) { // A slot that is new comes to the relay with its first stream.
		record = j.Slots.Record(j.slot)
		return record.Phase != feedback.SlotUpstream || record.Stay != nil || time.Since(began) > consumerPatience, nil
	})
	if err == nil && record.Phase != feedback.SlotAbsent && !record.Invalidated {
		q, err = j.Slots.Queue(j.slot)
		if err == nil {
			_, err = q.Span()
		}
	}
	if err == nil {
		err = j.obstacle(0)
	}
	if err != nil {
		return nil, err
	}
	return q, j.openPrimary(ctx, record.Logical.Database)
}

// level begins a transaction on each server, with snapshots that stand for the returned position. The stream stays
// there until the caller lifts the barrier, which it does after an error too.
func (j *job) level(ctx context.Context, q *slots.Queue) (protocol.LSN, error) {
	barrier, err := j.barPrimary(ctx, q)
	if err != nil {
		return 0, err
	}
	return barrier.Position, j.meetSubscriber(ctx, q, barrier)
}

// meetSubscriber begins the subscriber's transaction once that stands at a barrier.
func (j *job) meetSubscriber(ctx context.Context, q *slots.Queue, barrier *gates.Barrier) error {
	if err := j.Subscriber.Rollback(ctx); err != nil {
		return err
	}
	if err := j.awaitSubscriber(ctx, q, barrier); err != nil {
		return err
	}
	err := j.Subscriber.Exec(ctx, "%s; SELECT", beginSnapshot)
	if err == nil && q.Barrier() != barrier {
		return errForked
	}
	if err != nil {
		return err
	}
	return j.sameTimeline()
}
