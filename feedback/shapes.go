package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// maxShapeVersions is how many changes of one table's shape a slot remembers.
const maxShapeVersions = 16

// TableShape is the shape that a table has in some of a transaction's changes.
type TableShape struct {
	Relation protocol.RelationID
	Table    protocol.QualifiedName
	Shape    protocol.Shape
}

// Baseline has the shapes of a slot's tables as the upstream's catalog once showed them. It tells whether a table's
// first change in the stream has other columns than the consumer began with. It is immutable.
type Baseline struct {
	// Position is no later than the catalog's snapshot. It is zero if there is no baseline.
	Position protocol.LSN                           `json:"position"`
	Shapes   map[protocol.RelationID]protocol.Shape `json:"shapes"`
}

// CutBack returns the baseline for a fork before its position. It stays in force from the fork on, since a new one
// would hide DDL on the new primary. At worst it has DDL that was lost, which is then marked. A fork at zero ends it.
func (b Baseline) CutBack(fork protocol.LSN) Baseline {
	if fork == 0 {
		return Baseline{}
	}
	return Baseline{Position: fork, Shapes: b.Shapes}
}

// ShapeVersion says that a slot's consumer was sent a table in a shape, in the item at a position.
type ShapeVersion struct {
	Position protocol.LSN   `json:"position"`
	Shape    protocol.Shape `json:"shape"`
}

// ShapeHistory has the items in which a table's shape was first seen or has changed, oldest first. It is immutable.
// It goes by position, so an item that is sent again is judged as it was the first time.
type ShapeHistory []ShapeVersion

// Until returns the versions before a position.
func (h ShapeHistory) Until(pos protocol.LSN) ShapeHistory {
	n := len(h)
	for n > 0 && h[n-1].Position >= pos {
		n--
	}
	return h[:n:n]
}

// Before returns the shape that a table had for the consumer before the item at pos, and whether that is known. The
// shape is zero if the consumer did not have the table.
func (h ShapeHistory) Before(pos protocol.LSN, table protocol.RelationID, b Baseline) (_ protocol.Shape, known bool) {
	if earlier := h.Until(pos); len(earlier) > 0 {
		return earlier[len(earlier)-1].Shape, true
	}
	// A full history may have lost the version that the baseline was replaced by.
	return b.Shapes[table], b.Position != 0 && b.Position <= pos && len(h) < maxShapeVersions
}

// With returns the history with a version that differs from the one in force. Later versions are from an earlier
// stream, and come again if they still hold.
func (h ShapeHistory) With(v ShapeVersion) ShapeHistory {
	next := append(slices.Clone(h.Until(v.Position)), v)
	return next[max(0, len(next)-maxShapeVersions):]
}

// Without returns the history without its version at a position, if it has one.
func (h ShapeHistory) Without(pos protocol.LSN) ShapeHistory {
	if before, through := h.Until(pos), h.Until(pos+1); len(before) < len(through) {
		return slices.Concat(before, h[len(through):])
	}
	return h
}

// Reshaped returns a count of OpSchema for each table that a transaction has in another shape than before, or in
// several. shapes are in the order of its changes.
func Reshaped(shapes []TableShape, before func(protocol.RelationID) (_ protocol.Shape, known bool)) (tally Tally) {
	first, counted := map[protocol.RelationID]protocol.Shape{}, map[protocol.RelationID]bool{}
	for _, s := range shapes {
		expected, known := first[s.Relation]
		if !known {
			expected, known = before(s.Relation)
			first[s.Relation] = s.Shape
		}
		if known && expected != s.Shape && !counted[s.Relation] {
			counted[s.Relation] = true
			tally = append(tally, Count{Relation: s.Relation, Table: s.Table, Op: protocol.OpSchema, Rows: 1})
		}
	}
	return tally
}
