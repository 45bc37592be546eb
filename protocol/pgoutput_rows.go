package protocol

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/jackc/pglogrepl"
)

// Op is the kind of a change.
type Op string

// The kinds of changes. A logical message counts as one, to no table.
const (
	OpInsert   Op = "insert"
	OpUpdate   Op = "update"
	OpDelete   Op = "delete"
	OpTruncate Op = "truncate"
	OpMessage  Op = "message"
)

// Ops returns every kind of change.
func Ops() []Op { return []Op{OpInsert, OpUpdate, OpDelete, OpTruncate, OpMessage} }

// Op returns the kind of change that a message is, or "" if it is none.
func (k OutputKind) Op() Op {
	switch k {
	case OutInsert:
		return OpInsert
	case OutUpdate:
		return OpUpdate
	case OutDelete:
		return OpDelete
	case OutTruncate:
		return OpTruncate
	case OutMessage:
		return OpMessage
	default:
		return ""
	}
}

// ParseBegin returns the transaction's ID and commit time from a valid Begin message.
func ParseBegin(data []byte) (XID, time.Time) {
	return XID(binary.BigEndian.Uint32(data[17:])), Timestamp(int64(binary.BigEndian.Uint64(data[9:])))
}

// ParseOrigin returns the origin's name from a valid Origin message.
func ParseOrigin(data []byte) string {
	name, _, _ := bytes.Cut(data[min(9, len(data)):], []byte{0})
	return string(name)
}

// ParseDefinedName returns the OID and the name from a valid Relation or Type message.
func ParseDefinedName(data []byte) (oid uint32, name QualifiedName) {
	schema, rest, _ := bytes.Cut(data[5:], []byte{0})
	own, _, _ := bytes.Cut(rest, []byte{0})
	name = QualifiedName{Schema: string(schema), Name: string(own)}
	if name.Schema == "" {
		name.Schema = CatalogSchema
	}
	return binary.BigEndian.Uint32(data[1:]), name
}

// Column describes a table's column.
type Column struct {
	Name string
	Type uint32
	// Key says that the column is part of the replica identity.
	Key bool
}

// ParseColumns returns the columns that a Relation message describes.
func ParseColumns(data []byte) (columns []Column, err error) {
	defer recoverMalformed(&err)
	var m pglogrepl.RelationMessage
	err = m.Decode(data[1:len(data):len(data)])
	for _, c := range m.Columns {
		columns = append(columns, Column{Name: c.Name, Type: c.DataType, Key: c.Flags&1 != 0})
	}
	return columns, err
}

// ValueKind says how a column's value is sent.
type ValueKind byte

// The kinds of values. An unchanged value is one that is stored out of line, and that an update left alone.
const (
	ValueNull      ValueKind = 'n'
	ValueUnchanged ValueKind = 'u'
	ValueText      ValueKind = 't'
	ValueBinary    ValueKind = 'b'
)

// Value is a column's value.
type Value struct {
	Kind ValueKind
	Data []byte
}

// RowChange is the content of an Insert, Update or Delete message. A row has a value for
// each of its table's columns, or is nil.
type RowChange struct {
	// Old is the whole row if OldIsWhole is set, and otherwise has only the key. An update has Old only if it is whole, or
	// if the key has changed or is stored out of line.
	Old, New   []Value
	OldIsWhole bool
}

// ParseRowChange reads a whole Insert, Update or Delete message for a table with the given number of columns. The
// values share the memory of data.
func ParseRowChange(data []byte, columns int) (change RowChange, err error) {
	// pglogrepl would copy each value, and allocate whatever a length claims.
	for rest := data[min(5, len(data)):]; len(rest) > 0; {
		if len(rest) < 3 || int(binary.BigEndian.Uint16(rest[1:])) != columns {
			return RowChange{}, malformed("pgoutput row")
		}
		row := &change.Old
		change.OldIsWhole = change.OldIsWhole || rest[0] == 'O'
		if rest[0] == 'N' {
			row = &change.New
		}
		if *row, rest, err = parseValues(rest[3:], columns); err != nil {
			return RowChange{}, err
		}
	}
	return change, nil
}

func parseValues(data []byte, n int) (values []Value, rest []byte, err error) {
	values = make([]Value, n)
	for i := range values {
		var whole bool
		values[i], data, whole = cutValue(data)
		if !whole {
			return nil, nil, malformed("pgoutput row")
		}
	}
	return values, data, nil
}

// cutValue returns the value at the beginning of data, if all of it is there.
func cutValue(data []byte) (value Value, rest []byte, whole bool) {
	if len(data) == 0 {
		return value, nil, false
	}
	value.Kind, data = ValueKind(data[0]), data[1:]
	switch {
	case value.Kind == ValueNull, value.Kind == ValueUnchanged:
		return value, data, true
	case len(data) < 4 || int64(binary.BigEndian.Uint32(data)) > int64(len(data)-4):
		return value, nil, false
	}
	end := 4 + int(binary.BigEndian.Uint32(data))
	value.Data = data[4:end]
	return value, data[end:], true
}

// ParseLogicalMessage reads a whole message of kind OutMessage. The results refer to data.
func ParseLogicalMessage(data []byte) (prefix, content []byte) {
	prefix, rest, _ := bytes.Cut(data[min(10, len(data)):], []byte{0})
	return prefix, rest[min(4, len(rest)):]
}

// The options of a Truncate message.
const (
	truncateCascade = 1 << iota
	truncateRestartIdentity
)

// RestartsIdentity reports whether a valid Truncate message has RESTART IDENTITY.
func RestartsIdentity(data []byte) bool {
	return data[truncateHeaderLen-1]&truncateRestartIdentity != 0
}

// ClearCascade changes a valid Truncate message, so that it reaches no table that it does not list.
func ClearCascade(data []byte) { data[truncateHeaderLen-1] &^= truncateCascade }

// recoverMalformed turns a panic into an error. It is for pglogrepl's decoders, which read past the end of a short
// message.
func recoverMalformed(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("%w: %v", malformed("pgoutput"), cause)
	}
}
