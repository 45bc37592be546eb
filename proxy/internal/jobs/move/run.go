package move

import (
	"context"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/commit"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
	"github.com/walrelay/walrelay/spool/catalog"
)

// namesakes does on the upstream what differs between physical and logical slots.
type namesakes interface {
	// dial opens a connection for the other methods.
	dial(ctx context.Context, record catalog.Slot) (*cluster.Conn, error)
	// look describes a slot's namesake.
	look(ctx context.Context, conn *upstream.Conn, name protocol.SlotName) (feedback.Sighting, error)
	// secure has the relay's own upstream slots hold whatever the namesake must no longer.
	secure(ctx context.Context) error
	// create creates the namesake, unless it would begin ahead of the consumer. Then it returns where.
	create(ctx context.Context, conn *upstream.Conn, record catalog.Slot) (ahead protocol.LSN, err error)
	// handOver gives the namesake all that the relay holds for the consumer, and returns it as it then stands.
	handOver(ctx context.Context, conn *upstream.Conn, record catalog.Slot) (feedback.Namesake, error)
}

func (m *Mover) namesakesOf(record catalog.Slot) namesakes {
	if record.Logical != nil {
		return logicalNamesakes{m.Options}
	}
	return physicalNamesakes{m.Options}
}

// refusedError wraps the upstream's refusal to create a namesake, after which it is certain that there is none.
type refusedError struct{ error }

func (e refusedError) Unwrap() error { return e.error }

// run carries out the steps of one slot's move, for as long as there are any.
type run struct {
	mover *Mover
	name  protocol.SlotName
	found feedback.MoveRun
	// conn is nil until a step needs it.
	conn *cluster.Conn
}

func (r *run) close() {
	if r.conn != nil {
		r.conn.Close()
	}
}

// toRest returns what the move waits for, or "" if it is over or needs no words.
func (r *run) toRest(ctx context.Context) (note string, err error) {
	for {
		move := r.mover.Moves.Of(r.name)
		move.Run = r.found
		switch step := move.Next(); step.Action {
		case feedback.MoveRest:
			return step.Note, nil
		case feedback.MoveFinish:
			return "", r.finish(ctx, step)
		case feedback.MoveSecure:
			err = r.secure(ctx, move.Record)
		case feedback.MoveRecord:
			err = r.record(ctx, step.Namesake)
		default:
			err = r.actOnUpstream(ctx, step.Action, move.Record)
		}
		if err != nil {
			return "", err
		}
	}
}

func (r *run) secure(ctx context.Context, record catalog.Slot) error {
	if err := r.mover.Slots.Update(ctx, commit.Secured, slots.NoChange); err != nil {
		return err
	}
	if record.Namesake.Adopted && record.Flushed != 0 { // The mirror has to fetch what the adoption has.
		if err := r.mover.MirrorHasWAL(ctx, max(record.Flushed, r.mover.WAL.View().Cached())); err != nil {
			return err
		}
	}
	if await := r.mover.AwaitLedger; await != nil {
		await(ctx)
	}
	err := r.mover.namesakesOf(record).secure(ctx)
	r.found.Secured = err == nil
	return err
}

func (r *run) record(ctx context.Context, namesake feedback.Namesake) error {
	return r.mover.Slots.Update(ctx, commit.Local, func(tx *slots.Tx) error {
		tx.Slot(r.name).Namesake = namesake
		return nil
	})
}

func (r *run) actOnUpstream(ctx context.Context, action feedback.MoveAction, record catalog.Slot) (err error) {
	kind := r.mover.namesakesOf(record)
	if r.conn == nil {
		r.conn, err = kind.dial(ctx, record)
	}
	// A database takes its slots along when it is dropped.
	if action == feedback.MoveLook && protocol.CodeOf(err) == protocol.InvalidCatalogName {
		r.found.Seen = &feedback.Sighting{}
		return nil
	}
	if err != nil {
		return err
	}
	switch conn := r.conn.Conn; action {
	case feedback.MoveLook:
		r.found.Seen = new(feedback.Sighting)
		*r.found.Seen, err = kind.look(ctx, conn, r.name)
	case feedback.MoveDrop:
		r.found.Seen, err = &feedback.Sighting{}, conn.DropSlot(r.name)
	case feedback.MoveCreate:
		err = r.create(ctx, kind, record)
	case feedback.MoveHandOver:
		r.found.HandedOver = new(feedback.Namesake)
		*r.found.HandedOver, err = kind.handOver(ctx, conn, record)
	default:
		err = protocol.Errorf(protocol.InternalError, "a move has the unknown step %q", action)
	}
	return err
}

func (r *run) create(ctx context.Context, kind namesakes, record catalog.Slot) (err error) {
	if r.found.Seen.Exists {
		if err := r.conn.DropSlot(r.name); err != nil {
			return err
		}
	}
	r.found.Seen, r.found.Created = nil, true
	r.found.Ahead, err = kind.create(ctx, r.conn.Conn, record)
	if err == nil {
		return nil
	}
	// After a failure of the connection the slot may exist, and the next run looks.
	lost := ctx.Err() != nil || protocol.CodeOf(err) == protocol.ConnectionFailure || protocol.Describe(err).Fatal
	err = fmt.Errorf("create the slot on the upstream: %w", err)
	if lost {
		return err
	}
	return refusedError{err}
}

func (r *run) finish(ctx context.Context, step feedback.MoveStep) error {
	wait, slot := commit.Local, slots.Field(r.name)
	if step.Event == feedback.SlotHandOver {
		wait = commit.Mirrored
	}
	return r.mover.Slots.Update(ctx, wait, func(tx *slots.Tx) error {
		d := tx.Slot(r.name)
		switch {
		case step.Event == feedback.SlotHandOver:
			tx.Log(zap.InfoLevel, "released a slot to the upstream", slot, zap.Stringer("lsn", step.Namesake.Position))
			return d.HandOver(step.Namesake)
		case d.Phase == feedback.SlotTakingOver:
			tx.Log(zap.InfoLevel, "took over a slot, and dropped it on the upstream", slot)
		case step.Note != "":
			tx.Log(zap.WarnLevel, "a dropped slot stays on the upstream, where it holds WAL",
				slot, zap.String("cause", step.Note))
		}
		return d.Step(step.Event)
	})
}

// refused reports whether a run ended because the upstream would not create the namesake.
func refused(err error) bool {
	_, is := errors.AsType[refusedError](err)
	return is
}
