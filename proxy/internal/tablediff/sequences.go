package tablediff

import (
	"context"
	"math/big"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

type sequence struct {
	Schema, Name string
	// Last is the value that it gave last if it was Called, and otherwise the one that it gives next.
	Last      int64
	Called    bool
	Start     int64
	Min, Max  int64
	Increment int64
	Readable  bool
	// Owner is the column that it belongs to, if any.
	Owner struct{ Table, Column string }
}

// owners has the objects that belong to a column.
const owners = `pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
	WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass`

const sequenceColumns = `schemaname AS schema, sequencename AS name, coalesce(last_value, start_value) AS last,
	last_value IS NOT NULL AS called, start_value AS start, min_value AS min, max_value AS max, increment_by AS increment,
	last_value IS NOT NULL
		OR has_sequence_privilege(q.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE') AS readable,
	(SELECT json_build_object('Table', attrelid::regclass, 'Column', attname) FROM ` + owners + `
		AND objid = q.oid LIMIT 1) AS owner
	FROM pg_sequences JOIN pg_namespace n ON n.nspname = schemaname
		JOIN pg_class q ON q.relnamespace = n.oid AND q.relname = sequencename`

// usedQuery finds the sequences that some tables or their partition trees own, or have in a column's default.
const usedQuery = `WITH named AS (SELECT unnest(ARRAY[%s]::regclass[]) AS oid),
	tables AS (SELECT oid FROM named UNION SELECT relid FROM named, pg_partition_ancestors(oid))
	SELECT ` + sequenceColumns + ` WHERE q.oid IN (
		SELECT objid FROM pg_depend JOIN tables t ON refobjid = t.oid
		WHERE classid = 'pg_class'::regclass AND refclassid = 'pg_class'::regclass
		UNION SELECT refobjid FROM pg_depend JOIN pg_attrdef d ON objid = d.oid JOIN tables t ON adrelid = t.oid
		WHERE classid = 'pg_attrdef'::regclass AND refclassid = 'pg_class'::regclass)
	ORDER BY 1, 2`

// sequences runs a query for sequenceColumns. The view hides where one stands after RESTART or setval(..., false).
func (s *Session) sequences(ctx context.Context, format string, args ...any) ([]sequence, error) {
	found, err := Records[sequence](ctx, s, format, args...)
	if err != nil {
		return nil, err
	}
	for i, one := range found {
		if one.Called || !one.Readable {
			continue
		}
		state, err := Records[sequence](ctx, s, "SELECT last_value AS last, is_called AS called FROM %s.%s",
			protocol.QuoteIdentifier(one.Schema), protocol.QuoteIdentifier(one.Name))
		if err != nil {
			return nil, err
		}
		found[i].Last, found[i].Called = state[0].Last, state[0].Called
	}
	return found, nil
}

// counterparts returns the sequence that has another server's name, or else belongs to the same column, or none.
func (s *Session) counterparts(ctx context.Context, other sequence) ([]sequence, error) {
	found, err := s.sequences(ctx, "SELECT %s WHERE schemaname = %s AND sequencename = %s",
		sequenceColumns, protocol.QuoteText(other.Schema), protocol.QuoteText(other.Name))
	if err != nil || len(found) > 0 || other.Owner.Table == "" {
		return found, err
	}
	return s.sequences(ctx, "SELECT %s WHERE q.oid IN (SELECT objid FROM %s AND refobjid = to_regclass(%s) AND %s)",
		sequenceColumns, owners, protocol.QuoteText(other.Owner.Table), "attname = "+protocol.QuoteText(other.Owner.Column))
}

// Sequences brings the subscriber's sequences of some tables forward to the primary's, and returns those that were
// behind. None goes back. With dryRun it changes nothing.
func (p Pair) Sequences(ctx context.Context, tables []*Table, dryRun bool) (moved []admin.Sequence, _ error) {
	tables = slices.DeleteFunc(slices.Clone(tables), func(t *Table) bool { return t.Problem != "" })
	copies, err := p.Subscriber.sequences(ctx, usedQuery,
		list(tables, func(t *Table) string { return protocol.QuoteText(t.Name.Quoted()) }))
	if err != nil {
		return nil, err
	}
	for _, theirs := range copies {
		found, err := p.Primary.counterparts(ctx, theirs)
		if err != nil {
			return moved, err
		}
		if len(found) == 0 || found[0].Readable && !theirs.behind(found[0]) {
			continue
		}
		ours, result := found[0], admin.Sequence{Name: protocol.QualifiedName{Schema: theirs.Schema, Name: theirs.Name}}
		switch {
		case !ours.Readable:
			result.Problem = "the relay's role may not read it on the primary"
		case ours.Last < theirs.Min || ours.Last > theirs.Max || ours.Increment != theirs.Increment:
			result.Problem = "it has another range or increment than on the primary"
		default:
			result.Value = ours.Last
		}
		if result.Problem == "" && !dryRun {
			err = p.Subscriber.Exec(ctx, "SELECT setval(%s, %d, %t)",
				protocol.QuoteText(result.Name.Quoted()), ours.Last, ours.Called)
		}
		if err != nil {
			return moved, err
		}
		moved = append(moved, result)
	}
	return moved, nil
}

// behind reports whether the sequence could give a value that another has passed.
func (s sequence) behind(other sequence) bool {
	switch {
	case !other.Called && other.Last == other.Start:
		return false
	case s.Increment > 0:
		return s.next().Cmp(other.next()) < 0
	}
	return s.next().Cmp(other.next()) > 0
}

// next may lie beyond the sequence's range.
func (s sequence) next() *big.Int {
	next := big.NewInt(s.Last)
	if s.Called {
		next.Add(next, big.NewInt(s.Increment))
	}
	return next
}
