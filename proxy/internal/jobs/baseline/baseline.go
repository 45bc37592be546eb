// Package baseline reads which columns a slot's tables have on the upstream, once the slot is held back or has hold
// rules. The stream describes a table only with its changes, so otherwise a quiet table could be altered unnoticed.
package baseline

import (
	"context"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

const (
	// patience is how long a stream or an operator waits for a baseline. Run has no such limit.
	patience = 3 * time.Second
	// Run looks for slots without a baseline every lookInterval, and waits for retryInterval after a failure.
	lookInterval, retryInterval = time.Second, 15 * time.Second
)

// Taker is safe for concurrent use.
type Taker struct {
	Slots   *slots.Table
	Control *cluster.Control
	Log     *zap.Logger

	// turn has the slots take their baselines one after another, so that they need only one walsender.
	turn notify.Locks[struct{}]
}

// Run takes the baselines that Take and TakeAll have not, until ctx ends.
func (t *Taker) Run(ctx context.Context) {
	for wait := lookInterval; notify.Pause(ctx, wait, nil); {
		wait = lookInterval
		if !t.tryAll(ctx) {
			wait = retryInterval
		}
	}
}

// Take gives a slot its baseline, if it needs one and the upstream answers soon. Otherwise it leaves that to Run.
func (t *Taker) Take(ctx context.Context, name protocol.SlotName) {
	if q, err := t.Slots.Queue(name); err == nil && wanted(q) {
		ctx, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		t.try(ctx, q)
	}
}

// TakeAll is Take for all slots, with one time limit.
func (t *Taker) TakeAll(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	t.tryAll(ctx)
}

func wanted(q *slots.Queue) bool { return !q.Clear() && !q.Shapes.HasBaseline() }

func (t *Taker) tryAll(ctx context.Context) (succeeded bool) {
	succeeded = true
	for _, info := range t.Slots.List() {
		if info.Queue != nil && wanted(info.Queue) && !t.try(ctx, info.Queue) {
			succeeded = false
		}
	}
	return succeeded
}

func (t *Taker) try(ctx context.Context, q *slots.Queue) (succeeded bool) {
	err := t.take(ctx, q)
	if err != nil {
		t.Log.Debug("could not read the columns of a slot's tables", slots.Field(q.Slot), zap.Error(err))
	}
	return err == nil
}

func (t *Taker) take(ctx context.Context, q *slots.Queue) error {
	share := q.Share()
	if share == nil || share.Key().Plugin.Opaque() {
		return nil
	}
	unlock, err := t.turn.Lock(ctx, struct{}{})
	if err != nil {
		return err
	}
	defer unlock()
	if !wanted(q) {
		return nil
	}
	conn, err := t.Control.Logical(ctx, share.Key())
	if err != nil {
		return err
	}
	defer conn.Close()
	identity, err := conn.Identify()
	if err != nil {
		return err
	}
	definitions, err := conn.Definitions(share.Key().Publications)
	if err != nil {
		return err
	}
	baseline := feedback.Baseline{Position: identity.Flushed, Shapes: map[protocol.RelationID]protocol.Shape{}}
	for table, relation := range definitions {
		baseline.Shapes[table] = queue.ShapeIn(conn.Parameters()["client_encoding"], relation)
	}
	return q.Shapes.SetBaseline(baseline)
}
