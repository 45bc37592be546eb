package slots

import (
	"errors"

	"go.uber.org/zap"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/clock"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/spool/catalog"
)

// Expire stores the consumers' progress. It also lets go of what has run out:
// the xmins of disconnected slots, dropped slots, and the gates and skips of what is gone.
func (t *Table) Expire() error {
	err := t.update(func(tx *Tx) error {
		expireXmins(tx)
		for _, s := range t.dropped {
			if tx.now().After(t.ForgetAt(*s)) || s.Logical != nil && t.options.Feeds.Get(s.Logical.Feed) == nil {
				tx.ForgetDropped(*s)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return t.sweepGates()
}

func expireXmins(tx *Tx) {
	timeout := tx.table.config.Load().Feedback.XminTimeout
	for name, e := range tx.table.slots {
		if e.lease != nil || e.Horizon.Xmin == 0 {
			continue
		}
		if kept := feedback.ExpireXmin(e.Horizon, tx.now().Sub(clock.Past(e.InactiveSince)), timeout); kept != e.Horizon {
			tx.Log(zap.WarnLevel, "letting go of a disconnected slot's xmin after feedback.xmin_timeout",
				Field(name), zap.Uint32("xmin", e.Horizon.Xmin.XID()))
			tx.Slot(name).Horizon = kept
		}
	}
}

func (t *Table) gateOf(s catalog.Slot) *gates.Gate { return t.gates.Get(s.Logical.Gate, s.Name) }

// sweepGates removes the gates of slots that are gone for good, and the skips of items that are. It stores the
// shapes that the other gates have learned.
func (t *Table) sweepGates() (err error) {
	ids, starts := t.gates.IDs(), map[catalog.GateID]protocol.LSN{}
	t.mu.Lock()
	names := t.gateNamesLocked()
	for _, e := range t.slots {
		if e.Fed() {
			starts[e.Logical.Gate], _ = rangeOf(t.options.Feeds, t.options.Feeds.Past(e.Logical.Route))
		}
	}
	t.mu.Unlock()
	for _, id := range ids {
		if name, used := names[id]; used {
			gate := t.gates.Get(id, name)
			err = errors.Join(gate.ForgetSkips(starts[id]), gate.Shapes.Store())
		} else {
			err = t.gates.Delete(id)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// gateNamesLocked returns the name of each gate's slot. A slot changes its gate only in a
// transaction, so no crash can bring back a slot whose gate is not among these.
func (t *Table) gateNamesLocked() map[catalog.GateID]protocol.SlotName {
	names := map[catalog.GateID]protocol.SlotName{}
	add := func(s catalog.Slot) {
		if s.Logical != nil {
			names[s.Logical.Gate] = s.Name
		}
	}
	for _, e := range t.slots {
		add(e.Slot)
	}
	for _, d := range t.pending {
		add(d.Slot)
	}
	for _, s := range t.dropped {
		add(s.Slot)
	}
	return names
}
