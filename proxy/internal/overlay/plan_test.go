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
		return newPlan(sql, standardStrings, dialer, true, func() bool { return true })
	}
}

func TestNestedCallsTakeLittleWork(t *testing.T) {
	plan, calls := planner(t), "SELECT "+strings.Repeat(drop+"(", 200)+"'s'"
	if p := plan(calls+strings.Repeat(", 'one too many')", 200), true); p != nil {
		t.Errorf("calls that do not fit their function became %s", p.sql)
	}
	if got := strings.Count(plan(calls+strings.Repeat(")", 200), true).sql, marker("walrelay")); got != maxNesting {
		t.Errorf("%d calls were rewritten", got)
	}
}

// FuzzPlan checks that a rewrite adds no statement, and leaves no quote, comment or bracket open.
func FuzzPlan(f *testing.F) {
	for _, seed := range []string{
		"SELECT * FROM pg_replication_slots WHERE slot_name = $1; TABLE pg_catalog.pg_stat_replication -- ;",
		"WITH RECURSIVE w AS (SELECT 1) SELECT pg_catalog.pg_replication_slots.active FROM w, pg_replication_slots JOIN pg_stat_replication r ON true",
		"SELECT (pg_create_physical_replication_slot(temporary => true, slot_name := 'a;''b')).lsn",
		`SELECT * FROM pg_replication_slot_advance('a\', /* ) */ (SELECT max(restart_lsn) FROM "pg_replication_slots"))`,
		"(SELECT pg_drop_replication_slot((pg_copy_logical_replication_slot($$a$$, E'\\'')).slot_name))",
		"CREATE VIEW v AS SELECT * FROM pg_replication_slots; SELECT pg_drop_replication_slot(",
	} {
		f.Add(seed, true)
		f.Add(seed, false)
	}
	plan := planner(f)
	f.Fuzz(func(t *testing.T, sql string, standardStrings bool) {
		p := plan(sql, standardStrings)
		if p == nil || strings.Contains(sql, statePlaceholder) { // A message's text ends there.
			return
		}
		rewritten := p.apply(quoteASCII(`{"a": "';\\"}`))
		if before, after := shapeOf(sql, standardStrings), shapeOf(rewritten, standardStrings); before != after || p.needs == (needs{}) {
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
		if s.open += nesting(t); t.Is(";") {
			s.semicolons++
		}
	}
	return s
}
