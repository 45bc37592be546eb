package admin

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/walrelay/walrelay/protocol"
)

// Transaction describes a transaction in a slot's queue, or a logical message outside any transaction.
type Transaction struct {
	// XID is zero for such a message, whose CommitTime is when it was spooled.
	XID        protocol.XID `json:"xid"`
	CommitLSN  protocol.LSN `json:"commit_lsn"`
	EndLSN     protocol.LSN `json:"end_lsn"`
	CommitTime time.Time    `json:"commit_time"`
	// ReleaseTime is when the slot's present delay lets the transaction through.
	ReleaseTime time.Time `json:"release_time"`
	// Origin is set if the transaction was itself replicated to the upstream. CommitTime is then the origin's.
	Origin string `json:"origin,omitempty"`
	// Plugin is set unless it is pgoutput. The relay then reads no rows and no origin, and CommitLSN is the last byte of
	// the commit record.
	Plugin string `json:"plugin,omitempty"`
	// TwoPhase is prepare, commit_prepared, rollback_prepared or prepare_and_commit for a step of a prepared transaction
	// in a two-phase slot. CommitLSN and CommitTime are then that step's, and GID is the transaction's name.
	TwoPhase string `json:"two_phase,omitempty"`
	GID      string `json:"gid,omitempty"`
	// State is waiting, sent (the consumer has not said that it is applied) or applied.
	State string `json:"state"`

	// Rows counts the transaction's changes, skipped or not. A TRUNCATE counts once for each table.
	Rows    uint64                   `json:"rows"`
	Tables  []protocol.QualifiedName `json:"tables"`
	Changes []Count                  `json:"changes"`
	// SchemaChanges are the tables whose name or columns differ from before. Only a listing and a step have them.
	SchemaChanges []protocol.QualifiedName `json:"schema_changes,omitempty"`

	Skip *Skip `json:"skip,omitempty"`
	// Stop says that the slot's stop point is known to lie right before this transaction.
	Stop bool `json:"stop,omitzero"`
	// Hold says why the slot is held before this transaction, or is going to be.
	Hold string `json:"hold,omitempty"`
}

// briefCounts is how many counts Brief spells out.
const briefCounts = 5

// Brief sums up the transaction's changes in a few words.
func (t Transaction) Brief() string {
	if t.Plugin != "" {
		return "output of " + t.Plugin
	}
	var parts []string
	for _, c := range t.Changes[:min(len(t.Changes), briefCounts)] {
		if c.Op == protocol.OpTruncate {
			parts = append(parts, fmt.Sprint("truncate ", c.Table))
		} else {
			parts = append(parts, strings.TrimSpace(fmt.Sprintf("%s %d %s", c.Op, c.Rows, c.Table)))
		}
	}
	if more := len(t.Changes) - briefCounts; more > 0 {
		parts = append(parts, fmt.Sprintf("and %d more", more))
	}
	return cmp.Or(strings.Join(parts, ", "), "no changes")
}

// Count is how many changes of one kind a transaction makes to one table. Logical messages have no table.
type Count struct {
	Table protocol.QualifiedName `json:"table,omitzero"`
	Op    protocol.Op            `json:"op"`
	Rows  uint64                 `json:"rows"`
}

// Skip is what a slot leaves out of a transaction.
type Skip struct {
	Whole  bool                     `json:"whole"`
	Tables []protocol.QualifiedName `json:"tables,omitempty"`
	Rows   []uint64                 `json:"rows,omitempty"`
}

// Row is one change. A logical message has the columns prefix and content in New.
type Row struct {
	// Row is the change's number within its transaction.
	Row     uint64                 `json:"row"`
	Op      protocol.Op            `json:"op"`
	Table   protocol.QualifiedName `json:"table,omitzero"`
	Skipped bool                   `json:"skipped,omitzero"`
	// Old is the key, or the whole row under REPLICA IDENTITY FULL. An update that keeps its key may have none.
	Old        []Column `json:"old,omitempty"`
	OldIsWhole bool     `json:"old_is_whole,omitzero"`
	New        []Column `json:"new,omitempty"`
	// RestartIdentity says that a TRUNCATE had RESTART IDENTITY.
	RestartIdentity bool `json:"restart_identity,omitzero"`
}

// Column is one value of a row.
type Column struct {
	Name string `json:"name"`
	// Type is the column's type, or for a domain its base type. It is left out for a few rare built-in types.
	Type protocol.QualifiedName `json:"type,omitzero"`
	// Key says that the column is part of the replica identity.
	Key bool `json:"key,omitzero"`
	// Value is the value's text, or hex if Format is set. It is null for NULL, and if Unchanged is set.
	Value  *string `json:"value"`
	Format Format  `json:"format,omitzero"`
	// Unchanged says that an update left this TOASTed value alone. PostgreSQL does not send such values.
	Unchanged bool `json:"unchanged,omitzero"`
}

