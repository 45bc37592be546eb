package tablediff

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// ErrRewritten says that a snapshot no longer shows a table as it was.
var ErrRewritten error = protocol.Errorf(protocol.ObjectInUse,
	"it was truncated, altered, dropped or given other partitions after the snapshot")

const undefinedColumn, undefinedTable, undefinedSchema protocol.SQLState = "42703", "42P01", "3F000"

func (a attribute) integer() bool {
	return slices.Contains([]string{"smallint", "integer", "bigint"}, a.Type)
}

func (a attribute) text() bool {
	return a.Type == "text" || strings.HasPrefix(a.Type, "character varying") && !strings.HasSuffix(a.Type, "]")
}

// moment reports whether a column is a timestamp, with or without a time zone.
func (a attribute) moment() bool {
	return strings.HasPrefix(a.Type, "timestamp") && strings.HasSuffix(a.Type, " time zone")
}

// hash returns an expression for the hash of some columns. Each column's is the seed of the next. A type's own hash
// function would not do: it takes 1.0 for 1.00, and folds a bigint in half.
func hash(columns []column) string {
	sum := "1::int8"
	for _, c := range columns {
		switch name := c.name(); {
		case c.ours.integer() && c.theirs.integer():
			sum = fmt.Sprintf("hashint4extended(num_nulls(%s), %s # coalesce(%[1]s::int8, 0))", name, sum)
		case c.ours.text() && c.theirs.text():
			sum = fmt.Sprintf(`hashtextextended(coalesce(%s::text, '') COLLATE "C", %s # num_nulls(%[1]s))`, name, sum)
		case c.ours.moment() && c.ours.Type == c.theirs.Type: // Writing a date takes twice as long as all of this.
			send := "timestamp_send"
			if strings.HasSuffix(c.ours.Type, " with time zone") {
				send = "timestamptz_send"
			}
			sum = fmt.Sprintf(`hashtextextended(coalesce(encode(%s(%s), 'hex'), '') COLLATE "C", %s)`, send, name, sum)
		default:
			sum = fmt.Sprintf(`hashtextextended(concat(%s) COLLATE "C", %s # num_nulls(%[1]s))`, name, sum)
		}
	}
	return sum
}

// spread returns an expression for the hash that puts a row into a range. A row and its copy must get the same: a
// selection is used again after more rows have come, and one that had only either would take it for missing or extra.
// So a column whose two types may write a value differently is left out.
func (t *Table) spread() string {
	alike := slices.DeleteFunc(slices.Clone(t.key), func(c column) bool {
		return c.lookupType() == "" && c.ours.Type != c.theirs.Type
	})
	if !t.recoded || !slices.ContainsFunc(alike, func(c column) bool { return !c.ours.integer() }) {
		return hash(alike)
	}
	return fmt.Sprintf(`hashtextextended(encode(convert_to(ROW(%s)::text, 'UTF8'), 'hex') COLLATE "C", 1)`,
		list(alike, column.name))
}

// lockQuery locks a table, and returns about how many rows it has. It returns no row if the table's files, or its name,
// are not those that the snapshot shows: TRUNCATE and ALTER TABLE leave nothing for an older snapshot to see.
const lockQuery = `LOCK TABLE %[1]s IN ACCESS SHARE MODE;
	WITH RECURSIVE seen (oid) AS (
		SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = %[3]s AND relname = %[4]s
		UNION SELECT inhrelid FROM pg_inherits JOIN seen ON inhparent = seen.oid JOIN pg_class c ON c.oid = inhrelid
		WHERE relispartition
	), present (oid) AS (SELECT %[2]s::regclass::oid UNION SELECT relid FROM pg_partition_tree(%[2]s))
	SELECT sum(greatest(reltuples, pg_relation_size(oid) / 200)) FILTER (WHERE relkind <> 'p')
	FROM seen FULL JOIN present USING (oid) LEFT JOIN pg_class USING (oid)
	HAVING bool_and(seen.oid IS NOT NULL AND present.oid IS NOT NULL
		AND relfilenode = coalesce(pg_relation_filenode(oid), 0))`

