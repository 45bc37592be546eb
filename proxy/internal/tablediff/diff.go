package tablediff

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/admin"
)

const (
	// maxSamples is how many rows of each kind a table's result shows, and maxShown how many characters of a value.
	maxSamples = 5
	maxShown   = 200
)

// Counts has the number of rows of each kind.
type Counts map[feedback.Difference]uint64

// Found is what a selection of a table's rows has. Expected has the differences that are no faults.
type Found struct{ Wrong, Expected Counts }

// diffQuery matches the staged rows with the subscriber's own: first those that are equal, and then the others by their
// keys. Rows are numbered, since a table without a key can have the same row twice, and a subscriber need not have the
// primary's unique index. It then takes out the differences that are expected, and counts all and those of each kind.
const diffQuery = `CREATE TEMP TABLE walrelay_diff ON COMMIT DROP AS
	WITH odd AS (
		SELECT coalesce(s.k, t.k) AS k, coalesce(s.parts, t.parts) AS parts, s.at AS staged, t.rel, t.at,
			row_number() OVER (PARTITION BY s.k, t.k) AS n
		FROM (%s) s FULL JOIN (%s) t ON s.k = t.k AND s.v = t.v AND s.n = t.n WHERE s.k IS NULL OR t.k IS NULL)
	SELECT CASE WHEN t.k IS NULL THEN 'missing' WHEN s.k IS NULL THEN 'extra' ELSE 'differing' END AS kind,
		coalesce(s.k, t.k) AS k, coalesce(s.parts, t.parts) AS parts, s.staged, t.rel, t.at
	FROM (SELECT * FROM odd WHERE at IS NULL) s FULL JOIN (SELECT * FROM odd WHERE staged IS NULL) t USING (k, n);
	WITH expected AS (
		DELETE FROM pg_temp.walrelay_diff d USING pg_temp.walrelay_rows s
		WHERE s.ctid = d.staged AND NOT CASE kind WHEN 'missing' THEN s.inserted ELSE s.updated END RETURNING kind
	), kept AS (DELETE FROM pg_temp.walrelay_diff WHERE kind = 'extra' AND %t RETURNING kind)
	SELECT kind, count(*) FILTER (WHERE NOT expected), count(*) FILTER (WHERE expected) FROM (
		SELECT kind, false AS expected FROM pg_temp.walrelay_diff
		UNION ALL SELECT kind, true FROM expected UNION ALL SELECT kind, true FROM kept) x GROUP BY kind`

// numbered returns one side of diffQuery.
func (t *Table) numbered(name func(column) string, from string, where Selection) string {
	parts := ""
	if t.byKey() {
		parts = list(t.key, func(c column) string { return shown(name(c)) })
	}
	return fmt.Sprintf(`SELECT *, row_number() OVER (PARTITION BY k, v) AS n FROM (
		SELECT tableoid AS rel, ctid AS at, ROW(%s)::text COLLATE "C" AS k, ROW(%s)::text COLLATE "C" AS v,
			ARRAY[%s]::text[] AS parts FROM %s WHERE %s) x`, list(t.key, name), list(t.rest, name), parts, from, where)
}

// shown returns a value as its type's output function writes it, or NULL.
func shown(value string) string {
	return fmt.Sprintf(`CASE num_nulls(%s) WHEN 0 THEN concat(%[1]s) COLLATE "C" END`, value)
}

// Diff finds the wrong rows among a selection of a table that is locked. They stay on the subscriber until its
// transaction or savepoint ends, for Samples, KeepKeys and Mend.
func (p Pair) Diff(ctx context.Context, t *Table, where Selection) (Found, error) {
	found := Found{Wrong: Counts{}, Expected: Counts{}}
	if err := p.stage(ctx, t, where); err != nil {
		return found, err
	}
	rows, err := p.Subscriber.Rows(ctx, diffQuery,
		t.numbered(column.staged, "pg_temp.walrelay_rows", "true"), t.numbered(column.name, t.target, where),
		t.Expected(feedback.Extra) != "")
	for _, row := range rows {
		kind := feedback.Difference(row[0])
		all, _ := strconv.ParseUint(row[1], 10, 64) // They are counts.
		expected, _ := strconv.ParseUint(row[2], 10, 64)
		if all > expected {
			found.Wrong[kind] = all - expected
		}
		if expected > 0 {
			found.Expected[kind] = expected
		}
	}
	if err != nil {
		return found, err
	}
	return found, p.Subscriber.Exec(ctx, "ANALYZE pg_temp.walrelay_diff (kind)")
}

