package queue

import (
	"context"
	"encoding/hex"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

// TableChange is a change with the name that its table had at the time.
type TableChange struct {
	Change
	// Table is zero for a logical message.
	Table protocol.QualifiedName
}

// Rows reads the present item, and visits the changes that the consumer wants and that fit, with their values.
// Each item may be read once. A long message is held whole only if its change fits.
func (s *Scanner) Rows(
	ctx context.Context, skip feedback.Skip, fits func(TableChange) bool, visit func(admin.Row) error,
) error {
	if err := s.source.NeedRows("reading a transaction"); err != nil {
		return err
	}
	d := decoder{charset: s.source.charset, builtin: pgtype.NewMap(), types: map[uint32]protocol.QualifiedName{}}
	walk := changeWalk{reader: s.reader, types: d.types}
	return s.finish(walk.run(ctx, skip, func(c *Change, t *table) error {
		if c.Unwanted || !fits(TableChange{Change: *c, Table: t.name}) {
			return nil
		}
		message, err := walk.wholeMessage(ctx)
		if err != nil {
			return err
		}
		row, err := d.row(c, t, message)
		if err != nil {
			return err
		}
		return visit(row)
	}))
}

// decoder turns one item's messages into text.
type decoder struct {
	charset charset
	builtin *pgtype.Map
	// types has the names of the types that the item defines. A domain has the name of its base type.
	types map[uint32]protocol.QualifiedName
}

func (d decoder) row(c *Change, t *table, message []byte) (row admin.Row, err error) {
	row = admin.Row{Row: c.Row, Op: c.Op, Table: t.name, Skipped: c.Skipped}
	switch c.Op {
	case protocol.OpTruncate:
		row.RestartIdentity = protocol.RestartsIdentity(message)
		return row, nil
	case protocol.OpMessage:
		prefix, content := protocol.ParseLogicalMessage(message)
		row.New = []admin.Column{{Name: "prefix"}, {Name: "content"}}
		d.setText(&row.New[0], prefix)
		d.setText(&row.New[1], content)
		return row, nil
	default:
	}
	columns, err := t.parseColumns()
	if err != nil {
		return row, err
	}
	change, err := protocol.ParseRowChange(message, len(columns))
	for i, value := range change.Old {
		if change.OldIsWhole || columns[i].Key {
			row.Old = append(row.Old, d.column(columns[i], value))
		}
	}
	for i, value := range change.New {
		row.New = append(row.New, d.column(columns[i], value))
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
	if !valid {
		text, column.Format = hex.EncodeToString(data), admin.HexText
	}
	column.Value = &text
}
