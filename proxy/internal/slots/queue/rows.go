package queue

import (
	"encoding/hex"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// Rows reads the present item, and visits with their values the changes that the consumer wants and that fit.
func (s *Scanner) Rows(skip feedback.Skip, fits func(Change) bool, visit func(admin.Row) error) error {
	d := decoder{charset: s.source.charset, builtin: pgtype.NewMap(), types: map[uint32]protocol.QualifiedName{}}
	_, err := (&walk{
		Source: s.source, reader: s.reader, view: s.view, tick: s.tick, whole: true, tables: map[protocol.RelationID]*Table{}, types: d.types,
		visit: func(c Change) error {
			if !fits(c) {
				return nil
			}
			row, err := d.row(c)
			if err != nil {
				return err
			}
			row.Skipped = skip.Covers(c.Row, c.Table.ID)
			return visit(row)
		},
	}).run()
	return s.finish(err)
}

// decoder turns one item's messages into text.
type decoder struct {
	charset charset
	builtin *pgtype.Map
	// types are those that the item defines. A domain has the name of its base type.
	types map[uint32]protocol.QualifiedName
}

func (d decoder) row(c Change) (row admin.Row, err error) {
	row = admin.Row{Row: c.Row, Op: c.Op, Table: c.Table.Name}
	switch c.Op {
	case protocol.OpTruncate:
		row.RestartIdentity = protocol.RestartsIdentity(c.data)
		return row, nil
	case protocol.OpMessage:
		prefix, content := protocol.ParseLogicalMessage(c.data)
		row.New = []admin.Column{{Name: "prefix"}, {Name: "content"}}
		d.setText(&row.New[0], prefix)
		d.setText(&row.New[1], content)
		return row, nil
	default:
	}
	table := c.Table
	if table.columns == nil {
		if table.columns, err = protocol.ParseColumns(table.definition); err != nil {
			return row, err
		}
	}
	change, err := protocol.ParseRowChange(c.data, len(table.columns))
	for i, value := range change.Old {
		if change.OldIsWhole || table.columns[i].Key {
			row.Old = append(row.Old, d.column(table.columns[i], value))
		}
	}
	for i, value := range change.New {
		row.New = append(row.New, d.column(table.columns[i], value))
	}
	row.OldIsWhole = change.OldIsWhole
	return row, err
}

func (d decoder) column(c protocol.Column, value protocol.Value) admin.Column {
	column, oid := admin.Column{Name: d.charset.name(c.Name), Key: c.Key}, c.Type
	if name, defined := d.types[oid]; defined {
		column.Type = name
		if base, known := d.builtin.TypeForName(name.Name); known && name.Schema == protocol.CatalogSchema {
			oid = base.OID
		}
	} else if t, known := d.builtin.TypeForOID(oid); known {
		column.Type = protocol.QualifiedName{Schema: protocol.CatalogSchema, Name: t.Name}
	}
	switch value.Kind {
	case protocol.ValueUnchanged:
		column.Unchanged = true
	case protocol.ValueText:
		d.setText(&column, value.Data)
	case protocol.ValueBinary:
		if text, known := d.fromBinary(oid, value.Data); known {
			column.Value = &text
		} else {
			column.Value, column.Format = new(hex.EncodeToString(value.Data)), admin.HexBinary
		}
	default:
	}
	return column
}

func (d decoder) setText(column *admin.Column, data []byte) {
	text, valid := d.charset.decode(data)
	if column.Value = &text; !valid {
		text, column.Format = hex.EncodeToString(data), admin.HexText
	}
}
