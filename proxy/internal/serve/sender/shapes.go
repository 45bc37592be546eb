package sender

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// shapeNoter tells a slot's gate in which shapes its consumer is sent tables.
type shapeNoter struct {
	// known is nil in a stream that is for no slot.
	known  *gates.Shapes
	source *queue.Source
	// item is the position of the item that is being sent.
	item protocol.LSN
}

func (n *shapeNoter) note(table protocol.RelationID, relation []byte) {
	if n.known != nil {
		n.known.Note(n.item, table, n.source.Shape(relation))
	}
}

// judge returns what hold rules go by: the changes that the item's skip leaves, and the tables that have other shapes.
func (n *shapeNoter) judge(summary queue.Summary) feedback.Tally {
	if n.known == nil {
		return summary.Left
	}
	return append(summary.Left, n.known.Reshaped(n.item, summary.Shapes)...)
}

// noteStreamed is for the commit of a transaction that was sent while it ran.
func (n *shapeNoter) noteStreamed(tables streamedTables) {
	for id, table := range tables {
		if table.sent != nil {
			n.note(id, table.sent)
		}
	}
}
