package physical

import (
	"context"
	"errors"
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/proxy/internal/upstream/cluster"
)

// streamTimeline checks the upstream and streams until a timeline ends.
func (r *Receiver) streamTimeline(ctx context.Context, conn *upstream.Conn, newConnection bool) error {
	if !r.WAL.View().Started() {
		if err := r.beginLog(ctx, conn); err != nil {
			return err
		}
	}
	tip := r.WAL.View().History().Tip()
	if err := r.check(ctx, conn); err != nil {
		return err
	}
	in := &intake{receiver: r, conn: conn, newServer: newConnection && r.WAL.View().History().Tip() != tip}
	// The wide overlap reaches into a segment that the upstream may have removed.
	err := r.attempt(ctx, in, true)
	if protocol.CodeOf(err) == protocol.UndefinedFile && !in.trusted {
		err = r.attempt(ctx, in, false)
	}
	switch {
	case errors.Is(err, upstream.ErrStreamEnd):
		return in.stream.Finish()
	case protocol.CodeOf(err) != protocol.UndefinedFile:
		return err
	case in.recreated:
		// A slot that cannot be streamed from would only fill the upstream's disk.
		if err := conn.DropSlot(r.Dialer.Name()); err != nil {
			return err
		}
	}
	return r.checker.gap(err)
}

func (r *Receiver) attempt(ctx context.Context, in *intake, wide bool) (err error) {
	if in.overlap, err = readOverlap(r.WAL.View(), wide); err != nil {
		return err
	}
	var recreated bool
	if in.stream, recreated, err = r.start(ctx, in.conn, in.overlap.from); err != nil {
		return err
	}
	in.recreated = in.recreated || recreated
	return r.receive(ctx, in, recreated)
}

// start begins a stream on the upstream slot. If the slot is gone, as after a
// promotion, or was invalidated, it makes a new one and says so.
func (r *Receiver) start(
	ctx context.Context, conn *upstream.Conn, pos protocol.LSN,
) (_ *upstream.Stream, recreated bool, err error) {
	view, name := r.WAL.View(), r.Dialer.Name()
	timeline := upstream.TimelineFor(view.History(), view.SegmentSize(), pos)

	// Before 18 an invalidated slot still streams, but it no longer holds anything.
	usable := true
	if conn.CanReadSlots() {
		info, err := conn.InspectSlot(ctx, name)
		if err != nil {
			return nil, false, err
		}
		if info.Logical {
			return nil, false, cluster.NameTaken(name)
		}
		usable = info.Position != 0
	}
	if usable {
		stream, err := conn.Start(name, pos, timeline)
		code := protocol.CodeOf(err)
		invalidated := code == protocol.ObjectNotInPrerequisiteState && conn.CanReadSlots()
		if code != protocol.UndefinedObject && !invalidated {
			return stream, false, err
		}
	}
	if err := conn.DropSlot(name); err != nil {
		return nil, false, err
	}
	if err := conn.CreateSlot(name); err != nil {
		return nil, false, fmt.Errorf("recreate the upstream slot: %w", err)
	}
	stream, err := conn.Start(name, pos, timeline)
	return stream, true, err
}

// receive runs a stream with its helpers, and leaves all that arrived durable.
func (r *Receiver) receive(ctx context.Context, in *intake, newSlot bool) error {
	onSlot := feedback.UnknownHorizon()
	if newSlot {
		onSlot = feedback.UpstreamHorizon{}
	}
	horizon := newHorizonMover(r, in.conn, onSlot)
	in.writer, in.claims = r.WAL.Writer(), &streamClaims{receiver: r, horizon: horizon}
	abstention := ingest.NewAbstention(in.claims, r.Cluster, func() bool {
		return r.Cluster.Abstains(in.conn, r.Dialer.Name())
	})
	in.reporter = ingest.NewReporter(in.conn, abstention, r.Cluster.PingInterval())
	stream := ingest.Stream{Conn: in.conn, Sink: in, Reporter: in.reporter, Silence: r.Cluster.Timeout(), Room: r.Room}
	stream.Helpers = []func(context.Context){
		func(ctx context.Context) { horizon.run(ctx, in.reporter) },
		func(ctx context.Context) { abstention.KeepMoving(ctx, r.Dialer.Name(), in.acknowledgeUnseen) },
	}
	err := stream.Receive(ctx)
	r.horizon.Store(nil)
	if closeErr := in.writer.Close(); closeErr != nil {
		return closeErr
	}
	return err
}
