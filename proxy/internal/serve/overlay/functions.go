package overlay

import (
	"fmt"
	"slices"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// The slot functions.
const (
	createPhysical = "pg_create_physical_replication_slot"
	createLogical  = "pg_create_logical_replication_slot"
	copyPhysical   = "pg_copy_physical_replication_slot"
	copyLogical    = "pg_copy_logical_replication_slot"
	advance        = "pg_replication_slot_advance"
	drop           = "pg_drop_replication_slot"
)

// function describes how a call of one slot function is rewritten. Its SQL can refer to these:
//
//   - a, a row of the call's arguments
//   - j, the relay's state as JSON
//   - s, the state's entry for the slot that the first argument names
//   - {own}, a pattern that matches the names of the relay's own slots on the upstream
type function struct {
	// parameters has the name and type of each parameter. required is the number of leading ones that have no default.
	parameters []string
	required   int
	// verdict is an expression that yields NULL if the upstream is to carry out the call. Otherwise it yields 'ok', or
	// the reason why the relay will refuse, so that the server can fail the transaction as for a slot of its own.
	verdict string
	// lsn is an expression for the LSN that the call returns for a slot in the relay, and column is the name of that
	// result column. column is empty if the function returns void.
	lsn, column string
}

// usable has the WHEN clauses for a call that needs an idle slot, and position is that slot's LSN. All SQL in this
// file goes through qualify.
const (
	usable = `WHEN a.slot_name::text ~ '{own}' THEN 'active' WHEN s IS NULL THEN NULL ` +
		`WHEN (s ->> 'busy')::bool THEN 'active' `
	position = `COALESCE(s ->> 'confirmed_flush_lsn', s ->> 'restart_lsn')::pg_lsn`
)

// inRelay returns a WHEN clause that refuses a new slot's name if the relay has or reserves that name.
func inRelay(name string) string {
	return fmt.Sprintf(`WHEN j -> 'slots' -> %[1]s::text IS NOT NULL OR %[1]s::text ~ '{own}' THEN 'exists' `, name)
}

// newInRelay returns WHEN clauses that refuse a new slot's name if it is invalid or exists on the upstream. They
// leave a reserved name to the upstream, which refuses it.
func newInRelay(name string) string {
	return fmt.Sprintf(`WHEN NOT %[1]s::text ~ '^[a-z0-9_]+$' THEN 'name' `+
		`WHEN %[1]s::text = '`+string(protocol.ConflictDetectionSlot)+`' `+
		`AND pg_catalog.current_setting('server_version_num')::int4 >= 190000 THEN NULL `+
		`WHEN EXISTS (SELECT FROM pg_catalog.pg_replication_slots u WHERE u.slot_name = %[1]s) THEN 'exists' `, name)
}

func copyVerdict(slotType string) string {
	return `CASE WHEN s IS NULL AND NOT EXISTS (SELECT FROM pg_catalog.pg_replication_slots u ` +
		`WHERE u.slot_name = a.src_slot_name) THEN NULL WHEN s ->> 'slot_type' <> '` + slotType + `' THEN 'type' ` +
		`WHEN to_jsonb(a) ->> 'plugin' <> (s ->> 'plugin') THEN 'type' ` +
		`WHEN s IS NOT NULL AND ` + position + ` IS NULL THEN 'position' ` +
		inRelay("a.dst_slot_name") + `WHEN s IS NULL THEN NULL ` + newInRelay("a.dst_slot_name") + `ELSE 'ok' END`
}

var functions = map[string]function{
	createPhysical: {
		parameters: []string{"slot_name name", "immediately_reserve bool", "temporary bool"}, required: 1,
		verdict: `CASE ` + inRelay("a.slot_name") + newInRelay("a.slot_name") + `ELSE 'ok' END`,
		lsn:     `CASE WHEN (to_jsonb(a) ->> 'immediately_reserve')::bool THEN (j ->> 'end')::pg_lsn END`, column: "lsn",
	},
	createLogical: {
		parameters: []string{"slot_name name", "plugin name", "temporary bool", "twophase bool", "failover bool"},
		required:   2,
		verdict:    `CASE ` + inRelay("a.slot_name") + `END`, lsn: "NULL::pg_lsn", column: "lsn",
	},
	copyPhysical: {
		parameters: []string{"src_slot_name name", "dst_slot_name name", "temporary bool"}, required: 2,
		verdict: copyVerdict("physical"), lsn: position, column: "lsn",
	},
	copyLogical: {
		parameters: []string{"src_slot_name name", "dst_slot_name name", "temporary bool", "plugin name"}, required: 2,
		verdict: copyVerdict("logical"), lsn: position, column: "lsn",
	},
	advance: {
		parameters: []string{"slot_name name", "upto_lsn pg_lsn"}, required: 2,
		verdict: `CASE WHEN a.upto_lsn = '0/0' THEN NULL ` + usable +
			`WHEN (a.upto_lsn >= ` + position + `) IS NOT TRUE THEN 'position' ` +
			`WHEN (s ->> 'database') <> current_database()::text AND ` +
			`169999 >= current_setting('server_version_num')::int4 THEN 'database' ELSE 'ok' END`,
		lsn: `GREATEST(` + position + `, LEAST(a.upto_lsn, CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ` +
			`ELSE pg_current_wal_flush_lsn() END))`, column: "end_lsn",
	},
	drop: {
		parameters: []string{"slot_name name"}, required: 1,
		verdict: `CASE ` + usable + `ELSE 'ok' END`, lsn: "NULL::pg_lsn",
	},
}

// maxNesting is how deep calls are rewritten within each other's arguments. Each level copies the text of all below it.
const maxNesting = 16

// call rewrites a call of a function that may concern the relay. The call begins at the token first, has the
// function's name at the token name, and must end before the token limit. call returns the new text and the last token
// that it replaces. The text is empty if the call is left as it is.
func (r *rewriter) call(first, name, limit int) (text string, last int) {
	called := r.at(name).Text
	_, known := functions[called]
	changes := changesFunction.MatchString(called)
	_, signals := signalFunctions[called]
	r.unlisted = r.unlisted || called == "pg_get_replication_slots"
	if !known && !changes && !signals || !r.at(name).Names(called) || called == createPhysical && !r.physical {
		return "", name
	}
	if r.depth == maxNesting {
		r.refuse(inForm, called)
		return "", name
	}
	if changes {
		return r.changesCall(first, name, limit)
	}
	if signals {
		return r.signalCall(first, name, limit)
	}
	return r.slotCall(first, name, limit)
}

// slotCall rewrites a call of one of functions. Its parameters and results are those of call.
func (r *rewriter) slotCall(first, name, limit int) (text string, last int) {
	called := r.at(name).Text
	f := functions[called]
	last = r.find(name+2, limit, ")")
	field := r.at(first-1).Is("(") && r.at(last+1).Is(")") && r.at(last+2).Is(".") && last+3 < limit
	if field && r.at(last+3).Is("*") {
		r.refuse(inForm, called)
		return "", name
	}
	if last == limit {
		return "", name
	}
	arguments, valid := r.arguments(f, name+2, last)
	if !valid {
		return "", name
	}
	r.used.slots, r.used.calls = true, r.used.calls || called != createLogical
	r.used.creates = r.used.creates || called == createLogical || called == copyLogical || called == copyPhysical
	return r.placeCall(called, r.callQuery(called, f, arguments), first, last, field)
}

// placeCall returns the text that puts a call's query in the place of the tokens [first, last], and the last token
// that this text replaces. field says that the client takes one column of the result, as in (f(...)).lsn.
func (r *rewriter) placeCall(called, query string, first, last int, field bool) (text string, replaced int) {
	f := functions[called]
	switch inFrom := r.inFrom(first); {
	// SQL cannot take a field from a record that a subquery returns. The bracket before the call stays.
	case field:
		return fmt.Sprintf("SELECT w.%s FROM (%s) w)", r.sql[r.at(last+3).Start:r.at(last+3).End], query), last + 3
	case f.column == "" && inFrom:
		return "coalesce((" + query + "))", last
	case f.column == "":
		return "(" + query + ")", last
	case inFrom:
		const rows = "ROWS FROM (jsonb_to_record((SELECT to_jsonb(w) FROM (%s) w)) " +
			"AS (slot_name pg_catalog.name, %s pg_catalog.pg_lsn))"
		return fmt.Sprintf(qualify(rows), query, f.column), last
	}
	return fmt.Sprintf("(SELECT w AS %s FROM (%s) w WHERE w.slot_name IS NOT NULL)", called, query), last
}

// argument is a parameter's name, and an expression of its type.
type argument struct{ name, value string }

// arguments parses the tokens [from, to) as f's arguments, and returns them rewritten and in the order of f's
// parameters. If they do not fit f, the call is left for the server to refuse.
func (r *rewriter) arguments(f function, from, to int) (arguments []argument, valid bool) {
	type span struct{ from, to int }
	spans := make([]span, len(f.parameters))
	for i := 0; from < to; i++ {
		end, index := r.find(from, to, ","), i
		if r.named(from) {
			index = slices.IndexFunc(f.parameters, func(p string) bool { return strings.HasPrefix(p, r.at(from).Text+" ") })
			from += 2
		}
		if index < 0 || index >= len(spans) || spans[index] != (span{}) || from >= end {
			return nil, false
		}
		spans[index], from = span{from, end}, end+1
	}
	if slices.Contains(spans[:f.required], span{}) {
		return nil, false
	}
	// The arguments are rewritten only once they are known to fit. The caller goes through those of a call that does not
	// fit, so rewriting them earlier would double the work at each level of nesting.
	r.depth++
	defer func() { r.depth-- }()
	for i, s := range spans {
		if name, kind, _ := strings.Cut(f.parameters[i], " "); s != (span{}) {
			arguments = append(arguments, argument{name: name, value: "(" + r.rewrite(s.from, s.to) + ")::pg_catalog." + kind})
		}
	}
	return arguments, true
}

// reportCall is an expression that sends the row d to the relay in a notice. It yields NULL if d.verdict is 'ok', and
// fails otherwise. d.messages is the session's client_min_messages.
//
// The one way for plain SQL to send a notice with text of its choice is to have a long
// identifier truncated, which to_regtype does.
const reportCall = `CASE WHEN concat(set_config('client_min_messages', 'notice', true), ` +
	`to_regtype('"{marker}' || encode(convert_to(to_jsonb(d)::text, 'UTF8'), 'hex') || '"'), ` +
	`set_config('client_min_messages', d.messages, true)) <> '' AND d.verdict <> 'ok' ` +
	`THEN ('refused by walrelay: ' || d.verdict)::int4::text::name END`

// callQuery returns the query that replaces a call. It has the same result columns as the function.
func (r *rewriter) callQuery(called string, f function, arguments []argument) string {
	var values, passed []string
	for i, a := range arguments {
		value := "d." + a.name
		if i == 0 {
			value = "CASE WHEN d.verdict IS NULL THEN " + value + " ELSE " + reportCall + " END"
		}
		if called != drop { // Its parameter has no name.
			value = a.name + " => " + value
		}
		values, passed = append(values, a.value+" AS "+a.name), append(passed, value)
	}
	result := "COALESCE(r, ''::void) AS " + called
	if f.column != "" {
		target := "d.slot_name"
		if called == copyPhysical || called == copyLogical {
			target = "d.dst_slot_name"
		}
		result = fmt.Sprintf("CASE WHEN d.verdict IS NULL THEN r.slot_name ELSE %s END AS slot_name, "+
			"CASE WHEN d.verdict IS NULL THEN r.%[2]s ELSE d.lsn END AS %[2]s", target, f.column)
	}
	// The slot functions do nothing if any argument is NULL, and check the rights of the role that SET ROLE chose.
	query := qualify(fmt.Sprintf(
		`SELECT %s FROM (SELECT a.*, '%s'::text AS call, CASE WHEN a IS NOT NULL AND `+mayUseSlots+
			` THEN %s END AS verdict, %s AS lsn, s -> 'active_pid' AS active_pid, `+
			`current_setting('client_min_messages') AS messages FROM (SELECT {arguments} OFFSET 0) a, {state}, `+
			`jsonb_extract_path(j, 'slots', a.%s::text) s OFFSET 0) d, pg_catalog.%s(%s) r`,
		result, called, f.verdict, f.lsn, arguments[0].name, called, strings.Join(passed, ", ")))
	return r.complete(query, values)
}

// complete fills in the placeholders of a call's query. The client's own text goes in last, so that qualify does not
// change it.
func (r *rewriter) complete(query string, values []string) string {
	return strings.NewReplacer(
		"{own}", r.dialer.OwnSlots(),
		"{marker}", marker(r.dialer.Name()),
		"{state}", r.name("state"),
		"{arguments}", strings.Join(values, ", "),
	).Replace(query)
}

// marker returns the text that begins the notice of a call. It is longer than an identifier may be, so the server
// always sends the notice.
func marker(relay protocol.SlotName) string {
	return "walrelay reads this notice and does not pass it on; it is a call for the relay " + string(relay) + " "
}
