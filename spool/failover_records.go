package spool

import (
	"errors"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

const (
	guardKey      = "guard"
	roleKey       = "role"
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
	// Primary says that it was one when it was last seen.
	Primary bool `json:"primary,omitzero"`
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

// Role is a relay's part in a pair with a mirror. One that has never been in any has only a Lineage.
type Role struct {
	// Lineage is shared by a relay, its mirrors and theirs. Generation counts the promotions among them.
	Lineage    uint64 `json:"lineage,omitzero"`
	Generation uint32 `json:"generation,omitzero"`
	// Mirrored says that a mirror has copied this relay, and Replaced that one was promoted.
	Mirrored bool `json:"mirrored,omitzero"`
	Replaced bool `json:"replaced,omitzero"`
	// Outdated says that a mirror has shown a newer state than this directory's.
	Outdated bool `json:"outdated,omitzero"`
	// Alone says that a promoted mirror has ended the streams of the relay before it.
	Alone bool `json:"alone,omitzero"`
	// Copy is set on a mirror, and FormerName on one that was promoted.
	Copy       *Copy             `json:"copy,omitempty"`
	FormerName protocol.SlotName `json:"former_name,omitzero"`
}

// Copy is what a mirror knows of its own copy. It is immutable.
type Copy struct {
	// Name is the mirror's, and Of the first relay's.
	Name protocol.SlotName `json:"name"`
	Of   protocol.SlotName `json:"of,omitzero"`
	// Histories are those that its feeds' logs lie on. The catalog's feeds can be ahead of that.
	Histories map[feedback.FeedID]protocol.History `json:"histories,omitempty"`
	// Complete says that it has caught up since it began any log in the middle.
	Complete bool `json:"complete,omitzero"`
}

// Role returns the record.
func (c *Catalog) Role() (Role, error) { return getRecord[Role](c, roleKey) }

// PutRole replaces the record.
func (c *Catalog) PutRole(r Role) error { return putRecord(c, roleKey, r) }

// PutRoleWithUpstream replaces both records, or neither.
func (c *Catalog) PutRoleWithUpstream(r Role, u Upstream) error {
	return c.update(func(b *pebble.Batch) error {
		return errors.Join(setRecord(b, roleKey, r), setRecord(b, upstreamKey, u))
	})
}
