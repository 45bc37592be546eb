package overlay

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/walrelay/walrelay/protocol"
)

// changesPattern matches the functions that get or peek at a slot's changes.
const changesPattern = `pg_logical_slot_(get|peek)_(binary_)?changes`

// maxChangesCalls is how many calls of one query can read from the relay.
const maxChangesCalls = 8

var (
	changesFunction = regexp.MustCompile(`^` + changesPattern + `$`)
	changesNames    = regexp.MustCompile(`(?i)\b` + changesPattern + `\b`)
)

// changesCall is a call whose arguments can be evaluated ahead of its query, so that it can read from the relay.
type changesCall struct {
	function string
	// arguments are SQL for the slot's name, upto_lsn, upto_nchanges and the array of options.
	arguments [4]string
	// parameters are the numbers of the $n among them.
	parameters []int
	// slot is the slot's name if that is a plain constant, and otherwise empty.
	slot protocol.SlotName
}

func (c changesCall) gets() bool   { return strings.Contains(c.function, "_get_") }
func (c changesCall) binary() bool { return strings.Contains(c.function, "_binary_") }

// checkedSlot is SQL that yields its argument, a slot's name. It fails if that slot is in the relay, or is one of the
// relay's own slots on the upstream. A role that may use no slot is left for the function to refuse.
var checkedSlot = qualify(`(SELECT CASE WHEN NOT ` + mayUseSlots + ` THEN a.n ` +
	`WHEN a.n::text ~ '{own}' THEN {refuse own} ` +
	`WHEN j -> 'slots' -> a.n::text IS NOT NULL THEN {refuse relay's} ` +
	`ELSE a.n END FROM (SELECT ({argument})::name AS n OFFSET 0) a, {state})`)

// changesRows is a query for the rows of a call. The state's entry for the call has the names of the settings that the
// relay has put the rows into, or the call's failure. Without an entry the real function runs.
//
// Like the function, it has all the rows before it returns the first. Only then does it report that it has run.
var changesRows = qualify(`(WITH {entry} AS (SELECT j -> 'readings' -> '{index}'::text AS e FROM {state}), ` +
	`{rows} AS MATERIALIZED (SELECT r FROM unnest((SELECT CASE WHEN e ->> 'failure' IS NOT NULL ` +
	`THEN ARRAY[(e ->> 'failure')::int4::text] ` +
	`WHEN (e ->> 'chunks') <> '{}' AND COALESCE(current_setting(e ->> 'stamp', true), '') <> (e ->> 'id') ` +
	`THEN ARRAY[('` + superseded.prefix() + `' || left(e ->> 'id', 0))::int4::text] ` +
	`ELSE (e ->> 'chunks')::text[] END FROM {entry})) chunk, unnest(string_to_array(current_setting(chunk), ' ')) r) ` +
	`SELECT * FROM {call} WHERE (SELECT e IS NULL FROM {entry}) ` +
	`UNION ALL SELECT split_part(r, ',', 2)::pg_lsn, split_part(r, ',', 3)::pg_catalog.xid, {data}{ordinality} ` +
	`FROM {rows} WHERE (SELECT CASE WHEN d.reading IS NOT NULL THEN (` + reportCall + `) IS NULL END ` +
	`FROM (SELECT '{function}'::text AS call, 'ok'::text AS verdict, (e ->> 'id')::int8 AS reading, ` +
	`(SELECT count(*) FROM {rows}) AS total, current_setting('client_min_messages') AS messages ` +
	`FROM {entry} OFFSET 0) d))`)

// changesCall rewrites a call that gets or peeks at changes. Its parameters and results are those of rewriter.call.
func (r *rewriter) changesCall(first, name, limit int) (text string, last int) {
	text, last = r.checkedCall(first, name, limit)
	inFrom := r.inFrom(first) && (!r.at(first-1).Is("(") || !r.at(first-3).Is("rows"))
	alone := r.at(first-1).Is("select") && (last+1 == limit || r.at(last+1).Is(")"))
	call, evaluable := r.evaluable(name, last)
	if text == "" || !evaluable || !r.mayRead || !inFrom && !alone || len(r.changes) == maxChangesCalls {
		return text, last
	}
	ordinality, data := "", `decode(split_part(r, ',', 4), 'base64')`
	if inFrom && r.at(last+1).Is("with") && r.at(last+2).Is("ordinality") && last+2 < limit {
		text, last, ordinality = text+" WITH ORDINALITY", last+2, `, split_part(r, ',', 1)::int8`
	}
	if !call.binary() {
		data = `convert_from(` + data + `, getdatabaseencoding())`
	}
	text = strings.NewReplacer(
		"{entry}", r.name("entry"), "{rows}", r.name("rows"), "{state}", r.name("state"),
		"{index}", strconv.Itoa(len(r.changes)), "{marker}", marker(r.dialer.Name()), "{function}", call.function,
		"{data}", qualify(data), "{ordinality}", qualify(ordinality), "{call}", text,
	).Replace(changesRows)
	r.changes = append(r.changes, call)
	r.used.calls = r.used.calls || call.gets()
	switch {
	case alone:
		return fmt.Sprintf("w AS %s FROM %s w", call.function, text), last
	case r.aliased(last):
		return text, last
	}
	return text + " AS " + call.function, last
}

