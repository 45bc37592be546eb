package spool

import (
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

const (
	auditPrefix = "audit/"
	// auditLength is how many entries are kept. The oldest make room.
	auditLength = 100_000
	auditPage   = 256
)

// AuditEntry records an action on a slot. It is stored along with the action's effect.
type AuditEntry struct {
	// Serial counts the entries from 1. The catalog sets it.
	Serial uint64            `json:"serial"`
	Time   time.Time         `json:"time"`
	Who    string            `json:"who"`
	Slot   protocol.SlotName `json:"slot"`
	Action string            `json:"action"`
	What   string            `json:"what"`
	Reason string            `json:"reason,omitzero"`
}

func auditKey(serial uint64) string { return fmt.Sprintf("%s%016x", auditPrefix, serial) }

func (c *Catalog) recoverAudit() error {
	return c.db.scan([]byte(auditPrefix), prefixEnd(auditPrefix), func(iter *pebble.Iterator) error {
		if !iter.Last() {
			return nil
		}
		last, err := decodeRecord[AuditEntry](string(iter.Key()), iter.Value())
		c.audited = last.Serial
		return err
	})
}

// updateAudited is update, with entries for the audit log.
func (c *Catalog) updateAudited(entries []AuditEntry, fill func(*pebble.Batch) error) error {
	if len(entries) == 0 {
		return c.update(fill)
	}
	c.auditMu.Lock()
	defer c.auditMu.Unlock()
	err := c.update(func(b *pebble.Batch) error {
		for i, entry := range entries {
			entry.Serial = c.audited + 1 + uint64(i)
			if err := setRecord(b, auditKey(entry.Serial), entry); err != nil {
				return err
			}
			if entry.Serial > auditLength {
				if err := b.Delete([]byte(auditKey(entry.Serial-auditLength)), nil); err != nil {
					return err
				}
			}
		}
		return fill(b)
	})
	if err == nil {
		c.audited += uint64(len(entries))
	}
	return err
}

// AuditAfter returns the next few entries after a serial. At the end there are none.
func (c *Catalog) AuditAfter(serial uint64) (entries []AuditEntry, err error) {
	err = c.db.scan([]byte(auditKey(serial+1)), prefixEnd(auditPrefix), func(iter *pebble.Iterator) error {
		for iter.First(); iter.Valid() && len(entries) < auditPage; iter.Next() {
			entry, err := decodeRecord[AuditEntry](string(iter.Key()), iter.Value())
			if err != nil {
				return err
			}
			entries = append(entries, entry)
		}
		return nil
	})
	return entries, err
}
