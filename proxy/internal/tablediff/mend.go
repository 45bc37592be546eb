package tablediff

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/feedback"
	"github.com/walrelay/walrelay/protocol"
)

// Collides reports whether an error comes from a unique index or an exclusion constraint.
func Collides(err error) bool {
	code := protocol.CodeOf(err)
	return code == "23505" || code == "23P01"
}

// sameRow joins the subscriber's table t to the differences d.
const sameRow = "t.tableoid = d.rel AND t.ctid = d.at"

// Mend writes the rows that Diff has found. The subscriber's own columns keep their values, or get their defaults.
func (p Pair) Mend(ctx context.Context, t *Table, wrong Counts) error {
	s := p.Subscriber
	if wrong[feedback.Extra] > 0 {
		err := s.Exec(ctx, "DELETE FROM %s t USING pg_temp.walrelay_diff d WHERE d.kind = 'extra' AND %s", t.target, sameRow)
		if err != nil {
			return err
		}
	}
	if wrong[feedback.Differing] > 0 {
		if err := s.update(ctx, t); err != nil {
			return err
		}
	}
	if wrong[feedback.Missing] == 0 {
		return nil
	}
	return s.Exec(ctx, `%s SELECT %s FROM pg_temp.walrelay_diff d JOIN pg_temp.walrelay_rows s ON s.ctid = d.staged
		WHERE d.kind = 'missing'`, t.insertInto(nil), list(t.columns(), column.staged))
}

func (t *Table) insertInto(own []string) string {
	var names []string
	for _, c := range t.columns() {
		names = append(names, c.ours.Name)
	}
	names = append(names, own...)
	if len(names) == 0 {
		return "INSERT INTO " + t.Name.Quoted()
	}
	return fmt.Sprintf("INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE",
		t.Name.Quoted(), list(names, protocol.QuoteIdentifier))
}

// update gives the differing rows the primary's values. No UPDATE can set an identity column, or have two rows swap a
// unique value. Then the rows are deleted, and inserted again.
func (s *Session) update(ctx context.Context, t *Table) error {
	const matched = "s.ctid = d.staged AND d.kind = 'differing' AND " + sameRow
	if !slices.ContainsFunc(t.rest, func(c column) bool { return c.theirs.Fixed }) {
		err := s.Exec(ctx, `SAVEPOINT updating;
			UPDATE %s t SET %s FROM pg_temp.walrelay_diff d, pg_temp.walrelay_rows s WHERE %s`,
			t.target, list(t.rest, func(c column) string { return c.name() + " = s." + c.staged() }), matched)
		if !Collides(err) {
			return err
		}
		if err := s.Exec(ctx, "ROLLBACK TO updating"); err != nil {
			return err
		}
	}
	values := []string{list(t.columns(), func(c column) string { return "s." + c.staged() })}
	for i, name := range t.own {
		values = append(values, fmt.Sprintf("t.%s AS own%d", protocol.QuoteIdentifier(name), i))
	}
	return s.Exec(ctx, `CREATE TEMP TABLE walrelay_whole ON COMMIT DROP AS
			SELECT %[1]s FROM %[2]s t, pg_temp.walrelay_diff d, pg_temp.walrelay_rows s WHERE %[3]s;
		DELETE FROM %[2]s t USING pg_temp.walrelay_diff d WHERE d.kind = 'differing' AND %[4]s;
		%[5]s SELECT * FROM pg_temp.walrelay_whole`,
		strings.Join(values, ", "), t.target, matched, sameRow, t.insertInto(t.own))
}