// checkedCall rewrites such a call so that checkedSlot checks its slot's name.
func (r *rewriter) checkedCall(first, name, limit int) (text string, last int) {
	last = r.find(name+2, limit, ")")
	from := name + 2
	if r.named(from) {
		for from < last && !r.at(from).Names("slot_name") {
			from = r.find(from, last, ",") + 1
		}
		from += 2
	}
	to := r.find(from, last, ",")
	if last == limit || from >= to {
		return "", name // The server refuses it.
	}
	r.used.slots = true
	r.depth++
	defer func() { r.depth-- }()
	failure := func(why reason) string {
		return qualify(`('` + why.prefix() + `' || encode(convert_to(a.n::text, 'UTF8'), 'hex'))::int4::text::name`)
	}
	checked := strings.NewReplacer(
		"{own}", r.dialer.OwnSlots(),
		"{state}", r.name("state"),
		"{refuse own}", failure(changesOfOwn),
		"{refuse relay's}", failure(changesOfRelays),
		"{argument}", r.rewrite(from, to),
	).Replace(checkedSlot)
	opening := r.sql[r.at(first).Start:r.at(name+1).End]
	return opening + r.rewrite(name+2, from) + " " + checked + r.rewrite(to, last) + ")", last
}

// named reports whether the argument that begins at the token i has its parameter's name.
func (r *rewriter) named(i int) bool { return r.at(i+1).Is(":=") || r.at(i+1).Is("=>") }

var (
	changesParameters = []string{"slot_name", "upto_lsn", "upto_nchanges", "options"}
	plainName         = regexp.MustCompile(`^'([a-z0-9_]{1,63})'$`)
)

// evaluable describes the call whose name and closing bracket are at those tokens, if its arguments fit the function
// and need nothing of the query around it.
func (r *rewriter) evaluable(name, last int) (call changesCall, ok bool) {
	call.function = r.at(name).Text
	var options []string
	for i, from := 0, name+2; from < last; i++ {
		end, index := r.find(from, last, ","), min(i, 3)
		variadic := r.at(from).Is("variadic")
		if variadic {
			from++
		}
		if r.named(from) {
			index, from = slices.IndexFunc(changesParameters, r.at(from).Names), from+2
		}
		if index < 0 || from >= end || call.arguments[index] != "" || !r.selfContained(from, end, &call) {
			return call, false
		}
		text := r.sql[r.at(from).Start:r.at(end-1).End]
		if index == 3 && !variadic {
			options = append(options, "("+text+")::pg_catalog.text")
		} else {
			call.arguments[index] = text
		}
		from = end + 1
	}
	call.arguments[3] = cmp.Or(call.arguments[3], "ARRAY["+strings.Join(options, ", ")+"]::pg_catalog.text[]")
	if constant := plainName.FindStringSubmatch(call.arguments[0]); constant != nil {
		call.slot = protocol.SlotName(constant[1])
	}
	return call, !slices.Contains(call.arguments[:], "")
}

// plainWords are the keywords that an expression can have without referring to a column or a table.
var plainWords = strings.Fields("null true false array as case when then else end is not and or current_user")

// selfContained reports whether the expression in the tokens [from, to) has only constants, parameters, casts and calls
// of functions that need no rewrite. It adds the parameters to the call.
func (r *rewriter) selfContained(from, to int, call *changesCall) bool {
	for i := from; i < to; i++ {
		t := r.at(i)
		if t.Kind == protocol.SQLParameter {
			n, err := strconv.ParseUint(t.Text, 10, 16)
			if err != nil || n == 0 {
				return false
			}
			call.parameters = append(call.parameters, int(n))
		}
		if t.Kind != protocol.SQLWord && t.Kind != protocol.SQLQuotedName || slices.ContainsFunc(plainWords, t.Is) {
			continue
		}
		isType := r.at(i-1).Is("::") || r.at(i-1).Is("as")
		for r.at(i + 1).Is(".") {
			i += 2
		}
		word, next := r.at(i).Text, r.at(i+1)
		_, signals := signalFunctions[word]
		if signals || slotNames.MatchString(word) || changesFunction.MatchString(word) || t.Is("select") ||
			!isType && !next.Is("(") && next.Kind != protocol.SQLConstant {
			return false
		}
	}
	return true
}
