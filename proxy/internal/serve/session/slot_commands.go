package session

import (
	"context"
	"errors"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

func (s *session) createSlot(ctx context.Context, command protocol.CreateSlot, text string) ([]byte, error) {
	if command.Logical {
		return nil, s.createLogicalSlot(ctx, command, text)
	}
	if command.Name.Reserved(s.majorVersion()) {
		return nil, protocol.Errorf(protocol.ReservedName, "replication slot name %q is reserved", command.Name).
			WithHint("The name %q is reserved for the conflict detection slot.", command.Name)
	}
	s.hasTemporary = s.hasTemporary || command.Temporary
	if err := s.Placer.Create(ctx, &s.client, command); err != nil {
		return nil, err
	}
	return result("CREATE_REPLICATION_SLOT",
		textField("slot_name", string(command.Name)),
		textField("consistent_point", protocol.LSN(0).Text(s.majorVersion())),
		nullField("snapshot_name"), nullField("output_plugin")), nil
}

// readSlot answers READ_REPLICATION_SLOT. It asks the upstream about a slot that the relay lacks, since
// START_REPLICATION would be forwarded there too.
func (s *session) readSlot(ctx context.Context, name protocol.SlotName, text string) ([]byte, error) {
	slot, found := s.Slots.Find(name)
	if !found && s.majorVersion() >= 15 {
		return nil, s.forwardForSlot(ctx, name, text)
	}
	if slot.Logical != nil {
		return nil, protocol.Errorf(protocol.FeatureNotSupported,
			"cannot use READ_REPLICATION_SLOT with a logical replication slot")
	}
	slotType, position := nullField("slot_type"), nullField("restart_lsn")
	timeline := protocol.Field{Name: "restart_tli", Type: protocol.Int8}
	if found {
		slotType = textField(slotType.Name, "physical")
	}
	if shown := slot.Shown(); shown != 0 {
		position = textField(position.Name, shown.Text(s.majorVersion()))
		timeline = timelineField(timeline.Name, timeline.Type, s.WAL.View().History().At(shown))
	}
	return result("READ_REPLICATION_SLOT", slotType, position, timeline), nil
}

func (s *session) dropSlot(ctx context.Context, command protocol.DropSlot, text string) ([]byte, error) {
	return s.onSlot(ctx, command.Name, text, "DROP_REPLICATION_SLOT", s.Mover.Drop(ctx, s.client.Dropper(), command))
}

// alterSlot runs ALTER_REPLICATION_SLOT. Like PostgreSQL, it waits for a slot that is in use.
func (s *session) alterSlot(ctx context.Context, command protocol.AlterSlot, text string) ([]byte, error) {
	if _, here := s.Slots.Find(command.Name); here {
		if err := command.Check(); err != nil {
			return nil, err
		}
	}
	for {
		err := s.Attacher.Alter(ctx, &s.client, command)
		inUse, is := errors.AsType[slots.InUseError](err)
		if !is {
			return s.onSlot(ctx, command.Name, text, "ALTER_REPLICATION_SLOT", err)
		}
		select {
		case <-inUse.Idle:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// onSlot completes a command on a slot, given the error from running it in the relay. If the relay does not have the
// slot, the command is forwarded.
func (s *session) onSlot(ctx context.Context, name protocol.SlotName, text, tag string, err error) ([]byte, error) {
	switch {
	case errors.Is(err, slots.ErrNotHere):
		return nil, s.forwardForSlot(ctx, name, text)
	case err != nil:
		return nil, err
	}
	return protocol.AppendComplete(nil, tag), nil
}
