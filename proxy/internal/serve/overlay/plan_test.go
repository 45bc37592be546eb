package overlay

import (
	"strings"
	"testing"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

func planner(tb testing.TB) func(sql string, standardStrings bool) *plan {
	dialer, err := upstream.NewDialer("host=127.0.0.1 user=replicator", "walrelay")
	if err != nil {
		tb.Fatal(err)
	}
	return func(sql string, standardStrings bool) *plan {
		tokens, _ := protocol.LexSQL(sql, standardStrings)
		return (&rewriter{sql: sql, tokens: tokens, dialer: dialer, physical: true, mayRead: true}).plan()
	}
}

func TestNestedCallsTakeLittleWork(t *testing.T) {
	plan, calls := planner(t), "SELECT "+strings.Repeat(drop+"(", 200)+"'s'"
	if p := plan(calls+strings.Repeat(", 'one too many')", 200), true); p.sql != "" {
		t.Errorf("calls that do not fit their function became %s", p.sql)
	}
	p := plan(calls+strings.Repeat(")", 200), true)
	if got := strings.Count(p.sql, marker("walrelay")); got != maxNesting || p.refusal.reason != inForm {
		t.Errorf("%d calls were rewritten, and the refusal is %+v", got, p.refusal)
	}
}

// FuzzPlan checks that a rewrite adds no statement, and leaves no quote, comment or bracket open.
func FuzzPlan(f *testing.F) {
	for _, seed := range []string{
		"SELECT * FROM pg_replication_slots WHERE slot_name = $1; TABLE pg_catalog.pg_stat_replication -- ;",
		"WITH RECURSIVE w AS (SELECT 1) SELECT pg_catalog.pg_replication_slots.active " +
			"FROM w, pg_replication_slots JOIN pg_stat_replication r ON true",
		"SELECT (pg_create_physical_replication_slot(temporary => true, slot_name := 'a;''b')).lsn",
		`SELECT * FROM pg_replication_slot_advance('a\', /* ) */ (SELECT max(restart_lsn) FROM "pg_replication_slots"))`,
		"(SELECT pg_drop_replication_slot((pg_copy_logical_replication_slot($$a$$, E'\\'')).slot_name))",
		"CREATE VIEW v AS SELECT * FROM pg_replication_slots; SELECT pg_drop_replication_slot(",
		"EXPLAIN (ANALYZE) DECLARE c CURSOR FOR TABLE pg_replication_slots; " +
			"COPY (TABLE pg_stat_replication) TO STDOUT; DO $$ f() $$",
		"CREATE TEMP TABLE x AS " +
			"SELECT * FROM pg_logical_slot_peek_changes(upto_lsn => NULL, slot_name => 's', upto_nchanges => 1) WITH DATA",
		"SELECT pg_terminate_backend(pid, timeout => 5) FROM pg_stat_activity, pg_cancel_backend(1)",
		"SELECT * FROM pg_logical_slot_get_binary_changes($1, NULL, 1, VARIADIC ARRAY['a', $2]) WITH ORDINALITY c, " +
			"(SELECT pg_logical_slot_peek_changes('s', '0/1'::pg_catalog.pg_lsn, NULL, 'a', 'b')) d",
		"CREATE FUNCTION s.f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END; " +
			"DELETE FROM t USING pg_replication_slots",
	} {
		f.Add(seed, true)
		f.Add(seed, false)
	}
	plan := planner(f)
	f.Fuzz(func(t *testing.T, sql string, standardStrings bool) {
		p := plan(sql, standardStrings)
		if p.sql == "" || strings.Contains(sql, statePlaceholder) { // A zero byte would end the message's text.
			return
		}
		rewritten := p.apply(protocol.QuoteText(`{"a": "';\\"}`))
		before, after := shapeOf(sql, standardStrings), shapeOf(rewritten, standardStrings)
		if before != after || p.needs == (needs{}) {
			t.Errorf("%+v became %+v, and needs %+v: %s", before, after, p.needs, rewritten)
		}
	})
}

type shape struct {
	complete         bool
	semicolons, open int
}

func shapeOf(sql string, standardStrings bool) (s shape) {
	var tokens []protocol.SQLToken
	tokens, s.complete = protocol.LexSQL(sql, standardStrings)
	for _, t := range tokens {
		s.open += nesting(t)
		if t.Is(";") {
			s.semicolons++
		}
	}
	return s
}
