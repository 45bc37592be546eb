package feedback

import (
	"maps"
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// RowKey is a digest of the values that identify a row. Zero means that the row is not known.
type RowKey uint64

// QueuedChange is one change in a slot's queue, as far as it matters to what builds on what.
type QueuedChange struct {
	// Position is the commit LSN of its transaction.
	Position protocol.LSN
	Op       protocol.Op
	Relation protocol.RelationID
	Table    protocol.QualifiedName
	// Old is the row that an update or a delete finds, and New the one that an insert or an update leaves.
	Old, New RowKey
	// KeyShape is a digest of what those keys are made of. Keys of different shapes cannot be compared.
	KeyShape uint64
	// WholeKey says that the key is the entire row, as under REPLICA IDENTITY FULL.
	WholeKey bool
	// KeepsValues says that an update leaves out large values, for which the consumer keeps its own.
	KeepsValues bool
	// Skipped says that the change is left out once the operator's command is done. Edited says that this command is the
	// one that skips or unskips it.
	Skipped, Edited bool
}

// Dependents finds the transactions that would build on a skipped change after a command
// that skips or unskips. Give it the queue's changes in order.
//
// A change that is sent builds on a skipped one if they meet in a row. It would then miss
// that row or collide with it, or bring along the values that were to be left out. Only the
// rows of edited changes count, so an earlier skip that was forced does not block all others.
//
// There is one exception. A row whose delete and new insert are both skipped exists on both
// sides, and a later change that needs none of its old values has the same result on both.
// That change builds on nothing unless another skipped change of the row follows.
//
// Where rows cannot be told apart, their whole table counts as one row: after a skipped
// TRUNCATE, a change of the key's columns or a change without a key, and past MaxRows.
type Dependents struct {
	// MaxRows is how many rows are remembered one by one.
	MaxRows int
	// Overflowed says that a table counted as one row because of MaxRows.
	Overflowed bool

	// A consumer goes by a table's name, and a table that is renamed keeps its ID, so a table is found by either.
	byName map[protocol.QualifiedName]*skippedTable
	byID   map[protocol.RelationID]*skippedTable
	rows   int
	found  map[protocol.LSN]bool
}

// skippedTable is what skips have done to a table since it was last truncated on both sides.
type skippedTable struct {
	// rows is nil once the table counts as one row. summary is that one row, and is kept up to date even before then.
	// shape is the KeyShape of the keys in rows.
	rows    map[RowKey]skippedRow
	summary skippedRow
	shape   uint64
}

// skippedRow is how the consumer's row would differ from the publisher's.
type skippedRow struct {
	// builder is the first transaction that built on the row and is not yet in Dependents.found, or zero. excused says
	// that so far it comes under the exception for a row that was deleted and inserted again.
	builder protocol.LSN
	// missing is how many more copies of the row the publisher has. It is negative if the consumer has more.
	missing int32
	// altered says that the row's values differ, and reinserted that its delete and its new insert were both skipped.
	altered, reinserted bool
	// edited says that the command skips or unskips one of the row's changes.
	edited, excused bool
}

func (r skippedRow) differs() bool { return r.missing != 0 || r.altered }

// Follows reports whether a table has had a change that is skipped or edited. Until then, the table's other changes do
// not matter.
func (d *Dependents) Follows(id protocol.RelationID, name protocol.QualifiedName) bool {
	return d.byName[name] != nil || d.byID[id] != nil
}

// Found returns the commit LSNs of the dependent transactions that were found so far, in order.
func (d *Dependents) Found() []protocol.LSN { return slices.Sorted(maps.Keys(d.found)) }

// Count returns the number of transactions that Found would return.
func (d *Dependents) Count() int { return len(d.found) }

// Add takes in the next change.
func (d *Dependents) Add(c QueuedChange) {
	if c.Op == protocol.OpMessage || !c.Skipped && !c.Edited && !d.Follows(c.Relation, c.Table) {
		return
	}
	if d.found == nil {
		d.byName = map[protocol.QualifiedName]*skippedTable{}
		d.byID = map[protocol.RelationID]*skippedTable{}
		d.found = map[protocol.LSN]bool{}
	}
	named, same := d.byName[c.Table], d.byID[c.Relation]
	switch {
	case named == nil && same == nil:
		named = &skippedTable{rows: map[RowKey]skippedRow{}}
	case named == nil:
		named = same
	case same != nil && same != named:
		d.addTo(same, c)
	}
	d.byName[c.Table] = named
	if same == nil {
		d.byID[c.Relation] = named
	}
	d.addTo(named, c)
}

// addTo takes in a change for one table, row by row for as long as its rows can be told apart.
func (d *Dependents) addTo(t *skippedTable, c QueuedChange) {
	if c.Op == protocol.OpTruncate && !c.Skipped {
		d.rows -= len(t.rows)
		*t = skippedTable{summary: skippedRow{edited: c.Edited}}
		if !c.Edited {
			t.rows = map[RowKey]skippedRow{}
		}
		return
	}
	if !t.summary.altered && !t.summary.edited {
		t.shape = c.KeyShape
	}
	full := t.rows != nil && d.rows >= d.MaxRows && t.grows(c)
	if full || c.Op == protocol.OpTruncate || c.KeyShape != t.shape || c.Op != protocol.OpInsert && c.Old == 0 {
		d.rows -= len(t.rows)
		t.rows, d.Overflowed = nil, d.Overflowed || full
	}
	if t.rows == nil {
		t.summary = d.meet(t.summary, c)
	} else {
		before := len(t.rows)
		d.addToRows(t, c)
		d.rows += len(t.rows) - before
	}
	t.summary.altered = t.summary.altered || c.Skipped
	t.summary.edited = t.summary.edited || c.Edited
}

// grows reports whether a change needs another row to be remembered.
func (t *skippedTable) grows(c QueuedChange) bool {
	_, hasOld := t.rows[c.Old]
	_, hasNew := t.rows[c.New]
	return (c.Skipped || c.Edited || hasOld) && (c.Old != 0 && !hasOld || c.New != 0 && !hasNew)
}

func (d *Dependents) addToRows(t *skippedTable, c QueuedChange) {
	store := func(key RowKey, row skippedRow) {
		if _, known := t.rows[key]; known || row != (skippedRow{}) {
			t.rows[key] = row
		}
		if t.summary.builder == 0 && !row.excused {
			t.summary.builder = row.builder
		}
	}
	var old skippedRow
	if c.Old != 0 {
		old = d.meet(t.rows[c.Old], c)
		store(c.Old, old.leave(c))
	}
	if c.New != 0 && c.New != c.Old {
		// An update that changes a row's key takes what is known of the row along.
		row := t.rows[c.New]
		row.edited = row.edited || old.edited
		if row.builder == 0 {
			row.builder, row.excused = old.builder, old.excused
		}
		store(c.New, d.meet(row, c).arrive(c, old))
	}
}

// meet notes whether a change builds on what was skipped in a row.
func (d *Dependents) meet(row skippedRow, c QueuedChange) skippedRow {
	row.edited = row.edited || c.Edited
	builds := !c.Skipped && (row.differs() || row.reinserted && c.KeepsValues)
	switch {
	case c.Skipped:
		row.excused = false
	case builds && (row.builder == 0 || row.excused):
		row.builder, row.excused = c.Position, false
	case row.reinserted && row.builder == 0:
		row.builder, row.excused = c.Position, true
	}
	if !c.Skipped && !builds {
		row.reinserted = false
	}
	if row.edited && builds {
		d.found[c.Position] = true
	}
	if row.edited && row.builder != 0 && !row.excused {
		d.found[row.builder], row.builder = true, 0
	}
	return row
}

// leave returns the state of the row under a change's old key, after that change.
func (r skippedRow) leave(c QueuedChange) skippedRow {
	switch {
	case !c.Skipped:
	case c.New == c.Old:
		r.altered = r.altered || !c.WholeKey
	default:
		r.missing--
		r.altered, r.reinserted = r.altered && r.missing != 0, false
	}
	return r
}

// arrive returns the state of the row under a change's new key, after that change. old is the row that an update has
// moved there.
func (r skippedRow) arrive(c QueuedChange, old skippedRow) skippedRow {
	if !c.Skipped {
		r.altered = r.altered || old.differs() || old.reinserted
		return r
	}
	r.missing++
	switch {
	case r.missing != 0, c.WholeKey:
	case c.Op == protocol.OpInsert:
		r.reinserted = true
	default:
		r.altered = true
	}
	return r
}
