package catalog

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var archiveKey = recordKey{kind: kindArchive}

// Archive is what a relay knows of its archive without reaching the store. It is zero if the relay has none.
type Archive struct {
	// URL, Endpoint and Region are the settings under which the relay last had the lease.
	URL      string                 `json:"url,omitzero"`
	Endpoint string                 `json:"endpoint,omitzero"`
	Region   string                 `json:"region,omitzero"`
	Holder   feedback.ArchiveHolder `json:"holder,omitzero"`
	// Written says that the archive has had a manifest.
	Written bool `json:"written,omitzero"`
	// Cold has, for each log, what the spool has given up because the archive has it. The WAL log's number is zero.
	Cold map[feedback.FeedID]feedback.Spans `json:"cold,omitempty"`
	// Inherited has where each feed ended when this relay took another's place. Past that, what the other relay has
	// archived may be for other slots.
	Inherited map[feedback.FeedID]protocol.LSN `json:"inherited,omitempty"`
	// Restoring says that a restore has begun on the directory, and has not finished.
	Restoring bool `json:"restoring,omitzero"`
	// Strays says that the upstream may have slots which the lost relay made after its last upload.
	Strays bool `json:"strays,omitzero"`
}

// Archive returns the archive's record.
func (c *Catalog) Archive() (Archive, error) { return getRecord[Archive](c, archiveKey) }

// EditArchive changes the archive's record, and returns the result.
func (c *Catalog) EditArchive(edit func(*Archive)) (Archive, error) {
	c.archiveMu.Lock()
	defer c.archiveMu.Unlock()
	record, err := c.Archive()
	if err != nil {
		return record, err
	}
	edit(&record)
	maps.DeleteFunc(record.Cold, func(_ feedback.FeedID, spans feedback.Spans) bool { return len(spans) == 0 })
	return record, putRecord(c, archiveKey, record)
}

// Restore stores an archive's copy of the catalog, with another record of the archive, all or nothing.
func (c *Catalog) Restore(entries []JournalEntry, record Archive) error {
	var list changeList
	addRecord(&list, archiveKey, record)
	if list.err != nil {
		return list.err
	}
	return c.Apply(append(slices.Clone(entries), newJournalEntry().with(list.changes[0])))
}

// NeedsCold returns a slot that needs something that only the archive has, or "" if there is none.
func (c *Catalog) NeedsCold(record Archive) (protocol.SlotName, error) {
	slots, err := c.Slots()
	for _, s := range slots {
		if s.Logical == nil && s.Flushed != 0 && record.Cold[0].Has(s.Flushed) {
			return s.Name, nil
		}
		for _, id := range s.Feeds() {
			if record.Cold[id].Has(s.Needs(id)) {
				return s.Name, nil
			}
		}
	}
	return "", err
}
