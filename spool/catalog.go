package spool

import (
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
)

// Catalog stores small records. Every write is durable when it returns. It is safe
// for concurrent use, and each kind of record has one writer.
type Catalog struct {
	db *database

	// writeMu orders writes, so that the journal has them in order.
	writeMu sync.Mutex
	journal journal

	auditMu sync.Mutex
	// audited is the serial of the last AuditEntry.
	audited uint64
}

func openCatalog(env environment) (*Catalog, error) {
	db, err := env.openDatabase(env.path(catalogDir), env.options(catalogMemTableSize), false)
	if err != nil {
		return nil, err
	}
	c := &Catalog{db: db, journal: newJournal()}
	if err := c.recoverAudit(); err != nil {
		return nil, errors.Join(err, db.abandon())
	}
	return c, nil
}

// update commits everything that fill adds to a batch, or nothing.
func (c *Catalog) update(fill func(*pebble.Batch) error) error {
	batch := c.db.NewBatch()
	err := fill(batch)
	if err == nil {
		err = c.commit(batch)
	}
	if err = errors.Join(err, batch.Close()); err != nil {
		return fmt.Errorf("write catalog: %w", err)
	}
	return nil
}

func (c *Catalog) commit(batch *pebble.Batch) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	change, mirrored, err := c.journal.keep(batch) // First: Pebble takes the bytes of a large batch away.
	if err != nil {
		return err
	}
	if err := batch.Commit(pebble.Sync); err != nil || !mirrored {
		return err
	}
	c.journal.add(change)
	return nil
}

func (c *Catalog) remove(key string) error {
	return c.update(func(b *pebble.Batch) error { return b.Delete([]byte(key), nil) })
}

func (c *Catalog) read(key string) (value []byte, found bool, err error) {
	stored, closer, err := c.db.Get([]byte(key))
	if errors.Is(err, pebble.ErrNotFound) {
		return nil, false, nil
	}
	if err != nil {
		return nil, false, fmt.Errorf("read catalog record %q: %w", key, err)
	}
	return append(value, stored...), true, closer.Close()
}

// record is what the catalog stores as JSON.
type record interface {
	Slot | Login | Upstream | Feed | feedSerial | layout | Gate | feedback.Skip | DroppedSlot | AuditEntry | feedback.Guard | Standby | Role |
		feedback.Stamp | feedback.Ancestry
}

func setRecord[T record](batch *pebble.Batch, key string, r T) error {
	value, err := json.Marshal(r)
	if err != nil {
		return err
	}
	return batch.Set([]byte(key), value, nil)
}

func putRecord[T record](c *Catalog, key string, r T) error {
	return c.update(func(b *pebble.Batch) error { return setRecord(b, key, r) })
}

func decodeRecord[T record](key string, value []byte) (r T, err error) {
	if err := json.Unmarshal(value, &r); err != nil {
		return r, fmt.Errorf("decode catalog record %q: %w", key, err)
	}
	return r, nil
}

// getRecord returns the zero record if there is none.
func getRecord[T record](c *Catalog, key string) (r T, err error) {
	value, found, err := c.read(key)
	if err != nil || !found {
		return r, err
	}
	return decodeRecord[T](key, value)
}

// listRecords returns the records whose keys begin with prefix, in key order.
func listRecords[T record](c *Catalog, prefix string) (records []T, err error) {
	err = c.db.scan([]byte(prefix), prefixEnd(prefix), func(iter *pebble.Iterator) error {
		for iter.First(); iter.Valid(); iter.Next() {
			r, err := decodeRecord[T](string(iter.Key()), iter.Value())
			if err != nil {
				return err
			}
			records = append(records, r)
		}
		return nil
	})
	return records, err
}

// prefixEnd returns the first key after those with the prefix.
func prefixEnd(prefix string) []byte {
	end := []byte(prefix)
	end[len(end)-1]++
	return end
}
