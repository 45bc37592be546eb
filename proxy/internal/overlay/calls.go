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

// call is a slot function's call, as the server evaluated it.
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
	UpTo      protocol.LSN      `json:"upto_lsn"`
}

// parseCall reads a notice in any language.
func parseCall(notice *protocol.Error, relay protocol.SlotName) (c call, found bool) {
	_, rest, found := strings.Cut(notice.Message, marker(relay))
	if !found || notice.Code != protocol.NameTooLong {
		return c, false
	}
	text, err := hex.DecodeString(strings.TrimSuffix(rest, strings.TrimLeft(rest, "0123456789abcdef")))
	return c, err == nil && json.Unmarshal(text, &c) == nil
}

// act carries out a call, or words its refusal.
func (o *Overlay) act(ctx context.Context, c call) error {
	if !o.rights.mayReplicate(ctx) {
		return protocol.Errorf(protocol.InsufficientPrivilege, "permission denied to use replication slots")
	}
	switch c.Verdict {
	case "ok":
	case "exists":
		return protocol.Errorf(protocol.DuplicateObject, "replication slot %q already exists", c.Name+c.To)
	case "active":
		return protocol.Errorf(protocol.ObjectInUse, "replication slot %q is active", c.Name)
	default:
		return protocol.Errorf(protocol.ObjectNotInPrerequisiteState, "cannot advance replication slot %q to %s", c.Name, c.UpTo).
			WithDetail("It is past that position, or reserves no WAL.")
	}
	var err error
	switch o.hasTemporary = true; c.Function {
	case createPhysical:
		err = o.registry.Create(ctx, o.client, protocol.CreateSlot{Name: c.Name, ReserveWAL: c.Reserve, Temporary: c.Temporary != nil && *c.Temporary})
	case copyPhysical, copyLogical:
		err = o.registry.Copy(o.client, slots.Copy{From: c.From, To: c.To, Logical: c.Function == copyLogical, Temporary: c.Temporary, Plugin: c.Plugin})
	case advance:
		err = o.registry.Advance(o.client, c.Name, c.LSN)
	case drop:
		err = o.registry.Drop(ctx, o.client, protocol.DropSlot{Name: c.Name})
	}
	if errors.Is(err, slots.ErrNotHere) {
		return slots.Missing(c.Name + c.From)
	}
	return err
}
