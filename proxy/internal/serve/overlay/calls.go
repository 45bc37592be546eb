package overlay

import (
	"context"
	"encoding/hex"
	"encoding/json"
	"errors"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots"
)

// call is one call of a function, with the arguments as the server evaluated them. The rewritten query reports
// it in a notice.
type call struct {
	Function string `json:"call"`
	Verdict  string `json:"verdict"`
	// LSN is the result that the client will get.
	LSN protocol.LSN `json:"lsn"`

	Name      protocol.SlotName `json:"slot_name"`
	From      protocol.SlotName `json:"src_slot_name"`
	To        protocol.SlotName `json:"dst_slot_name"`
	Reserve   bool              `json:"immediately_reserve"`
	Temporary *bool             `json:"temporary"`
	Plugin    string            `json:"plugin"`
	UpToLSN   protocol.LSN      `json:"upto_lsn"`
	// ActivePID is that of the slot when the query was sent.
	ActivePID uint32 `json:"active_pid"`

	// PID is the process to signal, and Caller the current_user.
	PID    uint32 `json:"pid"`
	Caller string `json:"caller"`
	// Reading is the ID of the reading whose rows the call has returned.
	Reading uint64 `json:"reading"`
}

// parseCall extracts the call that a notice reports to this relay. It works whatever the server's lc_messages is.
func parseCall(notice *protocol.Error, relay protocol.SlotName) (c call, found bool) {
	_, rest, found := strings.Cut(notice.Message, marker(relay))
	if !found || notice.Code != protocol.NameTooLong {
		return c, false
	}
	text, err := hex.DecodeString(strings.TrimSuffix(rest, strings.TrimLeft(rest, "0123456789abcdef")))
	return c, err == nil && json.Unmarshal(text, &c) == nil
}

// act carries out a call, or returns the error that the client gets for it.
func (o *Overlay) act(ctx context.Context, c call) error {
	if _, signals := signalFunctions[c.Function]; signals {
		return o.signal(ctx, c)
	}
	switch changes := (changesCall{function: c.Function}); {
	case changes.gets():
		err := o.gets.run(ctx, c.Reading)
		if err != nil {
			o.gets.settle(false)
		}
		return err
	case changesFunction.MatchString(c.Function):
		return nil
	}
	if err := o.checkMayUseSlots(ctx); err != nil {
		return err
	}
	o.gets.settle(true) // The call may be for the slot of a get before it.
	return o.actOnSlot(ctx, c)
}

// checkMayUseSlots returns an error unless the role that has logged in may use replication slots.
func (o *Overlay) checkMayUseSlots(ctx context.Context) error {
	rights, err := o.rights.get(ctx)
	if err != nil {
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState,
			"cannot tell whether the role may use replication slots").
			WithDetail("The relay could not ask on a second connection: %v.", err)
	}
	if !rights.replication {
		return protocol.Errorf(protocol.InsufficientPrivilege, "permission denied to use replication slots")
	}
	return nil
}

func (o *Overlay) actOnSlot(ctx context.Context, c call) (err error) {
	if c.Verdict != "ok" {
		return o.slotRefusal(c)
	}
	o.hasTemporary = true
	switch c.Function {
	case createPhysical:
		create := protocol.CreateSlot{Name: c.Name, ReserveWAL: c.Reserve, Temporary: c.Temporary != nil && *c.Temporary}
		err = o.relay.Placer.Create(ctx, o.client, create)
	case copyPhysical, copyLogical:
		err = o.relay.Commands.Copy(ctx, o.client, slots.Copy{
			From: c.From, To: c.To, Logical: c.Function == copyLogical, Temporary: c.Temporary, Plugin: c.Plugin,
		})
	case advance:
		err = o.relay.Commands.Advance(ctx, o.client, c.Name, c.LSN)
	case drop:
		err = o.relay.Mover.Drop(ctx, o.client.Dropper(), protocol.DropSlot{Name: c.Name})
	}
	if errors.Is(err, slots.ErrNotHere) {
		err = slots.Missing(c.Name + c.From)
	}
	if err != nil {
		return protocol.Describe(err).
			WithHint("The upstream did not see this error, so the rest of the query has run, and may have committed.")
	}
	return nil
}
