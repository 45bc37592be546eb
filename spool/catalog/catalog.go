package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/spool/damage"
	"github.com/walrelay/walrelay/spool/internal/store"
)

// Catalog stores small records. Every write is durable when it returns. It is safe
// for concurrent use, and each kind of record has one writer.
type Catalog struct {
	db *store.Database

	// auditMu is taken before writeMu.
	auditMu sync.Mutex
	// audited is the serial of the last AuditEntry.
	audited uint64

	// archiveMu orders the edits of the Archive record. It is taken before writeMu.
	archiveMu sync.Mutex

	// writeMu orders writes, so that the journal has them in the order in which Pebble does.
	writeMu sync.Mutex
	journal journal
}

// Open opens the catalog of a data directory. Only package spool calls it.
func Open(env store.Environment) (*Catalog, error) {
	db, err := env.OpenDatabase(env.Path(store.CatalogDir), env.Options(store.CatalogMemTableSize), false)
	if err != nil {
		return nil, err
	}
	c := &Catalog{db: db, journal: newJournal()}
	if err := c.recoverAudit(); err != nil {
		return nil, errors.Join(err, db.Abandon())
	}
	return c, nil
}

// commit stores all changes of a list, or none. Every write to the catalog goes through it. If the list changes
// records that a mirror copies, the write is stamped, and those changes enter the journal once they are durable.
func (c *Catalog) commit(list changeList) error {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	mirrored := slices.ContainsFunc(list.changes, change.mirrored)
	if stamp, stamping := c.journal.nextStamp(); mirrored && stamping {
		addRecord(&list, stampKey, stamp)
	}
	if err := c.store(list); err != nil {
		return fmt.Errorf("write catalog: %w", err)
	}
	if mirrored {
		c.journal.add(list.changes)
	}
	return nil
}

// store writes a list to Pebble as one synced batch.
func (c *Catalog) store(list changeList) (err error) {
	if list.err != nil {
		return list.err
	}
	batch := c.db.NewBatch()
	defer func() { err = errors.Join(err, batch.Close()) }()
	for _, next := range list.changes {
		if err := next.checkShape(); err != nil {
			return err
		}
		if err := next.addTo(batch); err != nil {
			return err
		}
	}
	return batch.Commit(pebble.Sync)
}

// putRecord creates or replaces one record.
func putRecord[T record](c *Catalog, key recordKey, r T) error {
	var list changeList
	addRecord(&list, key, r)
	return c.commit(list)
}

// remove deletes one record, if it exists.
func (c *Catalog) remove(key recordKey) error {
	var list changeList
	list.delete(key)
	return c.commit(list)
}

// read returns a copy of the stored value of a record.
func (c *Catalog) read(key recordKey) (value []byte, found bool, err error) {
	stored, closer, err := c.db.Get(key.bytes())
	if errors.Is(err, pebble.ErrNotFound) {
		return nil, false, nil
	}
	if err != nil {
		return nil, false, fmt.Errorf("read catalog record %q: %w", key, err)
	}
	return append(value, stored...), true, closer.Close()
}

func decodeRecord[T record](key string, value []byte) (r T, err error) {
	if err := json.Unmarshal(value, &r); err != nil {
		return r, fmt.Errorf("decode catalog record %q: %w", key, err)
	}
	return r, nil
}

// getRecord returns the record with a key, or the zero record if there is none.
func getRecord[T record](c *Catalog, key recordKey) (r T, err error) {
	value, found, err := c.read(key)
	if err != nil || !found {
		return r, err
	}
	return decodeRecord[T](key.String(), value)
}

// listRecords returns the records whose keys begin with prefix, in key order.
func listRecords[T record](c *Catalog, prefix recordKey) (records []T, err error) {
	err = c.db.Scan(prefix.bytes(), prefix.prefixEnd(), func(iter *pebble.Iterator) error {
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

// Verify reads the whole catalog, and describes each damaged file and malformed record.
func (c *Catalog) Verify() (faults []string, err error) {
	if faults, err = c.db.SealFaults(); err != nil {
		return nil, err
	}
	err = c.db.Scan(nil, nil, func(iter *pebble.Iterator) error {
		for iter.First(); iter.Valid(); iter.Next() {
			if key := string(iter.Key()); !json.Valid(iter.Value()) && !hasOpaqueValue(key) {
				faults = append(faults, fmt.Sprintf("the catalog's record %q is malformed", key))
			}
		}
		return nil
	})
	if damage.Unreadable(err) {
		return append(faults, "the catalog cannot be read, so the relay will not start again: "+err.Error()), nil
	}
	return faults, err
}

// Close closes the catalog's database. Only package spool calls it.
func (c *Catalog) Close() error { return c.db.FlushAndClose() }

// Size returns the catalog's bytes on disk.
func (c *Catalog) Size() uint64 { return c.db.Size() }
