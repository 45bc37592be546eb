package feedback

import "github.com/walrelay/walrelay/protocol"

const (
	// maxFootprintRows is how many rows the footprints of one stream remember.
	maxFootprintRows = 256 << 10
	// footprintEntry is about how many bytes a row takes in a footprint. A table takes twice that.
	footprintEntry = 20
)

// Touch is one change, as far as it matters to the order in which changes may be applied.
type Touch struct {
	Op protocol.Op
	// Table is zero for a TRUNCATE.
	Table protocol.RelationID
	// Found and Left are the result of protocol.TableKey.Rows.
	Found, Left protocol.Digest
}

// Footprint is what some transactions have changed, which a subscriber is applying and has not committed.
//
// A later change must wait for their commit if it could come out differently without them. That is so if it meets them
// in a row, or in a table whose rows cannot be told apart. Inserts never wait for inserts. A TRUNCATE waits for
// everything, as everything does for it.
type Footprint struct {
	// maxRows is how many rows it remembers. Past that, it goes by tables.
	maxRows    int
	everything bool
	tables     map[protocol.RelationID]*tableFootprint
	rows       map[protocol.Digest]struct{}
}

type tableFootprint struct {
	// rewritten says that there was an update or a delete, and unknownRows that a changed row is not remembered.
	rewritten, unknownRows bool
}

// NewFootprint returns an empty footprint for a stream with that many workers.
func NewFootprint(workers int) *Footprint { return &Footprint{maxRows: maxFootprintRows / workers} }

// Blocks reports whether a change must wait until the footprint's transactions have committed.
func (f *Footprint) Blocks(t Touch) bool {
	table := f.tables[t.Table]
	switch {
	case f.everything, t.Op == protocol.OpTruncate:
		return true
	case table == nil, t.Op == protocol.OpInsert && !table.rewritten:
		return false
	case table.unknownRows, t.Found == 0:
		return true
	}
	_, found := f.rows[t.Found]
	if !found && t.Left != t.Found {
		_, found = f.rows[t.Left]
	}
	return found
}

// Add takes in a change.
func (f *Footprint) Add(t Touch) {
	if f.everything || t.Op == protocol.OpTruncate {
		f.Forget()
		return
	}
	if f.tables == nil {
		f.tables, f.rows = map[protocol.RelationID]*tableFootprint{}, map[protocol.Digest]struct{}{}
	}
	table := f.tables[t.Table]
	if table == nil {
		table = &tableFootprint{}
		f.tables[t.Table] = table
	}
	table.rewritten = table.rewritten || t.Op != protocol.OpInsert
	if t.Found == 0 || len(f.rows) >= f.maxRows {
		table.unknownRows = true
		return
	}
	f.rows[t.Found] = struct{}{}
	if t.Left != t.Found {
		f.rows[t.Left] = struct{}{}
	}
}

// Forget frees the footprint's memory. From then on it blocks every change.
func (f *Footprint) Forget() { *f = Footprint{everything: true} }

// Full reports whether further transactions had better go into another footprint.
func (f *Footprint) Full() bool { return f.everything || len(f.rows) >= f.maxRows/4*3 }

// Size returns about how many bytes Forget would free.
func (f *Footprint) Size() int { return (len(f.rows) + 2*len(f.tables)) * footprintEntry }
