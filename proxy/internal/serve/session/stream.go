package session

import (
	"context"
	"errors"
	"slices"

	"github.com/jackc/pgx/v5/pgproto3"
	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/jobs/move"
	"github.com/walrelay/walrelay/proxy/internal/serve/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

func (s *session) startPhysical(ctx context.Context, command protocol.StartPhysical, text string) ([]byte, error) {
	if !s.Cluster.Physical() {
		return nil, slots.ErrNotPhysical
	}
	command, err := s.Sender.Resolve(command)
	if err != nil {
		return nil, err
	}
	lease, err := s.Attacher.Physical(ctx, &s.client, command)
	if errors.Is(err, slots.ErrNotHere) {
		return nil, s.forwardStream(ctx, move.Forwarding{Slot: command.Slot}, err, text)
	}
	if protocol.CodeOf(err) == protocol.UndefinedObject {
		s.Slots.NoteMissing(command.Slot, &s.client)
	}
	if err != nil {
		return nil, err
	}
	defer lease.Close()
	shared, err := s.releaseUpstream(ctx)
	if err != nil {
		return nil, err
	}

	log := s.log.With(zap.String("slot", string(command.Slot)))
	log.Info("a consumer starts streaming",
		zap.Stringer("lsn", command.Start), zap.Uint32("timeline", uint32(command.Timeline)))
	defer log.Info("a consumer stops streaming")
	return s.stream(ctx, shared, func(ctx context.Context) ([]byte, error) {
		consumer := s.consumer(lease, log)
		consumer.Awaited = func() bool { return s.awaited(lease, command.Slot) }
		return s.Sender.Stream(ctx, consumer, command)
	})
}

// awaited reports whether anything but the trimming of WAL may wait for the reports of a physical stream.
func (s *session) awaited(lease *slots.Lease, slot protocol.SlotName) bool {
	return s.peer != "" || lease.HasStandIn() || s.Cluster.AckMode() == feedback.AckDownstream ||
		slices.Contains(s.Guard.WaitFor().Slots, slot)
}

func (s *session) consumer(lease *slots.Lease, log *zap.Logger) sender.Consumer {
	consumer := sender.Consumer{
		Conn: s.conn, Dialer: s.dialer, Progress: lease, OnPrompt: lease.OnPrompt, Timeout: s.timeout(), Log: log,
		IsRelay: s.client.IsRelay, Major: s.majorVersion(), MayDecide: s.mayDecide,
	}
	if logical := lease.Gate() != nil; logical && protocol.HasPrimaryStatus(consumer.Major) {
		consumer.Inquirer = lease
	}
	return consumer
}

// compressIfAsked takes a CopyData message outside a stream. Any but a relay's request for compression is ignored,
// since a client may still be copying after an error.
func (s *session) compressIfAsked(body []byte) error {
	if !s.client.IsRelay || string(body) != upstream.CompressionRequest {
		return nil
	}
	s.client.Compressed = true
	return s.conn.CompressAfter(protocol.Append(nil,
		&pgproto3.ParameterStatus{Name: upstream.CompressionParameter, Value: upstream.CompressionMethod}))
}

// mayDecide fails once a successor may have taken commands for the slot's gate.
func (s *session) mayDecide() error {
	if err := s.InTouch(); err != nil {
		return slots.Reconnect(new(*protocol.Describe(err))) // Reconnect changes the hint.
	}
	return nil
}

// endStream passes on a stream's outcome. If the relay itself gave the stream up, endStream completes the command and
// ends the session, as a primary does when it shuts down.
func (s *session) endStream(reply []byte, err error) ([]byte, error) {
	if errors.Is(err, errShutdown) || errors.Is(err, slots.ErrReleased) || errors.Is(err, slots.ErrForked) {
		return nil, errors.Join(errSaidGoodbye, s.conn.Write(protocol.AppendComplete(nil, "COPY 0")))
	}
	return reply, err
}
