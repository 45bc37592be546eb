package catalog

import (
	"fmt"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Shapes is a part of what a gate knows of its tables' columns: either its baseline, or the history of one table.
type Shapes struct {
	Gate GateID `json:"gate"`
	// Table is zero in the record of the baseline.
	Table    protocol.RelationID   `json:"table,omitzero"`
	History  feedback.ShapeHistory `json:"history,omitempty"`
	Baseline feedback.Baseline     `json:"baseline,omitzero"`
}

// shapesOf returns the prefix of the keys of a gate's shapes.
func shapesOf(id GateID) recordKey {
	return recordKey{kind: kindShapes, name: fmt.Sprintf("%016x/", id)}
}

// Shapes returns those of all gates.
func (c *Catalog) Shapes() ([]Shapes, error) {
	return listRecords[Shapes](c, recordKey{kind: kindShapes})
}

// PutShapes stores records, all or none. One with neither a history nor a baseline is removed.
func (c *Catalog) PutShapes(records []Shapes) error {
	var list changeList
	for _, r := range records {
		key := shapesOf(r.Gate)
		key.name += fmt.Sprintf("%08x", r.Table)
		if len(r.History) == 0 && r.Baseline.Position == 0 {
			list.delete(key)
		} else {
			addRecord(&list, key, r)
		}
	}
	return c.commit(list)
}