// Format says why a value is in hex.
type Format string

const (
	// HexText is text in the feed's encoding, which the relay cannot convert.
	HexText Format = "hex_text"
	// HexBinary is a type's binary format, which the relay cannot convert.
	HexBinary Format = "hex_binary"
)

// Filter narrows the listing of a queue. A zero field does not filter.
type Filter struct {
	// A listed transaction must have at least MinRows changes of the kind Op to Table. A TRUNCATE counts as enough rows.
	Table   protocol.QualifiedName `json:"table,omitzero"`
	Op      protocol.Op            `json:"op,omitzero"`
	MinRows uint64                 `json:"min_rows,omitzero"`
	// A listed transaction must have committed in [Since, Until).
	Since time.Time `json:"since,omitzero"`
	Until time.Time `json:"until,omitzero"`
	// Skipped lists only the transactions that have a skip. Applied also lists those that the consumer has applied.
	Skipped bool `json:"skipped,omitzero"`
	Applied bool `json:"applied,omitzero"`
	// After is the last commit LSN of the previous page.
	After protocol.LSN `json:"after,omitzero"`
	Limit uint64       `json:"limit,omitzero"`
}

// Selector picks transactions by their IDs, by their commit LSNs, or as the first that committed at Time or later. The
// zero value picks the next transaction that the consumer lacks.
type Selector struct {
	XIDs []protocol.XID `json:"xids,omitempty"`
	LSNs []protocol.LSN `json:"lsns,omitempty"`
	Time time.Time      `json:"time,omitzero"`
	// Through extends the selection of a single transaction to all that follow it, up to this commit LSN.
	Through protocol.LSN `json:"through,omitzero"`
}

// Empty reports whether the selector names no transaction.
func (s Selector) Empty() bool { return len(s.XIDs)+len(s.LSNs) == 0 && s.Time.IsZero() }

// SkipRequest says what to skip or unskip. Without Tables and Rows it applies to whole transactions.
type SkipRequest struct {
	Selector
	Tables []protocol.QualifiedName `json:"tables,omitempty"`
	Rows   []uint64                 `json:"rows,omitempty"`
	DryRun bool                     `json:"dry_run,omitzero"`
	// Force goes ahead although queued changes that are not skipped build on ones that are.
	Force bool `json:"force,omitzero"`
}

// StopRequest places a stop point. Its selector has one ID, any one LSN, or a time.
type StopRequest struct {
	Selector
	// CatchUp ends a pause, and waives the delay for all that lies before the stop point.
	CatchUp bool `json:"catch_up,omitzero"`
}

// RowsRequest picks a transaction by its commit LSN, and some of its rows.
type RowsRequest struct {
	CommitLSN protocol.LSN           `json:"commit_lsn"`
	Table     protocol.QualifiedName `json:"table,omitzero"`
	Op        protocol.Op            `json:"op,omitzero"`
	// After is the last row number of the previous page.
	After uint64 `json:"after,omitzero"`
	Limit uint64 `json:"limit,omitzero"`
}

// Found is a transaction, with the settings that its values were written under.
type Found struct {
	Transaction
	Settings map[string]string `json:"settings,omitempty"`
}

// Outcome is the result of a command that changes a slot's gate. Slot describes the slot after the change.
type Outcome struct {
	Slot
	// Done says what was done, or in a dry run would be. It is empty if there was nothing to do.
	Done     []string `json:"done"`
	DryRun   bool     `json:"dry_run,omitzero"`
	Warnings []string `json:"warnings,omitempty"`
	// Transactions are the transactions that the command acted on.
	Transactions []Transaction `json:"transactions,omitempty"`
	// Dependents are the queued transactions that build on what a skip leaves out, in commit order. There are at most
	// 1000.
	Dependents []Transaction `json:"dependents,omitempty"`
}

// AuditEntry records an action on a slot.
type AuditEntry struct {
	// Serial counts the entries from 1.
	Serial uint64    `json:"serial"`
	Time   time.Time `json:"time"`
	// Who is the actor: a user of the relay's machine, a client's role, or walrelay itself.
	Who  string            `json:"who"`
	Slot protocol.SlotName `json:"slot"`
	// Action is the name of an operator's command. It is stop or hold when a slot reaches a stop point or is held.
	Action string `json:"action"`
	What   string `json:"what"`
	Reason string `json:"reason,omitzero"`
}
