package feedback

import (
	"slices"

	"github.com/walrelay/walrelay/protocol"
)

// This file has what a Watch does in a relay without WAL, where an event trigger's messages are the evidence.
//
// Those come only in the stream's order, so nothing shows that a later inventory holds for an earlier change. Instead
// the place of every table is part of a basis, if the key's publications go by that, and any note of tables ends the
// share. Each definition is checked against a later inventory, which shows if the trigger itself has changed.

// Quiet marks a moment at which no transaction with a noted command was running. The zero value marks none.
type Quiet struct {
	// Commands is the trigger's count then. Since is newer than every transaction that had written.
	Commands int64
	Since    protocol.FullXID
}

// Holds reports whether there has been no noted command up to an inventory, and every transaction that may have spanned
// an earlier one had ended before it. Then the stream from there on has all the evidence that a new share needs.
func (q Quiet) Holds(inv *Inventory) bool {
	return q.Since != 0 && q.Commands == inv.Commands && inv.Snapshot.Xmin > q.Since
}

// Hear takes in a note of the trigger.
func (w *Watch) Hear(note protocol.DDLNote, at protocol.LSN) {
	named := func(r Rules) bool { return slices.Contains(note.Publications, uint32(r.OID)) }
	w.doubtIf(func(s Sharer) bool { return note.Garbled || w.rules.anyOf(s.Publications, named) },
		ApartChanged.Because("the command at %s may have changed its publications", at))
	w.doubtIf(func(s Sharer) bool { return note.Tables && w.placed(s) },
		ApartChanged.Because("the command at %s may have changed which tables its publications have", at))
}

// Outdated reports whether a definition for a change at an LSN needs a later inventory before it is judged.
func (w *Watch) Outdated(at protocol.LSN) bool { return w.rules.ByTrigger && w.tables.Position < at }

// Rooted reports whether a publication can send a partition's changes under another table's name. Then a change of
// publications need not show in any definition.
func (w *Watch) Rooted() bool { return w.rules.anyOf(w.union.Publications, Rules.rooted) }
