package overlay

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/protocol"
	"github.com/walrelay/walrelay/proxy/internal/upstream"
)

// statePlaceholder stands for the state until a plan is applied. No SQL has a zero byte.
const statePlaceholder = "\x00"

// plan is rewritten SQL that lacks only the state.
type plan struct {
	sql   string
	needs needs
	// parameters is the highest $n of the original.
	parameters int
}

func (p *plan) apply(state string) string { return strings.ReplaceAll(p.sql, statePlaceholder, state) }

// rewriter rewrites one text. Every name that it adds begins with the relay's, so that
// the result can go through another relay.
type rewriter struct {
	sql    string
	tokens []protocol.SQLToken
	dialer *upstream.Dialer
	// physical says that the relay has physical slots.
	physical     bool
	mayReplicate func() bool
	// used is what the present statement has needed so far.
	used needs
	// depth counts the calls whose arguments are being rewritten.
	depth int
}

// newPlan returns nil if there is nothing to rewrite.
func newPlan(sql string, standardStrings bool, dialer *upstream.Dialer, physical bool, mayReplicate func() bool) *plan {
	tokens, complete := protocol.LexSQL(sql, standardStrings)
	// The body of a BEGIN ATOMIC has semicolons, and would store the rewrite.
	if !complete || slices.ContainsFunc(tokens, func(t protocol.SQLToken) bool { return t.Is("atomic") }) {
		return nil
	}
	r, p, done := &rewriter{sql: sql, tokens: tokens, dialer: dialer, physical: physical, mayReplicate: mayReplicate}, &plan{}, 0
	var out strings.Builder
	for from := 0; from < len(tokens); {
		to := r.find(from, len(tokens), ";")
		if text, changed := r.statement(from, to); changed {
			out.WriteString(sql[done:tokens[from].Start] + text)
			done, p.needs = tokens[to-1].End, needs{slots: p.needs.slots || r.used.slots, senders: p.needs.senders || r.used.senders}
		}
		from = to + 1
	}
	if done == 0 {
		return nil
	}
	p.sql = out.String() + sql[done:]
	for _, t := range tokens {
		if n, err := strconv.ParseUint(t.Text, 10, 16); t.Kind == protocol.SQLParameter && err == nil {
			p.parameters = max(p.parameters, int(n))
		}
	}
	return p
}

// at returns a token, or a zero one outside the text.
func (r *rewriter) at(i int) protocol.SQLToken {
	if i < 0 || i >= len(r.tokens) {
		return protocol.SQLToken{}
	}
	return r.tokens[i]
}

// nesting says whether a token opens brackets, closes them, or neither.
func nesting(t protocol.SQLToken) int {
	switch {
	case t.Is("(") || t.Is("["):
		return 1
	case t.Is(")") || t.Is("]"):
		return -1
	}
	return 0
}

// find returns the first such symbol in [from, to) that is outside brackets, or else to.
func (r *rewriter) find(from, to int, symbol string) int {
	for i, depth := from, 0; i < to; i++ {
		if depth <= 0 && r.tokens[i].Is(symbol) {
			return i
		}
		depth += nesting(r.tokens[i])
	}
	return to
}

func (r *rewriter) name(suffix string) string { return fmt.Sprintf(`"%s %s"`, r.dialer.Name(), suffix) }

// statement rewrites the tokens [from, to) if they are a SELECT that needs it.
func (r *rewriter) statement(from, to int) (text string, changed bool) {
	first := from
	for r.at(first).Is("(") {
		first++
	}
	if first >= to || !slices.ContainsFunc([]string{"select", "with", "table", "values"}, r.at(first).Is) {
		return "", false
	}
	head, joint := "WITH ", " "
	if r.at(from).Is("with") {
		if from, joint = from+1, ", "; r.at(from).Is("recursive") {
			head, from = "WITH RECURSIVE ", from+1
		}
	}
	r.used = needs{}
	body := r.rewrite(from, to)
	if r.used == (needs{}) {
		return "", false
	}
	return head + r.definitions() + joint + body, true
}

