package feeds

import (
	"context"
	"sync"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
	"github.com/walrelay/walrelay/spool"
)

// proofPatience is how long Verify may take to see that a server has a feed's history.
const proofPatience = 30 * time.Second

// proof says when the upstream was known to have a feed's history, since the relay started.
type proof struct {
	mu sync.Mutex
	// The latest stream that showed it began at since. It was last known at until, and still is while running is set.
	since, until time.Time
	running      bool
}

// begin notes that a stream has shown the history. The result must be called when that stream ends.
func (p *proof) begin() (end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.since, p.running = time.Now(), true
	return func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.until, p.running = time.Now(), false
	}
}

// renew notes that the history was shown just now, by other means than the feed's stream.
func (p *proof) renew() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.until = time.Now()
}

func (p *proof) began() time.Time {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.since
}

// heldSince reports whether the history was known at some moment from t on.
func (p *proof) heldSince(t time.Time) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.running || !p.until.Before(t)
}

// prove makes sure that the server of a control connection has the feed's history. If the feed's own
// stream is not there to vouch for that, it compares the overlap on a stream of its own.
func (f *Feed) prove(control *upstream.Conn, checked server) error {
	ctx, cancel := context.WithTimeoutCause(f.set.lifetime, proofPatience,
		protocol.Errorf(protocol.CannotConnectNow, "the upstream has not shown yet that it has the history of the feed %q", f.Slot))
	defer cancel()
	for {
		if checked.slot.Active && f.proof.heldSince(time.Now()) {
			return nil
		}
		err := f.proveAlone(ctx, checked)
		if code := protocol.CodeOf(err); code != protocol.ObjectInUse {
			return err
		}
		if !notify.Pause(ctx, minBackoff, nil) {
			return context.Cause(ctx)
		}
		if checked, err = f.inspect(control); err != nil {
			return err
		}
	}
}

func (f *Feed) proveAlone(ctx context.Context, checked server) error {
	overlap, err := f.overlap(ctx, checked.slot.Confirmed)
	if err != nil {
		return err
	}
	if !overlap.Empty() {
		err = f.compareAlone(ctx, checked, overlap)
	}
	if err == nil {
		f.proof.renew()
	}
	return err
}

func (f *Feed) compareAlone(ctx context.Context, checked server, overlap feedback.Overlap) error {
	conn, _, err := f.dialChecked(ctx, checked)
	if err != nil {
		return err
	}
	defer conn.Close()
	stream, err := conn.StartLogical(f.Slot, overlap.From, f.Key().Selection)
	if err != nil {
		return err
	}
	c := comparison{feed: f, conn: conn, stream: stream, rest: overlap, define: func(protocol.Output, []byte) {}}
	differs, err := c.run(ctx)
	conn.Close()
	switch {
	case differs != 0:
		return f.judge(ctx, checked, differs)
	// A dropped publication ends the stream at the first change after the feed's end. Its cure is a change of key, which needs this proof.
	case protocol.CodeOf(err) == protocol.UndefinedObject && c.rest.Lacks() == 0 && f.Record().Diverged == nil:
		return nil
	}
	return err
}

// judge returns the error for an overlap that differed at pos, and records it. The stream's connection must be closed.
//
// An earlier walsender, or the upkeep of a standby's copy, may have moved the slot since it was
// inspected. Then the upstream has rightly left items out, and the comparison must be repeated.
func (f *Feed) judge(ctx context.Context, checked server, pos protocol.LSN) error {
	conn, err := f.set.ControlDialer(f.Key()).Dial(ctx, upstream.ForControl)
	if err != nil {
		return err
	}
	defer conn.Close()
	slot, err := conn.InspectLogicalSlot(f.Slot)
	if err != nil {
		return err
	}
	if slot.Confirmed != checked.slot.Confirmed {
		return protocol.Errorf(protocol.ObjectInUse, "the feed's upstream slot %q moved while it was being checked", f.Slot)
	}
	return f.diverge(feedback.Divergence{
		Problem: forked("the upstream's changes differ from the feed's at %s, on the same timeline", pos),
	})
}

// diverge durably notes that the upstream has another history than the feed, and returns the problem.
func (f *Feed) diverge(found feedback.Divergence) error {
	known := f.Record().Diverged
	if known != nil {
		found.Overrun = max(found.Overrun, known.Overrun)
	}
	if known == nil || known.Overrun != found.Overrun || *known.Problem != *found.Problem {
		if err := f.store(func(r *spool.Feed) { r.Diverged = &found }); err != nil {
			return err
		}
	}
	return found.Problem
}

// converge forgets a divergence, once a server has shown that it has the feed's history.
func (f *Feed) converge() error {
	if f.Record().Diverged == nil {
		return nil
	}
	return f.store(func(r *spool.Feed) { r.Diverged = nil })
}

func forked(format string, args ...any) *protocol.Error {
	return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, format, args...).
		WithDetail("The server was restored from a copy, or has lost the end of its WAL. The feed keeps what it has, and takes in nothing more.").
		WithHint("Point the relay at the server that the feed came from. If that is gone, its consumers may have transactions that " +
			"this server lacks: drop their slots, and copy their tables again.")
}
