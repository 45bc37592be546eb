package physical

import (
	"context"
	"errors"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// streamTimeline checks the upstream and streams until a timeline ends.
func (r *Receiver) streamTimeline(ctx context.Context, conn *upstream.Conn, newConnection bool) error {
	if !r.wal.View().Started() {
		if err := r.beginLog(ctx, conn); err != nil {
			return err
		}
	}
	tip := r.wal.View().History().Tip()
	if err := r.check(ctx, conn); err != nil {
		return err
	}
	in := &intake{receiver: r, conn: conn, newServer: newConnection && r.wal.View().History().Tip() != tip}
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
	return r.gap(r.wal.View(), err)
}

func (r *Receiver) attempt(ctx context.Context, in *intake, wide bool) (err error) {
	if in.overlap, err = readOverlap(r.wal.View(), wide); err != nil {
		return err
	}
	var recreated bool
	if in.stream, recreated, err = r.start(ctx, in.conn, in.overlap.from); err != nil {
		return err
	}
	in.recreated = in.recreated || recreated
	return r.receive(ctx, in, recreated)
}

// receive runs a stream with its helpers, and leaves all that arrived durable.
func (r *Receiver) receive(ctx context.Context, in *intake, newSlot bool) error {
	conn := in.conn
	defer conn.BindReads(ctx, r.timeout())()
	ctx, cancel := context.WithCancel(ctx)
	horizon := feedback.UnknownHorizon()
	if newSlot {
		horizon = feedback.UpstreamHorizon{}
	}
	in.writer, in.reporter = r.wal.Writer(), newReporter(ctx, r, conn, horizon)

	var helpers sync.WaitGroup
	helpers.Go(in.reporter.reportPositions)
	helpers.Go(in.reporter.reportHorizon)
	if conn.HasSynchronizedSlots() {
		helpers.Go(func() { r.watchSettings(ctx) })
	}
	err := in.run()
	r.reporter.Store(nil)
	cancel()
	conn.AwaitWriters(&helpers)
	if closeErr := in.writer.Close(); closeErr != nil {
		return closeErr
	}
	return err
}
