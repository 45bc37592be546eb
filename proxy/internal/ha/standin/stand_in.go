package standin

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// pingInterval keeps a stand-in well within its timeout, so that only a shutdown makes the upstream ask for a report.
	pingInterval = upstream.StandInTimeout / 5
	// slotRetry is how long a stand-in goes on without its slot, if it cannot have that, before it tries again.
	slotRetry = 5 * time.Second
	// askPatience is how long after ending the relay's own stream a server that shuts down may ask a stand-in to report.
	askPatience = time.Second
	// farewellTimeout is how long the upstream has to confirm the end of a stream.
	farewellTimeout = time.Second
)

var errServerChanged error = protocol.Errorf(protocol.CannotConnectNow,
	"the upstream may be another server, or on another timeline")

// standIn reports one consumer's positions to the upstream.
type standIn struct {
	Options
	leftovers *leftovers
	lease     *slots.Lease
	// slot and mute are those of its feedback.StandIn.
	slot protocol.SlotName
	mute bool
	stop context.CancelFunc
	// done is closed once it has stopped.
	done chan struct{}

	// streaming is set while it has a stream.
	streaming atomic.Pointer[ballots]
	problem   atomic.Pointer[protocol.Error]
}

func (in *standIn) name() string { return in.lease.Client().ApplicationName }

func (in *standIn) status() Status {
	status := Status{Slot: in.slot, Problem: in.problem.Load()}
	if b := in.streaming.Load(); b != nil {
		status.PID, status.CatchingUp = b.conn.PID(), !b.caughtUp.Load()
	}
	return status
}

// asked reports whether its server has begun to shut down.
func (in *standIn) asked() bool {
	b := in.streaming.Load()
	return b != nil && b.asked.Load()
}

// run keeps the stand-in connected until ctx ends. It begins once the stand-ins that it replaces have stopped.
func (in *standIn) run(ctx context.Context, replaced []*standIn) {
	defer close(in.done)
	for _, other := range replaced {
		<-other.done
	}
	_ = ingest.Loop{Attempt: in.attempt, Failed: in.failed, MaxPause: func() time.Duration { return maxPause }}.Run(ctx)
}

// failed notes what keeps the stand-in from its work, and logs that unless it is a repeat. It always returns nil.
func (in *standIn) failed(cause error) error {
	problem := protocol.Describe(cause)
	if last := in.problem.Swap(problem); last == nil || last.Message != problem.Message {
		in.Log.Warn("the upstream cannot see a consumer that it waits for",
			zap.String("application_name", in.name()), zap.Error(cause))
	}
	return nil
}

// attempt uses one connection, for as long as the relay stays with that server.
func (in *standIn) attempt(ctx context.Context) (streamed bool, err error) {
	ctx, stop := notify.Until(ctx, in.Cluster.Interrupted(), errServerChanged)
	defer stop()
	if !in.mute {
		in.leftovers.await(ctx, in.name())
	}
	conn, history, err := in.connect(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Close()
	b := &ballots{lease: in.lease, conn: conn, history: history, slot: in.slot}
	switch err := in.start(ctx, b); {
	case err == nil:
		in.problem.Store(nil)
		in.Log.Info("the upstream waits for a consumer, whose positions are now passed on",
			zap.String("application_name", in.name()))
	case b.slot == "", in.mute, protocol.CodeOf(err) == protocol.ConnectionFailure:
		return false, err
	default: // Commits need not wait because the slot cannot be had.
		_ = in.failed(err)
		ctx, stop = context.WithTimeoutCause(ctx, slotRetry, err)
		defer stop()
		b.slot = ""
		if err := in.start(ctx, b); err != nil {
			return false, err
		}
	}
	err = in.stream(ctx, b)
	return true, cmp.Or(context.Cause(ctx), err)
}

// connect opens the stand-in's connection to a server on which the consumer's positions mean the same commits.
func (in *standIn) connect(ctx context.Context) (conn *upstream.Conn, history protocol.History, err error) {
	checked, err := in.check(ctx)
	if err != nil {
		return nil, nil, err
	}
	if in.mute {
		conn, err = in.Dialer.Dial(ctx, upstream.ForStandIn)
	} else {
		conn, err = in.Dialer.DialStandIn(ctx, in.name())
	}
	if err != nil {
		return nil, nil, err
	}
	identity, err := conn.Identify()
	if err == nil && (conn.RemoteAddr().String() != checked || identity.SystemID != in.Cluster.Identity().SystemID) {
		err = errServerChanged
	}
	if err == nil {
		history, err = conn.History(identity.Timeline)
	}
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	return conn, history, nil
}

// check makes sure that the upstream has the WAL that the consumer was sent, and returns that server's address.
func (in *standIn) check(ctx context.Context) (address string, err error) {
	conn, err := in.Dialer.Dial(ctx, upstream.ForControl)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	if err := in.Cluster.Verify(conn); err != nil {
		return "", err
	}
	return conn.RemoteAddr().String(), in.CompareWAL(conn)
}

// start begins the stream at the server's end of WAL.
func (in *standIn) start(ctx context.Context, b *ballots) error {
	if b.slot != "" {
		if err := in.Follow(ctx, b.conn, b.slot); err != nil {
			return err
		}
	}
	identity, err := b.conn.Identify()
	if err != nil {
		return err
	}
	b.received.Store(uint64(identity.Flushed))
	b.stream, err = b.conn.Start(b.slot, identity.Flushed, b.history.Tip())
	return err
}

// stream reports the consumer's positions until it fails or ctx ends.
func (in *standIn) stream(ctx context.Context, b *ballots) error {
	in.streaming.Store(b)
	defer in.streaming.Store(nil)
	abstention := ingest.NewAbstention(b, in.Cluster, func() bool {
		if in.mute {
			return in.Cluster.Abstains(b.conn, in.Dialer.Name()+protocol.SlotName(upstream.ForStandIn))
		}
		return !b.caughtUp.Load() && in.Cluster.Synchrony().Standbys.Count > 0
	})
	reporter := ingest.NewReporter(b.conn, abstention, pingInterval)
	helpers := []func(context.Context){func(ctx context.Context) {
		b.awaitCatchUp(ctx)
		reporter.Acknowledge()
	}}
	if b.slot != "" && !b.conn.Relay() {
		helpers = append(helpers, func(ctx context.Context) { abstention.KeepMoving(ctx, b.slot, b.moveUnseen) })
	}
	err := ingest.Stream{
		Conn: b.conn, Sink: b, Reporter: reporter, Silence: upstream.StandInTimeout, Helpers: helpers,
	}.Receive(ctx)

	// A walsender that has left its stream no longer counts. One that the relay has lost touch with may.
	lingers := protocol.CodeOf(err) == protocol.ConnectionFailure
	if ctx.Err() != nil {
		b.conn.Detach()
		defer b.conn.BindReads(context.WithoutCancel(ctx), farewellTimeout)()
		lingers = b.stream.Finish() != nil
	}
	if lingers {
		in.leftovers.suspect()
	}
	return err
}
