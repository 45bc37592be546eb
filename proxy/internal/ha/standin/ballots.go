package standin

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/ingest"
	"github.com/walrelay/walrelay/proxy/internal/notify"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

const (
	// catchUpInterval is how often a stand-in looks whether its consumer has caught up.
	catchUpInterval = 20 * time.Millisecond
	// promptPause is how long a physical consumer has to report, before the upstream gets its answer and asks again.
	promptPause = 10 * time.Millisecond
)

// ballots is both ends of a stand-in's stream: an ingest.Sink that discards the WAL, and the ingest.Claims that
// come from one consumer.
type ballots struct {
	lease  *slots.Lease
	conn   *upstream.Conn
	stream *upstream.Stream
	// history is that of the server.
	history protocol.History
	// slot is the upstream slot that the stream is from, if any.
	slot protocol.SlotName

	// horizon is the last one that was sent, or nil. Only Read uses it.
	horizon *protocol.Horizon
	// received is where the WAL that has arrived ends.
	received atomic.Uint64
	caughtUp atomic.Bool
	// asked says that the server has asked for a report, which it does only when it shuts down.
	asked atomic.Bool
}

func (b *ballots) end() protocol.LSN { return protocol.LSN(b.received.Load()) }

// Read also passes the consumer's xmins on to the slot, which would otherwise keep the old ones for ever.
func (b *ballots) Read() (feedback.Summary, ingest.Changes) {
	if b.slot != "" {
		if horizon, reported := b.lease.Horizon(); reported && (b.horizon == nil || *b.horizon != horizon) {
			b.horizon = &horizon
			_ = b.conn.Write(horizon.Append(nil, time.Now())) // A failure closes the connection, which ends the stream.
		}
	}
	return feedback.Summary{}, ingest.Changes{Slots: b.lease.Reported()}
}

// Status takes the vote away as soon as the consumer has gone, since it may be about to connect by another way.
func (b *ballots) Status(_ feedback.Summary, answering bool) protocol.StandbyStatus {
	ballot := b.lease.Ballot(b.history)
	if ballot.Gone {
		return protocol.StandbyStatus{Write: b.end()}
	}
	return feedback.Vote(ballot.Status, ballot.Shared, b.end(), answering && b.lease.Logical())
}

// awaitCatchUp sets caughtUp once the consumer has caught up, or is held back on purpose, unless ctx ends first.
func (b *ballots) awaitCatchUp(ctx context.Context) {
	progress := feedback.CatchUp{Target: b.end(), Since: time.Now()}
	for more := true; more; more = notify.Pause(ctx, catchUpInterval, nil) {
		sent, heldBack := b.lease.Reach()
		var done bool
		progress, done = progress.Step(sent, b.end(), time.Now())
		if done || heldBack {
			b.caughtUp.Store(true)
			return
		}
	}
}

// moveUnseen moves the slot while the stand-in abstains.
func (b *ballots) moveUnseen(to protocol.LSN) {
	_ = b.stream.AcknowledgeUnseen(b.slot, b.end(), b.history.Tip(), to) // A failure closes the connection.
}

func (b *ballots) Next(context.Context) (upstream.Event, error) { return b.stream.Next() }

func (b *ballots) Data(m protocol.XLogData) error {
	b.received.Store(uint64(max(b.end(), m.End())))
	return nil
}

// Keepalive passes a request for a report on. pg_receivewal flushes the end of the WAL only when it is asked.
func (b *ballots) Keepalive(m protocol.Keepalive) error {
	b.received.Store(uint64(max(b.end(), m.Sent)))
	if m.ReplyRequested && !b.lease.Logical() {
		b.asked.Store(true)
		b.lease.Prompt()
		time.Sleep(promptPause)
	}
	return nil
}

func (*ballots) Dry(context.Context) error { return nil }

func (*ballots) Durable() protocol.LSN { return 0 }
