package feedback

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// Numbering identifies all that decides which changes a feed has of a transaction, and under which tables. A row number
// from one numbering means nothing under another.
type Numbering uint64

// Skip is what one slot leaves out of one transaction. It is immutable.
type Skip struct {
	Position protocol.LSN `json:"position"`
	XID      protocol.XID `json:"xid,omitzero"`
	Whole    bool         `json:"whole,omitzero"`
	// Unless the Whole transaction is skipped, the skip covers the changes to Tables, and the changes whose numbers are in
	// Rows. Those numbers count from 1, and are sorted.
	Tables    map[protocol.RelationID]protocol.QualifiedName `json:"tables,omitempty"`
	Rows      []uint64                                       `json:"rows,omitempty"`
	Numbering Numbering                                      `json:"numbering,omitzero"`
}

// Partial reports whether the skip leaves out some changes, and not the whole transaction.
func (s Skip) Partial() bool { return len(s.Tables)+len(s.Rows) > 0 }

// Empty reports whether the skip leaves out nothing.
func (s Skip) Empty() bool { return !s.Whole && !s.Partial() }

// Stale reports whether the skip names rows or tables under another numbering than the present one. The gate then holds
// the slot until the skip is replaced or removed.
func (s Skip) Stale(now Numbering) bool { return s.Partial() && s.Numbering != now }

// Covers reports whether a change is left out.
func (s Skip) Covers(row uint64, table protocol.RelationID) bool {
	if !s.Partial() {
		return s.Whole
	}
	_, byTable := s.Tables[table]
	_, byRow := slices.BinarySearch(s.Rows, row)
	return byTable || byRow
}

// With returns a skip of all that either skip leaves out. If their numberings differ, only other's rows and tables
// count.
func (s Skip) With(other Skip) Skip {
	if s.Whole || other.Whole {
		return Skip{Position: other.Position, XID: other.XID, Whole: true}
	}
	if s.Numbering != other.Numbering {
		s = Skip{}
	}
	tables := map[protocol.RelationID]protocol.QualifiedName{}
	maps.Copy(tables, s.Tables)
	maps.Copy(tables, other.Tables)
	other.Tables, other.Rows = tables, slices.Compact(slices.Sorted(slices.Values(slices.Concat(s.Rows, other.Rows))))
	return other
}

// Without returns the skip without other's tables and rows. If other is whole, the result leaves out nothing.
func (s Skip) Without(other Skip) Skip {
	if other.Whole {
		return Skip{Position: s.Position}
	}
	s.Tables = maps.Clone(s.Tables)
	maps.DeleteFunc(s.Tables, func(id protocol.RelationID, _ protocol.QualifiedName) bool {
		_, found := other.Tables[id]
		return found
	})
	s.Rows = slices.DeleteFunc(slices.Clone(s.Rows), func(row uint64) bool { return other.Covers(row, 0) })
	return s
}

// Equal reports whether two skips of one transaction leave out the same.
func (s Skip) Equal(other Skip) bool {
	return s.Whole == other.Whole && maps.Equal(s.Tables, other.Tables) && slices.Equal(s.Rows, other.Rows)
}
