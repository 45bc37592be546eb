package slots

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool"
)

func (r *Registry) gateOf(s spool.Slot) *gates.Gate { return r.gates.Get(s.Logical.Gate, s.Name) }

// sweepGates removes the gates of slots that are gone for good, and the skips of items that are.
func (r *Registry) sweepGates() (err error) {
	ids, starts := r.gates.IDs(), map[spool.GateID]protocol.LSN{}
	r.mu.Lock()
	names := r.gateNamesLocked()
	for _, s := range r.slots {
		if fed(s.Slot) {
			starts[s.Logical.Gate], _ = r.rangeOf(s.Slot)
		}
	}
	r.mu.Unlock()
	for _, id := range ids {
		if name, used := names[id]; used {
			err = r.gates.Get(id, name).ForgetSkips(starts[id])
		} else if err = r.Store(); err == nil { // A crash must not bring back a slot without its gate.
			err = r.gates.Delete(id)
		}
		if err != nil {
			return err
		}
	}
	return err
}

func (r *Registry) gateNamesLocked() map[spool.GateID]protocol.SlotName {
	names := map[spool.GateID]protocol.SlotName{}
	add := func(s spool.Slot) {
		if s.Logical != nil {
			names[s.Logical.Gate] = s.Name
		}
	}
	for _, s := range r.slots {
		add(s.Slot)
		add(s.stored)
	}
	for _, s := range r.dropped {
		add(s.Slot)
	}
	return names
}
