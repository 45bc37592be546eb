package admin

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// CompareRequest asks whether a slot's subscriber equals the primary.
type CompareRequest struct {
	// Subscriber is a connection string. If it is empty, that of the slot's rule is used.
	Subscriber string `json:"subscriber,omitempty"`
	// Tables is empty for all.
	Tables []protocol.QualifiedName `json:"tables,omitempty"`
}

// ResyncRequest asks to make it equal.
type ResyncRequest struct {
	CompareRequest
	DryRun bool `json:"dry_run,omitempty"`
	// UndoSkips and PassDelay allow what is otherwise refused.
	UndoSkips bool `json:"undo_skips,omitempty"`
	PassDelay bool `json:"pass_delay,omitempty"`
}

// CompareProgress says what a comparison or a resync is doing.
type CompareProgress struct {
	Text string `json:"text"`
}

// Comparison is the result of a comparison.
type Comparison struct {
	Slot         protocol.SlotName `json:"slot"`
	Subscription string            `json:"subscription"`
	// Equal says that each table was compared, and has no wrong row.
	Equal  bool        `json:"equal"`
	Tables []TableDiff `json:"tables"`
}

// TableDiff is what was found in a table, or mended there.
type TableDiff struct {
	Table protocol.QualifiedName `json:"table"`
	// LSN is the position at which it was compared. Rows counts its published rows on the primary.
	LSN  protocol.LSN `json:"lsn,omitzero"`
	Rows uint64       `json:"rows"`

	Missing   uint64 `json:"missing"`
	Extra     uint64 `json:"extra"`
	Differing uint64 `json:"differing"`
	// Key names the columns of the samples' keys.
	Key     []string    `json:"key,omitempty"`
	Samples []RowSample `json:"samples,omitempty"`
	// Notes name the differences that are expected, and so not counted.
	Notes []string `json:"notes,omitempty"`
	// Problem says why the table could not be compared, or mended.
	Problem string `json:"problem,omitempty"`
}

// Wrong counts the rows that are missing, extra or differing.
func (t TableDiff) Wrong() uint64 { return t.Missing + t.Extra + t.Differing }

// RowSample is a wrong row. Long values are cut.
type RowSample struct {
	// Kind is missing, extra or differing.
	Kind string `json:"kind"`
	// Key is written as PostgreSQL writes a row.
	Key     string       `json:"key"`
	Columns []ColumnDiff `json:"columns,omitempty"`
}

// ColumnDiff is a value that differs. Nil is NULL.
type ColumnDiff struct {
	Name       string  `json:"name"`
	Primary    *string `json:"primary"`
	Subscriber *string `json:"subscriber"`
}

// Resync is the result of a resync. Its tables count the rows that were written, or would be.
type Resync struct {
	Slot         protocol.SlotName `json:"slot"`
	Subscription string            `json:"subscription"`
	DryRun       bool              `json:"dry_run,omitempty"`
	// Revived says why the subscription gets a new slot, if it does. LSN is where that begins.
	Revived   string       `json:"revived,omitempty"`
	LSN       protocol.LSN `json:"lsn,omitzero"`
	Tables    []TableDiff  `json:"tables"`
	Sequences []Sequence   `json:"sequences,omitempty"`
}

// Complete reports whether no table has a problem.
func (r Resync) Complete() bool {
	return !slices.ContainsFunc(r.Tables, func(t TableDiff) bool { return t.Problem != "" })
}

// Sequence is one of the subscriber's that was brought forward to a value, unless it has a problem.
type Sequence struct {
	Name    protocol.QualifiedName `json:"name"`
	Value   int64                  `json:"value"`
	Problem string                 `json:"problem,omitempty"`
}
