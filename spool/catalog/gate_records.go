package catalog

import (
	"fmt"
	"math/rand/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// GateID ties a logical slot to its gate. A later slot of the same name has another GateID.
type GateID uint64

// NewGateID returns a random ID, which no other gate has.
func NewGateID() GateID { return GateID(rand.Uint64()) }

// Gate is the stored state of a logical slot's gate, which delays or stops the slot's transactions. Its skips are
// records of their own.
type Gate struct {
	ID GateID `json:"id"`
	feedback.Gate
	Delivery feedback.Delivery `json:"delivery,omitzero"`
}

func gateKey(id GateID) recordKey { return recordKey{kind: kindGate, name: fmt.Sprintf("%016x", id)} }

// skipsOf returns the prefix of the keys of a gate's skips.
func skipsOf(id GateID) recordKey { return recordKey{kind: kindSkip, name: fmt.Sprintf("%016x/", id)} }

func skipKey(id GateID, pos protocol.LSN) recordKey {
	return recordKey{kind: kindSkip, name: fmt.Sprintf("%016x/%016x", id, uint64(pos))}
}

// Gates returns every stored gate. A gate that was never changed has no record.
func (c *Catalog) Gates() ([]Gate, error) { return listRecords[Gate](c, recordKey{kind: kindGate}) }

// Skips returns a gate's skips, by position.
func (c *Catalog) Skips(id GateID) ([]feedback.Skip, error) {
	return listRecords[feedback.Skip](c, skipsOf(id))
}

// PutGate stores a gate, those of its skips that have changed, and the audit entries that say why, all
// or none. An empty skip is removed.
func (c *Catalog) PutGate(gate Gate, skips []feedback.Skip, why ...AuditEntry) error {
	var list changeList
	for _, skip := range skips {
		if key := skipKey(gate.ID, skip.Position); skip.Empty() {
			list.delete(key)
		} else {
			addRecord(&list, key, skip)
		}
	}
	addRecord(&list, gateKey(gate.ID), gate)
	return c.commitAudited(list, why)
}

// DeleteGate removes a gate, its skips and its shapes.
func (c *Catalog) DeleteGate(id GateID) error {
	var list changeList
	list.deletePrefix(skipsOf(id))
	list.deletePrefix(shapesOf(id))
	list.delete(gateKey(id))
	return c.commit(list)
}
