package logical

import (
	"context"
	"fmt"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool/catalog"
)

// proofPatience is how long Verify may take to see that a server has a feed's history.
const proofPatience = 30 * time.Second

// prove makes sure that the server of a control connection has the feed's history. If the feed's own
// stream is not there to vouch for that, it compares the overlap on a stream of its own.
func (s *source) prove(ctx context.Context, control *upstream.Conn, checked server) error {
	ctx, cancel := context.WithTimeoutCause(ctx, proofPatience,
		protocol.Errorf(protocol.CannotConnectNow,
			"the upstream has not shown yet that it has the history of the feed %q", s.feed.Slot))
	defer cancel()
	for {
		if checked.slot.Active && s.feed.Proof.HeldSince(time.Now()) {
			return nil
		}
		err := s.proveAlone(ctx, checked)
		if code := protocol.CodeOf(err); code != protocol.ObjectInUse {
			return err
		}
		if !notify.Pause(ctx, ingest.MinBackoff, nil) {
			return context.Cause(ctx)
		}
		if checked, err = s.inspect(control); err != nil {
			return err
		}
	}
}

func (s *source) proveAlone(ctx context.Context, checked server) error {
	overlap, err := s.overlap(ctx, checked.slot.Confirmed)
	if err == nil {
		overlap, err = s.compareEarlierKeys(ctx, checked, overlap)
	}
	if err == nil && !overlap.Empty() {
		err = s.compareAlone(ctx, checked, overlap, s.feed.Key().Selection)
	}
	if err == nil {
		s.feed.Proof.Renew()
	}
	return err
}

func (s *source) compareAlone(
	ctx context.Context, checked server, overlap feedback.Overlap, selection protocol.Selection,
) error {
	key := s.feed.Key()
	key.Selection = selection
	conn, _, err := s.dialChecked(ctx, checked)
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := conn.StartLogical(s.feed.Slot, overlap.From, optionsFor(key, protocol.StreamingOff))
	if err != nil {
		return err
	}
	conn.Divide(s.feed.Log().BufferSize(), s.feed.Key().Plugin.Divisible())
	stager := s.newStager(ctx, conn, protocol.StreamingOff)
	c := comparison{source: s, conn: conn, stream: stream, rest: overlap, stager: stager}
	c.hasCommit = s.witness(ctx, checked)
	differs, err := c.run(ctx)
	conn.Close()
	switch {
	case differs != 0:
		return s.judge(ctx, checked, differs)
	// A dropped publication or a failing row filter ends the stream at the first change after the overlap. The cure is a
	// change of key or a feed of its own, which need this proof.
	case failsDecoding(err) && c.rest.Lacks() == 0 && s.feed.Record().Diverged == nil:
		return nil
	}
	return err
}

// judge returns the error for an overlap that differed at pos, and records it. The stream's connection must be closed.
//
// An earlier walsender, or the upkeep of a standby's copy, may have moved the slot since it was
// inspected. Then the upstream has rightly left items out, and the comparison must be repeated.
func (s *source) judge(ctx context.Context, checked server, pos protocol.LSN) error {
	conn, err := s.dialControl(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	slot, err := conn.InspectLogicalSlot(s.feed.Slot)
	if err != nil {
		return err
	}
	if slot.Confirmed != checked.slot.Confirmed {
		return protocol.Errorf(protocol.ObjectInUse,
			"the feed's upstream slot %q moved while it was being checked", s.feed.Slot)
	}
	return s.diverge(feedback.Divergence{
		Problem: forked(fmt.Sprintf("the upstream's changes differ from the feed's at %s, on the same timeline", pos)),
	})
}

// diverge durably notes that the upstream has another history than the feed, and returns the problem.
func (s *source) diverge(found feedback.Divergence) error {
	known := s.feed.Record().Diverged
	if known != nil {
		found.Overrun = max(found.Overrun, known.Overrun)
	}
	if known == nil || known.Overrun != found.Overrun || *known.Problem != *found.Problem {
		if err := s.feed.Store(func(r *catalog.Feed) { r.Diverged = &found }); err != nil {
			return err
		}
	}
	return found.Problem
}

// converge forgets a divergence, once a server has shown that it has the feed's history.
func (s *source) converge() error {
	if s.feed.Record().Diverged == nil {
		return nil
	}
	return s.feed.Store(func(r *catalog.Feed) { r.Diverged = nil })
}

// forked is the error for a server that has another history than the feed, on the same timeline.
func forked(message string) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "%s", message).
		WithDetail("The server was restored from a copy, or has lost the end of its WAL. " +
			"The feed keeps what it has, and takes in nothing more.").
		WithHint("Point the relay at the server that the feed came from. " +
			"If that is gone, its consumers may have transactions that " +
			"this server lacks: run walrelay resync for each subscriber.")
}
