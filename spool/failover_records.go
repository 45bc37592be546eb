package spool

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

const (
	guardKey      = "guard"
	standbyPrefix = "standby/"
)

// Guard returns the failover guard's record, which is zero before first contact.
func (c *Catalog) Guard() (feedback.Guard, error) { return getRecord[feedback.Guard](c, guardKey) }

// PutGuard replaces the record.
func (c *Catalog) PutGuard(g feedback.Guard) error { return putRecord(c, guardKey, g) }

// Standby is what the relay remembers of a server that it copies slots to.
type Standby struct {
	// Address is its host and port.
	Address string `json:"address"`
	// Slots has each of the primary's slots that it should have, and each that it has from the relay.
	Slots map[protocol.SlotName]feedback.Tenure `json:"slots,omitempty"`
}

// Standby returns a server's record, which has no slots if there is none.
func (c *Catalog) Standby(address string) (Standby, error) {
	record, err := getRecord[Standby](c, standbyPrefix+address)
	record.Address = address
	return record, err
}

// PutStandby creates or replaces a record.
func (c *Catalog) PutStandby(s Standby) error { return putRecord(c, standbyPrefix+s.Address, s) }
