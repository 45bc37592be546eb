package undo

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/proxy/internal/tablediff"
)

// fillsQuery gives a feedback.Fill for each column of a table, over all its partitions. The catalog's row for ctid is
// as old as the table.
const fillsQuery = `SELECT a.attname AS name,
		array_agg(DISTINCT array_to_string(a.attmissingval, '')) FILTER (WHERE a.atthasmissing) AS missing,
		bool_or(younger AND NOT a.atthasmissing) AS bare,
		bool_or(volatility > 'i' OR strpos(d.adbin::text, '{SQLVALUEFUNCTION') > 0) AS varies,
		array_agg(DISTINCT coalesce(d.xmin, a.xmin)::text)
			FILTER (WHERE younger AND (volatility = 'v' OR a.attidentity <> '')) AS rewrites
	FROM pg_class c JOIN pg_attribute born ON born.attrelid = c.oid AND born.attname = 'ctid'
		JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
		LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (c.oid, a.attnum),
		LATERAL (SELECT NOT a.xmin = born.xmin, max(p.provolatile::text) COLLATE "C"
			FROM regexp_matches(d.adbin::text, ':funcid ([0-9]+)', 'g') f JOIN pg_proc p ON p.oid = f[1]::oid
		) facts(younger, volatility)
	WHERE c.relkind = 'r' AND (c.oid = %[1]s OR c.oid IN (SELECT relid FROM pg_partition_tree(%[1]s)))
	GROUP BY a.attname`

// readFills finds out which of a table's values the subscriber has made up itself.
func (s *subscriber) readFills(ctx context.Context, t *table) error {
	type column struct {
		Name string
		feedback.Fill
	}
	columns, err := tablediff.Records[column](ctx, s.Session, fillsQuery, t.regclass())
	t.fills = make([]feedback.FillRule, len(t.Columns))
	for _, c := range columns {
		if place := t.Column(c.Name); place >= 0 {
			t.fills[place] = c.Rule(t.Columns[place], slices.Contains(t.Key, c.Name))
		}
	}
	return err
}

// row returns the row that the primary had, for the subscriber's values and then its xmin.
func (t *table) row(values [][]byte) (Row, error) {
	row, xmin := make(Row, len(t.Columns)), string(values[len(t.Columns)])
	for i, c := range t.Columns {
		var own *string
		if values[i] != nil {
			own = new(string(values[i]))
		}
		value, known := t.fills[i].Primary(own, xmin)
		if !known {
			return nil, feedback.CannotUndo(t.Name,
				"the subscriber may have filled in the column %q itself, with other values than the primary", c.Name).
				WithDetail("What ADD COLUMN writes into existing rows is not replicated.").
				WithHint("Use another subscriber. After such a migration, walrelay resync makes the rows equal.")
		}
		row[i].Name, row[i].Value = c.Name, value
	}
	return row, nil
}
