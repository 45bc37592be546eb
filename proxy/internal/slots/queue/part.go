package queue

import (
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/spool/feedlog"
)

// PartKind says what a Part is.
type PartKind uint8

// The kinds of parts.
const (
	// PartMessage is a message other than pgoutput's Type and Relation, or the first piece of a long message.
	PartMessage PartKind = iota
	// PartContinuation is a further piece of a long message.
	PartContinuation
	// PartDefinition is the definition of a table. Reader.DefinitionMessages returns its messages.
	PartDefinition
)

// Part is one element of an item. A part and all that it refers to are valid until its reader is used again.
type Part struct {
	Kind PartKind
	// Omitted says that the consumer gets nothing of this part.
	Omitted bool

	// LSN is the LSN that the upstream sent with a PartMessage, and Size is the length of that whole message.
	LSN  protocol.LSN
	Size int
	// Data is the message or its piece. A TRUNCATE that is not omitted lists only the tables that the consumer gets.
	Data []byte
	// Changes are the changes in a PartMessage. Begin, Origin and Commit have none, and only a TRUNCATE has several.
	Changes []Change

	// Definition is set in a PartDefinition. A definition that an item of format 1 has among its messages counts as
	// sent by the upstream, because a consumer may depend on each one that was. Its Since is zero.
	Definition *feedlog.Definition
}

// ChangesRow reports whether the part begins an Insert, Update or Delete message.
func (p *Part) ChangesRow() bool {
	return len(p.Changes) == 1 && p.Changes[0].Op != protocol.OpTruncate && p.Changes[0].Op != protocol.OpMessage
}

// Change is one numbered change of an item.
type Change struct {
	Row uint64
	Op  protocol.Op
	// Relation is zero for a logical message.
	Relation protocol.RelationID
	// Unwanted says that the consumer no longer asks for such changes. Skipped says that the item's skip covers it.
	Unwanted, Skipped bool
}

func (c *Change) omitted() bool { return c.Unwanted || c.Skipped }
