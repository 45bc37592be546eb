package tablediff

import (
	"context"
	"slices"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

type sequence struct {
	Schema, Name string
	// Last is nil for a sequence that has not been used.
	Last      *int64
	Start     int64
	Min, Max  int64
	Increment int64
	Readable  bool
}

const sequenceColumns = `schemaname AS schema, sequencename AS name, last_value AS last, start_value AS start,
	min_value AS min, max_value AS max, increment_by AS increment,
	has_sequence_privilege(q.oid, 'SELECT, USAGE') AS readable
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

// Sequences brings the subscriber's sequences of some tables forward to the primary's of the same names, and returns
// those that were behind. None goes back. With dryRun it changes nothing.
func (p Pair) Sequences(ctx context.Context, tables []*Table, dryRun bool) (moved []admin.Sequence, _ error) {
	tables = slices.DeleteFunc(slices.Clone(tables), func(t *Table) bool { return t.Problem != "" })
	copies, err := Records[sequence](ctx, p.Subscriber, usedQuery,
		list(tables, func(t *Table) string { return Literal(qualified(t.Name)) }))
	if err != nil {
		return nil, err
	}
	for _, theirs := range copies {
		found, err := Records[sequence](ctx, p.Primary, "SELECT %s WHERE schemaname = %s AND sequencename = %s",
			sequenceColumns, Literal(theirs.Schema), Literal(theirs.Name))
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
		case *ours.Last < theirs.Min || *ours.Last > theirs.Max || ours.Increment != theirs.Increment:
			result.Problem = "it has another range or increment than on the primary"
		default:
			result.Value = *ours.Last
		}
		if result.Problem == "" && !dryRun {
			err = p.Subscriber.Exec(ctx, "SELECT setval(%s, %d)", Literal(qualified(result.Name)), result.Value)
		}
		if err != nil {
			return moved, err
		}
		moved = append(moved, result)
	}
	return moved, nil
}

// behind reports whether the sequence could give a value that another has given.
func (s sequence) behind(other sequence) bool {
	switch {
	case other.Last == nil:
		return false
	case s.Last == nil && s.Increment > 0:
		return s.Start <= *other.Last
	case s.Last == nil:
		return s.Start >= *other.Last
	case s.Increment > 0:
		return *s.Last < *other.Last
	}
	return *s.Last > *other.Last
}
