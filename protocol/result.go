package protocol

import "github.com/jackc/pgx/v5/pgproto3"

// TypeOID identifies a column's type.
type TypeOID uint32

// The types that replication commands return.
const (
	Int8 TypeOID = 20
	Int4 TypeOID = 23
	Text TypeOID = 25
)

// Field is a column of a one-row result, with its value in text form.
type Field struct {
	Name string
	Type TypeOID
	// Value is nil for NULL.
	Value []byte
}

// NewField returns a field that is not NULL.
func NewField(name string, oid TypeOID, value string) Field {
	return Field{Name: name, Type: oid, Value: append([]byte{}, value...)}
}

// AppendColumns encodes the fields' RowDescription.
func AppendColumns(dst []byte, fields ...Field) []byte {
	var description pgproto3.RowDescription
	for _, f := range fields {
		size := int16(-1)
		switch f.Type {
		case Int8:
			size = 8
		case Int4:
			size = 4
		case Text:
		}
		description.Fields = append(description.Fields, pgproto3.FieldDescription{
			Name: []byte(f.Name), DataTypeOID: uint32(f.Type), DataTypeSize: size, TypeModifier: -1,
		})
	}
	return Append(dst, &description)
}

// AppendRow encodes a result of one row, without the CommandComplete.
func AppendRow(dst []byte, fields ...Field) []byte {
	var row pgproto3.DataRow
	for _, f := range fields {
		row.Values = append(row.Values, f.Value)
	}
	return Append(AppendColumns(dst, fields...), &row)
}

// AppendComplete encodes a CommandComplete.
func AppendComplete(dst []byte, tag string) []byte {
	return Append(dst, &pgproto3.CommandComplete{CommandTag: []byte(tag)})
}
