package spool

import (
	"fmt"
	"math/rand/v2"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

const (
	gatePrefix = "gate/"
	skipPrefix = "skip/"
)

// GateID ties a logical slot to its gate. A later slot of the same name has another.
type GateID uint64

// NewGateID returns one that is not in use.
func NewGateID() GateID { return GateID(rand.Uint64()) }

// Gate is the state of a logical slot's gate, without its skips.
type Gate struct {
	ID GateID `json:"id"`
	feedback.Gate
	Delivery feedback.Delivery `json:"delivery,omitzero"`
}

func gateKey(id GateID) string { return fmt.Sprintf("%s%016x", gatePrefix, id) }
func skipsOf(id GateID) string { return fmt.Sprintf("%s%016x/", skipPrefix, id) }

func skipKey(id GateID, pos protocol.LSN) string {
	return fmt.Sprintf("%s%016x", skipsOf(id), uint64(pos))
}

// Gates returns every gate that was ever changed.
func (c *Catalog) Gates() ([]Gate, error) { return listRecords[Gate](c, gatePrefix) }

// Skips returns a gate's skips, by position.
func (c *Catalog) Skips(id GateID) ([]feedback.Skip, error) {
	return listRecords[feedback.Skip](c, skipsOf(id))
}

// PutGate stores a gate, those of its skips that have changed, and the record of why, all
// or none. An empty skip is removed.
func (c *Catalog) PutGate(gate Gate, skips []feedback.Skip, why ...AuditEntry) error {
	return c.updateAudited(why, func(b *pebble.Batch) error {
		for _, skip := range skips {
			var err error
			if key := skipKey(gate.ID, skip.Position); skip.Empty() {
				err = b.Delete([]byte(key), nil)
			} else {
				err = setRecord(b, key, skip)
			}
			if err != nil {
				return err
			}
		}
		return setRecord(b, gateKey(gate.ID), gate)
	})
}

// DeleteGate removes a gate and its skips.
func (c *Catalog) DeleteGate(id GateID) error {
	return c.update(func(b *pebble.Batch) error {
		if err := b.DeleteRange([]byte(skipsOf(id)), prefixEnd(skipsOf(id)), nil); err != nil {
			return err
		}
		return b.Delete([]byte(gateKey(id)), nil)
	})
}
