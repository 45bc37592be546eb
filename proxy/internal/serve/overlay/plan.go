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

// usage is what SQL does with the relay's state.
type usage struct {
	needs
	// lists says that the SQL reads pg_replication_slots, and calls that it may change a slot in the relay.
	lists, calls bool
	// creates says that the SQL may create a slot on the upstream.
	creates bool
}

// findings are what the rewriter has learned about SQL, apart from its new text.
type findings struct {
	// refusal is set if the SQL would miss the relay's slots, and no rewrite can prevent that.
	refusal refusal
	// references are the functions and relations that the SQL names, and definitions those that it creates.
	references  []object
	definitions []definition
	// changes are the calls that can get or peek at the changes of a slot in the relay.
	changes []changesCall
}

// plan says what becomes of one Query's or Parse's text.
type plan struct {
	// sql is the rewritten text, with statePlaceholder for the state. It is empty if no rewrite is needed.
	sql string
	usage
	findings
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
	// physical says that the relay serves physical slots, and prepared that the text comes from a Parse message.
	physical, prepared bool
	// mayRead says that hidden statements can run ahead of the present statement.
	mayRead bool
	// used is what the present statement has needed so far.
	used usage
	// unlisted says that the present statement reads the slots in a way that shows only the upstream's.
	unlisted bool
	findings
	// ownActivity says that the present statement has a common table expression named pg_stat_activity.
	ownActivity bool
	// depth counts the calls whose arguments are being rewritten.
	depth int
	// fromCommas caches the result of commasInFrom.
	fromCommas []bool
}

