package catalog

import (
	"bytes"
	"fmt"
	"strconv"

	"github.com/cockroachdb/pebble/v2"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

var layoutKey = recordKey{kind: kindLayout}

// WALLayout describes the WAL log: whose WAL it is, where it starts, and under which keys its chunks lie.
type WALLayout struct {
	SystemID    protocol.SystemID    `json:"system_id,string"`
	SegmentSize protocol.SegmentSize `json:"segment_size"`
	History     protocol.History     `json:"history"`
	// Branches are in order by both fields, and the first begins at or before Start and any remnant.
	Branches []Branch     `json:"branches"`
	Start    protocol.LSN `json:"start"`
	// Remnants are what the log still has from before Start.
	Remnants feedback.Spans `json:"remnants,omitempty"`
}

// Branch says which timeline the keys of the WAL log's chunks have, from an LSN up to the next branch.
type Branch struct {
	Timeline protocol.TimelineID `json:"timeline"`
	From     protocol.LSN        `json:"from"`
}

func historyKey(timeline protocol.TimelineID) recordKey {
	return recordKey{kind: kindHistory, name: fmt.Sprintf("%08X", uint32(timeline))}
}

// WALLayout returns the description of the WAL log, which is zero until that log has begun.
func (c *Catalog) WALLayout() (WALLayout, error) { return getRecord[WALLayout](c, layoutKey) }

// PutWALLayout replaces the description of the WAL log and stores timeline history files, all or none. Only package
// wal calls it, because the description must match the log's chunks.
func (c *Catalog) PutWALLayout(description WALLayout, historyFiles map[protocol.TimelineID][]byte) error {
	var list changeList
	for timeline, content := range historyFiles {
		list.put(historyKey(timeline), content)
	}
	addRecord(&list, layoutKey, description)
	return c.commit(list)
}

// HistoryFile returns a timeline history file that PutWALLayout has stored.
func (c *Catalog) HistoryFile(timeline protocol.TimelineID) (content []byte, found bool, err error) {
	return c.read(historyKey(timeline))
}

// HistoryFiles returns every timeline history file.
func (c *Catalog) HistoryFiles() (map[protocol.TimelineID][]byte, error) {
	all, files := recordKey{kind: kindHistory}, map[protocol.TimelineID][]byte{}
	return files, c.db.Scan(all.bytes(), all.prefixEnd(), func(iter *pebble.Iterator) error {
		for iter.First(); iter.Valid(); iter.Next() {
			timeline, err := strconv.ParseUint(string(iter.Key()[len(all.bytes()):]), 16, 32)
			if err != nil {
				return fmt.Errorf("decode catalog record %q: %w", iter.Key(), err)
			}
			files[protocol.TimelineID(timeline)] = bytes.Clone(iter.Value())
		}
		return nil
	})
}