// stage copies a selection of the primary's rows into a temporary table on the subscriber. That reads them in its own
// time zone and order of dates, as its apply worker does.
func (p Pair) stage(ctx context.Context, t *Table, where Selection) error {
	zone := p.Subscriber.conn.ParameterStatus("TimeZone")
	ours := []string{"(" + t.inserted + ") IS TRUE", "(" + t.updated + ") IS TRUE"}
	staged := []string{"true AS inserted", "true AS updated"}
	for _, c := range t.columns() {
		ours, staged = append(ours, c.name()), append(staged, c.name()+" AS "+c.staged())
	}
	err := p.Subscriber.Exec(ctx, `CREATE TEMP TABLE walrelay_rows ON COMMIT DROP AS SELECT %s FROM %s WITH NO DATA;
		SET LOCAL timezone TO DEFAULT; SET LOCAL datestyle TO DEFAULT`, strings.Join(staged, ", "), t.target)
	if err != nil {
		return err
	}
	var (
		reader, writer = io.Pipe()
		reading        sync.WaitGroup
		readErr        error
	)
	reading.Go(func() {
		_, readErr = p.Primary.conn.CopyTo(ctx, &lenient{to: writer}, fmt.Sprintf(
			"COPY (SELECT %s FROM %s WHERE (%s) AND %s) TO STDOUT", strings.Join(ours, ", "), t.source, t.filter, where))
		writer.CloseWithError(readErr)
	})
	_, err = p.Subscriber.conn.CopyFrom(ctx, reader, "COPY pg_temp.walrelay_rows FROM STDIN")
	reader.CloseWithError(err)
	reading.Wait()
	if readErr != nil {
		return p.Primary.Failure(ctx, readErr)
	}
	if err != nil {
		return p.Subscriber.Failure(ctx, err)
	}
	return p.Subscriber.Exec(ctx, "SET LOCAL timezone TO %s; SET LOCAL datestyle TO 'ISO, MDY'", protocol.QuoteText(zone))
}

// lenient discards what its writer refuses. A failed write would end the primary's session, and with it the snapshot
// that the other tables need.
type lenient struct{ to io.Writer }

func (l *lenient) Write(data []byte) (int, error) {
	if _, err := l.to.Write(data); err != nil {
		l.to = io.Discard
	}
	return len(data), nil
}

const samplesQuery = `SELECT kind, left(k, %[1]d) AS key, (
		SELECT json_agg(json_build_object('name', v.name,
			'primary', left(v.ours, %[1]d), 'subscriber', left(v.theirs, %[1]d)))
		FROM pg_temp.walrelay_rows s, %[2]s t, LATERAL (VALUES %[3]s) v (name, ours, theirs)
		WHERE s.ctid = d.staged AND t.tableoid = d.rel AND t.ctid = d.at AND v.ours IS DISTINCT FROM v.theirs) AS columns
	FROM unnest('{missing,extra,differing}'::text[]) WITH ORDINALITY kinds (name, n),
		LATERAL (SELECT * FROM pg_temp.walrelay_diff WHERE kind = kinds.name ORDER BY length(k), k LIMIT %[4]d) d
	ORDER BY n, length(k), k`

// Samples returns some of the rows that Diff has found.
func (p Pair) Samples(ctx context.Context, t *Table) ([]admin.RowSample, error) {
	values := list(t.rest, func(c column) string {
		return fmt.Sprintf("(%s, %s, %s)", protocol.QuoteText(c.ours.Name), shown("s."+c.staged()), shown("t."+c.name()))
	})
	return Records[admin.RowSample](ctx, p.Subscriber, samplesQuery,
		maxShown, t.target, cmp.Or(values, "('', '', '')"), maxSamples)
}

// Key returns the names of the columns that a sample's key has.
func (t *Table) Key() (names []string) {
	for _, c := range t.key {
		names = append(names, c.ours.Name)
	}
	return names
}