// plan rewrites each of the text's statements that needs it, and collects the findings of all.
func (r *rewriter) plan() *plan {
	p, done := &plan{}, 0
	var out strings.Builder
	for from := 0; from < len(r.tokens); {
		to := r.end(from)
		r.used, r.unlisted, r.ownActivity = usage{}, false, false
		if first, last, text := r.statement(from, to); text != "" {
			out.WriteString(r.sql[done:r.tokens[first].Start] + text)
			done = r.tokens[last-1].End
		}
		if r.used.lists && p.calls {
			r.refuse(afterCall, "")
		}
		if r.unlisted && r.used.calls {
			r.refuse(inForm, "pg_get_replication_slots")
		}
		r.mayRead = false // A later statement may depend on what this one does.
		p.slots, p.senders = p.slots || r.used.slots, p.senders || r.used.senders
		p.activity, p.signals = p.activity || r.used.activity, p.signals || r.used.signals
		p.lists, p.calls = p.lists || r.used.lists, p.calls || r.used.calls
		p.creates = p.creates || r.used.creates
		from = to + 1
	}
	p.findings = r.findings
	if done == 0 {
		return p
	}
	p.sql = out.String() + r.sql[done:]
	for _, t := range r.tokens {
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

// nesting returns 1 for a token that opens a bracket, -1 for one that closes a bracket, and otherwise 0.
func nesting(t protocol.SQLToken) int {
	switch {
	case t.Is("(") || t.Is("["):
		return 1
	case t.Is(")") || t.Is("]"):
		return -1
	}
	return 0
}

// find returns the index of the first token in [from, to) that is the symbol and is outside brackets. If there is
// none, it returns to.
func (r *rewriter) find(from, to int, symbol string) int {
	for i, depth := from, 0; i < to; i++ {
		if depth <= 0 && r.tokens[i].Is(symbol) {
			return i
		}
		depth += nesting(r.tokens[i])
	}
	return to
}

// name returns the quoted name of a common table expression that the rewrite adds.
func (r *rewriter) name(suffix string) string { return fmt.Sprintf(`"%s %s"`, r.dialer.Name(), suffix) }

// The common table expressions that take the place of pg_replication_slots and pg_stat_replication.
var (
	slotsView = qualify(`, {slots} AS (SELECT s.* FROM pg_catalog.pg_replication_slots s, {state} ` +
		`WHERE j -> 'slots' -> s.slot_name::text IS NULL ` +
		`UNION ALL SELECT s.* FROM {state}, jsonb_each(j -> 'slots') e, ` +
		`jsonb_populate_record(NULL::pg_catalog.pg_replication_slots, e.value || jsonb_build_object('datoid', ` +
		`(SELECT oid FROM pg_catalog.pg_database WHERE datname = (e.value ->> 'database')))) s)`)
	sendersView = qualify(`, {senders} AS (SELECT s.* FROM pg_catalog.pg_stat_replication s WHERE NOT EXISTS (` +
		`SELECT FROM {state}, jsonb_array_elements(j -> 'senders') e WHERE s.pid::text = (e.value ->> 'stand_in')) ` +
		`UNION ALL SELECT s.* FROM {state}, jsonb_array_elements(j -> 'senders') e, ` +
		`jsonb_populate_record(NULL::pg_catalog.pg_stat_replication, e.value || jsonb_build_object('usesysid', ` +
		`(SELECT oid FROM pg_catalog.pg_roles WHERE rolname = (e.value ->> 'usename'))) || COALESCE((` +
		`SELECT jsonb_build_object('sync_priority', v.sync_priority, 'sync_state', v.sync_state) ` +
		`FROM pg_catalog.pg_stat_replication v WHERE v.pid::text = (e.value ->> 'stand_in')), '{}')) s)`)
)

// viewsSQL returns the common table expressions that take the place of the views.
func (r *rewriter) viewsSQL() string {
	text := `{state} AS (SELECT (` + statePlaceholder + `)::pg_catalog.jsonb AS j)`
	if r.used.lists {
		text += slotsView
	}
	if r.used.senders {
		text += sendersView
	}
	if r.used.activity {
		// Queries leave themselves out by this name, and the server shows only the beginning of their text.
		text = "/* pg_stat_activity */ " + text + activityView
	}
	return strings.NewReplacer(
		"{state}", r.name("state"), "{slots}", r.name("slots"), "{senders}", r.name("senders"),
		"{activity}", r.name("activity"),
	).Replace(text)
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
		r.noteReference(i)
		withDatabase := name > i && r.at(i-1).Is(".")
		if withDatabase && (slotNames.MatchString(r.at(name).Text) || changesFunction.MatchString(r.at(name).Text)) {
			r.refuse(inForm, r.at(name).Text)
		}
		// After these tokens a name is a type, a label, or an object in a user's schema.
		if before := r.at(i - 1); before.Is("::") || before.Is("as") || before.Is(".") {
			continue
		}
		text, last := "", name
		switch t := r.at(name); {
		case r.definesActivity(i, to):
			r.ownActivity = true
		case r.at(name + 1).Is("("):
			text, last = r.call(i, name, to)
		case t.Names("pg_replication_slots"), t.Names("pg_stat_replication"), t.Names("pg_stat_activity"):
			text = r.view(i, name)
		}
		if text != "" {
			out.WriteString(r.sql[done:r.tokens[i].Start] + " " + text + " ")
			i, done = last, r.tokens[last].End
		}
	}
	return out.String() + r.sql[done:r.tokens[to-1].End]
}

// noteReference records the token at i if it is the name of a function or a relation.
func (r *rewriter) noteReference(i int) {
	t, first := r.at(i), i
	if t.Kind != protocol.SQLWord && t.Kind != protocol.SQLQuotedName || r.at(i+1).Is(".") {
		return
	}
	o := object{name: t.Text}
	if r.at(i - 1).Is(".") {
		o.schema = r.at(i - 2).Text
	}
	for r.at(first - 1).Is(".") {
		first -= 2
	}
	before := first - 1
	if r.at(before).Is("only") {
		before--
	}
	switch t := r.at(before); {
	case t.Is("into"), t.Is("update"), t.Is("from") && r.at(before-1).Is("delete"):
		o.kind = kindWritten
	case r.at(i + 1).Is("("):
		o.kind = kindCalled
	case t.Is("table"), r.inFrom(first):
		o.kind = kindRead
	default:
		return
	}
	r.references = append(r.references, o)
}

// afterTable are the keywords that can follow a table without an alias.
var afterTable = strings.Fields("cross except fetch for full group having inner intersect join left limit natural " +
	"offset on order returning right union using where window with")

// view returns the text that replaces the tokens [first, name], which name one of the three views. It returns "" if
// they are left as they are.
func (r *rewriter) view(first, name int) string {
	view, next, bare := r.at(name).Text, r.at(name+1), r.at(first-1).Is("table")
	switch {
	case view == "pg_stat_activity" && name == first && r.ownActivity:
		return ""
	case next.Is(".") && name > first:
		return view // It qualifies a column, and the alias has no schema.
	case next.Is("."), !bare && !r.inFrom(first):
		return ""
	}
	var text string
	switch view {
	case "pg_replication_slots":
		text, r.used.slots, r.used.lists = r.name("slots"), true, true
	case "pg_stat_replication":
		text, r.used.senders = r.name("senders"), true
	default:
		text, r.used.activity = r.name("activity"), true
	}
	if bare || r.aliased(name) {
		return text
	}
	return text + " AS " + view
}

// definesActivity reports whether the token at i begins a common table expression named pg_stat_activity.
func (r *rewriter) definesActivity(i, to int) bool {
	if !r.at(i).Names("pg_stat_activity") {
		return false
	}
	as := i + 1
	if r.at(as).Is("(") { // The names of its columns.
		as = r.find(as+1, to, ")") + 1
	}
	return r.at(as).Is("as") && slices.ContainsFunc([]string{"(", "materialized", "not"}, r.at(as+1).Is)
}

// aliased reports whether an alias follows the item of a FROM clause that ends with the token at last.
func (r *rewriter) aliased(last int) bool {
	next := r.at(last + 1)
	return next.Kind == protocol.SQLQuotedName || next.Kind == protocol.SQLWord && !slices.Contains(afterTable, next.Text)
}

// inFrom reports whether the token at i begins an item of a FROM clause.
func (r *rewriter) inFrom(i int) bool {
	if r.at(i - 1).Is("using") {
		return true
	}
	for r.at(i-1).Is("(") || r.at(i-1).Is("only") {
		i--
	}
	if before := r.at(i - 1); !before.Is(",") {
		return before.Is("from") && !r.at(i-2).Is("distinct") || before.Is("join") || before.Is("lateral")
	}
	return r.commasInFrom()[i-1]
}

// commasInFrom says of each token whether it is a comma between the items of a FROM clause.
func (r *rewriter) commasInFrom() []bool {
	if r.fromCommas != nil {
		return r.fromCommas
	}
	r.fromCommas = make([]bool, len(r.tokens))
	// within says for each open bracket whether the text there is in a FROM clause.
	within := []bool{false}
	for i, t := range r.tokens {
		switch top := len(within) - 1; {
		case nesting(t) > 0:
			within = append(within, false)
		case nesting(t) < 0:
			within = within[:max(top, 1)]
		case t.Is(","):
			r.fromCommas[i] = within[top]
		case t.Is("from") && !r.at(i-1).Is("distinct"):
			within[top] = true
		case slices.ContainsFunc([]string{"select", "by", "values", "returning", "set", ";"}, t.Is):
			within[top] = false
		}
	}
	return r.fromCommas
}
