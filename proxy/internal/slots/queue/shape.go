package queue

import (
	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// ShapeIn returns the shape of a Relation message whose names are in one of PostgreSQL's encodings.
func ShapeIn(encoding string, relation []byte) protocol.Shape {
	return charsets[encoding].shape(relation)
}

// Shape returns the shape of one of the source's Relation messages.
func (s *Source) Shape(relation []byte) protocol.Shape { return s.charset.shape(relation) }

func (c charset) shape(relation []byte) protocol.Shape {
	return protocol.ShapeOf(relation, func(name []byte) []byte {
		if c.encoding == nil {
			return name
		}
		text, _ := c.decode(name)
		return []byte(text)
	})
}

// shapeList collects the shapes that an item's changes are under. It leaves out a definition that is only sent again.
type shapeList struct {
	list []feedback.TableShape
	// last has each table's latest shape. It is nil until a second definition comes.
	last map[protocol.RelationID]protocol.Shape
}

// add takes in the definition of a change, unless listed says that the list has been given it. It then sets listed.
func (l *shapeList) add(c *Change, t *table, listed *bool, source *Source) {
	if t == noTable || *listed {
		return
	}
	*listed = true
	shape := source.Shape(t.relation)
	if len(l.list) > 0 {
		if l.last == nil {
			l.last = map[protocol.RelationID]protocol.Shape{l.list[0].Relation: l.list[0].Shape}
		}
		if l.last[c.Relation] == shape {
			return
		}
		l.last[c.Relation] = shape
	}
	l.list = append(l.list, feedback.TableShape{Relation: c.Relation, Table: t.name, Shape: shape})
}
