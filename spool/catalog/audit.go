package catalog

import (
	"fmt"
	"time"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/protocol"
)

const (
	// auditLength is how many entries are kept. Each entry beyond that deletes the oldest.
	auditLength = 100_000
	// auditPage is how many entries AuditAfter returns at most.
	auditPage = 256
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

var allAudit = recordKey{kind: kindAudit}

func auditKey(serial uint64) recordKey {
	return recordKey{kind: kindAudit, name: fmt.Sprintf("%016x", serial)}
}

// recoverAudit reads the serial of the last stored entry.
func (c *Catalog) recoverAudit() error {
	return c.db.Scan(allAudit.bytes(), allAudit.prefixEnd(), func(iter *pebble.Iterator) error {
		if !iter.Last() {
			return nil
		}
		last, err := decodeRecord[AuditEntry](string(iter.Key()), iter.Value())
		c.audited = last.Serial
		return err
	})
}

// commitAudited stores a list of changes and the audit entries that explain them, all or none.
func (c *Catalog) commitAudited(list changeList, entries []AuditEntry) error {
	if len(entries) == 0 {
		return c.commit(list)
	}
	c.auditMu.Lock()
	defer c.auditMu.Unlock()
	serial := c.audited
	for _, entry := range entries {
		serial++
		entry.Serial = serial
		addRecord(&list, auditKey(serial), entry)
		if serial > auditLength {
			list.delete(auditKey(serial - auditLength))
		}
	}
	if err := c.commit(list); err != nil {
		return err
	}
	c.audited = serial
	return nil
}

// AuditAfter returns the next few entries after a serial. At the end of the log it returns none.
func (c *Catalog) AuditAfter(serial uint64) (entries []AuditEntry, err error) {
	err = c.db.Scan(auditKey(serial+1).bytes(), allAudit.prefixEnd(), func(iter *pebble.Iterator) error {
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

// LastAudit returns the newest entry that matches, or the zero value if none does.
func (c *Catalog) LastAudit(matches func(AuditEntry) bool) (found AuditEntry, err error) {
	err = c.db.Scan(allAudit.bytes(), allAudit.prefixEnd(), func(iter *pebble.Iterator) error {
		for iter.Last(); iter.Valid(); iter.Prev() {
			entry, err := decodeRecord[AuditEntry](string(iter.Key()), iter.Value())
			if err != nil {
				return err
			}
			if matches(entry) {
				found = entry
				break
			}
		}
		return nil
	})
	return found, err
}
