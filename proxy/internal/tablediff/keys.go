package tablediff

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// batchKeys is how many keys are mended at one stop of the stream.
const batchKeys = 5000

// lookupType returns a type in which both servers can look a key's column up, or "" if there is none.
func (c column) lookupType() string {
	switch {
	case c.ours.integer() && c.theirs.integer():
		return "bigint"
	case c.ours.text() && c.theirs.text():
		return "text"
	case c.ours.BuiltIn && c.ours.Type == c.theirs.Type:
		return c.ours.Type
	}
	return ""
}

// byKey reports whether single rows can be looked up on both servers.
func (t *Table) byKey() bool {
	return !t.keyless && !slices.ContainsFunc(t.key, func(c column) bool { return c.lookupType() == "" })
}

// KeepKeys keeps the keys that Diff has found, past the commit of the subscriber's transaction. It returns the number
// of their batches, or zero if the rows cannot be looked up. Extra rows come first, since they can be in the others'
// way.
func (p Pair) KeepKeys(ctx context.Context, t *Table) (batches int, _ error) {
	if !t.byKey() {
		return 0, nil
	}
	count, err := p.Subscriber.Value(ctx, `DROP TABLE IF EXISTS pg_temp.walrelay_keys;
		CREATE TEMP TABLE walrelay_keys AS SELECT k, parts,
			(row_number() OVER (ORDER BY kind <> 'extra', kind, length(k), k) - 1) / %d AS batch FROM pg_temp.walrelay_diff;
		CREATE INDEX ON pg_temp.walrelay_keys (batch);
		SELECT max(batch) + 1 FROM pg_temp.walrelay_keys HAVING bool_and(array_position(parts, NULL) IS NULL)
			AND NOT (%t AND EXISTS (SELECT FROM pg_temp.walrelay_diff WHERE kind = 'extra' AND k ~ '[^\x01-\x7f]'))`,
		batchKeys, t.narrow)
	// There is no row if a key has a NULL, or a character that the primary may be unable to take.
	batches, _ = strconv.Atoi(count)
	return batches, err
}

// Batch returns the selection for a batch of the kept keys. The lookup finds them by an index. Their text then leaves
// out those that are equal only under one server's collation.
func (p Pair) Batch(ctx context.Context, t *Table, batch int) (Selection, error) {
	var parts, casts, names []string
	for i, c := range t.key {
		parts, names = append(parts, fmt.Sprintf("array_agg(parts[%d])", i+1)), append(names, c.staged())
		casts = append(casts, "walrelay_key."+c.staged()+"::"+c.lookupType())
	}
	rows, err := p.Subscriber.Rows(ctx, "SELECT array_agg(k), %s FROM pg_temp.walrelay_keys WHERE batch = %d",
		strings.Join(parts, ", "), batch)
	if err != nil {
		return "", err
	}
	array := func(text string) string { return protocol.QuoteText(text) + "::text[]" }
	return Selection(fmt.Sprintf(
		`(%s) IN (SELECT %s FROM unnest(%s) walrelay_key (%s)) AND ROW(%[1]s)::text COLLATE "C" = ANY (%[5]s)`,
		list(t.key, column.name), strings.Join(casts, ", "), list(rows[0][1:], array), strings.Join(names, ", "),
		array(rows[0][0]))), nil
}
