package ingest

import (
	"context"
	"errors"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// Sink takes one stream's messages into a log. Receive calls it on one goroutine, which also
// commits and acknowledges: a hand-over would add to every commit's latency.
type Sink interface {
	// Next reads the stream's next event.
	Next(ctx context.Context) (upstream.Event, error)
	// Data takes in a message.
	Data(m protocol.XLogData) error
	// Keepalive takes in a keepalive. If that asks for a reply, it first makes durable what has arrived.
	Keepalive(m protocol.Keepalive) error
	// Dry is called when no further message is waiting. It usually makes durable what has arrived.
	Dry(ctx context.Context) error
	// Durable returns the end of what is durable.
	Durable() protocol.LSN
}

// Stream is a replication stream that has been started.
type Stream struct {
	Conn     *upstream.Conn
	Sink     Sink
	Reporter *Reporter
	// Silence is how long the other end may go without a word.
	Silence time.Duration
	// Room, if set, ends the stream when the spool may not grow.
	Room *Room
	// Helpers run beside the stream until their context ends. They may write to the connection.
	Helpers []func(ctx context.Context)
	// OnPrimaryStatus must be set if a helper asks for the primary's status.
	OnPrimaryStatus func(protocol.PrimaryStatus)
}

// Receive reads the stream into its sink until it fails or ctx ends. When it returns, nothing writes to the connection.
func (s Stream) Receive(ctx context.Context) error {
	defer s.Conn.BindReads(ctx, s.Silence)()
	ctx, cancel := context.WithCancel(ctx)
	var helpers sync.WaitGroup
	defer s.Conn.AwaitWriters(&helpers)
	defer cancel()
	helpers.Go(func() { s.Reporter.Run(ctx) })
	for _, help := range s.Helpers {
		helpers.Go(func() { help(ctx) })
	}

	acknowledged := s.Sink.Durable()
	for {
		if err := s.take(ctx); err != nil {
			return err
		}
		if durable := s.Sink.Durable(); durable != acknowledged {
			acknowledged = durable
			s.Reporter.Acknowledge()
		}
		if err := s.Room.Full(); err != nil {
			return err
		}
	}
}

// take moves one event from the connection to the sink.
func (s Stream) take(ctx context.Context) error {
	event, err := s.Sink.Next(ctx)
	switch {
	case err != nil:
	case event.IsKeepalive:
		err = s.keepalive(event.Keepalive)
	case event.PrimaryStatus != nil:
		s.OnPrimaryStatus(*event.PrimaryStatus)
	default:
		err = s.Sink.Data(event.WAL)
	}
	if err != nil || s.Conn.Ready() {
		return err
	}
	return s.Sink.Dry(ctx)
}

func (s Stream) keepalive(m protocol.Keepalive) error {
	if err := s.Sink.Keepalive(m); err != nil {
		return err
	}
	if m.ReplyRequested {
		s.Reporter.answer()
	} else {
		s.Reporter.answered()
	}
	return nil
}

// CancelIfStalled comes after a stream has ended with that cause, on a server with that wal_sender_timeout.
// A stalled walsender keeps its slot until its own timeout, so one that has none is canceled. Any other
// is left be: blocked on sending the error, it would never time out.
func CancelIfStalled(ctx context.Context, conn *upstream.Conn, cause error, timeout time.Duration, log *zap.Logger) {
	if !errors.Is(cause, upstream.ErrStalled) || timeout != 0 {
		return
	}
	if err := conn.Cancel(ctx); err != nil {
		log.Debug("could not cancel the stalled walsender", zap.Error(err))
	}
}