func (s *Session) lock(ctx context.Context, name protocol.QualifiedName, from string) (estimate float64, _ error) {
	rows, err := s.Rows(ctx, lockQuery, from,
		protocol.QuoteText(name.Quoted()), protocol.QuoteText(name.Schema), protocol.QuoteText(name.Name))
	if code := protocol.CodeOf(err); code == undefinedTable || code == undefinedSchema || err == nil && len(rows) == 0 {
		return 0, ErrRewritten
	}
	if err != nil {
		return 0, err
	}
	estimate, _ = strconv.ParseFloat(rows[0][0], 64) // A table without partitions has no rows.
	return estimate, nil
}

// Lock locks a table on both servers until their transactions or savepoints end, and returns about how many rows the
// larger one has. It returns ErrRewritten if either snapshot is too old for the table.
func (p Pair) Lock(ctx context.Context, t *Table) (estimate float64, _ error) {
	ours, err := p.Primary.lock(ctx, t.Name, t.source)
	if err != nil {
		return 0, err
	}
	theirs, err := p.Subscriber.lock(ctx, t.Name, t.target)
	return max(ours, theirs), err
}

// Digest stands for a set of rows.
type Digest struct {
	Rows uint64
	sum  string
}

// digests returns that of each range that has rows.
func (s *Session) digests(ctx context.Context, t *Table, from, filter string, ranges int) (map[string]Digest, error) {
	rows, err := s.Rows(ctx, "SELECT %s & %d, count(*), sum(%s) FROM %s WHERE %s GROUP BY 1",
		t.spread(), ranges-1, hash(t.columns()), from, filter)
	if protocol.CodeOf(err) == undefinedColumn { // A column of the snapshot has been dropped or renamed.
		return nil, ErrRewritten
	}
	digests := map[string]Digest{}
	for _, row := range rows {
		count, _ := strconv.ParseUint(row[1], 10, 64) // It is a count.
		digests[row[0]] = Digest{Rows: count, sum: row[2]}
	}
	return digests, err
}

// SourceDigest locks a table on the primary, and returns the digest of its published rows.
func (p Pair) SourceDigest(ctx context.Context, t *Table) (Digest, error) {
	return p.Primary.digest(ctx, t, t.source, t.filter)
}

// TargetDigest is SourceDigest for the subscriber.
func (p Pair) TargetDigest(ctx context.Context, t *Table) (Digest, error) {
	return p.Subscriber.digest(ctx, t, t.target, "true")
}

func (s *Session) digest(ctx context.Context, t *Table, from, filter string) (Digest, error) {
	if _, err := s.lock(ctx, t.Name, from); err != nil {
		return Digest{}, err
	}
	digests, err := s.digests(ctx, t, from, filter, 1)
	return digests["0"], err
}

// Selection is a condition for some of a table's rows, which either server can evaluate. The zero value has none.
type Selection string

// Survey locks and hashes a table on both servers. It returns the number of its published rows, and a selection that
// has each row which may differ.
func (p Pair) Survey(ctx context.Context, t *Table) (rows uint64, _ Selection, _ error) {
	estimate, err := p.Lock(ctx, t)
	if err != nil {
		return 0, "", err
	}
	var (
		ranges       = feedback.HashRanges(estimate)
		ours, theirs map[string]Digest
		group        errgroup.Group
	)
	group.Go(func() (err error) {
		ours, err = p.Primary.digests(ctx, t, t.source, t.filter, ranges)
		return err
	})
	group.Go(func() (err error) {
		theirs, err = p.Subscriber.digests(ctx, t, t.target, "true", ranges)
		return err
	})
	if err := group.Wait(); err != nil {
		return 0, "", err
	}
	var differing []string
	for i := range ranges {
		number := strconv.Itoa(i)
		rows += ours[number].Rows
		if ours[number] != theirs[number] {
			differing = append(differing, number)
		}
	}
	switch len(differing) {
	case 0:
		return rows, "", nil
	case ranges:
		return rows, "true", nil
	}
	return rows, Selection(fmt.Sprintf("(%s & %d) = ANY ('{%s}'::int8[])",
		t.spread(), ranges-1, strings.Join(differing, ","))), nil
}
