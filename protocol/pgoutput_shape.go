package protocol

import (
	"bytes"
	"encoding/binary"
	"hash/fnv"
)

// OpSchema stands for a table whose Shape differs from before. No message has this kind.
const OpSchema Op = "schema"

// MatchOps returns what a hold rule or a listing can look for.
func MatchOps() []Op { return append(Ops(), OpSchema) }

// Shape is a digest of a table's name and of its published columns, with their order, names, types and type modifiers.
// It leaves out the replica identity. No table has the shape zero.
type Shape uint64

// typeAndModifierLen is the size of a column's last two fields in a Relation message.
const typeAndModifierLen = 8

// ShapeOf returns the shape that a Relation message describes. convert gives a name in an encoding that is the same for
// all messages whose shapes are compared.
func ShapeOf(relation []byte, convert func(name []byte) []byte) Shape {
	digest, rest := fnv.New64a(), relation[min(5, len(relation)):]
	take := func(n int) (field []byte) {
		field, rest = rest[:min(n, len(rest))], rest[min(n, len(rest)):]
		return field
	}
	// A hash's Write cannot fail.
	addName := func() {
		end := bytes.IndexByte(rest, 0)
		_, _ = digest.Write(convert(take(max(end, 0))))
		_, _ = digest.Write(take(1))
	}
	addName()
	addName()
	take(3) // The replica identity, and the number of columns.
	for len(rest) > 0 {
		take(1) // Whether the column is in the replica identity.
		addName()
		_, _ = digest.Write(take(typeAndModifierLen))
	}
	return Shape(max(digest.Sum64(), 1))
}

// Attribute is a column as a Relation message has it.
type Attribute struct {
	Name     []byte
	Type     uint32
	Modifier int32
}

// RelationMessage returns the Relation message of a table that has no replica identity.
func RelationMessage(table RelationID, schema, name []byte, columns []Attribute) []byte {
	be := binary.BigEndian
	data := be.AppendUint32([]byte{byte(OutRelation)}, uint32(table))
	data = append(append(data, schema...), 0)
	data = append(append(data, name...), 0, 'n')
	data = be.AppendUint16(data, uint16(len(columns)))
	for _, c := range columns {
		data = append(append(append(data, 0), c.Name...), 0)
		data = be.AppendUint32(be.AppendUint32(data, c.Type), uint32(c.Modifier))
	}
	return data
}
