package session

import (
	"context"
	"errors"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/sender"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

func (s *session) createSlot(ctx context.Context, command protocol.CreateSlot) ([]byte, error) {
	if command.Logical {
		return nil, errNoDatabase
	}
	s.hasTemporary = s.hasTemporary || command.Temporary
	if err := s.Slots.Create(ctx, &s.client, command); err != nil {
		return nil, err
	}
	return result("CREATE_REPLICATION_SLOT", textField("slot_name", string(command.Name)), textField("consistent_point", "0/0"),
		nullField("snapshot_name"), nullField("output_plugin")), nil
}

// readSlot asks the upstream about a slot that the relay lacks, since a stream would find it there.
func (s *session) readSlot(ctx context.Context, name protocol.SlotName, text string) ([]byte, error) {
	slot, found := s.Slots.Find(name)
	if !found && s.majorVersion() >= 15 {
		if err := s.forward(ctx, text); !unreachable(err) {
			return nil, err
		}
	}
	slotType, position := nullField("slot_type"), nullField("restart_lsn")
	timeline := protocol.Field{Name: "restart_tli", Type: protocol.Int8}
	if found {
		slotType = textField(slotType.Name, "physical")
	}
	if slot.Flushed != 0 {
		position = textField(position.Name, slot.Flushed.String())
		timeline = timelineField(timeline.Name, timeline.Type, s.WAL.View().History().At(slot.Flushed))
	}
	return result("READ_REPLICATION_SLOT", slotType, position, timeline), nil
}

func (s *session) dropSlot(ctx context.Context, command protocol.DropSlot, text string) ([]byte, error) {
	switch err := s.Slots.Drop(ctx, &s.client, command); {
	case errors.Is(err, slots.ErrNotHere):
		return nil, s.forwardForSlot(ctx, command.Name, text)
	case err != nil:
		return nil, err
	}
	return protocol.AppendComplete(nil, "DROP_REPLICATION_SLOT"), nil
}

// forwardForSlot forwards a command on a slot that the relay does not have.
func (s *session) forwardForSlot(ctx context.Context, name protocol.SlotName, text string) error {
	err := s.forward(ctx, text)
	if unreachable(err) {
		return slots.MissingUnchecked(name, err)
	}
	return err
}

func (s *session) startPhysical(ctx context.Context, command protocol.StartPhysical, text string) ([]byte, error) {
	command, err := s.sender.Resolve(command)
	if err != nil {
		return nil, err
	}
	lease, err := s.Slots.Attach(ctx, &s.client, command)
	if errors.Is(err, slots.ErrNotHere) {
		defer s.Slots.Tunnel(&s.client, command.Slot).Close()
		return nil, s.forwardForSlot(ctx, command.Slot, text)
	}
	if err != nil {
		return nil, err
	}
	defer lease.Close()

	log := s.log.With(zap.String("slot", string(command.Slot)))
	log.Info("a consumer starts streaming", zap.Stringer("lsn", command.Start), zap.Uint32("timeline", uint32(command.Timeline)))
	defer log.Info("a consumer stops streaming")
	consumer := sender.Consumer{Conn: s.conn, Dialer: s.identity.Dialer, Progress: lease, Timeout: s.timeout(), Log: log}
	reply, err := s.sender.Stream(ctx, consumer, command)
	if errors.Is(err, errShutdown) {
		// This is how a primary that shuts down ends a stream.
		return nil, errors.Join(errSaidGoodbye, s.conn.Write(protocol.AppendComplete(nil, "COPY 0")))
	}
	return reply, err
}
