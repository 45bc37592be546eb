package spool

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
)

// journalSize bounds the recent writes that are kept for a mirror. One that is further behind gets the whole catalog.
const journalSize = 4 << 20

// mirroredKeys are the prefixes of the records that a mirror copies. The others describe
// one directory's own logs and role. No write has records of both kinds.
var mirroredKeys = []string{
	auditPrefix, droppedPrefix, feedPrefix, feedSerialKey, gatePrefix, guardKey, loginPrefix, saltKeyKey, skipPrefix, slotPrefix, stampKey, standbyPrefix,
}

// Version counts the writes to mirrored records since the catalog was opened. The zero one is nobody's.
type Version struct {
	Run    uint64 `json:"run"`
	Writes uint64 `json:"writes"`
}

// Includes reports whether v has all the writes that other has.
func (v Version) Includes(other Version) bool { return v.Run == other.Run && v.Writes >= other.Writes }

// journal has the last writes, once a mirror has asked for any.
type journal struct {
	version Version
	// run is what writes are stamped with, apart from their number. It is zero until BeginRun.
	run     feedback.Stamp
	wanted  bool
	batches [][]byte
	size    int
	changed chan struct{}
}

func newJournal() journal {
	return journal{version: Version{Run: rand.Uint64() | 1}, changed: make(chan struct{})}
}

// keep stamps a write to mirrored records, and returns a copy of it if a mirror may come to ask for that.
func (j *journal) keep(batch *pebble.Batch) (change []byte, mirrored bool, err error) {
	reader := batch.Reader()
	_, key, _, _, _ := reader.Next()
	mirrored = slices.ContainsFunc(mirroredKeys, func(prefix string) bool { return bytes.HasPrefix(key, []byte(prefix)) })
	if mirrored && j.run.Run != 0 {
		stamp := j.run
		stamp.Writes = j.version.Writes + 1
		err = setRecord(batch, stampKey, stamp)
	}
	if mirrored && j.wanted {
		change = bytes.Clone(batch.Repr())
	}
	return change, mirrored, err
}

func (j *journal) add(change []byte) {
	if j.version.Writes++; j.wanted {
		j.batches, j.size = append(j.batches, change), j.size+len(change)
	}
	for j.size > journalSize {
		j.batches, j.size = j.batches[1:], j.size-len(j.batches[0])
	}
	close(j.changed)
	j.changed = make(chan struct{})
}

// Version returns the present one, and a channel that is closed once there is a newer.
func (c *Catalog) Version() (Version, <-chan struct{}) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	return c.journal.version, c.journal.changed
}

// ChangesSince returns what brings a copy of the mirrored records from one version to the present one.
func (c *Catalog) ChangesSince(since Version) (changes [][]byte, now Version, err error) {
	c.writeMu.Lock()
	j := &c.journal
	j.wanted, now = true, j.version
	if missing := now.Writes - since.Writes; now.Includes(since) && missing <= uint64(len(j.batches)) {
		defer c.writeMu.Unlock()
		return slices.Clone(j.batches[uint64(len(j.batches))-missing:]), now, nil
	}
	snapshot, whole := c.db.NewSnapshot(), c.db.NewBatch()
	c.writeMu.Unlock()
	for _, prefix := range mirroredKeys {
		iter, iterErr := snapshot.NewIter(&pebble.IterOptions{LowerBound: []byte(prefix), UpperBound: prefixEnd(prefix)})
		if err = errors.Join(err, iterErr, whole.DeleteRange([]byte(prefix), prefixEnd(prefix), nil)); iterErr != nil {
			break
		}
		for iter.First(); iter.Valid() && err == nil; iter.Next() {
			err = whole.Set(iter.Key(), iter.Value(), nil)
		}
		err = errors.Join(err, iter.Close())
	}
	changes = [][]byte{bytes.Clone(whole.Repr())}
	return changes, now, errors.Join(err, whole.Close(), snapshot.Close())
}

// Apply stores what another catalog's ChangesSince returned, all or none.
func (c *Catalog) Apply(changes [][]byte) error {
	if len(changes) == 0 {
		return nil
	}
	c.auditMu.Lock()
	defer c.auditMu.Unlock()
	err := c.update(func(b *pebble.Batch) error {
		for _, change := range changes {
			var part pebble.Batch
			if err := part.SetRepr(change); err != nil {
				return fmt.Errorf("invalid change: %w", err)
			}
			if err := b.Apply(&part, nil); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return c.recoverAudit()
}
