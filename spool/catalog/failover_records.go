package catalog

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var guardKey = recordKey{kind: kindGuard}

func standbyKey(address string) recordKey { return recordKey{kind: kindStandby, name: address} }

// Guard returns the failover guard's record, which is zero before first contact.
func (c *Catalog) Guard() (feedback.Guard, error) { return getRecord[feedback.Guard](c, guardKey) }

// PutGuard replaces the failover guard's record.
func (c *Catalog) PutGuard(g feedback.Guard) error { return putRecord(c, guardKey, g) }

// Standby is what the relay remembers of a server that it copies slots to.
type Standby struct {
	// Address is the server's host and port.
	Address string `json:"address"`
	// Primary says that the server was a primary when it was last seen.
	Primary bool `json:"primary,omitzero"`
	// Slots has each of the primary's slots that the server should have, and each copy that the relay made there.
	Slots map[protocol.SlotName]feedback.Tenure `json:"slots,omitempty"`
}

// Standby returns a server's record, which has no slots if there is none.
func (c *Catalog) Standby(address string) (Standby, error) {
	record, err := getRecord[Standby](c, standbyKey(address))
	record.Address = address
	return record, err
}

// PutStandby creates or replaces a server's record.
func (c *Catalog) PutStandby(s Standby) error { return putRecord(c, standbyKey(s.Address), s) }

// Standbys returns every server's record.
func (c *Catalog) Standbys() ([]Standby, error) { return listRecords[Standby](c, standbyKey("")) }

// DeleteStandby removes a server's record, if it exists.
func (c *Catalog) DeleteStandby(address string) error { return c.remove(standbyKey(address)) }
