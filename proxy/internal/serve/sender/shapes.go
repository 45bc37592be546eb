package sender

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/slots/gates"
	"github.com/walrelay/walrelay/proxy/internal/slots/queue"
)

// shapeNoter tells a slot's gate in which shapes its consumer is sent changes. A definition alone does not count: a
// subscriber needs no such table until a change comes, and gets definitions of skipped rows and of partitions too.
type shapeNoter struct {
	// known is nil in a stream that is for no slot.
	known  *gates.Shapes
	source *queue.Source
	// item is the position of the item that is being sent.
	item protocol.LSN
	// unused has the shapes of the definitions that have been sent, and have had no change since.
	unused map[protocol.RelationID]protocol.Shape
}

// define is for each Relation message that the consumer is sent.
func (n *shapeNoter) define(table protocol.RelationID, relation []byte) {
	if n.known == nil {
		return
	}
	if n.unused == nil {
		n.unused = map[protocol.RelationID]protocol.Shape{}
	}
	n.unused[table] = n.source.Shape(relation)
}

// use is for the changes of a message, before the consumer is sent that.
func (n *shapeNoter) use(changes []queue.Change) {
	if len(n.unused) == 0 {
		return
	}
	for i := range changes {
		c := &changes[i]
		if shape, found := n.unused[c.Relation]; found && !c.Unwanted && !c.Skipped {
			delete(n.unused, c.Relation)
			n.known.Note(n.item, c.Relation, shape)
		}
	}
}

// pass is for the verdict on an item. An earlier stream may have sent changes of it that are skipped now.
func (n *shapeNoter) pass(verdict feedback.Verdict) {
	if n.known != nil && (verdict.Action == feedback.Omit || !verdict.Skip.Empty()) {
		n.known.Forget(n.item)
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
		if n.known != nil && len(table.used) > 0 {
			n.known.Note(n.item, id, n.source.Shape(table.used[len(table.used)-1].relation))
		}
	}
}
