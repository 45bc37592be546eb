package catalog

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
)

const (
	// journalSize bounds the recent writes that are kept for a mirror. A mirror that is further behind gets the
	// whole catalog.
	journalSize = 4 << 20
	// wholeEntrySize is the size at which a copy of the whole catalog goes on in another entry.
	wholeEntrySize = 1 << 20
	// maxAppliedSize bounds what a mirror stores in one write. Pebble cannot take a batch of 4 GiB.
	maxAppliedSize = 1 << 30
)

// Version names a state of the mirrored records while the catalog is open. No catalog has the zero Version.
type Version struct {
	// Run is a random number that is drawn when the catalog is opened.
	Run uint64 `json:"run"`
	// Writes counts the writes to mirrored records since then.
	Writes uint64 `json:"writes"`
}

// Includes reports whether v has all the writes that other has.
func (v Version) Includes(other Version) bool { return v.Run == other.Run && v.Writes >= other.Writes }

// journal keeps the latest writes to mirrored records. Catalog.writeMu protects it.
type journal struct {
	version Version
	// run is the stamp of this run's writes, without their count. It is zero until BeginRun.
	run feedback.Stamp
	// wanted says that a mirror has asked for changes. Until then no entries are kept.
	wanted bool
	// entries has one entry for each write in (version.Writes - len(entries), version.Writes].
	entries []JournalEntry
	// size is the sum of the entries' sizes, and size <= journalSize.
	size int
	// changed is closed and replaced at each write.
	changed chan struct{}
}

func newJournal() journal {
	return journal{version: Version{Run: rand.Uint64() | 1}, changed: make(chan struct{})}
}

// nextStamp returns the stamp of the next write, and whether writes are stamped. A mirror's writes are not:
// they carry the stamps of the first relay.
func (j *journal) nextStamp() (stamp feedback.Stamp, stamping bool) {
	stamp = j.run
	stamp.Writes = j.version.Writes + 1
	return stamp, j.run.Run != 0
}

// add counts a durable write, and keeps those of its changes that a mirror copies.
func (j *journal) add(changes []change) {
	j.version.Writes++
	if j.wanted {
		entry := newJournalEntry()
		for _, next := range changes {
			if next.mirrored() {
				entry = entry.with(next)
			}
		}
		j.entries = append(j.entries, entry)
		j.size += len(entry)
	}
	for j.size > journalSize {
		j.size -= len(j.entries[0])
		j.entries = j.entries[1:]
	}
	close(j.changed)
	j.changed = make(chan struct{})
}

// since returns the entries after a version, and whether the journal has all of them.
func (j *journal) since(version Version) (entries []JournalEntry, complete bool) {
	missing, kept := j.version.Writes-version.Writes, uint64(len(j.entries))
	if !j.version.Includes(version) || missing > kept {
		return nil, false
	}
	return slices.Clone(j.entries[kept-missing:]), true
}

// Version returns the present version of the mirrored records, and a channel that is closed at their next write.
func (c *Catalog) Version() (Version, <-chan struct{}) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	return c.journal.version, c.journal.changed
}

// ChangesSince returns the entries that bring a copy of the mirrored records from one version to the present one.
// If the journal does not reach back that far, the entries replace all records. Either way they must be applied
// together.
func (c *Catalog) ChangesSince(since Version) (entries []JournalEntry, now Version, err error) {
	c.writeMu.Lock()
	c.journal.wanted = true
	now = c.journal.version
	entries, complete := c.journal.since(since)
	if complete {
		c.writeMu.Unlock()
		return entries, now, nil
	}
	snapshot := c.db.NewSnapshot()
	c.writeMu.Unlock()
	entries, err = wholeCatalog(snapshot)
	return entries, now, errors.Join(err, snapshot.Close())
}

// wholeCatalog returns entries that delete every mirrored record, and put those of a snapshot.
func wholeCatalog(snapshot *pebble.Snapshot) (entries []JournalEntry, err error) {
	entry := newJournalEntry()
	for _, kind := range slices.Sorted(maps.Keys(kindSpecs)) {
		if !kindSpecs[kind].mirrored {
			continue
		}
		all := recordKey{kind: kind}
		entry = entry.with(change{op: opDeletePrefix, key: all})
		prefix := all.bytes()
		iter, err := snapshot.NewIter(&pebble.IterOptions{LowerBound: prefix, UpperBound: all.prefixEnd()})
		if err != nil {
			return nil, err
		}
		for iter.First(); iter.Valid(); iter.Next() {
			if len(entry) >= wholeEntrySize {
				entries = append(entries, entry)
				entry = newJournalEntry()
			}
			key := recordKey{kind: kind, name: string(iter.Key()[len(prefix):])}
			entry = entry.with(change{op: opPut, key: key, value: iter.Value()})
		}
		if err := iter.Close(); err != nil {
			return nil, err
		}
	}
	return append(entries, entry), nil
}

// Apply stores what another catalog's ChangesSince returned. If any change is invalid, it stores none.
func (c *Catalog) Apply(entries []JournalEntry) error {
	if len(entries) == 0 {
		return nil
	}
	list, err := decodeEntries(entries)
	if err != nil {
		return fmt.Errorf("invalid changes to the catalog: %w", err)
	}
	c.auditMu.Lock()
	defer c.auditMu.Unlock()
	if err := c.commit(list); err != nil {
		return err
	}
	return c.recoverAudit()
}

func decodeEntries(entries []JournalEntry) (list changeList, err error) {
	size := 0
	for _, entry := range entries {
		size += len(entry)
	}
	if size > maxAppliedSize {
		return changeList{}, fmt.Errorf("they have %d bytes, and the limit is %d", size, maxAppliedSize)
	}
	for _, entry := range entries {
		changes, err := entry.decode()
		if err != nil {
			return changeList{}, err
		}
		list.changes = append(list.changes, changes...)
	}
	return list, nil
}