var (
	slotsView = qualify(`, {slots} AS (SELECT s.* FROM pg_catalog.pg_replication_slots s, {state} WHERE j -> 'slots' -> s.slot_name::text IS NULL ` +
		`UNION ALL SELECT s.* FROM {state}, jsonb_each(j -> 'slots') e, jsonb_populate_record(NULL::pg_catalog.pg_replication_slots, ` +
		`e.value || jsonb_build_object('datoid', (SELECT oid FROM pg_catalog.pg_database WHERE datname = (e.value ->> 'database')))) s)`)
	sendersView = qualify(`, {senders} AS (SELECT s.* FROM pg_catalog.pg_stat_replication s UNION ALL SELECT s.* ` +
		`FROM {state}, jsonb_array_elements(j -> 'senders') e, jsonb_populate_record(NULL::pg_catalog.pg_stat_replication, ` +
		`e.value || jsonb_build_object('usesysid', (SELECT oid FROM pg_catalog.pg_roles WHERE rolname = (e.value ->> 'usename')))) s)`)
)

// definitions returns the common table expressions that stand in for the views.
func (r *rewriter) definitions() string {
	text := `{state} AS (SELECT (` + statePlaceholder + `)::pg_catalog.jsonb AS j)`
	if r.used.slots {
		text += slotsView
	}
	if r.used.senders {
		text += sendersView
	}
	return strings.NewReplacer("{state}", r.name("state"), "{slots}", r.name("slots"), "{senders}", r.name("senders")).Replace(text)
}

// rewrite returns the text of the tokens [from, to), with views and calls replaced.
func (r *rewriter) rewrite(from, to int) string {
	if from >= to {
		return ""
	}
	var out strings.Builder
	done := r.tokens[from].Start
	for i := from; i < to; i++ {
		name := i
		if r.at(i).Names("pg_catalog") && r.at(i+1).Is(".") && i+2 < to {
			name = i + 2
		}
		// A type, a label, or something of the user's.
		if before := r.at(i - 1); before.Is("::") || before.Is("as") || before.Is(".") {
			continue
		}
		text, last := "", name
		switch t := r.at(name); {
		case r.at(name + 1).Is("("):
			text, last = r.call(i, name, to)
		case t.Names("pg_replication_slots"), t.Names("pg_stat_replication"):
			text = r.view(i, name)
		}
		if text != "" {
			out.WriteString(r.sql[done:r.tokens[i].Start] + " " + text + " ")
			i, done = last, r.tokens[last].End
		}
	}
	return out.String() + r.sql[done:r.tokens[to-1].End]
}

// afterTable are the keywords that can follow a table without an alias.
var afterTable = strings.Fields("cross except fetch for full group having inner intersect join left limit natural offset on order " +
	"returning right union using where window")

// view returns what replaces the tokens [first, name], which name a view, or "".
func (r *rewriter) view(first, name int) string {
	view, next, bare := r.at(name).Text, r.at(name+1), r.at(first-1).Is("table")
	switch {
	case next.Is(".") && name > first:
		return view // It qualifies a column, and the alias has no schema.
	case next.Is("."), !bare && !r.inFrom(first):
		return ""
	}
	text := r.name("senders")
	if view == "pg_replication_slots" {
		text, r.used.slots = r.name("slots"), true
	} else {
		r.used.senders = true
	}
	if bare || next.Kind == protocol.SQLQuotedName || next.Kind == protocol.SQLWord && !slices.Contains(afterTable, next.Text) {
		return text
	}
	return text + " AS " + view
}

// inFrom reports whether the token at i begins an item of a FROM clause.
func (r *rewriter) inFrom(i int) bool {
	for r.at(i-1).Is("(") || r.at(i-1).Is("only") {
		i--
	}
	if before := r.at(i - 1); !before.Is(",") {
		return before.Is("from") && !r.at(i-2).Is("distinct") || before.Is("join") || before.Is("lateral")
	}
	for depth := 0; i > 0 && depth <= 0; i-- {
		t := r.at(i - 1)
		if depth += nesting(t); depth == 0 && t.Is("from") && !r.at(i-2).Is("distinct") {
			return true
		}
		if depth == 0 && slices.ContainsFunc([]string{"select", "by", "values", "returning", "set", ";"}, t.Is) {
			break
		}
	}
	return false
}
