package overlay

import (
	"regexp"
	"strings"
)

// changesPattern matches the functions that get or peek at a slot's changes.
const changesPattern = `pg_logical_slot_(get|peek)_(binary_)?changes`

var (
	changesFunction = regexp.MustCompile(`^` + changesPattern + `$`)
	changesNames    = regexp.MustCompile(`(?i)\b` + changesPattern + `\b`)
)

// checkedSlot is SQL that yields its argument, a slot's name. It fails if that slot is in the relay, or is one of the
// relay's own slots on the upstream.
var checkedSlot = qualify(`(SELECT CASE WHEN a.n::text ~ '{own}' THEN {refuse own} ` +
	`WHEN j -> 'slots' -> a.n::text IS NOT NULL THEN {refuse relay's} ` +
	`ELSE a.n END FROM (SELECT ({argument})::name AS n OFFSET 0) a, {state})`)

// changesCall rewrites a call that gets or peeks at changes, so that checkedSlot checks its slot's name. Its
// parameters and results are those of rewriter.call.
func (r *rewriter) changesCall(first, name, limit int) (text string, last int) {
	last = r.find(name+2, limit, ")")
	from := name + 2
	if r.at(from+1).Is(":=") || r.at(from+1).Is("=>") {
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
